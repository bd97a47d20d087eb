//! Making a session the driver of a cluster.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use cairnflow::Session;
use cairnflow::runtime::remote::{Cluster, Crew};
use cairnflow::runtime::{Environment, Shelf, external};
use datafusion::common::{DataFusionError, Result, exec_datafusion_err, exec_err, plan_err};
use datafusion::execution::context::QueryPlanner;
use datafusion::execution::{SessionState, SessionStateBuilder, TaskContext};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::SessionConfig;
use futures::TryStreamExt;
use futures::future::try_join_all;

use crate::client::{Client, Settings};
use crate::codec::{BUILT_IN, NO_EXECUTORS};
use crate::offload::Offload;
use crate::remote::{self, ClusterExec};
use crate::task::{MESSAGES, Report, SUCCESS, TaskExec, Work, messages};

/// How long a roll call waits for a first executor to join, or for a busy one to answer.
const ROLL_CALL_WAIT: Duration = Duration::from_secs(10);
const ROLL_CALL_PAUSE: Duration = Duration::from_millis(100);
/// Ballista repeats the tasks of an executor that dies, but not once their job has ended.
const FETCH_ATTEMPTS: usize = 4;

/// Sends a session's work to the cluster whose scheduler is at `address`, which is `df://HOST:PORT`.
///
/// Fails, and leaves the session as it was, unless every executor can see the session's store.
pub async fn connect(session: &Session, address: &str) -> Result<()> {
    let context = session.context();
    let (environment, runtime) = (Environment::of(context.state().config())?, context.runtime_env());
    let client = Client::connect(address.parse()?, environment.unsettled().clone()).await?;
    let ballista = Arc::new(Ballista { client: client.clone(), threads: AtomicUsize::new(0) });
    Crew::gather(ballista.clone(), &environment, &runtime, &Shelf::new("roll call", &runtime)).await?;
    environment.attach(ballista.clone())?;

    let trial = TaskContext::new(
        None,
        context.session_id(),
        SessionConfig::new(),
        BUILT_IN.scalar_functions.clone(),
        BUILT_IN.higher_order_functions.clone(),
        BUILT_IN.aggregate_functions.clone(),
        BUILT_IN.window_functions.clone(),
        runtime,
    );
    let state = context.state();
    let planner = Planner { inner: state.query_planner().clone(), ballista };
    *context.state_ref().write() = SessionStateBuilder::new_from_existing(state)
        .with_session_id(context.session_id())
        .with_physical_optimizer_rule(Arc::new(Offload { client, trial: Arc::new(trial) }))
        .with_query_planner(Arc::new(planner))
        .build();
    Ok(())
}

#[derive(Debug)]
struct Ballista {
    client: Arc<Client>,
    /// Of all executors, at the last roll call.
    threads: AtomicUsize,
}

impl Ballista {
    /// The messages that a plan gives, in the order of its partitions.
    async fn collect(&self, plan: Arc<dyn ExecutionPlan>, settings: Settings) -> Result<Vec<Vec<u8>>> {
        let mut attempt = 1;
        loop {
            let job = remote::run(&self.client, plan.clone(), settings.clone()).await?;
            let fetches = (0..job.partitions()).map(|partition| messages(job.fetch(partition)).try_collect::<Vec<_>>());
            match try_join_all(fetches).await {
                Err(DataFusionError::IoError(_)) if attempt < FETCH_ATTEMPTS => attempt += 1,
                outcome => return outcome.map(|partitions| partitions.concat()),
            }
        }
    }
}

#[async_trait]
impl Cluster for Ballista {
    async fn roll_call(&self, request: Vec<u8>) -> Result<Vec<usize>> {
        let plan = TaskExec::on_each(Work::RollCall(request), MESSAGES.clone(), &[Vec::new()])?;
        let (deadline, mut present, mut roster) = (Instant::now() + ROLL_CALL_WAIT, HashSet::new(), Vec::new());
        loop {
            let reports = match self.collect(plan.clone(), Settings::for_tasks()).await {
                Err(error) if error.message().contains(NO_EXECUTORS) => Vec::new(),
                other => other?,
            };
            for report in reports {
                let report: Report = serde_json::from_slice(&report).map_err(external)?;
                if let Some(problem) = report.problem {
                    return exec_err!("{problem}");
                }
                present.insert(report.executor);
                roster = report.roster;
            }
            // One that stays busy checks the store before its first task instead.
            if Instant::now() > deadline || !roster.is_empty() && roster.iter().all(|(id, _)| present.contains(id)) {
                break;
            }
            tokio::time::sleep(ROLL_CALL_PAUSE).await;
        }
        if roster.is_empty() {
            let address = &self.client.address;
            return exec_err!("{NO_EXECUTORS}: start one with `cairnflow executor --scheduler {address}`");
        }
        let mut threads: Vec<usize> = roster.into_iter().map(|(_, threads)| threads).collect();
        threads.sort_by_key(|&threads| Reverse(threads));
        self.threads.store(threads.iter().sum(), Relaxed);
        Ok(threads)
    }

    async fn call(&self, requests: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        let plan = TaskExec::on_each(Work::Answer, MESSAGES.clone(), &requests)?;
        let answers = self.collect(plan, Settings::for_tasks()).await?;
        if answers.len() != requests.len() {
            return exec_err!("the cluster gave {} answers to {} tasks", answers.len(), requests.len());
        }
        let open = |answer: Vec<u8>| match answer.split_first() {
            Some((&SUCCESS, answer)) => Ok(answer.to_vec()),
            other => Err(exec_datafusion_err!("{}", String::from_utf8_lossy(other.map_or(&[], |(_, why)| why)))),
        };
        answers.into_iter().map(open).collect()
    }

    async fn call_on(&self, request: Vec<u8>, plan: &Arc<dyn ExecutionPlan>) -> Result<Option<Vec<Vec<u8>>>> {
        let Some(rows) = plan.downcast_ref::<ClusterExec>() else { return Ok(None) };
        let plan = TaskExec::plan(Work::AnswerOn(request), MESSAGES.clone(), rows.plan.clone(), None);
        self.collect(plan, rows.settings.clone()).await.map(Some)
    }
}

/// Plans for the cluster's size, and with operators that Ballista can cut into stages.
#[derive(Debug)]
struct Planner {
    inner: Arc<dyn QueryPlanner + Send + Sync>,
    ballista: Arc<Ballista>,
}

#[async_trait]
impl QueryPlanner for Planner {
    async fn create_physical_plan(
        &self,
        plan: &LogicalPlan,
        session: &dyn datafusion::catalog::Session,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let Some(mut state) = session.as_any().downcast_ref::<SessionState>().cloned() else {
            return plan_err!("a query for a cluster can be planned only by a SessionState");
        };
        let options = state.config_mut().options_mut();
        // With one partition DataFusion would choose a hash join.
        options.execution.target_partitions = self.ballista.threads.load(Relaxed).max(2);
        options.optimizer.prefer_hash_join = false;
        options.optimizer.enable_round_robin_repartition = false;
        // A dynamic filter is shared memory between two operators.
        options.set("datafusion.optimizer.enable_dynamic_filter_pushdown", "false")?;
        self.inner.create_physical_plan(plan, &state).await
    }
}
