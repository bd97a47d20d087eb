//! The query planner that knows Cairnflow's nodes.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use cairnflow_ops::als::CallPlanner;
use cairnflow_runtime::LoopNode;
use datafusion::catalog::Session;
use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::execution::context::QueryPlanner;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_planner::{DefaultPhysicalPlanner, ExtensionPlanner, PhysicalPlanner};

pub(super) struct Planner {
    pub(super) planners: Vec<Arc<dyn ExtensionPlanner + Send + Sync>>,
    /// The planner that the context had, which keeps every plan that it can manage.
    pub(super) fallback: Arc<dyn QueryPlanner + Send + Sync>,
}

#[async_trait]
impl QueryPlanner for Planner {
    async fn create_physical_plan(&self, plan: &LogicalPlan, session: &dyn Session) -> Result<Arc<dyn ExecutionPlan>> {
        let is_ours = |plan: &LogicalPlan| match plan {
            LogicalPlan::Extension(extension) => {
                extension.node.as_any().is::<LoopNode>() || CallPlanner::plans(&*extension.node)
            }
            _ => false,
        };
        let search = plan.apply_with_subqueries(|node| {
            Ok(if is_ours(node) { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
        })?;
        match search {
            TreeNodeRecursion::Stop => {
                DefaultPhysicalPlanner::with_extension_planners(self.planners.clone())
                    .create_physical_plan(plan, session)
                    .await
            }
            _ => self.fallback.create_physical_plan(plan, session).await,
        }
    }
}

impl fmt::Debug for Planner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Planner").field("fallback", &self.fallback).finish_non_exhaustive()
    }
}
