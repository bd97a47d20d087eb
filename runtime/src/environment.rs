//! What a session lends its loops. Both types here travel as extensions of the `SessionConfig`.

use std::fmt;
use std::sync::{Arc, OnceLock};

use cairnflow_stores::{Dataset, RunId, Store};
use datafusion::common::{DataFusionError, Result, plan_datafusion_err};
use datafusion::logical_expr::LogicalPlan;
use datafusion::prelude::SessionConfig;
use rayon::{ThreadPool, ThreadPoolBuilder};
use tokio::sync::oneshot;
use tokio_util::task::TaskTracker;

use crate::Observer;
use crate::progress::Unobserved;
use crate::remote::Cluster;

/// Names, for lineage, what one node of a plan reads, where the runtime does not know its kind.
pub type SourceNamer = fn(&LogicalPlan) -> Vec<Dataset>;

/// The store, threads and observer of a session.
pub struct Environment {
    store: Store,
    threads: ThreadPool,
    observer: Arc<dyn Observer>,
    pub(crate) source_namer: SourceNamer,
    pub(crate) loops: TaskTracker,
    cluster: OnceLock<Arc<dyn Cluster>>,
}

impl Environment {
    /// Computes on `threads` threads of its own, which leaves tokio's free for I/O.
    pub fn new(store: Store, threads: usize) -> Result<Self> {
        let threads = ThreadPoolBuilder::new()
            .num_threads(threads)
            .thread_name(|index| format!("cairnflow-{index}"))
            // The waiting caller reports the failure; the default handler would end the process.
            .panic_handler(|_| {})
            .build()
            .map_err(external)?;
        let loops = TaskTracker::new();
        loops.close();
        let (observer, cluster) = (Arc::new(Unobserved), OnceLock::new());
        Ok(Self { store, threads, observer, source_namer: |_| Vec::new(), loops, cluster })
    }

    /// Sends progress and notices to `observer`.
    pub fn with_observer(self, observer: Arc<dyn Observer>) -> Self {
        Self { observer, ..self }
    }

    /// Lets lineage name more kinds of source.
    pub fn with_source_namer(self, source_namer: SourceNamer) -> Self {
        Self { source_namer, ..self }
    }

    /// The environment of a session.
    pub fn of(config: &SessionConfig) -> Result<Arc<Self>> {
        config.get_extension().ok_or_else(|| plan_datafusion_err!("Cairnflow has not been added to this session"))
    }

    /// Where models, checkpoints and lineage go.
    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Who is told of progress and notices.
    pub fn observer(&self) -> &Arc<dyn Observer> {
        &self.observer
    }

    /// Sends the session's work to a cluster from now on.
    pub fn attach(&self, cluster: Arc<dyn Cluster>) -> Result<()> {
        self.cluster.set(cluster).map_err(|_| plan_datafusion_err!("this session already has a cluster"))
    }

    /// The cluster that has been attached, if any.
    pub fn cluster(&self) -> Option<Arc<dyn Cluster>> {
        self.cluster.get().cloned()
    }

    /// The tasks that [`settle`](Self::settle) waits for.
    pub fn unsettled(&self) -> &TaskTracker {
        &self.loops
    }

    /// The compute threads.
    pub fn threads(&self) -> &ThreadPool {
        &self.threads
    }

    /// Runs `work` on the compute threads, from async code. Rayon's parallel iterators work inside it.
    pub fn compute<T, F>(&self, work: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce() -> Result<T> + Send + 'static,
    {
        let (sender, receiver) = oneshot::channel();
        self.threads.spawn(move || {
            if !sender.is_closed() {
                sender.send(work()).ok();
            }
        });
        async { receiver.await.map_err(|_| DataFusionError::Internal("a compute thread panicked".to_owned()))? }
    }

    /// Waits until every loop has ended and lineage has left. A loop whose results were dropped
    /// takes a moment to record that, so call this before the process ends.
    pub async fn settle(&self) {
        self.loops.wait().await;
        self.store.lineage_store().flush().await;
    }
}

impl fmt::Debug for Environment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Environment").field("store", &self.store).finish_non_exhaustive()
    }
}

/// The statement that a plan came from.
#[derive(Clone, Debug, Default)]
pub struct Statement {
    /// Its SQL, without secrets.
    pub sql: Option<String>,
    /// A run that it finishes from that run's stored inputs, in place of reading its own.
    pub resume: Option<RunId>,
}

/// Carries another library's error, such as a store's, through DataFusion.
pub fn external(error: impl std::error::Error + Send + Sync + 'static) -> DataFusionError {
    DataFusionError::External(Box::new(error))
}
