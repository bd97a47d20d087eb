//! The list after `USING KEY`.

use cairnflow_runtime::dataflow::Key;
use datafusion::common::{DFSchema, Result, plan_err};
use datafusion::functions_aggregate::array_agg::array_agg_udaf;
use datafusion::functions_aggregate::first_last::{first_value_udaf, last_value_udaf};
use datafusion::logical_expr::planner::RelationPlannerContext;
use datafusion::logical_expr::{Expr, ExprFunctionExt};
use datafusion::sql::sqlparser::ast::{self, Function, FunctionArg, FunctionArgExpr, FunctionArguments, SelectItem};

use super::ast::KeyedCte;

/// `schema` has the CTE's columns.
pub(super) fn plan(cte: &KeyedCte, schema: &DFSchema, context: &mut dyn RelationPlannerContext) -> Result<Key> {
    let (mut columns, mut aggregates) = (Vec::new(), Vec::new());
    for item in &cte.key {
        match item {
            SelectItem::UnnamedExpr(ast::Expr::Identifier(column)) => {
                columns.push(context.normalize_ident(column.clone()))
            }
            // sqlparser takes a few words, such as `user`, for calls with no parentheses.
            SelectItem::UnnamedExpr(ast::Expr::Function(Function { name, args: FunctionArguments::None, .. })) => {
                columns.push(context.object_name_to_table_reference(name.clone())?.table().to_owned());
            }
            SelectItem::UnnamedExpr(call @ ast::Expr::Function(_)) => {
                aggregates.push(aggregate(call, schema, context)?)
            }
            SelectItem::ExprWithAlias { expr: call @ ast::Expr::Function(_), alias } => {
                aggregates.push(aggregate(call, schema, context)?.alias(context.normalize_ident(alias.clone())));
            }
            other => return plan_err!("the key of {} takes columns and aggregates, and {other} is neither", cte.name),
        }
    }
    let key = aggregates.into_iter().fold(Key::new(columns), Key::aggregate);
    Ok(if cte.is_union_all { key.forward_every_row() } else { key })
}

/// Also knows DuckDB's names for the aggregates that keyed recursions use most.
fn aggregate(call: &ast::Expr, schema: &DFSchema, context: &mut dyn RelationPlannerContext) -> Result<Expr> {
    let unknown = plain_call(call).filter(|(name, _)| context.context_provider().get_aggregate_meta(name).is_none());
    let Some((name, arguments)) = unknown else { return planned(call, schema, context) };
    let arguments = arguments.into_iter().map(|argument| context.sql_to_expr(argument.clone(), schema));
    let arguments = arguments.collect::<Result<Vec<_>>>()?;
    let first = |value: &Expr| first_value_udaf().call(vec![value.clone()]);
    let first_by = |value: &Expr, order: &Expr, ascending| {
        let is_known = value.clone().is_not_null().and(order.clone().is_not_null());
        first(value).order_by(vec![order.clone().sort(ascending, false)]).filter(is_known).build()
    };
    match (name.as_str(), &arguments[..]) {
        ("arg_min" | "argmin" | "min_by", [value, order]) => first_by(value, order, true),
        ("arg_max" | "argmax" | "max_by", [value, order]) => first_by(value, order, false),
        ("any_value", [value]) => first(value).filter(value.clone().is_not_null()).build(),
        ("first", [value]) => Ok(first(value)),
        ("last", [_]) => Ok(last_value_udaf().call(arguments)),
        ("list", [_]) => Ok(array_agg_udaf().call(arguments)),
        _ => planned(call, schema, context),
    }
}

/// DataFusion gives `count(*)` an alias, which must not be taken for a column's name.
fn planned(call: &ast::Expr, schema: &DFSchema, context: &mut dyn RelationPlannerContext) -> Result<Expr> {
    Ok(context.sql_to_expr(call.clone(), schema)?.unalias())
}

/// The name and arguments of a call that has nothing else.
fn plain_call(call: &ast::Expr) -> Option<(String, Vec<&ast::Expr>)> {
    let ast::Expr::Function(function) = call else { return None };
    let ([name], FunctionArguments::List(list)) = (&function.name.0[..], &function.args) else { return None };
    let is_plain = list.duplicate_treatment.is_none()
        && list.clauses.is_empty()
        && function.filter.is_none()
        && function.null_treatment.is_none()
        && function.over.is_none()
        && function.within_group.is_empty();
    let arguments = list.args.iter().map(|argument| match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(argument)) => Some(argument),
        _ => None,
    });
    is_plain.then_some((name.as_ident()?.value.to_lowercase(), arguments.collect::<Option<_>>()?))
}
