//! Lineage as OpenLineage events.

mod event;
mod sink;

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;

use self::sink::Sink;
use crate::backends::setting;
use crate::{LineageStore, Result, RunId, RunRecord, RunStatus};

/// Ended attempts are remembered for a while, since a call that fails is repeated.
const REMEMBERED_ATTEMPTS: usize = 1024;

/// Passes every call on to another [`LineageStore`], and reports each run as OpenLineage events.
///
/// Events leave from a thread of their own, so a target that fails or hangs never holds up a run.
#[derive(Debug)]
pub struct OpenLineage {
    inner: Arc<dyn LineageStore>,
    namespace: String,
    sink: Sink,
    reported: Mutex<BTreeMap<(RunId, u64), Progress>>,
}

/// What makes a record news. A heartbeat changes none of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Progress {
    status: RunStatus,
    last_checkpoint: Option<u64>,
    datasets: usize,
}

impl OpenLineage {
    /// `target` is a file, which gains one event a line, or the `http(s)://` URL of a server.
    ///
    /// Reads `OPENLINEAGE_NAMESPACE`, `OPENLINEAGE_ENDPOINT` and `OPENLINEAGE_API_KEY`.
    pub fn new(inner: Arc<dyn LineageStore>, target: &str) -> Result<Self> {
        let namespace = setting("OPENLINEAGE_NAMESPACE").unwrap_or_else(|| "default".to_owned());
        Ok(Self { inner, namespace, sink: Sink::start(target)?, reported: Mutex::default() })
    }

    fn report(&self, record: &RunRecord) {
        let progress = Progress {
            status: record.status,
            last_checkpoint: record.checkpoints.last().copied(),
            datasets: record.inputs.len() + record.outputs.len(),
        };
        let mut reported = self.reported.lock();
        if reported.len() > REMEMBERED_ATTEMPTS {
            reported.retain(|_, progress| progress.status == RunStatus::Running);
        }
        let before = reported.insert((record.run_id, record.attempt), progress);
        if before.is_none() {
            self.sink.send(event::start(&self.namespace, record));
        }
        if before.map_or(record.status != RunStatus::Running, |before| before != progress) {
            self.sink.send(event::update(&self.namespace, record));
        }
    }
}

#[async_trait]
impl LineageStore for OpenLineage {
    async fn record(&self, record: &RunRecord) -> Result<()> {
        self.report(record);
        self.inner.record(record).await
    }

    async fn records(&self) -> Result<Vec<RunRecord>> {
        self.inner.records().await
    }

    async fn flush(&self) {
        tokio::join!(self.sink.flush(), self.inner.flush());
    }
}
