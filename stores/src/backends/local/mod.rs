//! Local disk. `LocalFileSystem` syncs nothing, so it does the reading and we do the writing.

mod disk;

use std::fs::Metadata;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{
    CopyMode, CopyOptions, Error, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    PutMultipartOptions, PutOptions, PutPayload, PutResult, RenameOptions, RenameTargetMode, Result, UploadPart,
};
use parking_lot::Mutex;

use self::disk::StagedFile;
use super::{may_replace, refuse_attributes};

const NAME: &str = "local disk";

/// The whole file system, with writes that are atomic and on disk by the time they return.
///
/// Paths are those of [`LocalFileSystem::new`].
#[derive(Clone, Debug, Default)]
pub(super) struct DurableFileSystem {
    reader: LocalFileSystem,
    root: Option<PathBuf>,
}

impl DurableFileSystem {
    /// A file system that leaves empty folders in place.
    pub(super) fn new() -> Self {
        Self::default()
    }

    /// Has a delete also remove the folders that it empties, below the absolute path `root` only.
    pub(super) fn pruning_below(mut self, root: impl Into<PathBuf>) -> Self {
        self.root = Some(root.into());
        self
    }

    /// Removes the half-written files that killed processes left under `root`, and counts them.
    ///
    /// Listings hide these files. One that was written to within `older_than` is kept. This blocks.
    pub(super) fn remove_stale_staging(root: &std::path::Path, older_than: Duration) -> io::Result<u64> {
        disk::remove_stale(root, older_than)
    }
}

impl std::fmt::Display for DurableFileSystem {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(NAME)
    }
}

#[async_trait]
impl ObjectStore for DurableFileSystem {
    async fn put_opts(&self, path: &Path, data: PutPayload, opts: PutOptions) -> Result<PutResult> {
        let replace = may_replace(&opts, self)?;
        blocking(self.reader.path_to_filesystem(path)?, move |target| {
            let mut staged = StagedFile::create(target)?;
            staged.write_at(0, &data)?;
            staged.publish(replace).map(put_result)
        })
        .await
    }

    async fn put_multipart_opts(&self, path: &Path, opts: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        refuse_attributes(&opts.attributes, self)?;
        let target = self.reader.path_to_filesystem(path)?;
        let staged = blocking(target.clone(), StagedFile::create).await?;
        Ok(Box::new(Upload { state: Arc::new(Mutex::new(Some((staged, 0)))), target, length: 0 }))
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        self.reader.get_opts(path, options).await
    }

    async fn get_ranges(&self, path: &Path, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        self.reader.get_ranges(path, ranges).await
    }

    fn delete_stream(&self, paths: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let store = self.clone();
        let delete = move |path: Result<Path>| {
            let Self { reader, root } = store.clone();
            async move {
                let path = path?;
                let file = reader.path_to_filesystem(&path)?;
                blocking(file, move |file| disk::remove(file, root.as_deref())).await?;
                Ok(path)
            }
        };
        paths.map(delete).buffered(10).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.reader.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.reader.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        let from = self.reader.path_to_filesystem(from)?;
        let mut source = blocking(from, |from| std::fs::File::open(from)).await?;
        blocking(self.reader.path_to_filesystem(to)?, move |target| {
            let mut staged = StagedFile::create(target)?;
            io::copy(&mut source, &mut staged.file)?;
            staged.publish(options.mode == CopyMode::Overwrite).map(drop)
        })
        .await
    }

    async fn rename_opts(&self, from: &Path, to: &Path, options: RenameOptions) -> Result<()> {
        let from = self.reader.path_to_filesystem(from)?;
        blocking(from.clone(), |from| std::fs::metadata(from)).await?;
        let (replace, root) = (options.target_mode == RenameTargetMode::Overwrite, self.root.clone());
        blocking(self.reader.path_to_filesystem(to)?, move |to| disk::rename(&from, to, replace, root.as_deref())).await
    }
}

#[derive(Debug)]
struct Upload {
    /// The file and the bytes written to it, until the upload ends.
    state: Arc<Mutex<Option<(StagedFile, u64)>>>,
    target: PathBuf,
    /// The bytes handed to `put_part`.
    length: u64,
}

#[async_trait]
impl MultipartUpload for Upload {
    fn put_part(&mut self, data: PutPayload) -> UploadPart {
        let (state, offset) = (Arc::clone(&self.state), self.length);
        self.length += data.content_length() as u64;
        blocking(self.target.clone(), move |_| {
            let mut state = state.lock();
            let (staged, written) = state.as_mut().ok_or_else(upload_ended)?;
            staged.write_at(offset, &data)?;
            *written += data.content_length() as u64;
            Ok(())
        })
        .boxed()
    }

    async fn complete(&mut self) -> Result<PutResult> {
        let (state, length) = (Arc::clone(&self.state), self.length);
        blocking(self.target.clone(), move |_| {
            let (staged, written) = state.lock().take().ok_or_else(upload_ended)?;
            if written != length {
                return Err(io::Error::other("a part of the upload was not written"));
            }
            staged.publish(true).map(put_result)
        })
        .await
    }

    async fn abort(&mut self) -> Result<()> {
        let state = Arc::clone(&self.state);
        blocking(self.target.clone(), move |_| state.lock().take().map(drop).ok_or_else(upload_ended)).await
    }
}

fn upload_ended() -> io::Error {
    io::Error::other("the upload was already completed or aborted")
}

/// Runs `work` off the async threads, and names `path` in its error.
async fn blocking<T: Send + 'static>(
    path: PathBuf,
    work: impl FnOnce(&std::path::Path) -> io::Result<T> + Send + 'static,
) -> Result<T> {
    let work = move || work(&path).map_err(|error| describe(&path, error));
    match tokio::runtime::Handle::try_current() {
        Ok(runtime) => runtime.spawn_blocking(work).await?,
        Err(_) => work(),
    }
}

fn describe(path: &std::path::Path, error: io::Error) -> Error {
    let (path, kind) = (path.display().to_string(), error.kind());
    let source = error.into();
    match kind {
        ErrorKind::NotFound => Error::NotFound { path, source },
        ErrorKind::AlreadyExists => Error::AlreadyExists { path, source },
        ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => Error::PermissionDenied { path, source },
        _ => Error::Generic { store: NAME, source: io::Error::new(kind, format!("{path}: {source}")).into() },
    }
}

/// Carries the tag that `LocalFileSystem` will report for the file.
fn put_result(file: Metadata) -> PutResult {
    #[cfg(unix)]
    let inode = std::os::unix::fs::MetadataExt::ino(&file);
    #[cfg(not(unix))]
    let inode = 0;
    let modified = file.modified().ok();
    let age = modified.and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    let micros = age.unwrap_or_default().as_micros();
    PutResult { e_tag: Some(format!("{inode:x}-{micros:x}-{:x}", file.len())), version: None }
}
