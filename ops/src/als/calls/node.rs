//! A call on a model as an operator: one logical node and one execution plan serve them all.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use async_trait::async_trait;
use cairnflow_runtime::{fenced, unfenced};
use cairnflow_stores::Dataset;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::Session;
use datafusion::common::tree_node::{Transformed, TreeNodeRecursion};
use datafusion::common::{DFSchema, DFSchemaRef, Result};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{
    Expr, Extension, Filter, LogicalPlan, UserDefinedLogicalNode, UserDefinedLogicalNodeCore,
};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr, PhysicalSortExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties, execute_stream,
};
use datafusion::physical_planner::{ExtensionPlanner, PhysicalPlanner};
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{TryFutureExt, TryStreamExt};

use crate::als::Model;

pub(super) type Batches = BoxStream<'static, Result<RecordBatch>>;
type Run = dyn Fn(Vec<SendableRecordBatchStream>) -> BoxFuture<'static, Result<Batches>> + Send + Sync;

/// A function from input streams to rows.
pub(super) struct Call {
    description: String,
    pub(super) model: Dataset,
    schema: DFSchemaRef,
    /// Whether it is a ranking for each id of its first input, in the order of the ids and then of `rank`.
    is_keyed: bool,
    run: Box<Run>,
}

impl Call {
    pub(super) fn new<F>(
        model: &Model,
        what: &str,
        schema: SchemaRef,
        run: impl Fn(Vec<SendableRecordBatchStream>) -> F + Send + Sync + 'static,
    ) -> Result<Self>
    where
        F: Future<Output = Result<Batches>> + Send + 'static,
    {
        let schema = DFSchema::try_from(schema)?;
        schema.check_names()?;
        let model = model.0.info.manifest().dataset();
        Ok(Self {
            description: format!("{what}, model={}", model.name),
            model,
            schema: Arc::new(schema),
            is_keyed: false,
            run: Box::new(move |inputs| Box::pin(run(inputs))),
        })
    }

    /// Lets a filter on the first column move to the first input, where it saves the work.
    pub(super) fn keyed(self) -> Self {
        Self { is_keyed: true, ..self }
    }

    pub(super) fn on(self, inputs: impl IntoIterator<Item = LogicalPlan>) -> Result<LogicalPlan> {
        fenced(Arc::new(CallNode { call: Arc::new(self), inputs: inputs.into_iter().collect() }))
    }
}

/// Calls hold code, so they are the same only if they are one value.
impl PartialEq for Call {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for Call {}

impl PartialOrd for Call {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        std::ptr::from_ref(self).partial_cmp(&std::ptr::from_ref(other))
    }
}

impl Hash for Call {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.description.hash(state);
    }
}

impl fmt::Debug for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.description)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Hash)]
pub(super) struct CallNode {
    pub(super) call: Arc<Call>,
    inputs: Vec<LogicalPlan>,
}

impl UserDefinedLogicalNodeCore for CallNode {
    fn name(&self) -> &str {
        "ModelCall"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        self.inputs.iter().collect()
    }

    fn schema(&self) -> &DFSchemaRef {
        &self.call.schema
    }

    fn expressions(&self) -> Vec<Expr> {
        Vec::new()
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "ModelCall: {:?}", self.call)
    }

    fn with_exprs_and_inputs(&self, _exprs: Vec<Expr>, inputs: Vec<LogicalPlan>) -> Result<Self> {
        Ok(Self { call: self.call.clone(), inputs })
    }

    fn necessary_children_exprs(&self, _output_columns: &[usize]) -> Option<Vec<Vec<usize>>> {
        Some(self.inputs.iter().map(|input| (0..input.schema().fields().len()).collect()).collect())
    }
}

/// Moves a filter on the user below `ML.RECOMMEND` and its kin, so that one user costs one user's work.
/// DataFusion's own rule would apply it to the candidates as well. This one must run straight after it.
#[derive(Debug, Default)]
pub struct PushFilterIntoCall;

impl OptimizerRule for PushFilterIntoCall {
    fn name(&self) -> &str {
        "push_filter_into_model_call"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::TopDown)
    }

    fn rewrite(&self, plan: LogicalPlan, _config: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        if let LogicalPlan::Filter(filter) = &plan
            && let Some(LogicalPlan::Extension(Extension { node })) = unfenced(&filter.input)
            && let Some(node) = node.as_any().downcast_ref::<CallNode>().filter(|node| node.call.is_keyed)
        {
            let key = node.call.schema.field(0).name();
            let is_on_key =
                |term: &Expr| term.column_refs().iter().all(|column| column.name == *key) && !term.is_volatile();
            let (below, above): (Vec<_>, Vec<_>) =
                split_conjunction(&filter.predicate).into_iter().cloned().partition(is_on_key);
            if !below.is_empty() {
                let mut node = node.clone();
                node.inputs[0] = filtered(node.inputs[0].clone(), below)?;
                return filtered(fenced(Arc::new(node))?, above).map(Transformed::yes);
            }
        }
        Ok(Transformed::no(plan))
    }
}

fn filtered(plan: LogicalPlan, terms: Vec<Expr>) -> Result<LogicalPlan> {
    match conjunction(terms) {
        Some(predicate) => Filter::try_new(predicate, Arc::new(plan)).map(LogicalPlan::Filter),
        None => Ok(plan),
    }
}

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
