//! An executor's side: answering requests, and keeping what statements cache.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use cairnflow_stores::{RunId, Store};
use datafusion::arrow::array::RecordBatch;
use datafusion::common::{DataFusionError, Result, exec_datafusion_err, exec_err};
use datafusion::execution::SendableRecordBatchStream;
use datafusion::execution::runtime_env::RuntimeEnv;
use futures::FutureExt;
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use parking_lot::Mutex;
use serde_json::Value;

use super::table::Partition;
use super::{Address, InputTask, Request, Site, Task, VERSION, decode, encode};
use crate::input::read_partition;
use crate::{Environment, Shelf, external};

const SWEEP_INTERVAL: Duration = Duration::from_secs(2);
/// A killed driver leaves its folder behind, so a cache that no task has used for this long is dropped too.
const IDLE_CACHES_LAST: Duration = Duration::from_secs(600);

type Answer = BoxFuture<'static, Result<Vec<u8>>>;
type RunOnInput = fn(Value, Site, SendableRecordBatchStream) -> Answer;

/// The kinds of task that an executor can run.
#[derive(Debug, Default)]
pub struct Tasks {
    plain: HashMap<&'static str, fn(Value, Site) -> Answer>,
    on_input: HashMap<&'static str, RunOnInput>,
}

impl Tasks {
    /// Adds a kind of task.
    pub fn with<T: Task>(mut self) -> Self {
        self.plain.insert(T::KIND, |task, site| {
            async { encode(&serde_json::from_value::<T>(task).map_err(external)?.run(site).await?) }.boxed()
        });
        self
    }

    /// Adds a kind of task on a loop's input.
    pub fn with_input<T: InputTask>(mut self) -> Self {
        self.on_input.insert(T::KIND, |task, site, rows| {
            async {
                let (rows, digest) = read_partition(rows, Ok, site.shelf().clone()).await?;
                encode(&(serde_json::from_value::<T>(task).map_err(external)?.run(site, rows).await?, digest))
            }
            .boxed()
        });
        self
    }
}

/// Runs the tasks of any number of drivers, within one memory pool.
pub struct Executor {
    tasks: Tasks,
    threads: usize,
    runtime: Arc<RuntimeEnv>,
    /// One for all statements, so that any task can make room by moving another's cache to disk.
    shelf: Shelf,
    /// Each with the time at which it was last in use.
    sites: Mutex<HashMap<RunId, (Site, Instant)>>,
    /// A task uses every thread, so a second at the same time would only take memory.
    turn: tokio::sync::Mutex<()>,
}

impl Executor {
    /// Computes on `threads` threads. Call it inside a tokio runtime.
    pub fn start(tasks: Tasks, threads: usize, runtime: Arc<RuntimeEnv>) -> Arc<Self> {
        let (shelf, sites, turn) = (Shelf::new("tasks", &runtime), Mutex::default(), Default::default());
        let executor = Arc::new(Self { tasks, threads, runtime, shelf, sites, turn });
        tokio::spawn(Self::sweep_now_and_then(Arc::downgrade(&executor)));
        executor
    }

    /// Fails unless this process sees the store that a roll call names.
    pub async fn check(&self, request: &[u8]) -> Result<()> {
        self.site(&decode(request)?).await.map(drop)
    }

    /// Runs a [`Task`].
    pub async fn answer(&self, request: &[u8]) -> Result<Vec<u8>> {
        let Request { address, kind, task } = decode(request)?;
        let run = self.tasks.plain.get(kind.as_str()).ok_or_else(|| unknown(&kind))?;
        let (site, _turn) = (self.site(&address).await?, self.turn.lock().await);
        logged(&kind, &site, run(task, site.clone())).await
    }

    /// Runs an [`InputTask`].
    pub async fn answer_on(&self, request: &[u8], rows: SendableRecordBatchStream) -> Result<Vec<u8>> {
        let Request { address, kind, task } = decode(request)?;
        let run = self.tasks.on_input.get(kind.as_str()).ok_or_else(|| unknown(&kind))?;
        let site = self.site(&address).await?;
        logged(&kind, &site, run(task, site.clone(), rows)).await
    }

    /// The rows of one of a [`ScratchExec`](super::ScratchExec)'s partitions.
    pub async fn read(&self, request: &[u8]) -> Result<BoxStream<'static, Result<RecordBatch>>> {
        let partition: Partition = decode(request)?;
        let site = self.site(&partition.address).await?;
        Ok(partition.read(site))
    }

    /// An executor that joins late, or was busy at the roll call, is checked here before its first task.
    async fn site(&self, address: &Address) -> Result<Site> {
        if let Some((site, used)) = self.sites.lock().get_mut(&address.scratch) {
            *used = Instant::now();
            return Ok(site.clone());
        }
        if address.version != VERSION {
            return exec_err!("it runs Cairnflow {VERSION}, and the driver runs {}", address.version);
        }
        let unseen = |why: &dyn fmt::Display| exec_datafusion_err!("it cannot see the store {}: {why}", address.store);
        let store = Store::open(&address.store).map_err(|error| unseen(&error))?;
        let scratch = store.scratch(address.scratch);
        if !scratch.exists().await.map_err(|error| unseen(&error))? {
            return Err(unseen(&"what the driver wrote is not there. Use S3, HDFS or a folder that all hosts mount"));
        }

        self.sweep().await;
        let environment = Arc::new(Environment::new(store, self.threads)?);
        let site = Site::new(scratch, environment, self.runtime.clone(), self.shelf.clone());
        Ok(self.sites.lock().entry(address.scratch).or_insert((site, Instant::now())).0.clone())
    }

    async fn sweep_now_and_then(executor: Weak<Self>) {
        loop {
            tokio::time::sleep(SWEEP_INTERVAL).await;
            let Some(executor) = executor.upgrade() else { return };
            executor.sweep().await;
        }
    }

    /// Frees the caches of statements that have ended.
    async fn sweep(&self) {
        let mut idle = Vec::new();
        self.sites.lock().retain(|_, (site, used)| {
            if site.is_in_use() {
                *used = Instant::now();
            } else {
                idle.push(site.scratch().clone());
            }
            used.elapsed() < IDLE_CACHES_LAST
        });
        for scratch in idle {
            if matches!(scratch.exists().await, Ok(false)) {
                self.sites.lock().remove(&scratch.id());
            }
        }
    }
}

async fn logged(kind: &str, site: &Site, answer: Answer) -> Result<Vec<u8>> {
    let started = Instant::now();
    let answer = answer.await?;
    let (read, written) = site.take_traffic();
    tracing::info!(read, written, ms = started.elapsed().as_millis(), "ran {kind}");
    Ok(answer)
}

fn unknown(kind: &str) -> DataFusionError {
    exec_datafusion_err!("it has no task called '{kind}'")
}

impl fmt::Debug for Executor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Executor").field("threads", &self.threads).finish_non_exhaustive()
    }
}
