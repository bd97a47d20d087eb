//! The DataFrame API, on a session that has the runtime and nothing else.

mod checkpoint;
mod loops;
mod resume;

use std::sync::Arc;

use async_trait::async_trait;
use cairnflow_runtime::dataflow::DataflowPlanner;
use cairnflow_runtime::{Environment, LoopOptions, LoopPlanner};
use cairnflow_stores::Store;
use datafusion::arrow::array::AsArray;
use datafusion::arrow::datatypes::Int64Type;
use datafusion::catalog::Session;
use datafusion::common::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::context::QueryPlanner;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};
use datafusion::prelude::{DataFrame, SessionConfig, SessionContext};

#[derive(Debug)]
struct Planner;

#[async_trait]
impl QueryPlanner for Planner {
    async fn create_physical_plan(&self, plan: &LogicalPlan, session: &dyn Session) -> Result<Arc<dyn ExecutionPlan>> {
        let planner = DefaultPhysicalPlanner::with_extension_planners(vec![Arc::new(LoopPlanner)]);
        planner.create_physical_plan(plan, session).await
    }
}

fn context_on(store: &Store, threads: usize, memory_limit: usize) -> Result<SessionContext> {
    let config = SessionConfig::new()
        .with_target_partitions(threads)
        .with_extension(Arc::new(Environment::new(store.clone(), threads)?))
        .with_option_extension(LoopOptions::default());
    let state = SessionStateBuilder::new_with_default_features()
        .with_config(config)
        .with_runtime_env(RuntimeEnvBuilder::new().with_memory_limit(memory_limit, 1.0).build_arc()?)
        .with_query_planner(Arc::new(DataflowPlanner(Arc::new(Planner))));
    Ok(SessionContext::new_with_state(state.build()))
}

fn context() -> Result<SessionContext> {
    context_on(&Store::in_memory(), 2, 1 << 30)
}

/// The sorted rows of a DataFrame of integers.
async fn integers(frame: DataFrame) -> Result<Vec<Vec<i64>>> {
    let mut rows: Vec<Vec<_>> = Vec::new();
    for batch in frame.collect().await? {
        let row = |row| batch.columns().iter().map(|column| column.as_primitive::<Int64Type>().value(row)).collect();
        rows.extend((0..batch.num_rows()).map(row));
    }
    rows.sort();
    Ok(rows)
}

fn assert_fails<T: std::fmt::Debug>(outcome: Result<T>, part: &str) {
    let error = outcome.unwrap_err().to_string();
    assert!(error.contains(part), "{error}");
}
