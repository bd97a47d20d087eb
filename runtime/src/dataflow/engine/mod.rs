//! Runs a compiled step over hash partitions.
//!
//! An [`Operator`] gives a [`Flow`]: tasks that each push batches through filters, projections and
//! join probes without stopping. Where rows must meet by key, the flow is scattered into a
//! partitioned [`Relation`], unless it is partitioned so already. A partition is sized to suit the
//! cache and the memory limit, and is the unit of both parallelism and spilling.

mod aggregate;
mod exchange;
mod flow;
mod fragment;
mod index;
mod join;
mod operator;
mod program;
mod relation;
mod splice;
mod workers;

use datafusion::arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use datafusion::arrow::compute::{CastOptions, cast_with_options};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::physical_expr::PhysicalExprRef;

pub(super) use aggregate::{Aggregation, Aggregator};
pub(super) use flow::{Flow, Placement, Task};
pub(super) use fragment::{Feed, Fragment};
pub(super) use index::Index;
pub(super) use join::{Condition, JoinKind, Lookup, Matcher, Matching, Pick};
pub(super) use operator::{Invariant, Operator, Scope, Source};
pub(super) use program::{Program, Stage};
pub(super) use relation::{Keeper, Piece, Relation};
pub(super) use workers::Workers;

/// A batch of a few columns of this length stays in the cache.
pub(super) const BATCH_ROWS: usize = 8192;

/// Makes a batch, casting any column whose type is not the schema's.
pub(super) fn batch_of(schema: &SchemaRef, mut columns: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    for (column, field) in columns.iter_mut().zip(schema.fields()) {
        if column.data_type() != field.data_type() {
            *column = cast_with_options(column, field.data_type(), &CastOptions { safe: false, ..Default::default() })?;
        }
    }
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(schema.clone(), columns, &options)?)
}

pub(super) fn conform(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    batch_of(schema, batch.columns().to_vec(), batch.num_rows())
}

pub(super) fn evaluate(expr: &PhysicalExprRef, batch: &RecordBatch) -> Result<ArrayRef> {
    expr.evaluate(batch)?.into_array(batch.num_rows())
}

/// Cuts a batch into slices of at most [`BATCH_ROWS`] rows.
pub(super) fn slices(batch: RecordBatch) -> impl Iterator<Item = RecordBatch> + Send {
    let rows = batch.num_rows();
    (0..rows).step_by(BATCH_ROWS).map(move |start| match rows {
        ..=BATCH_ROWS => batch.clone(),
        _ => batch.slice(start, BATCH_ROWS.min(rows - start)),
    })
}
