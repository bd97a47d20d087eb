//! One partition of a keyed state.

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::common::Result;
use datafusion::logical_expr::{EmitTo, GroupsAccumulator};

use super::cells::Cells;
use super::layout::{Fold, Layout};
use crate::dataflow::engine::{Aggregator, batch_of, evaluate};
use crate::dataflow::keys::{ABSENT, KeyTable};

#[derive(Clone, Debug)]
pub(super) struct Shard {
    pub(super) keys: KeyTable,
    columns: Vec<Cells>,
    /// The keys that have had a row in this round, if a fold needs to know.
    touched: Subset,
    /// The keys that are new or different in this round, if those are the frontier.
    changed: Subset,
}

/// Some of a shard's keys, numbered in order of arrival. Clearing it costs no more than filling it did.
#[derive(Clone, Debug, Default)]
struct Subset {
    ids: Vec<u32>,
    numbers: Vec<u32>,
}

/// What a fold holds back until the round's end, for each touched key. A value that changes and
/// changes back within a round has not changed.
enum Pending<'a> {
    Nothing,
    Last(Cells),
    Aggregate { aggregator: &'a Aggregator, partial: usize, accumulator: Box<dyn GroupsAccumulator> },
}

/// Folds one round's rows into a shard.
pub(super) struct Merge<'a> {
    shard: &'a mut Shard,
    layout: &'a Layout,
    pending: Vec<Pending<'a>>,
    /// How many keys the shard had before the round.
    known: u32,
}

impl Shard {
    pub(super) fn new(layout: &Layout, bits: u32) -> Self {
        let (touched, changed) = Default::default();
        Self { keys: KeyTable::new(bits), columns: layout.empty_cells.clone(), touched, changed }
    }

    pub(super) fn bytes(&self) -> usize {
        let numbers = self.touched.numbers.capacity() + self.changed.numbers.capacity();
        self.keys.bytes() + self.columns.iter().map(Cells::bytes).sum::<usize>() + 4 * numbers
    }

    /// Adds rows that have every stored column.
    pub(super) fn load(&mut self, layout: &Layout, stored: &RecordBatch) -> Result<()> {
        let (ids, length) = (self.keys.insert(&layout.key.read(stored)?), self.keys.len());
        layout
            .cell_columns()
            .try_for_each(|column| self.columns[column].assign(&ids, stored.column(column), length, drop))
    }

    /// Some stored columns of some keys.
    pub(super) fn gather(&self, layout: &Layout, columns: &[usize], ids: &[u32]) -> Result<Vec<ArrayRef>> {
        let place_in_key = |column: &usize| layout.key.columns().iter().position(|key| key == column);
        let wants_key = columns.iter().any(|column| place_in_key(column).is_some());
        let key = if wants_key { layout.key.arrays(&self.keys, ids)? } else { Vec::new() };
        let gather = |column: &usize| match place_in_key(column) {
            Some(place) => Ok(key[place].clone()),
            None => self.columns[*column].gather(ids),
        };
        columns.iter().map(gather).collect()
    }
}

impl<'a> Merge<'a> {
    pub(super) fn begin(shard: &'a mut Shard, layout: &'a Layout) -> Result<Self> {
        let pending = layout.folds.iter().map(|(column, fold)| {
            Ok(match fold {
                Fold::Last if !layout.forwards_every_row => Pending::Last(layout.empty_cells[*column].clone()),
                Fold::Last | Fold::Extreme(..) => Pending::Nothing,
                Fold::Aggregate { aggregator, partial } => {
                    Pending::Aggregate { aggregator, partial: *partial, accumulator: aggregator.accumulator()? }
                }
            })
        });
        Ok(Self { pending: pending.collect::<Result<_>>()?, known: shard.keys.len() as u32, shard, layout })
    }

    pub(super) fn bytes(&self) -> usize {
        let bytes = self.pending.iter().map(|pending| match pending {
            Pending::Nothing => 0,
            Pending::Last(cells) => cells.bytes(),
            Pending::Aggregate { accumulator, .. } => accumulator.size(),
        });
        self.shard.bytes() + bytes.sum::<usize>()
    }

    pub(super) fn add(&mut self, rows: &RecordBatch) -> Result<()> {
        let first_new = self.shard.keys.len() as u32;
        let (ids, length) = (self.shard.keys.insert(&self.layout.key.read(rows)?), self.shard.keys.len());
        let holds_back = self.pending.iter().any(|pending| !matches!(pending, Pending::Nothing));
        let numbers = if holds_back { self.touch(&ids)? } else { Vec::new() };

        let Shard { columns, touched, changed, .. } = &mut *self.shard;
        let mut mark = changed.marker(self.layout, length);
        (first_new..length as u32).for_each(&mut mark);
        for ((column, fold), pending) in self.layout.folds.iter().zip(&mut self.pending) {
            let (cells, values) = (&mut columns[*column], rows.column(*column));
            match (fold, pending) {
                (_, Pending::Last(last)) => last.assign(&numbers, values, touched.ids.len(), drop)?,
                (_, Pending::Aggregate { aggregator, accumulator, .. }) => {
                    let groups: Vec<_> = numbers.iter().map(|&number| number as usize).collect();
                    aggregator.update(accumulator.as_mut(), rows, &groups, touched.ids.len())?;
                }
                (Fold::Extreme(extreme, argument), _) => {
                    cells.keep_extreme(*extreme, &ids, &evaluate(argument, rows)?, length, &mut mark)?;
                }
                _ => cells.assign(&ids, values, length, drop)?,
            }
        }
        Ok(())
    }

    /// Writes what was held back, and returns the visible rows of the keys that changed, if those are wanted.
    pub(super) fn finish(self) -> Result<Option<RecordBatch>> {
        let Self { shard, layout, pending, .. } = self;
        let (touched, length) = (shard.touched.take(), shard.keys.len());
        let mut mark = shard.changed.marker(layout, length);
        for (&(column, _), pending) in layout.folds.iter().zip(pending) {
            let values = match pending {
                Pending::Nothing => continue,
                Pending::Last(last) => last.gather(&(0..touched.len() as u32).collect::<Vec<_>>())?,
                Pending::Aggregate { aggregator, partial, mut accumulator } => {
                    let partials = accumulator.state(EmitTo::All)?;
                    for (cells, values) in shard.columns[partial..].iter_mut().zip(&partials) {
                        cells.assign(&touched, values, length, drop)?;
                    }
                    // Giving up its partial results has emptied the accumulator.
                    let mut accumulator = aggregator.accumulator()?;
                    accumulator.merge_batch(&partials, &(0..touched.len()).collect::<Vec<_>>(), touched.len())?;
                    accumulator.evaluate(EmitTo::All)?
                }
            };
            shard.columns[column].assign(&touched, &values, length, &mut mark)?;
        }
        drop(mark);

        let changed = shard.changed.take();
        if changed.is_empty() {
            return Ok(None);
        }
        let columns: Vec<_> = (0..layout.visible.fields().len()).collect();
        batch_of(&layout.visible, shard.gather(layout, &columns, &changed)?, changed.len()).map(Some)
    }

    /// Numbers the keys of some rows. Keys from earlier rounds go first, and bring their partial results.
    fn touch(&mut self, ids: &[u32]) -> Result<Vec<u32>> {
        let Shard { keys, columns, touched, .. } = &mut *self.shard;
        let first = touched.ids.len();
        touched.numbers.resize(keys.len(), ABSENT);
        for &id in ids.iter().filter(|&&id| id < self.known) {
            touched.add(id);
        }

        let (returning, count) = (&touched.ids[first..], touched.ids.len());
        for pending in self.pending.iter_mut().filter(|_| !returning.is_empty()) {
            if let Pending::Aggregate { aggregator, partial, accumulator } = pending {
                let cells = &columns[*partial..][..aggregator.partial_fields.len()];
                let partials = cells.iter().map(|cells| cells.gather(returning)).collect::<Result<Vec<_>>>()?;
                accumulator.merge_batch(&partials, &(first..count).collect::<Vec<_>>(), count)?;
            }
        }
        Ok(ids.iter().map(|&id| touched.add(id)).collect())
    }
}

impl Subset {
    fn add(&mut self, id: u32) -> u32 {
        let number = &mut self.numbers[id as usize];
        if *number == ABSENT {
            *number = self.ids.len() as u32;
            self.ids.push(id);
        }
        *number
    }

    fn take(&mut self) -> Vec<u32> {
        self.ids.iter().for_each(|&id| self.numbers[id as usize] = ABSENT);
        std::mem::take(&mut self.ids)
    }

    /// Adds the keys that change, out of `length`, unless the frontier does not depend on them.
    fn marker(&mut self, layout: &Layout, length: usize) -> impl FnMut(u32) + use<'_> {
        let is_wanted = !layout.forwards_every_row;
        if is_wanted {
            self.numbers.resize(length, ABSENT);
        }
        move |id| {
            if is_wanted {
                self.add(id);
            }
        }
    }
}
