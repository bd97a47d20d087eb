//! Expressions, with their scalar subqueries, and keys.

use std::sync::Arc;

use datafusion::arrow::datatypes::Schema;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::physical_planning_context::{
    PhysicalPlanningContext, ScalarSubqueryResults, SubqueryIndex,
};
use datafusion::logical_expr::{Expr, ExprSchemable};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{PhysicalExprRef, create_physical_expr};

use super::{Compiler, nullable};
use crate::dataflow::engine::{Operator, Stage};
use crate::dataflow::keys::KeyColumns;

impl Compiler<'_> {
    pub(super) fn expression(&mut self, expr: &Expr, schema: &DFSchema) -> Result<PhysicalExprRef> {
        create_physical_expr(expr, schema, self.props, &self.subqueries(expr)?)
    }

    /// Adds stages that compute the scalar subqueries of `expr`, and returns where it finds their values.
    pub(super) fn subqueries(&mut self, expr: &Expr) -> Result<PhysicalPlanningContext> {
        let mut subqueries = Vec::new();
        expr.apply(|expr| {
            if let Expr::ScalarSubquery(subquery) = expr
                && subquery.outer_ref_columns.is_empty()
            {
                subqueries.push(subquery.clone());
            }
            Ok(TreeNodeRecursion::Continue)
        })?;

        let results = ScalarSubqueryResults::new(subqueries.len());
        for (index, subquery) in subqueries.iter().enumerate() {
            let stage = self.stage(&subquery.subquery)?;
            self.push(Stage::Scalar { stage, results: results.clone(), index });
        }
        Ok(PhysicalPlanningContext::new(subqueries.into_iter().zip((0..).map(SubqueryIndex::new)).collect(), results))
    }

    /// The key that `exprs` make of `input`'s rows. Any that are not columns become columns, at the end.
    pub(super) fn keyed(
        &mut self,
        input: Operator,
        exprs: &[Expr],
        schema: &DFSchema,
    ) -> Result<(Operator, KeyColumns)> {
        let (mut outputs, mut fields) = (columns_of(input.schema()), input.schema().fields().to_vec());
        let mut key = Vec::new();
        for expr in exprs {
            if let Some(column) = column_index(expr, schema) {
                key.push(column);
            } else {
                key.push(outputs.len());
                outputs.push(self.expression(expr, schema)?);
                fields.push(expr.to_field(schema)?.1);
            }
        }
        let operator = match outputs.len() == input.schema().fields().len() {
            true => input,
            false => Operator::Project { input: Box::new(input), exprs: outputs, schema: nullable(&fields) },
        };
        let key = KeyColumns::new(operator.schema(), key)?;
        Ok((operator, key))
    }
}

pub(super) fn columns_of(schema: &Schema) -> Vec<PhysicalExprRef> {
    schema.fields().iter().enumerate().map(|(index, field)| Arc::new(Column::new(field.name(), index)) as _).collect()
}

/// The column that `expr` is, under any name.
pub(super) fn column_index(expr: &Expr, schema: &DFSchema) -> Option<usize> {
    match expr {
        Expr::Alias(alias) => column_index(&alias.expr, schema),
        Expr::Column(column) => schema.maybe_index_of_column(column),
        _ => None,
    }
}

/// The columns that `exprs` read, and a schema of those alone.
pub(super) fn used_columns(exprs: &[Expr], schema: &DFSchema) -> Result<(Vec<usize>, DFSchema)> {
    let columns = exprs.iter().flat_map(Expr::column_refs).map(|column| schema.index_of_column(column));
    let mut columns = columns.collect::<Result<Vec<_>>>()?;
    columns.sort_unstable();
    columns.dedup();
    let fields = columns.iter().map(|&column| schema.qualified_field(column));
    let fields = fields.map(|(qualifier, field)| (qualifier.cloned(), field.clone())).collect();
    Ok((columns, DFSchema::new_with_metadata(fields, Default::default())?))
}
