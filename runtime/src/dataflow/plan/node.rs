//! A loop whose queries are still open to DataFusion's analyzer and optimizer.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use datafusion::common::{DFSchemaRef, Result, internal_datafusion_err};
use datafusion::logical_expr::{Expr, LogicalPlan, UserDefinedLogicalNodeCore};

use super::{Definition, LoopId, Plans};

#[derive(Clone, Debug)]
pub(crate) struct DataflowNode {
    pub(super) definition: Arc<Definition>,
    pub(super) plans: Plans,
    /// Whether two uses of the definition can be given different values for parameters.
    has_placeholders: bool,
}

impl DataflowNode {
    pub(crate) fn fenced(definition: Definition, plans: Plans) -> Result<LogicalPlan> {
        let has_placeholders = plans.iter().any(|plan| plan.get_parameter_names().is_ok_and(|names| !names.is_empty()));
        crate::fenced(Arc::new(Self { definition: Arc::new(definition), plans, has_placeholders }))
    }

    pub(super) fn of(plan: &LogicalPlan) -> Option<&Self> {
        let LogicalPlan::Extension(extension) = plan else { return None };
        extension.node.as_any().downcast_ref()
    }

    /// Whether the two are uses of one loop. The optimizer numbers its aliases differently in each.
    pub(super) fn is_same_loop(&self, other: &Self) -> bool {
        self.definition.id == other.definition.id && (!self.has_placeholders || self.plans == other.plans)
    }

    fn key(&self) -> (LoopId, &Plans) {
        (self.definition.id, &self.plans)
    }
}

impl UserDefinedLogicalNodeCore for DataflowNode {
    fn name(&self) -> &str {
        "Dataflow"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        self.plans.iter().collect()
    }

    fn schema(&self) -> &DFSchemaRef {
        &self.definition.schema
    }

    fn expressions(&self) -> Vec<Expr> {
        Vec::new()
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let states: Vec<_> = self.definition.states.iter().map(ToString::to_string).collect();
        write!(f, "Dataflow: {}", states.join("; "))
    }

    fn with_exprs_and_inputs(&self, _exprs: Vec<Expr>, inputs: Vec<LogicalPlan>) -> Result<Self> {
        let mut inputs = inputs.into_iter();
        let plans =
            self.plans.map(|_| inputs.next().ok_or_else(|| internal_datafusion_err!("a loop has lost a query")))?;
        Ok(Self { definition: self.definition.clone(), plans, has_placeholders: self.has_placeholders })
    }

    /// A column that the reader ignores can still decide when the loop ends.
    fn necessary_children_exprs(&self, _output_columns: &[usize]) -> Option<Vec<Vec<usize>>> {
        Some(self.plans.iter().map(|plan| (0..plan.schema().fields().len()).collect()).collect())
    }
}

impl PartialEq for DataflowNode {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for DataflowNode {}

impl PartialOrd for DataflowNode {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        self.key().partial_cmp(&other.key())
    }
}

impl Hash for DataflowNode {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key().hash(state);
    }
}
