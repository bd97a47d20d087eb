//! Ids and their row numbers. Rows are in the order of the ids, so they do not depend on the input's order.

use std::hash::BuildHasher;
use std::sync::Arc;

use cairnflow_runtime::{Shelf, Shelved, Table};
use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, Int64Array, StringViewArray, UInt32Array, UInt64Array, downcast_integer_array,
};
use datafusion::arrow::compute::kernels::cmp::neq;
use datafusion::arrow::compute::{cast, nullif, take};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Result, exec_err, internal_err};
use datafusion::execution::memory_pool::MemoryReservation;
use foldhash::fast::RandomState;
use hashbrown::{HashMap, HashTable};
use rayon::prelude::*;

use super::Workspace;

/// The row of an id that has none.
pub(in crate::als) const UNKNOWN: u32 = u32::MAX;
/// Integers are counted in plain arrays while those of all threads have no more slots than this.
const MOST_COUNTERS: usize = 1 << 24;

/// Distinct ids in rising order, with an index.
#[derive(Debug)]
pub(in crate::als) struct Ids {
    values: ArrayRef,
    index: Index,
    _charge: MemoryReservation,
}

#[derive(Debug)]
enum Index {
    /// Integers that lie close together.
    Direct {
        least: u64,
        rows: Vec<u32>,
    },
    Integers(HashMap<u64, u32, RandomState>),
    Strings {
        strings: StringViewArray,
        rows: HashTable<u32>,
        hasher: RandomState,
    },
}

impl Ids {
    /// Indexes ids that are distinct and in rising order.
    pub(in crate::als) fn new(values: ArrayRef, shelf: &Shelf) -> Result<Self> {
        check_count(values.len())?;
        let index = if values.data_type().is_integer() {
            let keys = integer_keys(&values)?;
            match (keys.first(), keys.last()) {
                (Some(&least), Some(&most)) if (most - least) / 8 <= keys.len() as u64 + 8192 => {
                    let mut rows = vec![UNKNOWN; (most - least) as usize + 1];
                    keys.iter().zip(0..).for_each(|(key, row)| rows[(key - least) as usize] = row);
                    Index::Direct { least, rows }
                }
                _ => Index::Integers(keys.into_iter().zip(0..).collect()),
            }
        } else {
            let (strings, hasher, mut rows) =
                (as_views(&values)?, RandomState::default(), HashTable::with_capacity(values.len()));
            let hash = |row: &u32| hasher.hash_one(strings.value(*row as usize));
            (0..values.len() as u32).for_each(|row| _ = rows.insert_unique(hash(&row), row, hash));
            Index::Strings { strings, rows, hasher }
        };
        let index_bytes = match &index {
            Index::Direct { rows, .. } => size_of_val(&rows[..]),
            Index::Integers(rows) => rows.allocation_size(),
            Index::Strings { rows, .. } => rows.allocation_size() + values.len() * size_of::<u128>(),
        };
        Ok(Self { _charge: shelf.reserve(values.get_buffer_memory_size() + index_bytes, "the ids")?, values, index })
    }

    /// The distinct ids of a column that has no NULLs, and how many rows each has.
    pub(in crate::als) fn collect(table: &Table, column: usize, workspace: &Workspace) -> Result<(Self, Vec<u64>)> {
        let load =
            |batch: &Shelved| workspace.check_cancelled().and_then(|()| Ok(batch.load()?.column(column).clone()));
        let data_type = table.schema().field(column).data_type();
        let (values, counts): (ArrayRef, _) = if data_type.is_integer() {
            let (keys, counts): (Vec<u64>, _) =
                count_integers(table, |batch| integer_keys(&load(batch)?))?.into_iter().unzip();
            match data_type.is_signed_integer() {
                true => {
                    (Arc::new(Int64Array::from_iter_values(keys.into_iter().map(|key| (key ^ 1 << 63) as i64))), counts)
                }
                false => (Arc::new(UInt64Array::from(keys)), counts),
            }
        } else {
            let counted = count_by_hash(table, |batch, counts: &mut HashMap<String, u64, RandomState>| {
                as_views(&load(batch)?)?.iter().flatten().for_each(|id| *counts.entry_ref(id).or_default() += 1);
                Ok(())
            })?;
            let strings = StringViewArray::from_iter_values(counted.iter().map(|(id, _)| id));
            (Arc::new(strings), counted.into_iter().map(|(_, count)| count).collect())
        };
        Ok((Self::new(cast(&values, data_type)?, &workspace.shelf)?, counts))
    }

    pub(in crate::als) fn len(&self) -> usize {
        self.values.len()
    }

    pub(in crate::als) fn values(&self) -> &ArrayRef {
        &self.values
    }

    pub(in crate::als) fn at(&self, rows: impl Into<UInt32Array>) -> Result<ArrayRef> {
        Ok(take(&self.values, &rows.into(), None)?)
    }

    /// The row of each id, or [`UNKNOWN`]. The ids may be of any type that ids can have.
    pub(in crate::als) fn rows_of(&self, ids: &ArrayRef) -> Result<Vec<u32>> {
        let ids = conform(ids, self.values.data_type())?;
        let mut found: Vec<u32> = match &self.index {
            Index::Direct { least, rows } => {
                let row = |key: u64| usize::try_from(key.wrapping_sub(*least)).ok().and_then(|slot| rows.get(slot));
                integer_keys(&ids)?.iter().map(|&key| row(key).copied().unwrap_or(UNKNOWN)).collect()
            }
            Index::Integers(rows) => {
                integer_keys(&ids)?.iter().map(|key| rows.get(key).copied().unwrap_or(UNKNOWN)).collect()
            }
            Index::Strings { strings, rows, hasher } => {
                let row = |id: &str| rows.find(hasher.hash_one(id), |&row| strings.value(row as usize) == id);
                as_views(&ids)?.iter().map(|id| id.and_then(row).copied().unwrap_or(UNKNOWN)).collect()
            }
        };
        if let Some(nulls) = ids.nulls() {
            found.iter_mut().zip(nulls).filter(|(_, is_valid)| !is_valid).for_each(|(row, _)| *row = UNKNOWN);
        }
        Ok(found)
    }
}

/// Ids as another type, with NULL for those that it cannot hold. `'007'` is not the integer 7.
pub(in crate::als) fn conform(ids: &ArrayRef, data_type: &DataType) -> Result<ArrayRef> {
    let converted = cast(ids, data_type)?;
    if ids.data_type().is_string() && data_type.is_integer() {
        return Ok(nullif(&converted, &neq(&cast(&converted, ids.data_type())?, ids)?)?);
    }
    Ok(converted)
}

pub(super) fn check_count(ids: usize) -> Result<()> {
    if ids >= UNKNOWN as usize { exec_err!("at most {} distinct ids are supported", UNKNOWN - 1) } else { Ok(()) }
}

pub(super) fn as_views(ids: &ArrayRef) -> Result<StringViewArray> {
    Ok(cast(ids, &DataType::Utf8View)?.as_string_view().clone())
}

/// Integers of any width as `u64`s in the same order.
fn integer_keys(ids: &ArrayRef) -> Result<Vec<u64>> {
    let sign = u64::from(ids.data_type().is_signed_integer()) << 63;
    downcast_integer_array!(
        ids => Ok(ids.values().iter().map(|&id| i128::from(id) as u64 ^ sign).collect()),
        other => internal_err!("{other} is not an integer type")
    )
}

/// Shares a table's batches among at most `threads` tasks.
fn shares(table: &Table, threads: usize) -> impl ParallelIterator<Item = &[Shelved]> {
    table.batches().par_chunks(table.batches().len().div_ceil(threads.min(rayon::current_num_threads())).max(1))
}

/// Each distinct key and its count, in rising order.
fn count_integers(table: &Table, keys_of: impl Fn(&Shelved) -> Result<Vec<u64>> + Sync) -> Result<Vec<(u64, u64)>> {
    let widest = |a: (u64, u64), b: (u64, u64)| (a.0.min(b.0), a.1.max(b.1));
    let extent =
        |batch| keys_of(batch).map(|keys| keys.iter().fold((u64::MAX, 0), |extent, &key| widest(extent, (key, key))));
    let (least, most) = table.batches().par_iter().map(extent).try_reduce(|| (u64::MAX, 0), |a, b| Ok(widest(a, b)))?;

    let span = most.saturating_sub(least);
    if span >= MOST_COUNTERS.min(4 * table.rows()) as u64 {
        return count_by_hash(table, |batch, counts| {
            keys_of(batch)?.into_iter().for_each(|key| *counts.entry(key).or_default() += 1);
            Ok(())
        });
    }
    let slots = span as usize + 1;
    let count = |batches: &[Shelved]| {
        let mut counts = vec![0_u32; slots];
        for batch in batches {
            for key in keys_of(batch)? {
                let count = &mut counts[(key - least) as usize];
                *count = count.saturating_add(1);
            }
        }
        Ok(counts)
    };
    let counted: Vec<Vec<u32>> = shares(table, MOST_COUNTERS / slots).map(count).collect::<Result<_>>()?;
    let total = |slot: usize| (least + slot as u64, counted.iter().map(|counts| u64::from(counts[slot])).sum());
    Ok((0..slots).map(total).filter(|&(_, count)| count > 0).collect())
}

fn count_by_hash<K: Ord + std::hash::Hash + Send>(
    table: &Table,
    count: impl Fn(&Shelved, &mut HashMap<K, u64, RandomState>) -> Result<()> + Sync,
) -> Result<Vec<(K, u64)>> {
    let count_share = |batches: &[Shelved]| {
        let mut counts = HashMap::default();
        batches.iter().try_for_each(|batch| count(batch, &mut counts)).map(|()| counts)
    };
    let counts = shares(table, usize::MAX).map(count_share).try_reduce_with(|mut all, more| {
        more.into_iter().for_each(|(id, count)| *all.entry(id).or_default() += count);
        Ok(all)
    });
    let mut sorted: Vec<_> = counts.transpose()?.into_iter().flatten().collect();
    sorted.par_sort_unstable();
    Ok(sorted)
}
