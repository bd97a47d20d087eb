//! From an optimized [`DataflowNode`] to the loop operator, whose inputs are what the loop never changes.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::catalog::streaming::StreamingTable;
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNodeRecursion};
use datafusion::config::ConfigOptions;
use datafusion::datasource::cte_worktable::CteWorkTable;
use datafusion::execution::context::QueryPlanner;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::ExecutionPlan;

use super::shared::SharedRows;
use super::table::provider_of;
use super::{DataflowNode, LoopId, LoopTable, Role, any_node, identity, scan_as};
use crate::dataflow::rounds::Dataflow;
use crate::{LoopDescription, Stop, loop_plan};

/// Lowers a query's dataflow loops to the loop operator, and hands the query to another planner,
/// which must use [`LoopPlanner`](crate::LoopPlanner).
#[derive(Debug)]
pub struct DataflowPlanner(pub Arc<dyn QueryPlanner + Send + Sync>);

#[async_trait]
impl QueryPlanner for DataflowPlanner {
    async fn create_physical_plan(&self, plan: &LogicalPlan, session: &dyn Session) -> Result<Arc<dyn ExecutionPlan>> {
        let lowered = lower_all(plan, session.config_options())?;
        self.0.create_physical_plan(lowered.as_ref().unwrap_or(plan), session).await
    }
}

fn lower_all(plan: &LogicalPlan, options: &ConfigOptions) -> Result<Option<LogicalPlan>> {
    let mut uses: Vec<(DataflowNode, SharedRows)> = Vec::new();
    plan.apply_with_subqueries(|plan| {
        uses.extend(DataflowNode::of(plan).map(|node| (node.clone(), SharedRows::default())));
        Ok(TreeNodeRecursion::Continue)
    })?;
    if uses.is_empty() {
        return Ok(None);
    }

    let lowered = plan.clone().transform_down_with_subqueries(|plan| {
        let inner = crate::unfenced(&plan);
        let Some(node) = DataflowNode::of(inner.unwrap_or(&plan)) else {
            return Ok(inner.cloned().map_or(Transformed::no(plan), Transformed::yes));
        };
        let mut same = uses.iter().filter(|(other, _)| node.is_same_loop(other));
        Ok(Transformed::yes(match (same.next(), same.next()) {
            // Each reader gets the same copy, so the run is the same whichever of them starts it.
            (Some((first, rows)), Some(_)) if !any_node(&plan, &changes_between_runs) => {
                rows.of(lower(first, options)?)
            }
            _ => lower(node, options)?,
        }))
    })?;
    Ok(Some(lowered.data))
}

/// The tables through which an enclosing recursion passes each round's rows.
fn changes_between_runs(plan: &LogicalPlan) -> bool {
    provider_of(plan).is_some_and(|table| table.is::<CteWorkTable>() || table.is::<StreamingTable>())
}

fn lower(node: &DataflowNode, options: &ConfigOptions) -> Result<LogicalPlan> {
    let definition = &node.definition;
    let mut hoister = Hoister { loops: vec![definition.id], recursions: Vec::new(), inputs: Vec::new() };
    let plans = node.plans.map(|plan| hoister.hoist(plan))?;

    let steps = definition.updates.iter().zip(&plans.steps);
    let steps = steps.map(|(&state, step)| format!("{} from {}", definition.states[state], outline(step)));
    let stop = definition.rounds.map_or(Stop::Converged, Stop::After);
    let description = LoopDescription {
        invariants: (0..hoister.inputs.len()).map(input_name).collect(),
        states: definition.states.iter().map(|state| state.name.clone()).collect(),
        step: steps.collect::<Vec<_>>().join("; "),
        parameters: identity::parameters(definition, &plans, options)?,
        ..LoopDescription::new(format!("loop {}", definition.name), stop, definition.schema.clone())
    };
    let only_scans = hoister.inputs.iter().map(|input| !any_node(input, &holds_rows)).collect();
    let plan = loop_plan(
        Arc::new(Dataflow { description, definition: definition.clone(), plans, only_scans }),
        hoister.inputs,
    )?;
    // The optimizer has run, so the fence has nothing to keep out.
    Ok(crate::unfenced(&plan).unwrap_or(&plan).clone())
}

/// A plan in one line, with each node's inputs in braces.
fn outline(plan: &LogicalPlan) -> String {
    let inputs: Vec<_> = plan.inputs().into_iter().map(outline).collect();
    match plan {
        LogicalPlan::TableScan(scan) => scan.table_name.table().to_owned(),
        LogicalPlan::SubqueryAlias(_) => inputs.concat(),
        _ => format!("{} {{{}}}", plan.display(), inputs.join(", ")),
    }
}

fn holds_rows(plan: &LogicalPlan) -> bool {
    use LogicalPlan::{Filter, Projection, SubqueryAlias, TableScan, Union};
    !matches!(plan, TableScan(_) | Projection(_) | Filter(_) | SubqueryAlias(_) | Union(_))
}

fn input_name(index: usize) -> String {
    format!("input {}", index + 1)
}

struct Hoister {
    /// The loop being lowered, and then those inside it that run again in each of its rounds.
    loops: Vec<LoopId>,
    /// Likewise for plain recursive queries, by name.
    recursions: Vec<String>,
    inputs: Vec<LogicalPlan>,
}

impl Hoister {
    /// Replaces each largest part of `plan` that does not vary with a scan of a new input.
    fn hoist(&mut self, plan: &LogicalPlan) -> Result<LogicalPlan> {
        let hoisted = plan.clone().transform_down_with_subqueries(|plan| {
            if matches!(plan, LogicalPlan::Subquery(_)) || any_node(&plan, &|node| self.varies(node)) {
                self.loops.extend(DataflowNode::of(&plan).map(|inner| inner.definition.id));
                if let LogicalPlan::RecursiveQuery(recursion) = &plan {
                    self.recursions.push(recursion.name.clone());
                }
                return Ok(Transformed::no(plan));
            }
            let (index, schema) = (self.inputs.len(), plan.schema().clone());
            let table =
                LoopTable { owner: self.loops[0], role: Role::Invariant(index), schema: schema.inner().clone() };
            self.inputs.push(plan);
            Ok(Transformed::yes(scan_as(input_name(index), Arc::new(table), schema)))
        })?;
        Ok(hoisted.data)
    }

    fn varies(&self, node: &LogicalPlan) -> bool {
        let work_table = provider_of(node).and_then(|table| table.downcast_ref::<CteWorkTable>());
        LoopTable::of(node).is_some_and(|table| self.loops.contains(&table.owner))
            || work_table.is_some_and(|table| self.recursions.iter().any(|name| name == table.name()))
    }
}
