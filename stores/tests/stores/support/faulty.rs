//! An object store that misbehaves once, at a call that the test picks.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use cairnflow_stores::{Retry, Store};
use futures::future::BoxFuture;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, GetResultPayload, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    ObjectStoreExt, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};
use parking_lot::Mutex;

pub(crate) enum Fault {
    /// The call fails, and has no effect.
    Fail,
    /// The call is refused for good.
    Refuse,
    /// A put takes effect, and then fails.
    LoseReply,
    /// A get returns other bytes.
    Garble,
    /// Something else happens just before the call takes effect.
    After(BoxFuture<'static, ()>),
}

/// The call, a part of its path, and what befalls it.
type Plan = (&'static str, String, Fault);

#[derive(Clone)]
pub(crate) struct Faulty {
    inner: Arc<dyn ObjectStore>,
    planned: Arc<Mutex<Vec<Plan>>>,
}

impl Faulty {
    /// A second view of `store`, and the handle that plans its faults.
    pub(crate) fn over(store: &Store) -> (Self, Store) {
        let faulty = Self { inner: store.objects().clone(), planned: Arc::default() };
        let retry = Retry { first_pause: Duration::from_millis(1), brief: super::DAY, ..Retry::default() };
        (faulty.clone(), Store::new(Arc::new(faulty)).with_retry(retry))
    }

    /// Plans `fault` for the next `put`, `get` or `delete` whose path contains `part`.
    pub(crate) fn plan(&self, call: &'static str, part: &str, fault: Fault) {
        self.planned.lock().push((call, part.to_owned(), fault));
    }

    pub(crate) fn assert_all_struck(&self) {
        assert_eq!(self.planned.lock().len(), 0, "a planned fault never struck");
    }

    async fn enter(&self, call: &str, path: &Path) -> Result<Option<Fault>> {
        let fault = {
            let mut planned = self.planned.lock();
            let at = planned.iter().position(|plan| plan.0 == call && path.as_ref().contains(&plan.1));
            at.map(|at| planned.remove(at).2)
        };
        match fault {
            Some(Fault::Fail) => Err(outage()),
            Some(Fault::Refuse) => Err(Error::PermissionDenied { path: path.to_string(), source: "planned".into() }),
            Some(Fault::After(event)) => {
                event.await;
                Ok(None)
            }
            other => Ok(other),
        }
    }
}

fn outage() -> Error {
    Error::Generic { store: "faulty", source: "a planned outage".into() }
}

impl fmt::Display for Faulty {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Faulty")
    }
}

impl fmt::Debug for Faulty {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[async_trait]
impl ObjectStore for Faulty {
    async fn put_opts(&self, path: &Path, data: PutPayload, options: PutOptions) -> Result<PutResult> {
        let fault = self.enter("put", path).await?;
        let result = self.inner.put_opts(path, data, options).await;
        if fault.is_some() { Err(outage()) } else { result }
    }

    async fn put_multipart_opts(&self, path: &Path, options: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        self.inner.put_multipart_opts(path, options).await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        let fault = self.enter("get", path).await?;
        let mut result = self.inner.get_opts(path, options).await?;
        if fault.is_some() {
            result.payload = GetResultPayload::Stream(stream::iter([Ok("garbled".into())]).boxed());
        }
        Ok(result)
    }

    fn delete_stream(&self, paths: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let store = self.clone();
        let delete = move |path: Path| {
            let store = store.clone();
            async move {
                store.enter("delete", &path).await?;
                store.inner.delete(&path).await.map(|()| path)
            }
        };
        paths.and_then(delete).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.inner.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.inner.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.inner.copy_opts(from, to, options).await
    }
}
