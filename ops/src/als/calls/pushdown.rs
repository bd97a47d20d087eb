//! Filters that can be applied before a call on a model.

use std::sync::Arc;

use cairnflow_runtime::{fenced, unfenced};
use datafusion::common::Result;
use datafusion::common::tree_node::Transformed;
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{Expr, Extension, Filter, LogicalPlan};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

use super::node::CallNode;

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
