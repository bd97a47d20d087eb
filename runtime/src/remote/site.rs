//! What one process has of a statement that runs on a cluster.

use std::any::Any;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use cairnflow_stores::{FileRef, Scratch};
use datafusion::arrow::array::RecordBatch;
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::runtime_env::RuntimeEnv;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use crate::memory::{batch_bytes, without_unused_text};
use crate::{Environment, Shelf, external, ipc};

const FILES_IN_FLIGHT: usize = 4;

/// A statement's scratch files, and this process's threads, memory and cache for it. Cheap to clone.
#[derive(Clone, Debug)]
pub struct Site(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    scratch: Scratch,
    environment: Arc<Environment>,
    runtime: Arc<RuntimeEnv>,
    shelf: Shelf,
    cache: Mutex<HashMap<String, Arc<dyn Any + Send + Sync>>>,
    bytes_read: AtomicU64,
    bytes_written: AtomicU64,
}

impl Site {
    pub(super) fn new(scratch: Scratch, environment: Arc<Environment>, runtime: Arc<RuntimeEnv>, shelf: Shelf) -> Self {
        let (cache, bytes_read, bytes_written) = Default::default();
        Self(Arc::new(Shared { scratch, environment, runtime, shelf, cache, bytes_read, bytes_written }))
    }

    /// The statement's folder in the store.
    pub fn scratch(&self) -> &Scratch {
        &self.0.scratch
    }

    /// The store and the compute threads.
    pub fn environment(&self) -> &Arc<Environment> {
        &self.0.environment
    }

    /// The memory pool and the object stores.
    pub fn runtime(&self) -> &Arc<RuntimeEnv> {
        &self.0.runtime
    }

    /// Memory that is charged to the pool, and spills past it.
    pub fn shelf(&self) -> &Shelf {
        &self.0.shelf
    }

    /// What an earlier task of the statement [remembered](Self::remember) here.
    pub fn recall<T: Any + Clone>(&self, key: &str) -> Option<T> {
        self.0.cache.lock().get(key)?.downcast_ref().cloned()
    }

    /// Keeps a value until the statement ends. Its bulk must be on the shelf, or charged to it.
    pub fn remember<T: Any + Send + Sync>(&self, key: &str, value: T) {
        self.0.cache.lock().insert(key.to_owned(), Arc::new(value));
    }

    /// Writes a scratch file.
    pub async fn write_bytes(&self, bytes: Bytes) -> Result<FileRef> {
        self.0.bytes_written.fetch_add(bytes.len() as u64, Relaxed);
        self.0.scratch.write(bytes).await.map_err(external)
    }

    /// Writes a scratch file of the batches, at least one, that `make` gives on a compute thread.
    pub async fn write(&self, make: impl FnOnce() -> Result<Vec<RecordBatch>> + Send + 'static) -> Result<FileRef> {
        let encode = move || {
            let batches = make()?.into_iter().map(without_unused_text).collect::<Result<Vec<_>>>()?;
            let schema = batches.first().ok_or_else(|| internal_datafusion_err!("a file needs a batch"))?.schema();
            let bytes = batches.iter().map(batch_bytes).sum::<usize>() + 1024 * batches.len();
            ipc::encode(&schema, batches.into_iter().map(Ok), bytes)
        };
        self.write_bytes(self.0.environment.compute(encode).await?).await
    }

    /// [Writes](Self::write) a file for each of `sources`, a few at a time.
    pub async fn write_each<S: Send + 'static>(
        &self,
        sources: Vec<S>,
        make: impl Fn(S) -> Result<Vec<RecordBatch>> + Send + Sync + 'static,
    ) -> Result<Vec<FileRef>> {
        let (site, make) = (self.clone(), Arc::new(make));
        let write = move |source| {
            let (site, make) = (site.clone(), make.clone());
            async move { site.write(move || make(source)).await }
        };
        stream::iter(sources).map(write).buffered(FILES_IN_FLIGHT).boxed().try_collect().await
    }

    /// The batches of a scratch file.
    pub async fn read(&self, file: &FileRef) -> Result<Vec<RecordBatch>> {
        self.0.bytes_read.fetch_add(file.size, Relaxed);
        Ok(ipc::decode(self.0.scratch.read(file).await.map_err(external)?)?.1)
    }

    /// The batches of some scratch files, in order.
    pub fn read_each(&self, files: Vec<FileRef>) -> BoxStream<'static, Result<RecordBatch>> {
        let site = self.clone();
        let read = move |file: FileRef| {
            let site = site.clone();
            async move { site.read(&file).await }
        };
        let files = stream::iter(files).map(read).buffered(FILES_IN_FLIGHT);
        files.map_ok(|batches| stream::iter(batches).map(Ok)).try_flatten().boxed()
    }

    /// The bytes that this process has read and written since it was last asked.
    pub fn take_traffic(&self) -> (u64, u64) {
        (self.0.bytes_read.swap(0, Relaxed), self.0.bytes_written.swap(0, Relaxed))
    }

    pub(super) fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}
