//! Files that the processes of a cluster pass to each other while a statement runs.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};

use crate::error::optional;
use crate::store::age;
use crate::{Error, FileRef, Location, Result, Retry, RunId};

const FOLDER: &str = "scratch";
/// Rewritten while the statement runs. Whoever can read it sees the same store as the driver.
const MARKER: &str = "alive";
/// A failed call ends a statement, so it is repeated this many times as long as one that loses no work.
const PATIENCE: u32 = 10;

/// One statement's folder of files. Cheap to clone.
///
/// Every write makes a new name, so two attempts at a task never touch each other's files, and only
/// the references that the driver holds decide which count.
#[derive(Clone, Debug)]
pub struct Scratch {
    id: RunId,
    objects: Arc<dyn ObjectStore>,
    /// Nothing here is needed after a crash, so on local disk it is written without syncing.
    writer: Arc<dyn ObjectStore>,
    retry: Retry,
}

impl Scratch {
    pub(crate) fn new(id: RunId, objects: Arc<dyn ObjectStore>, location: Option<&Location>, retry: Retry) -> Self {
        let root = location.and_then(Location::local_path).and_then(|root| Path::from_absolute_path(root).ok());
        let writer = root.map_or(objects.clone(), |root| Arc::new(PrefixStore::new(LocalFileSystem::new(), root)));
        Self { id, objects, writer, retry: Retry { brief: retry.brief * PATIENCE, ..retry } }
    }

    /// Its name within the store.
    pub fn id(&self) -> RunId {
        self.id
    }

    /// Creates the folder, or shows that it is still in use.
    pub async fn show_life(&self) -> Result<()> {
        self.put(MARKER, Bytes::from_static(b"in use")).await
    }

    /// Whether the folder is there, as this process sees the store.
    pub async fn exists(&self) -> Result<bool> {
        let marker = self.path(MARKER);
        let briefly = Retry { brief: self.retry.brief / PATIENCE, ..self.retry };
        Ok(optional(briefly.run(|| async { Ok(self.objects.head(&marker).await?) }).await)?.is_some())
    }

    /// Adds a file.
    pub async fn write(&self, bytes: Bytes) -> Result<FileRef> {
        let file = FileRef::describe(RunId::generate().to_string(), &bytes).await?;
        self.put(&file.name, bytes).await.map(|()| file)
    }

    /// A file's bytes, checked against its checksum.
    pub async fn read(&self, file: &FileRef) -> Result<Bytes> {
        let path = self.path(&file.name);
        file.verify(self.retry.run(|| async { Ok(self.objects.get(&path).await?.bytes().await?) }).await).await
    }

    /// Removes files that are no longer needed. Any that stay go with the folder.
    pub async fn discard(&self, files: impl IntoIterator<Item = FileRef>) {
        let paths = files.into_iter().map(|file| self.path(&file.name)).collect();
        delete(&*self.writer, paths).await.unwrap_or_else(|error| tracing::debug!(%error, "scratch files stay"));
    }

    /// Removes the folder.
    pub async fn remove(&self) -> Result<()> {
        let folder = Path::from(FOLDER).join(self.id.to_string());
        let paths = self.objects.list(Some(&folder)).map_ok(|file| file.location).try_collect().await?;
        delete(&*self.objects, paths).await
    }

    pub(crate) fn path(&self, name: &str) -> Path {
        Path::from(FOLDER).join(self.id.to_string()).join(name)
    }

    async fn put(&self, name: &str, bytes: Bytes) -> Result<()> {
        let path = self.path(name);
        self.retry.run(|| async { Ok(self.writer.put(&path, bytes.clone().into()).await.map(drop)?) }).await
    }
}

/// Removes the folders in which nothing has been written for `retain`, and counts their files.
pub(crate) async fn expire(objects: &dyn ObjectStore, retain: Duration) -> Result<u64> {
    let mut removed = 0;
    for folder in objects.list_with_delimiter(Some(&Path::from(FOLDER))).await?.common_prefixes {
        // The store's root may be shared, so a folder that is not named like ours is left alone.
        if folder.filename().is_none_or(|name| name.parse::<RunId>().is_err()) {
            continue;
        }
        let files: Vec<ObjectMeta> = objects.list(Some(&folder)).try_collect().await?;
        if files.iter().all(|file| age(file.last_modified) > retain) {
            removed += files.len() as u64;
            delete(objects, files.into_iter().map(|file| file.location).collect()).await?;
        }
    }
    Ok(removed)
}

async fn delete(objects: &dyn ObjectStore, paths: Vec<Path>) -> Result<()> {
    let mut outcomes = objects.delete_stream(stream::iter(paths).map(Ok).boxed());
    while let Some(outcome) = outcomes.next().await {
        optional(outcome.map_err(Error::from))?;
    }
    Ok(())
}
