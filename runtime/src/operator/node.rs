//! The loop in a logical plan.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use datafusion::common::{DFSchemaRef, Result, plan_err};
use datafusion::logical_expr::{Expr, LogicalPlan, UserDefinedLogicalNodeCore};

use crate::{LoopBody, fenced};

/// The plan that runs `body` on `inputs`, one for each of its invariants.
pub fn loop_plan(body: Arc<dyn LoopBody>, inputs: Vec<LogicalPlan>) -> Result<LogicalPlan> {
    let description = body.description();
    if inputs.len() != description.invariants.len() {
        let (job, invariants) = (&description.job, description.invariants.len());
        return plan_err!("{job} has {invariants} invariants, and was given {} inputs", inputs.len());
    }
    fenced(Arc::new(LoopNode { body, inputs }))
}

/// A loop, whose children are its invariant inputs. Its size does not depend on its rounds.
#[derive(Debug)]
pub struct LoopNode {
    body: Arc<dyn LoopBody>,
    inputs: Vec<LogicalPlan>,
}

impl LoopNode {
    /// What the loop does.
    pub(super) fn body(&self) -> &Arc<dyn LoopBody> {
        &self.body
    }

    /// Bodies hold code, so they are the same only if they are one value.
    fn key(&self) -> (*const (), &[LogicalPlan]) {
        (Arc::as_ptr(&self.body).cast(), &self.inputs)
    }
}

impl UserDefinedLogicalNodeCore for LoopNode {
    fn name(&self) -> &str {
        "Loop"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        self.inputs.iter().collect()
    }

    fn schema(&self) -> &DFSchemaRef {
        &self.body.description().schema
    }

    fn expressions(&self) -> Vec<Expr> {
        Vec::new()
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Loop: {}", self.body.description())
    }

    fn with_exprs_and_inputs(&self, _exprs: Vec<Expr>, inputs: Vec<LogicalPlan>) -> Result<Self> {
        Ok(Self { body: self.body.clone(), inputs })
    }

    /// Every column is needed. Saying so lets the optimizer go on to prune inside each input.
    fn necessary_children_exprs(&self, _output_columns: &[usize]) -> Option<Vec<Vec<usize>>> {
        Some(self.inputs.iter().map(|input| (0..input.schema().fields().len()).collect()).collect())
    }
}

impl PartialEq for LoopNode {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for LoopNode {}

impl PartialOrd for LoopNode {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        self.key().partial_cmp(&other.key())
    }
}

impl Hash for LoopNode {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key().hash(state);
    }
}
