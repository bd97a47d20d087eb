//! Which nodes the engine runs itself, and handing the others to DataFusion.

use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::streaming::StreamingTable;
use datafusion::common::tree_node::{Transformed, TreeNodeRecursion};
use datafusion::common::{JoinType, Result};
use datafusion::logical_expr::{Expr, ExprSchemable, Join, LogicalPlan};

use super::Compiler;
use crate::dataflow::engine::{Feed, Fragment, Operator, Source, Stage};
use crate::dataflow::plan::{any_node, scan_as};

impl Compiler<'_> {
    /// Whether the engine has an operator for the top node of `plan`.
    pub(super) fn is_native(&self, plan: &LogicalPlan) -> bool {
        match plan {
            LogicalPlan::TableScan(_) => self.role(plan).is_some(),
            LogicalPlan::Projection(_) | LogicalPlan::Filter(_) => true,
            LogicalPlan::SubqueryAlias(_) | LogicalPlan::Union(_) => true,
            LogicalPlan::Join(join) => {
                let is_plain_not_in =
                    join.join_type == JoinType::LeftAnti && join.on.len() == 1 && join.filter.is_none();
                join.join_type != JoinType::Full && (!join.null_aware || is_plain_not_in) && keys_agree(join)
            }
            LogicalPlan::Aggregate(aggregate) => {
                !aggregate.group_expr.iter().any(|expr| matches!(expr, Expr::GroupingSet(_)))
                    && aggregate.aggr_expr.iter().all(takes_any_order)
            }
            _ => false,
        }
    }

    /// Runs the top of `plan` on DataFusion, fed by stages for the parts below that the engine can run.
    pub(super) fn fragment(&mut self, plan: &LogicalPlan, schema: SchemaRef) -> Result<Operator> {
        let mut feeds = Vec::new();
        let top = plan.clone().transform_down_with_subqueries(|node| {
            if !self.can_feed(&node) {
                return Ok(Transformed::no(node));
            }
            let columns = node.schema();
            let feed = Feed::new(columns.inner().clone(), self.stage(&node)?);
            let table = StreamingTable::try_new(columns.inner().clone(), vec![feed.clone()])?;
            feeds.push(feed);
            let scan = scan_as(format!("feed {}", feeds.len()), Arc::new(table), columns.clone());
            Ok(Transformed::new(scan, true, TreeNodeRecursion::Jump))
        })?;
        let stage = self.push(Stage::Fragment(Box::new(Fragment::new(top.data, feeds, schema.clone()))));
        Ok(Operator::Scan { source: Source::Stage(stage), columns: (0..schema.fields().len()).collect(), schema })
    }

    /// A node that keeps its input's order stays with that input, so a limit still sees the sort below it.
    fn can_feed(&self, plan: &LogicalPlan) -> bool {
        let reads_inner_loop = |node: &LogicalPlan| matches!(node, LogicalPlan::TableScan(_)) && !self.is_native(node);
        let keeps_order =
            matches!(plan, LogicalPlan::Projection(_) | LogicalPlan::Filter(_) | LogicalPlan::SubqueryAlias(_));
        self.is_native(plan)
            && !any_node(plan, &reads_inner_loop)
            && (!keeps_order || plan.inputs().iter().all(|input| self.can_feed(input)))
    }
}

fn keys_agree(join: &Join) -> bool {
    join.on.iter().all(|(left, right)| {
        matches!((left.get_type(join.left.schema()), right.get_type(join.right.schema())), (Ok(a), Ok(b)) if a == b)
    })
}

/// Whether an aggregate is right without its input being sorted first.
pub(crate) fn takes_any_order(aggregate: &Expr) -> bool {
    match aggregate {
        Expr::Alias(alias) => takes_any_order(&alias.expr),
        Expr::AggregateFunction(call) => {
            let sensitivity = call.func.order_sensitivity();
            call.params.order_by.is_empty() || sensitivity.is_insensitive() || sensitivity.is_beneficial()
        }
        _ => false,
    }
}
