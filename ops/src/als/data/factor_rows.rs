//! Factor tables as Arrow columns, `features` and `intercept`: the form of checkpoints, models and results.

use std::ops::Range;
use std::sync::Arc;

use cairnflow_kernels::Factors;
use datafusion::arrow::array::{Array, ArrayRef, AsArray, Float32Array, ListArray, RecordBatch};
use datafusion::arrow::buffer::OffsetBuffer;
use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Float32Type, Schema};
use datafusion::common::{Result, exec_datafusion_err};

fn element() -> FieldRef {
    Arc::new(Field::new("element", DataType::Float32, false))
}

pub(in crate::als) fn factor_fields() -> [Field; 2] {
    [Field::new("features", DataType::List(element()), false), Field::new("intercept", DataType::Float32, false)]
}

/// Some rows as the columns of [`factor_fields`].
pub(in crate::als) fn factor_rows(factors: &Factors, rows: Range<usize>) -> [ArrayRef; 2] {
    let mut values = Vec::with_capacity(rows.len() * factors.rank());
    rows.clone().for_each(|row| values.extend_from_slice(factors.row(row)));
    let offsets = OffsetBuffer::from_repeated_length(factors.rank(), rows.len());
    let features = ListArray::new(element(), offsets, Arc::new(Float32Array::from(values)), None);
    [Arc::new(features), Arc::new(Float32Array::from(factors.intercepts()[rows].to_vec()))]
}

/// Some rows as a batch of [`factor_fields`].
pub(in crate::als) fn factor_rows_batch(factors: &Factors, rows: Range<usize>) -> Result<RecordBatch> {
    Ok(RecordBatch::try_new(Arc::new(Schema::new(factor_fields().to_vec())), factor_rows(factors, rows).to_vec())?)
}

/// A batch's `features` and any `intercept`, checked to be whole rows of one rank.
pub(in crate::als) struct FactorRows<'a> {
    rank: usize,
    values: &'a [f32],
    intercepts: Option<&'a [f32]>,
}

impl<'a> FactorRows<'a> {
    pub(in crate::als) fn new(batch: &'a RecordBatch, rank: usize) -> Result<Self> {
        let floats =
            |column: &'a ArrayRef| column.as_primitive_opt::<Float32Type>().filter(|floats| floats.null_count() == 0);
        let values = batch.column_by_name("features").and_then(|features| {
            let lists = features.as_list_opt::<i32>().filter(|lists| lists.null_count() == 0)?;
            let values = floats(lists.values()).filter(|_| lists.offsets().lengths().all(|length| length == rank))?;
            Some(&values.values()[lists.offsets()[0] as usize..][..rank * lists.len()])
        });
        let values = values.ok_or_else(|| exec_datafusion_err!("the features are not lists of {rank} floats"))?;
        let intercepts = batch.column_by_name("intercept").and_then(floats).map(|intercepts| &intercepts.values()[..]);
        Ok(Self { rank, values, intercepts })
    }

    pub(in crate::als) fn iter(&self) -> impl Iterator<Item = (&'a [f32], f32)> + '_ {
        let rows = self.values.chunks_exact(self.rank).enumerate();
        rows.map(|(row, factors)| (factors, self.intercepts.map_or(0.0, |intercepts| intercepts[row])))
    }

    /// Sets consecutive rows of `table`, from `first` on, and returns the row after them.
    pub(in crate::als) fn copy_into(&self, table: &mut Factors, first: usize) -> Result<usize> {
        let end = first + self.values.len() / self.rank;
        if end > table.rows() {
            return Err(exec_datafusion_err!("there are more rows of factors than the {} expected", table.rows()));
        }
        let mut rows = table.rows_mut();
        self.iter().zip(first..).for_each(|((factors, intercept), row)| rows.set(row, factors, intercept));
        Ok(end)
    }
}
