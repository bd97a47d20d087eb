//! Checkpoints on an object store.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, PutMode};

use crate::error::optional;
use crate::{CheckpointStore, Entry, Result, RunId};

pub(crate) const FOLDER: &str = "checkpoints";

/// Keeps each entry as the object `checkpoints/<run>/<name>`.
#[derive(Debug)]
pub struct ObjectCheckpointStore {
    objects: Arc<dyn ObjectStore>,
}

impl ObjectCheckpointStore {
    /// `objects` must support create-if-absent.
    pub fn new(objects: Arc<dyn ObjectStore>) -> Self {
        Self { objects }
    }
}

fn folder(run: RunId) -> Path {
    Path::from(FOLDER).join(run.to_string())
}

#[async_trait]
impl CheckpointStore for ObjectCheckpointStore {
    async fn create(&self, run: RunId, name: &str, bytes: Bytes) -> Result<()> {
        self.objects.put_opts(&folder(run).join(name), bytes.into(), PutMode::Create.into()).await?;
        Ok(())
    }

    async fn read(&self, run: RunId, name: &str) -> Result<Bytes> {
        Ok(self.objects.get(&folder(run).join(name)).await?.bytes().await?)
    }

    async fn delete(&self, run: RunId, name: &str) -> Result<()> {
        optional(self.objects.delete(&folder(run).join(name)).await.map_err(Into::into)).map(drop)
    }

    async fn entries(&self, run: RunId) -> Result<Vec<Entry>> {
        let listing = self.objects.list_with_delimiter(Some(&folder(run))).await?;
        let entries = listing.objects.iter().filter_map(|object| {
            Some(Entry { name: object.location.filename()?.to_owned(), created_at: object.last_modified })
        });
        Ok(entries.collect())
    }

    async fn runs(&self) -> Result<Vec<RunId>> {
        let listing = self.objects.list_with_delimiter(Some(&Path::from(FOLDER))).await?;
        Ok(listing.common_prefixes.iter().filter_map(|folder| folder.filename()?.parse().ok()).collect())
    }
}
