//! Object stores that keep a writer's files out of sight until it is known to have succeeded.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::execution::object_store::ObjectStoreRegistry;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, future};
use object_store::path::Path;
use object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore, PutMultipartOptions,
    PutOptions, PutPayload, PutResult, Result, UploadPart,
};
use parking_lot::Mutex;
use url::Url;

const CONCURRENT_FILES: usize = 16;
const UNPUBLISHED: PutResult = PutResult { e_tag: None, version: None };

#[derive(Clone, Debug, Default)]
pub(super) struct HeldFiles(Arc<Mutex<Vec<File>>>);

#[derive(Debug)]
enum File {
    /// A small one, which the writer had in memory anyway.
    Whole(Arc<dyn ObjectStore>, Path, PutPayload, PutOptions),
    Parts(Upload),
}

/// It is empty once the files are settled.
#[derive(Clone, Debug)]
struct Upload(Arc<Mutex<Option<Box<dyn MultipartUpload>>>>);

/// A registry, or one of its stores.
#[derive(Debug)]
struct Holding<T: ?Sized>(Arc<T>, HeldFiles);

impl HeldFiles {
    pub(super) fn registry(&self, stores: Arc<dyn ObjectStoreRegistry>) -> Arc<dyn ObjectStoreRegistry> {
        Arc::new(Holding(stores, self.clone()))
    }

    /// Publishes the files if the writer has succeeded, and otherwise removes their parts.
    pub(super) async fn settle<T>(self, written: datafusion::common::Result<T>) -> datafusion::common::Result<T> {
        let (files, is_wanted) = (std::mem::take(&mut *self.0.lock()), written.is_ok());
        let settling: Vec<_> = files.into_iter().map(|file| file.settle(is_wanted)).collect();
        let outcomes: Vec<_> = stream::iter(settling).buffer_unordered(CONCURRENT_FILES).collect().await;
        written.and_then(|written| Ok(outcomes.into_iter().collect::<Result<()>>().map(|()| written)?))
    }
}

impl File {
    async fn settle(self, is_wanted: bool) -> Result<()> {
        match self {
            Self::Whole(store, path, data, options) if is_wanted => {
                store.put_opts(&path, data, options).await.map(drop)
            }
            Self::Whole(..) => Ok(()),
            Self::Parts(upload) => {
                let Some(mut upload) = upload.0.lock().take() else { return Ok(()) };
                if is_wanted { upload.complete().await.map(drop) } else { upload.abort().await }
            }
        }
    }
}

#[async_trait]
impl MultipartUpload for Upload {
    fn put_part(&mut self, data: PutPayload) -> UploadPart {
        self.0.lock().as_mut().map_or_else(|| future::ok(()).boxed(), |upload| upload.put_part(data))
    }

    async fn complete(&mut self) -> Result<PutResult> {
        Ok(UNPUBLISHED)
    }

    async fn abort(&mut self) -> Result<()> {
        File::Parts(self.clone()).settle(false).await
    }
}

impl ObjectStoreRegistry for Holding<dyn ObjectStoreRegistry> {
    fn register_store(&self, url: &Url, store: Arc<dyn ObjectStore>) -> Option<Arc<dyn ObjectStore>> {
        self.0.register_store(url, store)
    }

    fn get_store(&self, url: &Url) -> datafusion::common::Result<Arc<dyn ObjectStore>> {
        Ok(Arc::new(Holding(self.0.get_store(url)?, self.1.clone())))
    }
}

#[async_trait]
impl ObjectStore for Holding<dyn ObjectStore> {
    async fn put_opts(&self, path: &Path, data: PutPayload, options: PutOptions) -> Result<PutResult> {
        self.1.0.lock().push(File::Whole(self.0.clone(), path.clone(), data, options));
        Ok(UNPUBLISHED)
    }

    async fn put_multipart_opts(&self, path: &Path, options: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        let upload = Upload(Arc::new(Mutex::new(Some(self.0.put_multipart_opts(path, options).await?))));
        self.1.0.lock().push(File::Parts(upload.clone()));
        Ok(Box::new(upload))
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        self.0.get_opts(path, options).await
    }

    fn delete_stream(&self, paths: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        self.0.delete_stream(paths)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.0.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.0.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.0.copy_opts(from, to, options).await
    }
}

impl fmt::Display for Holding<dyn ObjectStore> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}
