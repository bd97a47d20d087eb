//! Hashing rows by key, for joins, aggregates and keyed states alike.
//!
//! NULL and NaN keys equal themselves, and the two zeros of a float are one key.

mod table;
pub(super) mod words;

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch, UInt32Array};
use datafusion::arrow::buffer::{NullBuffer, ScalarBuffer};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::arrow::row::{RowConverter, Rows, SortField};
use datafusion::common::Result;
use xxhash_rust::xxh3::xxh3_64;

pub(super) use table::{ABSENT, KeyTable};

/// The columns of a batch that form its key.
#[derive(Clone, Debug)]
pub(super) struct KeyColumns {
    columns: Vec<usize>,
    types: Vec<DataType>,
    /// Encodes keys that do not fit in a word.
    converter: Option<Arc<RowConverter>>,
}

/// The keys of a batch's rows.
pub(super) struct Keys {
    /// Each key itself, or the hash of its encoding.
    words: ScalarBuffer<i64>,
    encoded: Option<Rows>,
    /// Which keys have a NULL in them.
    nulls: Option<NullBuffer>,
}

impl KeyColumns {
    pub(super) fn new(schema: &Schema, columns: Vec<usize>) -> Result<Self> {
        let types: Vec<_> = columns.iter().map(|&column| schema.field(column).data_type().clone()).collect();
        let converter = match &types[..] {
            [] => None,
            [only] if words::fits(only) => None,
            _ => Some(Arc::new(RowConverter::new(types.iter().cloned().map(SortField::new).collect())?)),
        };
        Ok(Self { columns, types, converter })
    }

    /// The same key, in batches that begin with it.
    pub(super) fn leading(&self) -> Self {
        Self { columns: (0..self.columns.len()).collect(), ..self.clone() }
    }

    pub(super) fn columns(&self) -> &[usize] {
        &self.columns
    }

    pub(super) fn read(&self, batch: &RecordBatch) -> Result<Keys> {
        let arrays: Vec<_> = self.columns.iter().map(|&column| words::canonical(batch.column(column))).collect();
        let nulls =
            arrays.iter().fold(None, |all, array| NullBuffer::union(all.as_ref(), array.logical_nulls().as_ref()));
        let nulls = nulls.filter(|nulls| nulls.null_count() > 0);
        if let Some(converter) = &self.converter {
            let rows = converter.convert_columns(&arrays)?;
            let words = rows.iter().map(|row| xxh3_64(row.as_ref()) as i64).collect();
            return Ok(Keys { words, encoded: Some(rows), nulls });
        }
        let words = match (arrays.first(), &nulls) {
            (None, _) => vec![0; batch.num_rows()].into(),
            (Some(array), None) => words::encode(array),
            // Whatever lies under a NULL must not choose its partition.
            (Some(array), Some(nulls)) => {
                words::encode(array).iter().zip(nulls).map(|(&word, valid)| if valid { word } else { 0 }).collect()
            }
        };
        Ok(Keys { words, encoded: None, nulls })
    }

    /// The key columns of a table's entries.
    pub(super) fn arrays(&self, table: &KeyTable, ids: &[u32]) -> Result<Vec<ArrayRef>> {
        if let Some(converter) = &self.converter {
            let parser = converter.parser();
            let arrays = converter.convert_rows(ids.iter().map(|&id| parser.parse(table.encoding(id))))?;
            // Dictionaries come back as their values.
            return arrays.iter().zip(&self.types).map(|(array, data_type)| Ok(cast(array, data_type)?)).collect();
        }
        let Some(data_type) = self.types.first() else { return Ok(Vec::new()) };
        let nulls = table.null_id().map(|null| ids.iter().map(|&id| id != null).collect());
        Ok(vec![words::decode(ids.iter().map(|&id| table.word(id)).collect(), nulls, data_type)?])
    }
}

impl Keys {
    pub(super) fn has_null(&self, row: usize) -> bool {
        self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row))
    }

    /// The partition of each row, out of `2^bits`, where `bits` is at least 1. Partitions nest:
    /// with one more bit, partition `p` splits into `2p` and `2p + 1`.
    pub(super) fn partitions(&self, bits: u32) -> Vec<u32> {
        self.words.iter().map(|&word| (spread(word) >> (64 - bits)) as u32).collect()
    }
}

/// Multiplies by the golden ratio, which spaces a run of integers evenly in the top bits.
fn spread(word: i64) -> u64 {
    (word as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// A stable counting sort. Gives the rows in order of their ids, and where each id's rows start,
/// with the end last.
pub(super) fn sort_by_id(ids: &[u32], id_count: usize) -> (UInt32Array, Vec<u32>) {
    let mut starts = vec![0_u32; id_count + 1];
    ids.iter().for_each(|&id| starts[id as usize + 1] += 1);
    let mut total = 0;
    for start in &mut starts[1..] {
        total += std::mem::replace(start, total);
    }
    let mut order = vec![0; ids.len()];
    for (row, &id) in ids.iter().enumerate() {
        let place = starts[id as usize + 1];
        starts[id as usize + 1] = place + 1;
        order[place as usize] = row as u32;
    }
    (order.into(), starts)
}
