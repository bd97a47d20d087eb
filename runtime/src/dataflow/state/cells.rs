//! A column whose values change in place.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef};
use datafusion::arrow::datatypes::DataType;
use datafusion::arrow::row::{RowConverter, SortField};
use datafusion::common::{Result, internal_err};

use crate::dataflow::keys::words;

#[derive(Clone, Debug)]
pub(super) enum Cells {
    Words {
        data_type: DataType,
        words: Vec<i64>,
        /// Empty until the first NULL.
        is_null: Vec<bool>,
    },
    Encoded {
        converter: Arc<RowConverter>,
        rows: Vec<Box<[u8]>>,
        bytes: usize,
    },
}

/// The end of the order that a column keeps.
#[derive(Clone, Copy, Debug)]
pub(super) enum Extreme {
    Least,
    Greatest,
}

impl Cells {
    pub(super) fn new(data_type: &DataType) -> Result<Self> {
        if words::fits(data_type) {
            return Ok(Self::Words { data_type: data_type.clone(), words: Vec::new(), is_null: Vec::new() });
        }
        let converter = Arc::new(RowConverter::new(vec![SortField::new(data_type.clone())])?);
        Ok(Self::Encoded { converter, rows: Vec::new(), bytes: 0 })
    }

    pub(super) fn bytes(&self) -> usize {
        match self {
            Self::Words { words, is_null, .. } => 8 * words.capacity() + is_null.capacity(),
            Self::Encoded { rows, bytes, .. } => size_of::<Box<[u8]>>() * rows.capacity() + bytes,
        }
    }

    pub(super) fn gather(&self, ids: &[u32]) -> Result<ArrayRef> {
        match self {
            Self::Words { data_type, words, is_null } => {
                let nulls = (!is_null.is_empty()).then(|| ids.iter().map(|&id| !is_null[id as usize]).collect());
                words::decode(ids.iter().map(|&id| words[id as usize]).collect(), nulls, data_type)
            }
            Self::Encoded { converter, rows, .. } => {
                let parser = converter.parser();
                Ok(converter.convert_rows(ids.iter().map(|&id| parser.parse(&rows[id as usize])))?.swap_remove(0))
            }
        }
    }

    /// Grows to `length` cells, and writes `values` in order. `ids` includes every new cell.
    /// `changed` hears of each write that makes a difference.
    pub(super) fn assign(
        &mut self,
        ids: &[u32],
        values: &ArrayRef,
        length: usize,
        mut changed: impl FnMut(u32),
    ) -> Result<()> {
        match self {
            Self::Words { data_type, words, is_null } => {
                words.resize(length, 0);
                if values.null_count() > 0 || !is_null.is_empty() {
                    is_null.resize(length, false);
                }
                let (is_float, nulls) = (data_type.is_floating(), values.nulls());
                for (row, (&id, &word)) in ids.iter().zip(&words::encode(values)).enumerate() {
                    let null = nulls.is_some_and(|nulls| nulls.is_null(row));
                    let was_null = is_null.get_mut(id as usize).is_some_and(|cell| std::mem::replace(cell, null));
                    let old = std::mem::replace(&mut words[id as usize], word);
                    if null != was_null || !(null || old == word || (is_float && words::same_float(old, word))) {
                        changed(id);
                    }
                }
            }
            Self::Encoded { converter, rows, bytes } => {
                rows.resize(length, Box::default());
                for (&id, row) in ids.iter().zip(&converter.convert_columns(std::slice::from_ref(values))?) {
                    let cell = &mut rows[id as usize];
                    if **cell != *row.data() {
                        *bytes = *bytes - allocated(cell) + allocated(row.data());
                        *cell = row.data().into();
                        changed(id);
                    }
                }
            }
        }
        Ok(())
    }

    /// As [`assign`](Self::assign), but writes only values that are more extreme, and passes over NULLs.
    pub(super) fn keep_extreme(
        &mut self,
        extreme: Extreme,
        ids: &[u32],
        values: &ArrayRef,
        length: usize,
        mut changed: impl FnMut(u32),
    ) -> Result<()> {
        let Self::Words { words, is_null, .. } = self else { return internal_err!("encoded cells have no order") };
        // Inverting every bit reverses the order.
        let invert = match extreme {
            Extreme::Least => 0,
            Extreme::Greatest => !0,
        };
        let known = words.len();
        words.resize(length, i64::MAX ^ invert);
        let offers = words::encode(&words::canonical(values));

        if values.null_count() == 0 && is_null.is_empty() {
            // Whether an offer wins is hard to predict, so this loop has no branch on it.
            let (mut winners, mut count) = (vec![0; ids.len()], 0);
            for (&id, &offer) in ids.iter().zip(&offers) {
                let cell = &mut words[id as usize];
                let (offer, held) = (offer ^ invert, *cell ^ invert);
                *cell = offer.min(held) ^ invert;
                winners[count] = id;
                count += usize::from(offer < held);
            }
            winners[..count].iter().copied().for_each(changed);
            return Ok(());
        }

        is_null.resize(known, false);
        is_null.resize(length, true);
        for (_, (&id, &offer)) in ids.iter().zip(&offers).enumerate().filter(|&(row, _)| values.is_valid(row)) {
            let cell = &mut words[id as usize];
            if std::mem::take(&mut is_null[id as usize]) || (offer ^ invert) < (*cell ^ invert) {
                *cell = offer;
                changed(id);
            }
        }
        Ok(())
    }
}

/// Allocators round small blocks up.
fn allocated(bytes: &[u8]) -> usize {
    bytes.len().next_multiple_of(16)
}
