//! How a keyed state takes in rows.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result, plan_datafusion_err, plan_err};
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::{EmptyRelation, Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, Volatility};
use datafusion::optimizer::simplify_expressions::ExprSimplifier;

use super::fit::coerced;
use crate::dataflow::compile::takes_any_order;
use crate::dataflow::plan::Keying;

/// The key of a state that is updated in place, and what becomes of the rows of one key.
///
/// By default each other column takes the last value to arrive, and the frontier is the keys that
/// are new or have changed. That is `USING KEY (…)` with `UNION`.
#[derive(Clone, Debug)]
pub struct Key {
    columns: Vec<String>,
    aggregates: Vec<Expr>,
    forwards_every_row: bool,
}

impl Key {
    /// A key of the columns with exactly these names.
    pub fn new(columns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            columns: columns.into_iter().map(Into::into).collect(),
            aggregates: Vec::new(),
            forwards_every_row: false,
        }
    }

    /// Makes a column an aggregate of every row that its key has had in any round. The column is the
    /// aggregate's alias, or else its first argument, as in `min(col("cost"))`.
    pub fn aggregate(mut self, aggregate: Expr) -> Self {
        self.aggregates.push(aggregate);
        self
    }

    /// Makes the frontier every row that the step gave, as `UNION ALL` does.
    pub fn forward_every_row(self) -> Self {
        Self { forwards_every_row: true, ..self }
    }

    /// The keying of a state that takes rows like `arriving`, and the columns that it then shows.
    pub(super) fn resolve(self, state: &str, arriving: &SchemaRef) -> Result<(Keying, SchemaRef)> {
        let index = |name: &str| {
            let names: Vec<_> = arriving.fields().iter().map(|field| field.name().as_str()).collect();
            let missing =
                || plan_datafusion_err!("the key of {state} names '{name}', but its columns are {}", names.join(", "));
            names.iter().position(|column| *column == name).ok_or_else(missing)
        };
        let mut columns = Vec::new();
        for column in self.columns.iter().map(|name| index(name)).collect::<Result<Vec<_>>>()? {
            if !columns.contains(&column) {
                columns.push(column);
            }
        }
        if columns.is_empty() {
            return plan_err!("the key of {state} needs at least one column that is not an aggregate");
        }

        let schema = Arc::new(DFSchema::try_from(arriving.clone())?);
        let (mut aggregates, mut visible) = (BTreeMap::new(), arriving.fields().to_vec());
        for aggregate in self.aggregates {
            let (name, aggregate) = (target(state, &aggregate)?, typed(state, aggregate, &schema)?);
            let column = index(&name)?;
            visible[column] = Arc::new(arriving.field(column).clone().with_data_type(aggregate.get_type(&schema)?));
            if columns.contains(&column) {
                return plan_err!("column '{name}' of {state} cannot be both a key and an aggregate");
            }
            if aggregates.insert(column, aggregate).is_some() {
                return plan_err!(
                    "column '{name}' of {state} has two aggregates: send one to another column with an alias"
                );
            }
        }
        Ok((
            Keying { columns, aggregates, forwards_every_row: self.forwards_every_row },
            Arc::new(Schema::new(visible)),
        ))
    }
}

/// The name of the column that an aggregate fills.
fn target(state: &str, aggregate: &Expr) -> Result<String> {
    match aggregate {
        Expr::Alias(alias) => Ok(alias.name.clone()),
        Expr::AggregateFunction(call) => match call.params.args.first() {
            Some(Expr::Column(column)) => Ok(column.name.clone()),
            _ => plan_err!("{aggregate} in the key of {state} needs an alias, to say which column it fills"),
        },
        other => plan_err!("the key of {state} takes columns and aggregates, and {other} is neither"),
    }
}

/// The bare aggregate, with its arguments ready to run.
fn typed(state: &str, aggregate: Expr, schema: &Arc<DFSchema>) -> Result<Expr> {
    let bare = |expr: Expr| {
        let unaliased = expr.transform_up(|expr| Ok(Transformed::yes(expr.unalias())));
        unaliased.map(|expr| expr.data)
    };
    let aggregate = unnormalize_col(bare(aggregate)?);
    if !matches!(aggregate, Expr::AggregateFunction(_)) {
        return plan_err!("the key of {state} takes columns and aggregates, and {aggregate} is neither");
    }
    if !takes_any_order(&aggregate) {
        return plan_err!("{aggregate} cannot be in the key of {state}: it needs all of its rows sorted at once");
    }
    let rows = LogicalPlan::EmptyRelation(EmptyRelation { produce_one_row: false, schema: schema.clone() });
    let plan = LogicalPlanBuilder::from(rows).aggregate(Vec::<Expr>::new(), [aggregate])?.build()?;
    // Some functions, such as `coalesce`, run only as what they simplify to.
    let simplifier = ExprSimplifier::new(SimplifyContext::builder().with_schema(schema.clone()).build());
    let aggregate = bare(coerced(&plan)?.expressions().swap_remove(0))?;
    let aggregate = aggregate.map_children(|argument| simplifier.simplify(argument).map(Transformed::yes))?.data;
    let is_stable =
        |expr: &Expr| matches!(expr, Expr::ScalarFunction(it) if it.func.signature().volatility == Volatility::Stable);
    if aggregate.exists(|expr| Ok(is_stable(expr)))? {
        return plan_err!(
            "{aggregate} in the key of {state} depends on the statement's time: compute its argument in the step"
        );
    }
    Ok(aggregate)
}
