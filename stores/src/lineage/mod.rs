//! Lineage: what each run read, how it got on, and what it produced.

mod objects;
mod openlineage;
mod record;

use std::fmt::Debug;

use async_trait::async_trait;

pub(crate) use objects::FOLDER;
pub use objects::ObjectLineageStore;
pub use openlineage::OpenLineage;
pub use record::{Dataset, RunRecord, RunStatus};

use crate::Result;

/// Holds the latest record of each attempt at each run.
///
/// Report a failure that may pass as [`Error::Backend`](crate::Error::Backend), and the call is repeated.
#[async_trait]
pub trait LineageStore: Debug + Send + Sync {
    /// Saves `record` in place of any earlier one with the same `run_id` and `attempt`.
    /// It is called when an attempt starts and ends, after checkpoints, and with each heartbeat.
    async fn record(&self, record: &RunRecord) -> Result<()>;

    /// Every record, in any order.
    async fn records(&self) -> Result<Vec<RunRecord>>;

    /// Gives anything still queued a bounded time to leave. Call it before the process ends.
    async fn flush(&self) {}
}
