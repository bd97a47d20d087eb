//! The driver's side of a statement that runs on a cluster.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use cairnflow_stores::{HEARTBEAT_INTERVAL, Location, RunId, Scratch, Store};
use datafusion::common::{Result, plan_datafusion_err};
use datafusion::execution::runtime_env::RuntimeEnv;
use serde::Serialize;
use tokio::time::sleep;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{Address, Cluster, InputTask, Request, Site, Task, VERSION, decode, encode};
use crate::{Digest, Environment, Input, LoopContext, Shelf, external};

/// The scratch files of a driver that was killed are removed by the next statement to end after this long.
const ABANDONED_FILES_LAST: Duration = Duration::from_secs(3600);

/// The executors of a cluster, all of which see one scratch folder. Dropping it removes the folder.
#[derive(Debug)]
pub struct Crew {
    cluster: Arc<dyn Cluster>,
    pub(super) address: Address,
    site: Site,
    /// Of each executor, most first.
    threads: Vec<usize>,
    _in_use: DropGuard,
}

impl Crew {
    /// Makes a scratch folder in the session's store, and fails unless every executor can see it.
    pub async fn gather(
        cluster: Arc<dyn Cluster>,
        environment: &Arc<Environment>,
        runtime: &Arc<RuntimeEnv>,
        shelf: &Shelf,
    ) -> Result<Self> {
        let store = environment.store();
        let location = store.location().and_then(Location::without_credentials).ok_or_else(|| {
            plan_datafusion_err!("executors cannot see a store in this process: use a shared folder, S3 or HDFS")
        })?;
        let scratch = store.scratch(RunId::generate());
        scratch.show_life().await.map_err(external)?;
        let ended = CancellationToken::new();
        environment.loops.spawn(keep(scratch.clone(), store.clone(), ended.clone()));
        let in_use = ended.drop_guard();

        let address = Address { store: location, scratch: scratch.id(), version: VERSION.to_owned() };
        let threads = cluster.roll_call(encode(&address)?).await?;
        let site = Site::new(scratch, environment.clone(), runtime.clone(), shelf.clone());
        Ok(Self { cluster, address, site, threads, _in_use: in_use })
    }

    /// As [`gather`](Self::gather), with a loop's memory.
    pub async fn for_loop(cluster: Arc<dyn Cluster>, context: &LoopContext) -> Result<Self> {
        Self::gather(cluster, context.environment(), &context.task().runtime_env(), context.shelf()).await
    }

    /// The driver's own view of the statement's files.
    pub fn site(&self) -> &Site {
        &self.site
    }

    /// How many executors there are.
    pub fn executors(&self) -> usize {
        self.threads.len()
    }

    /// Cuts things of these weights into a run for each executor, in proportion to its threads.
    /// No run is empty, so there may be fewer than executors.
    pub fn shares(&self, weights: impl IntoIterator<Item = u64>) -> Vec<Range<usize>> {
        let weights: Vec<u64> = weights.into_iter().collect();
        let for_each_thread = weights.iter().sum::<u64>() as f64 / self.threads.iter().sum::<usize>() as f64;
        let (mut shares, mut end, mut given, mut due) = (Vec::new(), 0, 0.0, 0.0);
        for (executor, &threads) in self.threads.iter().enumerate() {
            let (start, is_last) = (end, executor + 1 == self.threads.len());
            due += for_each_thread * threads as f64;
            while end < weights.len() && (end == start || is_last || given + weights[end] as f64 / 2.0 <= due) {
                given += weights[end] as f64;
                end += 1;
            }
            shares.extend((end > start).then_some(start..end));
        }
        shares
    }

    /// Runs tasks, at most one for each executor, and gives their outputs in order.
    pub async fn run<T: Task>(&self, tasks: Vec<T>) -> Result<Vec<T::Output>> {
        let requests = tasks.into_iter().map(|task| self.request(T::KIND, task)).collect::<Result<Vec<_>>>()?;
        if requests.is_empty() {
            return Ok(Vec::new());
        }
        self.cluster.call(requests).await?.iter().map(|answer| decode(answer)).collect()
    }

    /// Reads a loop's input by running `task` on each partition. The rows reach the driver only if it makes them.
    pub async fn read<T: InputTask>(&self, input: Input, task: T, context: &LoopContext) -> Result<Vec<T::Output>> {
        let answers = match input.plan() {
            Some(plan) => self.cluster.call_on(self.request(T::KIND, &task)?, plan).await?,
            None => None,
        };
        let Some(answers) = answers else {
            return Ok(vec![task.run(self.site.clone(), input.read(context).await?).await?]);
        };
        let (mut outputs, mut digest) = (Vec::new(), Digest::default());
        for answer in answers {
            let (output, part) = decode(&answer)?;
            outputs.push(output);
            digest.merge(part);
        }
        input.was_read_elsewhere(digest);
        Ok(outputs)
    }

    fn request(&self, kind: &str, task: impl Serialize) -> Result<Vec<u8>> {
        encode(&Request { address: self.address.clone(), kind: kind.to_owned(), task })
    }
}

/// Shows that a folder is in use until its statement has ended, and then removes it.
async fn keep(scratch: Scratch, store: Store, ended: CancellationToken) {
    while ended.run_until_cancelled(sleep(HEARTBEAT_INTERVAL)).await.is_some() {
        scratch.show_life().await.unwrap_or_else(|error| tracing::debug!(%error, "no heartbeat"));
    }
    if let Err(error) = scratch.remove().await.and(store.expire_scratch(ABANDONED_FILES_LAST).await) {
        tracing::warn!(%error, "scratch files stay until the next VACUUM");
    }
}
