//! The loop in a physical plan.

use std::fmt;
use std::sync::Arc;

use cairnflow_stores::Dataset;
use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::execution::{SendableRecordBatchStream, SessionState, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricBuilder, MetricsSet};
use datafusion::physical_plan::stream::{RecordBatchReceiverStream, RecordBatchStreamAdapter};
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties};
use futures::{StreamExt, stream};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use crate::run::{Driver, LoopMetrics};
use crate::{Environment, LoopBody, LoopContext, Shelf};

/// Runs a loop. It reads all partitions of its inputs, and has one partition of output.
#[derive(Clone)]
pub struct LoopExec {
    body: Arc<dyn LoopBody>,
    inputs: Vec<Arc<dyn ExecutionPlan>>,
    sources: Vec<Dataset>,
    session: Arc<SessionState>,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

impl LoopExec {
    pub(super) fn new(
        body: Arc<dyn LoopBody>,
        inputs: Vec<Arc<dyn ExecutionPlan>>,
        sources: Vec<Dataset>,
        session: SessionState,
    ) -> Self {
        let columns = EquivalenceProperties::new(body.description().schema.inner().clone());
        let properties = PlanProperties::new(
            columns,
            Partitioning::UnknownPartitioning(1),
            EmissionType::Final,
            Boundedness::Bounded,
        );
        let (session, properties) = (Arc::new(session), Arc::new(properties));
        Self { body, inputs, sources, session, properties, metrics: ExecutionPlanMetricsSet::new() }
    }

    /// Runs the loop on a thread of its own until the stream ends or is dropped.
    fn start(self, task: Arc<TaskContext>, environment: Arc<Environment>) -> SendableRecordBatchStream {
        let spilled_bytes = MetricBuilder::new(&self.metrics).spilled_bytes(0);
        let context = LoopContext {
            shelf: Shelf::metered(&self.body.description().job, &task.runtime_env(), spilled_bytes),
            cancelled: CancellationToken::new(),
            run: Arc::default(),
            session: self.session.clone(),
            environment,
            task,
        };
        let mut output = RecordBatchReceiverStream::builder(self.schema(), 2);
        let (results, unsettled) = (output.tx(), context.environment.loops.token());

        let cancel_on_drop = context.cancelled.clone().drop_guard();
        let driver = Driver { metrics: LoopMetrics::new(&self.metrics), body: self.body.clone(), context };
        let (schema, handle, span) = (self.schema(), Handle::current(), tracing::Span::current());
        output.spawn_blocking(move || {
            let _unsettled = unsettled;
            span.in_scope(|| handle.block_on(driver.run(self.inputs, self.sources, results)))
        });
        let output = output.build().inspect(move |_| {
            let _held_by_the_stream = &cancel_on_drop;
        });
        Box::pin(RecordBatchStreamAdapter::new(schema, output))
    }
}

impl ExecutionPlan for LoopExec {
    fn name(&self) -> &str {
        "LoopExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        self.inputs.iter().collect()
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false; self.inputs.len()]
    }

    fn apply_expressions(
        &self,
        _visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, inputs: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self { inputs, metrics: ExecutionPlanMetricsSet::new(), ..Arc::unwrap_or_clone(self) }))
    }

    fn execute(&self, _partition: usize, task: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let (plan, environment) = (self.clone(), Environment::of(self.session.config())?);
        let once_polled = stream::once(async { plan.start(task, environment) }).flatten();
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), once_polled)))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }
}

impl DisplayAs for LoopExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let description = self.body.description();
        match format {
            DisplayFormatType::TreeRender => write!(f, "job={}\nstop={}", description.job, description.stop),
            DisplayFormatType::Default | DisplayFormatType::Verbose => write!(f, "LoopExec: {description}"),
        }
    }
}

impl fmt::Debug for LoopExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LoopExec").field("body", &self.body).field("inputs", &self.inputs).finish_non_exhaustive()
    }
}
