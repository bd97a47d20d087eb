//! The loop as DataFusion sees it: a logical node, an execution plan, and the planner between them.

mod exec;
mod fence;
mod node;
pub(crate) mod sources;

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::common::{Result, plan_datafusion_err};
use datafusion::execution::SessionState;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{LogicalPlan, UserDefinedLogicalNode};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_planner::{ExtensionPlanner, PhysicalPlanner};

pub use exec::LoopExec;
pub use fence::{fenced, unfenced};
pub use node::{LoopNode, loop_plan};

use crate::Environment;
use crate::dataflow::plan_shared;

/// Plans a [`LoopNode`] as a [`LoopExec`].
#[derive(Debug, Default)]
pub struct LoopPlanner;

#[async_trait]
impl ExtensionPlanner for LoopPlanner {
    async fn plan_extension(
        &self,
        _planner: &dyn PhysicalPlanner,
        node: &dyn UserDefinedLogicalNode,
        logical_inputs: &[&LogicalPlan],
        physical_inputs: &[Arc<dyn ExecutionPlan>],
        session: &dyn Session,
        _planning: &PhysicalPlanningContext,
    ) -> Result<Option<Arc<dyn ExecutionPlan>>> {
        let Some(node) = node.as_any().downcast_ref::<LoopNode>() else {
            return Ok(plan_shared(node, physical_inputs));
        };
        let state = session.as_any().downcast_ref::<SessionState>();
        let state = state.ok_or_else(|| plan_datafusion_err!("a loop can be planned only by a SessionState"))?;
        let mut sources = sources::of(logical_inputs, physical_inputs, Environment::of(state.config())?.source_namer)?;
        sources.extend(node.body().description().sources.iter().cloned());
        Ok(Some(Arc::new(LoopExec::new(node.body().clone(), physical_inputs.to_vec(), sources, state.clone()))))
    }
}
