//! Keeping filters out of an extension node.
//!
//! DataFusion pushes a filter that names no column, such as `random() < 0.5`, into every child of an
//! extension node, and the node cannot refuse. No filter passes a limit, so one that no table reaches
//! is a fence.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::logical_expr::{
    Extension, FetchType, LogicalPlan, LogicalPlanBuilder, SkipType, UserDefinedLogicalNode,
};

const NO_LIMIT: usize = i64::MAX as usize;

/// The plan of `node`, whose inputs no filter on its rows can reach.
pub fn fenced(node: Arc<dyn UserDefinedLogicalNode>) -> Result<LogicalPlan> {
    let is_exposed = !node.inputs().is_empty() && !node.schema().fields().is_empty();
    let plan = LogicalPlan::Extension(Extension { node });
    if is_exposed { LogicalPlanBuilder::from(plan).limit(0, Some(NO_LIMIT))?.build() } else { Ok(plan) }
}

/// What lies behind a fence, if `plan` is one.
pub fn unfenced(plan: &LogicalPlan) -> Option<&LogicalPlan> {
    let LogicalPlan::Limit(limit) = plan else { return None };
    let is_fence = matches!(limit.get_skip_type(), Ok(SkipType::Literal(0)))
        && matches!(limit.get_fetch_type(), Ok(FetchType::Literal(Some(NO_LIMIT))));
    is_fence.then_some(&limit.input)
}
