//! Lineage on an object store.

use std::sync::Arc;

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};

use crate::error::optional;
use crate::{Error, LineageStore, Result, RunId, RunRecord, document};

pub(crate) const FOLDER: &str = "lineage";
const CONCURRENT_READS: usize = 32;

/// Keeps each record as the object `lineage/<run>.<attempt>.json`.
#[derive(Debug)]
pub struct ObjectLineageStore {
    objects: Arc<dyn ObjectStore>,
}

impl ObjectLineageStore {
    /// Keeps records in `objects`.
    pub fn new(objects: Arc<dyn ObjectStore>) -> Self {
        Self { objects }
    }

    async fn read(&self, path: Path) -> Result<Option<RunRecord>> {
        let read = async { Ok(self.objects.get(&path).await?.bytes().await?) };
        let Some(bytes) = optional(read.await)? else { return Ok(None) };
        match document::decode(path.as_ref(), &bytes) {
            // One damaged record must not hide the history of every other run.
            Err(error @ Error::Damaged { .. }) => {
                tracing::warn!(%error, "passing over a lineage record");
                Ok(None)
            }
            decoded => decoded.map(Some),
        }
    }
}

fn is_record(path: &Path) -> bool {
    let parts = path.filename().and_then(|name| name.strip_suffix(".json")?.split_once('.'));
    parts.is_some_and(|(run, attempt)| run.parse::<RunId>().is_ok() && attempt.parse::<u64>().is_ok())
}

#[async_trait]
impl LineageStore for ObjectLineageStore {
    async fn record(&self, record: &RunRecord) -> Result<()> {
        let path = Path::from(FOLDER).join(format!("{}.{}.json", record.run_id, record.attempt));
        self.objects.put(&path, document::encode(record)?.into()).await?;
        Ok(())
    }

    async fn records(&self) -> Result<Vec<RunRecord>> {
        let listing = self.objects.list_with_delimiter(Some(&Path::from(FOLDER))).await?;
        let paths: Vec<Path> = listing.objects.into_iter().map(|object| object.location).filter(is_record).collect();
        let reads = stream::iter(paths).map(|path| self.read(path)).buffer_unordered(CONCURRENT_READS);
        Ok(reads.try_collect::<Vec<_>>().await?.into_iter().flatten().collect())
    }
}
