//! A run's dealings with the store: checkpoints, heartbeats and lineage.
//!
//! All of it happens beside the loop. A store that fails costs a notice, never the work in memory.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use cairnflow_stores::{
    Dataset, Error, HEARTBEAT_INTERVAL, RunId, RunRecord, RunSpec, RunStatus, RunWriter, Store, UnfinishedRun, redact,
};
use chrono::Utc;
use datafusion::common::{DataFusionError, Result};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::{LoopMetrics, tables};
use crate::{Environment, NamedRows, Observer, external};

/// An abandoned run can be resumed for this long, and is then removed by the next run to end.
const ABANDONED_RUNS_LAST: Duration = Duration::from_secs(7 * 24 * 3600);
/// Lineage is rewritten no more often than this.
const SHORTEST_RECORD_GAP: Duration = Duration::from_secs(1);
/// How long a run that is stopping lets a checkpoint under way go on.
const LAST_CHECKPOINT_WAIT: Duration = Duration::from_secs(1);

pub(crate) struct Journal {
    store: Store,
    observer: Arc<dyn Observer>,
    spec: RunSpec,
    record: Mutex<RunRecord>,
    iterations: AtomicU64,
    /// A new run claims nothing until its first checkpoint, so a short one leaves only lineage.
    writer: Mutex<Option<Arc<RunWriter>>>,
    tasks: TaskTracker,
    record_changed: Notify,
    closing: CancellationToken,
    abandon_checkpoint: CancellationToken,
    has_warned: AtomicBool,
    expire_at_close: AtomicBool,
}

impl Journal {
    /// Begins a new run, or an attempt that has claimed an old one and may resume from an iteration.
    pub(super) fn open(
        spec: RunSpec,
        claimed: Option<(RunWriter, Option<u64>)>,
        environment: &Environment,
    ) -> Arc<Self> {
        let mut record = first_record(&spec);
        if let Some((writer, resumed_from)) = &claimed {
            (record.run_id, record.attempt, record.resumed_from) = (writer.run(), writer.epoch(), *resumed_from);
        }
        let journal = Arc::new(Self {
            store: environment.store().clone(),
            observer: environment.observer().clone(),
            iterations: record.resumed_from.unwrap_or(0).into(),
            record: Mutex::new(record),
            writer: Mutex::new(claimed.map(|(writer, _)| Arc::new(writer))),
            tasks: TaskTracker::new(),
            record_changed: Notify::new(),
            closing: CancellationToken::new(),
            abandon_checkpoint: CancellationToken::new(),
            has_warned: false.into(),
            expire_at_close: false.into(),
            spec,
        });
        journal.spawn(journal.clone().show_life());
        journal
    }

    pub(crate) fn run_id(&self) -> RunId {
        self.record.lock().run_id
    }

    pub(super) fn has_expired(run: &UnfinishedRun) -> bool {
        run.active_at + ABANDONED_RUNS_LAST < Utc::now()
    }

    pub(super) fn expire_old_runs_at_close(&self) {
        self.expire_at_close.store(true, Relaxed);
    }

    pub(super) fn advance(&self, iterations: u64) {
        self.iterations.store(iterations, Relaxed);
    }

    pub(super) fn has_inputs(&self) -> bool {
        self.writer().is_some_and(|writer| writer.has_inputs())
    }

    /// Spawns a task that `close` waits for.
    pub(super) fn spawn<T: Send + 'static>(&self, task: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
        self.tasks.spawn(task)
    }

    /// Writes a checkpoint, and returns how long one takes, leaving out the inputs, which are written once.
    pub(super) async fn checkpoint(
        &self,
        iteration: u64,
        states: Vec<NamedRows>,
        inputs: Option<Vec<NamedRows>>,
        metrics: &LoopMetrics,
    ) -> Duration {
        let (started, mut input_time) = (Instant::now(), Duration::ZERO);
        let written = async {
            let writer = self.claim().await.map_err(external)?;
            let states = tables::write(states, &writer, &self.abandon_checkpoint).await?;
            let mut stored_inputs = None;
            if let Some(inputs) = inputs {
                let started = Instant::now();
                stored_inputs = Some(tables::write(inputs, &writer, &self.abandon_checkpoint).await?);
                input_time = started.elapsed();
            }
            metrics.checkpoint_bytes.add(tables::size(&states) + stored_inputs.as_deref().map_or(0, tables::size));
            writer.commit(iteration, states, stored_inputs).await.map_err(external)
        };
        match written.await {
            Ok(()) => {
                metrics.checkpoints.add(1);
                self.record.lock().checkpoints.push(iteration);
                self.record_changed.notify_one();
            }
            Err(_) if self.abandon_checkpoint.is_cancelled() => {}
            Err(DataFusionError::External(error)) if matches!(error.downcast_ref(), Some(Error::Fenced(_))) => {
                self.carry_on_as_a_new_run().await;
            }
            Err(error) => self.warn("a checkpoint was not written, and the run goes on", &error),
        }
        metrics.checkpoint_time.add_elapsed(started);
        started.elapsed().saturating_sub(input_time)
    }

    /// Records how the run ended, and removes its checkpoints if it finished.
    pub(super) async fn close(&self, status: RunStatus, outcome: &Result<Vec<Dataset>>) {
        self.closing.cancel();
        self.tasks.close();
        if status != RunStatus::Finished {
            timeout(LAST_CHECKPOINT_WAIT, self.tasks.wait()).await.ok();
        }
        self.abandon_checkpoint.cancel();
        self.tasks.wait().await;

        {
            let mut record = self.record.lock();
            record.status = status;
            match outcome {
                Ok(outputs) => record.outputs.clone_from(outputs),
                Err(error) => record.error = Some(redact(&error.strip_backtrace())),
            }
        }
        let tidy = async {
            if let Some(writer) = self.writer().filter(|_| status == RunStatus::Finished) {
                writer.finish().await?;
            }
            if self.expire_at_close.load(Relaxed) {
                self.store.checkpoints().expire(ABANDONED_RUNS_LAST).await?;
            }
            Ok(())
        };
        match tokio::join!(self.save_record(), tidy).1 {
            Ok(()) | Err(Error::Fenced(_)) => {}
            Err(error) => self.warn("old checkpoints stay until the next VACUUM", &error),
        }
    }

    /// Stops the background tasks of a run that will never be closed, as after a panic.
    pub(super) fn abandon(&self) {
        self.closing.cancel();
        self.abandon_checkpoint.cancel();
    }

    fn writer(&self) -> Option<Arc<RunWriter>> {
        self.writer.lock().clone()
    }

    async fn claim(&self) -> Result<Arc<RunWriter>, Error> {
        if let Some(writer) = self.writer() {
            return Ok(writer);
        }
        let writer = Arc::new(self.store.checkpoints().claim(self.run_id(), &self.spec).await?);
        Ok(self.writer.lock().insert(writer).clone())
    }

    /// The states in memory are still right, so two callers of one statement both get their answer.
    async fn carry_on_as_a_new_run(&self) {
        *self.writer.lock() = None;
        let mut old = std::mem::replace(&mut *self.record.lock(), first_record(&self.spec));
        let (job, new) = (&self.spec.job, self.run_id());
        self.observer
            .notice(&format!("{job}: another process took over run {}, so this one goes on as {new}", old.run_id));
        (old.status, old.updated_at) = (RunStatus::Cancelled, Utc::now());
        old.iterations = self.iterations.load(Relaxed);
        self.record_changed.notify_one();
        self.save(&old).await;
    }

    async fn show_life(self: Arc<Self>) {
        let mut last_beat = Instant::now();
        loop {
            self.save_record().await;
            if let Some(writer) = self.writer().filter(|_| last_beat.elapsed() >= HEARTBEAT_INTERVAL) {
                // Whatever is wrong, the next checkpoint meets it too, and deals with it.
                writer.heartbeat().await.unwrap_or_else(|error| tracing::debug!(%error, "no heartbeat"));
                last_beat = Instant::now();
            }
            let pause = async {
                sleep(SHORTEST_RECORD_GAP).await;
                timeout(HEARTBEAT_INTERVAL - SHORTEST_RECORD_GAP, self.record_changed.notified()).await
            };
            if self.closing.run_until_cancelled(pause).await.is_none() {
                return;
            }
        }
    }

    async fn save_record(&self) {
        let record = self.record.lock().clone();
        self.save(&RunRecord { iterations: self.iterations.load(Relaxed), updated_at: Utc::now(), ..record }).await;
    }

    async fn save(&self, record: &RunRecord) {
        if let Err(error) = self.store.record_run(record).await {
            self.warn("lineage was not recorded", &error);
        }
    }

    /// An outage makes many calls fail, and the user needs to hear of it once.
    fn warn(&self, consequence: &str, error: &dyn fmt::Display) {
        tracing::warn!(%error, "{consequence}");
        if !self.has_warned.swap(true, Relaxed) {
            self.observer.notice(&format!("{}: {consequence}: {error}", self.spec.job));
        }
    }
}

fn first_record(spec: &RunSpec) -> RunRecord {
    RunRecord { statement: spec.statement.clone(), inputs: spec.sources.clone(), ..RunRecord::start(&spec.job) }
}

impl fmt::Debug for Journal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Journal").field(&self.run_id()).finish()
    }
}
