//! What a keyed state stores, and how a row that arrives changes it.

use std::sync::Arc;

use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::{DFSchema, Result};
use datafusion::functions_aggregate::min_max::{Max, Min};
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::aggregate::{LoweredAggregate, LoweredAggregateBuilder};

use super::cells::{Cells, Extreme};
use crate::dataflow::engine::Aggregator;
use crate::dataflow::keys::{KeyColumns, words};
use crate::dataflow::plan::{Keying, StateDefinition};

/// How the rows of a key become the value of one column.
#[derive(Debug)]
pub(super) enum Fold {
    Last,
    /// A minimum or maximum of words, which needs no partial result beside it.
    Extreme(Extreme, PhysicalExprRef),
    /// Any other aggregate. Its partial result is in the stored columns from `partial` on.
    Aggregate {
        aggregator: Aggregator,
        partial: usize,
    },
}

#[derive(Debug)]
pub(crate) struct Layout {
    /// The same columns in arriving, visible and stored rows.
    pub(crate) key: KeyColumns,
    /// Each column that is not in the key, with its fold.
    pub(super) folds: Vec<(usize, Fold)>,
    /// Whether the frontier is every row that arrived, and not the keys that changed.
    pub(super) forwards_every_row: bool,
    pub(super) visible: SchemaRef,
    /// The visible columns, and then partial results.
    pub(super) stored: SchemaRef,
    /// For each stored column. Those of the key stay empty, since the hash table has their values.
    pub(super) empty_cells: Vec<Cells>,
}

impl Layout {
    pub(crate) fn new(state: &StateDefinition, keying: &Keying, props: &ExecutionProps) -> Result<Arc<Self>> {
        let (arriving, planning) = (DFSchema::try_from(state.arriving.clone())?, PhysicalPlanningContext::default());
        let lower =
            |expr: &Expr| LoweredAggregateBuilder::new(expr, &arriving, &state.arriving, props, &planning).build();

        let (mut folds, mut stored) = (Vec::new(), state.visible.fields().to_vec());
        for column in (0..stored.len()).filter(|column| !keying.columns.contains(column)) {
            let fold = match keying.aggregates.get(&column).map(lower).transpose()? {
                None => Fold::Last,
                Some(lowered) => match extreme_of(&lowered) {
                    Some(fold) => fold,
                    None => {
                        let (aggregator, partial) = (Aggregator::new(lowered)?, stored.len());
                        stored.extend(aggregator.partial_fields.iter().cloned());
                        Fold::Aggregate { aggregator, partial }
                    }
                },
            };
            folds.push((column, fold));
        }
        Ok(Arc::new(Self {
            key: KeyColumns::new(&state.arriving, keying.columns.clone())?,
            folds,
            forwards_every_row: keying.forwards_every_row,
            visible: state.visible.clone(),
            empty_cells: stored.iter().map(|field| Cells::new(field.data_type())).collect::<Result<_>>()?,
            stored: Arc::new(Schema::new(stored)),
        }))
    }

    /// The stored columns that have cells.
    pub(super) fn cell_columns(&self) -> impl Iterator<Item = usize> {
        (0..self.empty_cells.len()).filter(|column| !self.key.columns().contains(column))
    }
}

fn extreme_of(LoweredAggregate { aggregate, filter, .. }: &LoweredAggregate) -> Option<Fold> {
    let function = aggregate.fun().inner();
    let extreme = match (function.is::<Min>(), function.is::<Max>()) {
        (true, _) => Extreme::Least,
        (_, true) => Extreme::Greatest,
        _ => return None,
    };
    let argument = aggregate.expressions().pop()?;
    (filter.is_none() && words::fits(aggregate.field().data_type())).then_some(Fold::Extreme(extreme, argument))
}
