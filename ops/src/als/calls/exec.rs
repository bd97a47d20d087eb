//! Running a call on a model.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{LogicalPlan, UserDefinedLogicalNode};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr, PhysicalSortExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties, execute_stream,
};
use datafusion::physical_planner::{ExtensionPlanner, PhysicalPlanner};
use futures::{TryFutureExt, TryStreamExt};

use super::node::{Call, CallNode};

/// Plans the calls on a [`Model`](crate::als::Model).
#[derive(Debug, Default)]
pub struct CallPlanner;

impl CallPlanner {
    /// Whether `node` is such a call.
    pub fn plans(node: &dyn UserDefinedLogicalNode) -> bool {
        node.as_any().is::<CallNode>()
    }
}

#[async_trait]
impl ExtensionPlanner for CallPlanner {
    async fn plan_extension(
        &self,
        _planner: &dyn PhysicalPlanner,
        node: &dyn UserDefinedLogicalNode,
        _logical_inputs: &[&LogicalPlan],
        inputs: &[Arc<dyn ExecutionPlan>],
        _session: &dyn Session,
        _planning: &PhysicalPlanningContext,
    ) -> Result<Option<Arc<dyn ExecutionPlan>>> {
        let Some(CallNode { call, .. }) = node.as_any().downcast_ref() else { return Ok(None) };
        let rising =
            |place: usize| PhysicalSortExpr::new_default(Arc::new(Column::new(call.schema.field(place).name(), place)));
        let order = call.is_keyed.then(|| [rising(0), rising(call.schema.fields().len() - 1)]);
        let columns = EquivalenceProperties::new_with_orderings(call.schema.inner().clone(), order);
        let properties = PlanProperties::new(
            columns,
            Partitioning::UnknownPartitioning(1),
            EmissionType::Final,
            Boundedness::Bounded,
        );
        let (call, inputs, metrics) = (call.clone(), inputs.to_vec(), ExecutionPlanMetricsSet::new());
        Ok(Some(Arc::new(CallExec { call, inputs, properties: Arc::new(properties), metrics })))
    }
}

#[derive(Clone, Debug)]
struct CallExec {
    call: Arc<Call>,
    inputs: Vec<Arc<dyn ExecutionPlan>>,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

impl ExecutionPlan for CallExec {
    fn name(&self) -> &str {
        "ModelCallExec"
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

    fn execute(&self, partition: usize, task: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let inputs =
            self.inputs.iter().map(|input| execute_stream(input.clone(), task.clone())).collect::<Result<_>>()?;
        let metrics = BaselineMetrics::new(&self.metrics, partition);
        let batches = (self.call.run)(inputs)
            .try_flatten_stream()
            .inspect_ok(move |batch| metrics.record_output(batch.num_rows()));
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }
}

impl DisplayAs for CallExec {
    fn fmt_as(&self, _format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "ModelCallExec: {:?}", self.call)
    }
}
