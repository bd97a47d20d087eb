//! A digest of a multiset of rows: the sum of a hash of each, so order and batching do not count.

use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::datatypes::{ArrowNativeType, DataType, Schema};
use datafusion::arrow::row::{RowConverter, SortField};
use datafusion::arrow::util::display::array_value_to_string;
use datafusion::common::Result;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

const NULL_WORD: u64 = 0x9e37_79b9_7f4a_7c15;

/// Tells whether two tables hold the same rows. It guards against accidents, not against forgery.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Digest {
    rows: u64,
    sum: u64,
}

impl Digest {
    /// Counts in a batch's rows.
    pub(crate) fn add(&mut self, batch: &RecordBatch) -> Result<()> {
        let mut hashes = vec![0; batch.num_rows()];
        for column in batch.columns() {
            hash_column(column, &mut hashes)?;
        }
        self.merge(Self { rows: hashes.len() as u64, sum: hashes.into_iter().fold(0, u64::wrapping_add) });
        Ok(())
    }

    /// Counts in the rows of another part of the table.
    pub(crate) fn merge(&mut self, other: Self) {
        self.rows += other.rows;
        self.sum = self.sum.wrapping_add(other.sum);
    }

    /// How many rows have been counted.
    pub(crate) fn rows(&self) -> u64 {
        self.rows
    }

    /// The digest as text, which also tells apart equal bits of different types.
    pub(crate) fn to_text(self, schema: &Schema) -> String {
        let types: String = schema.fields().iter().map(|field| format!("{};", field.data_type())).collect();
        format!("{:016x}{:016x}", self.sum, xxh3_64(types.as_bytes()))
    }
}

/// SplitMix64's finaliser. It is not linear, so swapping values between rows changes the sum.
fn mix(mut word: u64) -> u64 {
    word = (word ^ (word >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    word = (word ^ (word >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ (word >> 31)
}

fn hash_column(column: &ArrayRef, hashes: &mut [u64]) -> Result<()> {
    let text = |text: Option<&str>| xxh3_64(text.unwrap_or_default().as_bytes());
    match (column.data_type(), column.data_type().primitive_width()) {
        (_, Some(4)) => hash_fixed::<u32>(column, hashes),
        (_, Some(8)) => hash_fixed::<u64>(column, hashes),
        (DataType::Utf8, _) => hash_words(column, column.as_string::<i32>().iter().map(text), hashes),
        (DataType::Utf8View, _) => hash_words(column, column.as_string_view().iter().map(text), hashes),
        (other, _) if RowConverter::supports_fields(&[SortField::new(other.clone())]) => {
            let converter = RowConverter::new(vec![SortField::new(other.clone())])?;
            let rows = converter.convert_columns(std::slice::from_ref(column))?;
            hash_words(column, rows.iter().map(|row| xxh3_64(row.as_ref())), hashes);
        }
        _ => {
            let texts = (0..column.len()).map(|row| array_value_to_string(column, row));
            let texts = texts.collect::<Result<Vec<_>, _>>()?;
            hash_words(column, texts.iter().map(|value| text(Some(value))), hashes);
        }
    }
    Ok(())
}

fn hash_fixed<T: ArrowNativeType + Into<u64>>(column: &ArrayRef, hashes: &mut [u64]) {
    let data = column.to_data();
    hash_words(column, data.buffer::<T>(0).iter().map(|&bits| bits.into()), hashes);
}

fn hash_words(column: &ArrayRef, words: impl Iterator<Item = u64>, hashes: &mut [u64]) {
    let with_value = |hash: u64, word: u64| mix(hash.wrapping_add(1) ^ word);
    match column.logical_nulls().filter(|nulls| nulls.null_count() > 0) {
        None => hashes.iter_mut().zip(words).for_each(|(hash, word)| *hash = with_value(*hash, word)),
        Some(nulls) => hashes.iter_mut().zip(words).zip(&nulls).for_each(|((hash, word), valid)| {
            *hash = if valid { with_value(*hash, word) } else { mix(mix(*hash ^ NULL_WORD)) };
        }),
    }
}
