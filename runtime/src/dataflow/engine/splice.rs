//! Joining many short slices of a column, where making an array of each would cost more than copying it.

use std::ops::Range;

use datafusion::arrow::array::{Array, ArrayData, ArrayRef, RecordBatch, make_array};
use datafusion::arrow::buffer::{Buffer, MutableBuffer};
use datafusion::arrow::compute::concat;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;

/// One column of several batches.
pub(super) enum Splicer<'a> {
    /// Values of one width, and no NULLs.
    Plain {
        data_type: &'a DataType,
        width: usize,
        values: Vec<Buffer>,
    },
    Any(Vec<&'a ArrayRef>),
}

impl<'a> Splicer<'a> {
    /// There is at least one batch.
    pub(super) fn new(batches: &'a [RecordBatch], column: usize) -> Self {
        let arrays: Vec<_> = batches.iter().map(|batch| batch.column(column)).collect();
        let data_type = batches[0].column(column).data_type();
        match data_type.primitive_width() {
            Some(width) if arrays.iter().all(|array| array.null_count() == 0) => {
                let values = arrays.iter().map(|array| array.to_data());
                let values = values.map(|data| data.buffers()[0].slice(data.offset() * width)).collect();
                Self::Plain { data_type, width, values }
            }
            _ => Self::Any(arrays),
        }
    }

    /// Each slice is a batch's position and some of its rows. They come to `length` rows.
    pub(super) fn splice(&self, slices: &[(usize, Range<usize>)], length: usize) -> Result<ArrayRef> {
        match self {
            Self::Plain { data_type, width, values } => {
                let mut joined = MutableBuffer::new(length * width);
                for (batch, rows) in slices {
                    joined.extend_from_slice(&values[*batch][rows.start * width..rows.end * width]);
                }
                Ok(make_array(ArrayData::builder((*data_type).clone()).len(length).add_buffer(joined.into()).build()?))
            }
            Self::Any(arrays) => {
                let slices: Vec<_> =
                    slices.iter().map(|(batch, rows)| arrays[*batch].slice(rows.start, rows.len())).collect();
                Ok(concat(&slices.iter().map(AsRef::as_ref).collect::<Vec<&dyn Array>>())?)
            }
        }
    }
}
