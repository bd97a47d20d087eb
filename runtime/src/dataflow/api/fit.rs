//! Whether rows fit a state.

use std::sync::Arc;

use datafusion::arrow::compute::can_cast_types;
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::{DFSchema, Result, plan_err};
use datafusion::config::ConfigOptions;
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::AnalyzerRule;
use datafusion::optimizer::analyzer::type_coercion::TypeCoercion;

/// A plan's types are not final until it has been coerced: a union has those of its first branch.
pub(super) fn coerced(plan: &LogicalPlan) -> Result<LogicalPlan> {
    TypeCoercion::new().analyze(plan.clone(), &ConfigOptions::default())
}

/// The columns of a state whose first rows have these.
pub(super) fn state_columns(state: &str, first_rows: &DFSchema) -> Result<SchemaRef> {
    let mut fields: Vec<Field> = Vec::new();
    for field in first_rows.fields() {
        let name = field.name();
        if field.data_type().is_null() {
            return plan_err!(
                "column '{name}' of {state} starts as a NULL with no type: cast it to the type that it will hold"
            );
        }
        if fields.iter().any(|other| other.name() == name) {
            return plan_err!("{state} has two columns named '{name}'");
        }
        fields.push(field.as_ref().clone().with_data_type(plain(field.data_type()).clone()).with_nullable(true));
    }
    Ok(Arc::new(Schema::new(fields)))
}

/// Columns are matched by position, as in a union.
pub(super) fn check_step(state: &str, columns: &Schema, step: &DFSchema) -> Result<()> {
    let (wanted, given) = (columns.fields().len(), step.fields().len());
    if wanted != given {
        return plan_err!("{state} has {wanted} columns, but its step gives {given}");
    }
    for (column, value) in columns.fields().iter().zip(step.fields()) {
        let (name, to, from) = (column.name(), column.data_type(), value.data_type());
        if !fits(from, to) {
            return plan_err!(
                "column '{name}' of {state} starts as {to}, but its step gives {from}: cast one of them to the other's type"
            );
        }
    }
    Ok(())
}

/// A value fits a type of its own kind. Too large a value is an error when it comes, but a dropped
/// fraction or time of day would be silent.
fn fits(from: &DataType, to: &DataType) -> bool {
    use DataType::{Date32, Date64, FixedSizeList, LargeList, List, Null, Struct, Timestamp};
    let same_kind = match (plain(from), plain(to)) {
        (Null, _) | (Date32 | Date64, Date32 | Date64 | Timestamp(..)) => true,
        (from, to) if to.is_integer() => from.is_integer() || scale(from) == Some(0),
        (from, to) if to.is_numeric() => from.is_numeric(),
        (from, to) if to.is_string() => from.is_string(),
        (from, to) if to.is_binary() => from.is_binary(),
        (List(from) | LargeList(from) | FixedSizeList(from, _), List(to) | LargeList(to) | FixedSizeList(to, _)) => {
            fits(from.data_type(), to.data_type())
        }
        (Struct(from), Struct(to)) => {
            let same = |(a, b): (&Arc<Field>, &Arc<Field>)| a.name() == b.name() && fits(a.data_type(), b.data_type());
            from.len() == to.len() && from.iter().zip(to).all(same)
        }
        (from, to) => std::mem::discriminant(from) == std::mem::discriminant(to),
    };
    same_kind && can_cast_types(from, to)
}

fn scale(data_type: &DataType) -> Option<i8> {
    use DataType::{Decimal32, Decimal64, Decimal128, Decimal256};
    match data_type {
        Decimal32(_, scale) | Decimal64(_, scale) | Decimal128(_, scale) | Decimal256(_, scale) => Some(*scale),
        _ => None,
    }
}

fn plain(data_type: &DataType) -> &DataType {
    match data_type {
        DataType::Dictionary(_, values) => values,
        other => other,
    }
}
