//! `WITH RECURSIVE … USING KEY`, with the meaning that DuckDB 2.0 gives it.
//!
//! sqlparser does not know the clause, so `tokens` turns the CTE's query into a call of a table
//! function, which the planner here turns into a loop.

mod ast;
mod key;
mod tokens;

use cairnflow_runtime::dataflow::LoopBuilder;
use datafusion::common::{Result, TableReference, plan_err};
use datafusion::logical_expr::planner::{PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, lit};
use datafusion::sql::sqlparser::ast::{Query, TableFactor};
use parking_lot::Mutex;

use ast::KeyedCte;
pub(super) use tokens::rewrite;

/// Plans the keyed CTEs of one statement.
#[derive(Debug, Default)]
pub(super) struct KeyedRecursion {
    /// The tables of loops, which their steps refer to by position.
    tables: Mutex<Vec<LogicalPlan>>,
}

impl RelationPlanner for KeyedRecursion {
    fn plan_relation(
        &self,
        relation: TableFactor,
        context: &mut dyn RelationPlannerContext,
    ) -> Result<RelationPlanning> {
        let plan = match KeyedCte::of(&relation)? {
            Some(cte) => Some(self.plan_loop(cte, context)?),
            None => ast::table_position(&relation).and_then(|position| self.tables.lock().get(position).cloned()),
        };
        Ok(match plan {
            Some(plan) => RelationPlanning::Planned(Box::new(PlannedRelation::new(plan, None))),
            None => RelationPlanning::Original(Box::new(relation)),
        })
    }
}

impl KeyedRecursion {
    fn plan_loop(&self, cte: KeyedCte, context: &mut dyn RelationPlannerContext) -> Result<LogicalPlan> {
        let name = context.normalize_ident(cte.name.clone());
        let columns: Vec<_> = cte.columns.iter().map(|column| context.normalize_ident(column.clone())).collect();
        let first_rows = renamed(plan_query(cte.anchor(), context)?, &name, columns)?;
        let key = key::plan(&cte, first_rows.schema(), context)?;

        let mut builder = LoopBuilder::new(&name);
        let state = builder.state(&name, first_rows.clone(), Some(key.clone()))?;
        let (frontier, whole) = (self.register(builder.frontier(state)?), self.register(builder.rows(state)?));
        let step = plan_query(cte.step(&name, frontier, whole, &|name| context.normalize_ident(name))?, context)?;
        let is_recursive = builder.is_read_by(&step);
        builder.update(state, step.clone())?;
        if is_recursive {
            let result = builder.rows(state)?;
            return builder.finish(result);
        }

        // A second term that never reads the CTE runs once, so its rows are first rows too.
        let mut builder = LoopBuilder::new(&name);
        let state = builder.state(&name, LogicalPlanBuilder::from(first_rows).union(step)?.build()?, Some(key))?;
        builder.update(state, LogicalPlanBuilder::from(builder.frontier(state)?).filter(lit(false))?.build()?)?;
        let result = builder.rows(state)?;
        builder.finish(result)
    }

    fn register(&self, table: LogicalPlan) -> usize {
        let mut tables = self.tables.lock();
        tables.push(table);
        tables.len() - 1
    }
}

fn plan_query(query: Query, context: &mut dyn RelationPlannerContext) -> Result<LogicalPlan> {
    context.plan(TableFactor::Derived { lateral: false, subquery: Box::new(query), alias: None, sample: None })
}

/// The anchor under the CTE's name, and under the names of its column list if it has one.
fn renamed(anchor: LogicalPlan, name: &str, names: Vec<String>) -> Result<LogicalPlan> {
    let columns = anchor.schema().columns();
    let mut anchor = LogicalPlanBuilder::from(anchor);
    if !names.is_empty() {
        if names.len() != columns.len() {
            return plan_err!("{name} lists {} columns, but its first term gives {}", names.len(), columns.len());
        }
        anchor =
            anchor.project(columns.into_iter().zip(names).map(|(column, name)| Expr::Column(column).alias(name)))?;
    }
    anchor.alias(TableReference::bare(name))?.build()
}
