//! The three stores as one value.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};
use object_store::ObjectStore;
use object_store::memory::InMemory;

use crate::{
    CheckpointStore, Checkpoints, LineageStore, Location, Models, ObjectCheckpointStore, ObjectLineageStore, Result,
    Retry, RunId, RunRecord, Scratch, checkpoint, lineage, models, scratch,
};

/// How often a live run shows that it is alive.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(10);

/// Silence for this long means that the writer is gone.
pub(crate) const LIVENESS: Duration = Duration::from_secs(6 * HEARTBEAT_INTERVAL.as_secs());

pub(crate) fn age(time: DateTime<Utc>) -> Duration {
    (Utc::now() - time).to_std().unwrap_or_default()
}

/// Models, checkpoints and lineage. Cheap to clone.
#[derive(Clone)]
pub struct Store {
    location: Option<Arc<Location>>,
    objects: Arc<dyn ObjectStore>,
    checkpoints: Arc<dyn CheckpointStore>,
    lineage: Arc<dyn LineageStore>,
    retry: Retry,
}

/// What [`Store::vacuum`] removed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Vacuumed {
    /// Abandoned runs.
    pub runs: u64,
    /// Files: of those runs, of replaced or unfinished models, and those that a crash left half written.
    pub files: u64,
}

impl Store {
    /// Opens a path or URL. Nothing is created until the first write.
    pub fn open(location: &str) -> Result<Self> {
        let location = Location::parse(location)?;
        let store = Self::new(location.open()?);
        Ok(Self { location: Some(Arc::new(location)), ..store })
    }

    /// A store that ends with the process.
    pub fn in_memory() -> Self {
        Self::new(Arc::new(InMemory::new()))
    }

    /// Keeps everything in `objects`, which must support create-if-absent.
    pub fn new(objects: Arc<dyn ObjectStore>) -> Self {
        Self {
            location: None,
            checkpoints: Arc::new(ObjectCheckpointStore::new(objects.clone())),
            lineage: Arc::new(ObjectLineageStore::new(objects.clone())),
            objects,
            retry: Retry::default(),
        }
    }

    /// Keeps checkpoints somewhere else.
    pub fn with_checkpoint_store(self, checkpoints: Arc<dyn CheckpointStore>) -> Self {
        Self { checkpoints, ..self }
    }

    /// Keeps lineage somewhere else.
    pub fn with_lineage_store(self, lineage: Arc<dyn LineageStore>) -> Self {
        Self { lineage, ..self }
    }

    /// Changes how long failing calls are repeated.
    pub fn with_retry(self, retry: Retry) -> Self {
        Self { retry, ..self }
    }

    /// Where the store is, if it was opened from a path or URL.
    pub fn location(&self) -> Option<&Location> {
        self.location.as_deref()
    }

    /// The object store that holds the models.
    pub fn objects(&self) -> &Arc<dyn ObjectStore> {
        &self.objects
    }

    /// The catalog of models.
    pub fn models(&self) -> Models {
        Models::new(self.objects.clone(), self.retry)
    }

    /// The checkpoints of unfinished runs.
    pub fn checkpoints(&self) -> Checkpoints {
        Checkpoints::new(self.checkpoints.clone(), self.retry)
    }

    /// A folder for the files that the processes of a cluster pass to each other.
    pub fn scratch(&self, id: RunId) -> Scratch {
        Scratch::new(id, self.objects.clone(), self.location(), self.retry)
    }

    /// Removes the scratch folders that have been idle for `retain`, and counts their files.
    pub async fn expire_scratch(&self, retain: Duration) -> Result<u64> {
        self.retry.run(|| scratch::expire(&*self.objects, retain.max(LIVENESS))).await
    }

    /// The lineage back end.
    pub fn lineage_store(&self) -> &Arc<dyn LineageStore> {
        &self.lineage
    }

    /// Saves the latest account of an attempt at a run.
    pub async fn record_run(&self, record: &RunRecord) -> Result<()> {
        self.retry.run(|| self.lineage.record(record)).await
    }

    /// Every attempt at every run, oldest first.
    pub async fn run_records(&self) -> Result<Vec<RunRecord>> {
        let mut records = self.retry.run(|| self.lineage.records()).await?;
        records.sort_by_key(|record| (record.started_at, record.attempt));
        Ok(records)
    }

    /// Removes abandoned runs and orphaned files that have been idle for `retain`.
    /// Whatever showed life within the last minute stays, however short `retain` is.
    pub async fn vacuum(&self, retain: Duration) -> Result<Vacuumed> {
        let retain = retain.max(LIVENESS);
        let mut removed = self.checkpoints().expire(retain).await?;
        removed.files += self.models().vacuum(retain).await?;
        removed.files += self.expire_scratch(retain).await?;
        if let Some(location) = self.location() {
            // Only our own folders, since the root may hold others that are vast or closed to us.
            for folder in [checkpoint::FOLDER, lineage::FOLDER, models::FOLDER] {
                removed.files += location.remove_stale_staging(folder, retain).await?;
            }
        }
        Ok(removed)
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Store").field("location", &self.location).finish_non_exhaustive()
    }
}
