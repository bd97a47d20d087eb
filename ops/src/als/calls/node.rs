//! A call on a model as a logical node. One kind of node serves them all.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use cairnflow_runtime::fenced;
use cairnflow_stores::Dataset;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{DFSchema, DFSchemaRef, Result};
use datafusion::execution::SendableRecordBatchStream;
use datafusion::logical_expr::{Expr, LogicalPlan, UserDefinedLogicalNodeCore};
use futures::future::BoxFuture;
use futures::stream::BoxStream;

use crate::als::Model;

pub(super) type Batches = BoxStream<'static, Result<RecordBatch>>;
pub(super) type Run = dyn Fn(Vec<SendableRecordBatchStream>) -> BoxFuture<'static, Result<Batches>> + Send + Sync;

/// A function from input streams to rows.
pub(super) struct Call {
    pub(super) description: String,
    pub(super) model: Dataset,
    pub(super) schema: DFSchemaRef,
    /// Whether it is a ranking for each id of its first input, in the order of the ids and then of `rank`.
    pub(super) is_keyed: bool,
    pub(super) run: Box<Run>,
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
    pub(super) inputs: Vec<LogicalPlan>,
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
