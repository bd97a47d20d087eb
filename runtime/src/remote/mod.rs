//! Work on other machines that share the session's store.
//!
//! An algorithm gathers a [`Crew`] on the driver and hands it [`Task`]s. A task runs at a [`Site`] on
//! some executor, reads and writes files in the statement's scratch folder, and answers with their
//! names. It may run more than once, so those answers are all that the driver goes by. How tasks get
//! to executors is behind the trait [`Cluster`].

mod crew;
mod executor;
mod site;
mod table;

use std::fmt::Debug;
use std::sync::Arc;

use async_trait::async_trait;
use cairnflow_stores::RunId;
use datafusion::common::{Result, exec_datafusion_err};
use datafusion::physical_plan::ExecutionPlan;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use crew::Crew;
pub use executor::{Executor, Tasks};
pub use site::Site;
pub use table::ScratchExec;
pub(crate) use table::ScratchTable;

use crate::Table;

/// Delivers requests to [`Executor`]s, and has others take over from those that are lost.
///
/// A plan whose rows were lost on their way to the driver fails with an `IoError`, and can be run again.
#[async_trait]
pub trait Cluster: Debug + Send + Sync {
    /// Has every executor [check](Executor::check) `request`. Returns the threads of each, most first.
    async fn roll_call(&self, request: Vec<u8>) -> Result<Vec<usize>>;

    /// The [answer](Executor::answer) to each request. On an idle cluster the nth goes to the nth executor.
    async fn call(&self, requests: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>>;

    /// An [answer](Executor::answer_on) for each partition of `plan`, or `None` if the driver makes its rows.
    async fn call_on(&self, request: Vec<u8>, plan: &Arc<dyn ExecutionPlan>) -> Result<Option<Vec<Vec<u8>>>>;
}

/// One executor's share of some work. It may use all of that executor's threads.
#[async_trait]
pub trait Task: Serialize + DeserializeOwned + Send + 'static {
    /// The name under which executors know it.
    const KIND: &'static str;
    /// What the driver is told. Anything large goes in a file.
    type Output: Serialize + DeserializeOwned + Send;

    /// Does the work.
    async fn run(self, site: Site) -> Result<Self::Output>;
}

/// Work on one partition of a loop's input, where that partition is computed.
#[async_trait]
pub trait InputTask: Serialize + DeserializeOwned + Send + 'static {
    /// The name under which executors know it.
    const KIND: &'static str;
    /// What the driver is told. Anything large goes in a file.
    type Output: Serialize + DeserializeOwned + Send;

    /// Does the work.
    async fn run(self, site: Site, rows: Table) -> Result<Self::Output>;
}

/// A scratch folder, as another process finds it.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Address {
    /// The store's location, without credentials.
    store: String,
    scratch: RunId,
    /// The driver's. Tasks are not a stable format.
    version: String,
}

#[derive(Serialize, Deserialize)]
struct Request<T> {
    address: Address,
    kind: String,
    task: T,
}

const VERSION: &str = env!("CARGO_PKG_VERSION");

fn encode(message: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(message).map_err(crate::external)
}

fn decode<T: DeserializeOwned>(message: &[u8]) -> Result<T> {
    serde_json::from_slice(message).map_err(|error| {
        exec_datafusion_err!("a message cannot be read, so check that the whole cluster runs one version: {error}")
    })
}
