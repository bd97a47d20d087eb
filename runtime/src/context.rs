//! What a running loop can use.

use std::sync::{Arc, OnceLock};

use cairnflow_stores::RunId;
use datafusion::common::{Result, exec_err};
use datafusion::execution::{SessionState, TaskContext};
use tokio_util::sync::CancellationToken;

use crate::{Environment, Shelf};

/// The memory, threads and session of one execution of a loop. Cheap to clone.
#[derive(Clone, Debug)]
pub struct LoopContext {
    pub(crate) environment: Arc<Environment>,
    pub(crate) session: Arc<SessionState>,
    pub(crate) task: Arc<TaskContext>,
    pub(crate) shelf: Shelf,
    pub(crate) cancelled: CancellationToken,
    pub(crate) run: Arc<OnceLock<Arc<crate::run::Journal>>>,
}

impl LoopContext {
    /// The session's store, threads and observer.
    pub fn environment(&self) -> &Arc<Environment> {
        &self.environment
    }

    /// The session as it was when the loop was planned.
    pub fn session(&self) -> &Arc<SessionState> {
        &self.session
    }

    /// The context in which to execute plans.
    pub fn task(&self) -> &Arc<TaskContext> {
        &self.task
    }

    /// Memory that is charged to the session's pool, and spills past it.
    pub fn shelf(&self) -> &Shelf {
        &self.shelf
    }

    /// The run's id, once the inputs have been prepared.
    pub fn run_id(&self) -> Option<RunId> {
        self.run.get().map(|journal| journal.run_id())
    }

    /// Runs `work` so that rayon's parallel iterators use the session's compute threads.
    pub fn parallel<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.environment.threads().install(work)
    }

    /// Whether the loop's results are no longer wanted.
    pub fn is_cancelled(&self) -> bool {
        self.cancelled.is_cancelled()
    }

    /// Fails if the loop's results are no longer wanted. Long computations call this now and then.
    pub fn check_cancelled(&self) -> Result<()> {
        if self.is_cancelled() { exec_err!("the loop was cancelled") } else { Ok(()) }
    }

    /// Tells the user something that is not an error.
    pub fn notice(&self, message: &str) {
        self.environment.observer().notice(message);
    }
}
