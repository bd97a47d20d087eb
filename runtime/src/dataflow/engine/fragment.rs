//! The parts of a step that run on DataFusion's own operators: windows, sorts, limits and the like.

use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::execution::{SendableRecordBatchStream, SessionState, TaskContext};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::execution_plan::reset_plan_states;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::PartitionStream;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use futures::stream;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::{Relation, Workers, conform};
use crate::dataflow::plan::any_node;

/// A table of a fragment's plan, which holds other rows in each round.
#[derive(Debug)]
pub(crate) struct Feed {
    schema: SchemaRef,
    /// The stage that computes the rows.
    stage: usize,
    rows: Mutex<Option<Arc<Relation>>>,
}

impl Feed {
    pub(crate) fn new(schema: SchemaRef, stage: usize) -> Arc<Self> {
        Arc::new(Self { schema, stage, rows: Mutex::default() })
    }
}

impl PartitionStream for Feed {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _task: Arc<TaskContext>) -> SendableRecordBatchStream {
        let (rows, schema) = (self.rows.lock().as_ref().map(|rows| rows.batches()), self.schema.clone());
        let batches = rows.into_iter().flatten().map(move |batch| conform(&batch?, &schema));
        Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), stream::iter(batches)))
    }
}

#[derive(Debug)]
pub(crate) struct Fragment {
    plan: LogicalPlan,
    feeds: Vec<Arc<Feed>>,
    schema: SchemaRef,
    planned: OnceCell<Arc<dyn ExecutionPlan>>,
    /// DataFusion cannot reset a recursion of its own, and makes no promise for other crates' nodes.
    can_be_reset: bool,
}

impl Fragment {
    pub(crate) fn new(plan: LogicalPlan, feeds: Vec<Arc<Feed>>, schema: SchemaRef) -> Self {
        let can_be_reset =
            !any_node(&plan, &|node| matches!(node, LogicalPlan::RecursiveQuery(_) | LogicalPlan::Extension(_)));
        Self { plan, feeds, schema, planned: OnceCell::new(), can_be_reset }
    }

    pub(super) async fn run(&self, stages: &[Arc<Relation>], workers: &Workers) -> Result<Arc<Relation>> {
        let context = workers.context();
        let plan = match self.can_be_reset {
            true => reset_plan_states(self.planned.get_or_try_init(|| self.plan(context.session())).await?.clone())?,
            false => self.plan(context.session()).await?,
        };
        self.feeds.iter().for_each(|feed| *feed.rows.lock() = Some(stages[feed.stage].clone()));

        let rows = Relation::collect(execute_stream(plan, context.task().clone())?, &self.schema, workers).await?;
        self.feeds.iter().for_each(|feed| *feed.rows.lock() = None);
        Ok(rows)
    }

    async fn plan(&self, session: &SessionState) -> Result<Arc<dyn ExecutionPlan>> {
        let mut session = session.clone();
        let options = session.config_mut().options_mut();
        // A dynamic filter would carry one round's bounds into the next.
        options.set("datafusion.optimizer.enable_dynamic_filter_pushdown", "false")?;
        // Merge joins spill, and hash joins do not.
        options.optimizer.prefer_hash_join = false;
        session.query_planner().create_physical_plan(&self.plan, &session).await
    }
}
