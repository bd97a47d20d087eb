//! HDFS as an [`ObjectStore`], over its REST interface.

mod client;
mod config;
mod failure;
mod list;
mod read;
mod upload;
mod write;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{
    CopyMode, CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore, ObjectStoreExt,
    PutMultipartOptions, PutOptions, PutPayload, PutResult, RenameOptions, RenameTargetMode, Result,
};
use reqwest::Method;

use self::client::{Client, NameNode, Status};
pub(super) use self::config::Config;
use super::{may_replace, refuse_attributes, staging};
use crate::store::age;

const CONCURRENT_DELETES: usize = 8;

/// A whole HDFS namespace.
#[derive(Clone)]
pub(super) struct WebHdfs {
    client: Arc<Client>,
    /// A delete also removes the folders below this one that it empties.
    prune_below: Option<Path>,
}

impl WebHdfs {
    pub(super) fn new(config: Config, prune_below: Option<Path>) -> crate::Result<Self> {
        let client = Client::new(config).map_err(|why| crate::Error::Invalid(format!("cannot use WebHDFS: {why}")))?;
        Ok(Self { client, prune_below })
    }

    /// Removes the half-written files that killed processes left under `folder`, and counts them.
    pub(super) async fn remove_stale_staging(&self, folder: Path, older_than: Duration) -> Result<u64> {
        let mut files = list::walk(self.client.clone(), folder);
        let mut removed = 0;
        while let Some(file) = files.try_next().await? {
            if !staging::is_published(&file) && age(file.last_modified) >= older_than {
                self.delete(&file.location).await?;
                removed += 1;
            }
        }
        Ok(removed)
    }

    async fn file(&self, path: &Path) -> Result<Status> {
        self.client.retry(|node| async move { node.file(path).await }).await.map_err(|failure| failure.at(path))
    }

    async fn remove(self, path: Path) -> Result<Path> {
        let file = &path;
        self.client.retry(|node| async move { node.delete(file).await }).await.map_err(|failure| failure.at(file))?;
        // HDFS refuses to delete a folder that has a file, and makes a new file's folders along with it.
        for folder in std::iter::successors(path.parent(), Path::parent) {
            let below_root =
                self.prune_below.as_ref().is_some_and(|root| folder != *root && folder.prefix_matches(root));
            if !below_root || self.client.active().delete(&folder).await.is_err() {
                break;
            }
        }
        Ok(path)
    }
}

impl fmt::Display for WebHdfs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "WebHDFS({})", self.client.config.namenodes[0])
    }
}

impl fmt::Debug for WebHdfs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[async_trait]
impl ObjectStore for WebHdfs {
    async fn put_opts(&self, path: &Path, data: PutPayload, opts: PutOptions) -> Result<PutResult> {
        let (replace, length) = (may_replace(&opts, self)?, data.content_length() as u64);
        write::put(&self.client, path, replace, length, || write::contents(data.clone())).await.map_err(|f| f.at(path))
    }

    async fn put_multipart_opts(&self, path: &Path, opts: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        refuse_attributes(&opts.attributes, self)?;
        Ok(Box::new(upload::Upload::start(&self.client, path).await.map_err(|failure| failure.at(path))?))
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        read::get(&self.client, path, options).await
    }

    fn delete_stream(&self, paths: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let store = self.clone();
        let remove = move |path: Result<Path>| {
            let store = store.clone();
            async move { store.remove(path?).await }
        };
        paths.map(remove).buffered(CONCURRENT_DELETES).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        staging::hide(list::walk(self.client.clone(), prefix.cloned().unwrap_or_default()))
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        let mut listing = list::children(&self.client, prefix.cloned().unwrap_or_default()).await?;
        listing.objects.retain(staging::is_published);
        Ok(listing)
    }

    /// HDFS cannot copy, so the bytes pass through this process.
    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        let source = self.file(from).await?;
        let contents = || read::read(&self.client, from, source.clone(), 0..source.length);
        let copied = write::put(&self.client, to, options.mode == CopyMode::Overwrite, source.length, contents);
        copied.await.map(drop).map_err(|failure| failure.at(to))
    }

    async fn rename_opts(&self, from: &Path, to: &Path, options: RenameOptions) -> Result<()> {
        let source = self.file(from).await?;
        let folder = &to.parent().unwrap_or_default();
        let make_folder = |node: NameNode| async move { node.call(Method::PUT, folder, "MKDIRS", &[]).await };
        self.client.retry(make_folder).await.map_err(|failure| failure.at(folder))?;
        let replace = options.target_mode == RenameTargetMode::Overwrite;
        write::rename(&self.client, from, &source, to, replace).await.map_err(|failure| failure.at(to))
    }
}
