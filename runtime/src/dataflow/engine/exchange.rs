//! Moving rows to the partitions of their keys.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::take_record_batch;
use datafusion::common::Result;

use super::splice::Splicer;
use super::{Flow, Keeper, Piece, Placement, Relation, Workers, batch_of};
use crate::dataflow::keys::{KeyColumns, sort_by_id};
use crate::memory::batch_bytes;

/// Each partition gets about this much at a time: enough to spill well, and little enough that the
/// rows are still in the cache when they are copied.
const PIECE_BYTES: usize = 64 << 10;

impl Flow<'_> {
    /// Computes the rows into as many partitions by `key` as their size needs.
    pub(crate) fn partition(self, key: &KeyColumns, workers: &Workers) -> Result<Arc<Relation>> {
        self.exchange(key, workers.bits(), workers)?.fit(key, workers)
    }

    /// Computes the rows into `2^bits` partitions by `key`.
    pub(crate) fn exchange(self, key: &KeyColumns, bits: u32, workers: &Workers) -> Result<Arc<Relation>> {
        let placement = Placement::by(key, bits);
        if bits == 0 || self.placement == placement {
            return self.collect_as(placement, workers);
        }
        let shares = self.each_share(workers, &|share| {
            let mut scatter = Scatter::new(key, bits, workers, share.count);
            share.run(&mut |_, batch| scatter.push(batch))?;
            scatter.finish()
        })?;
        Ok(Relation::of_shares(self.schema, placement, shares))
    }
}

impl Relation {
    /// The same rows, in as many partitions by `key` as their size needs.
    pub(crate) fn fit(self: Arc<Self>, key: &KeyColumns, workers: &Workers) -> Result<Arc<Self>> {
        let bits = workers.bits_for(self.rows(), self.bytes());
        self.placed(key, bits, workers)
    }

    /// The same rows, in `2^bits` partitions by `key`.
    pub(crate) fn placed(self: Arc<Self>, key: &KeyColumns, bits: u32, workers: &Workers) -> Result<Arc<Self>> {
        if self.placement == Placement::by(key, bits) { Ok(self) } else { self.flow().exchange(key, bits, workers) }
    }
}

/// Sorts each batch by partition, and now and then joins up each partition's slices.
pub(super) struct Scatter<'a> {
    key: &'a KeyColumns,
    bits: u32,
    keeper: Keeper<'a>,
    /// Sorted batches, and where each partition starts in them.
    waiting: Vec<(RecordBatch, Vec<u32>)>,
    waiting_bytes: usize,
    most_waiting_bytes: usize,
    parts: Vec<Vec<Piece>>,
}

impl<'a> Scatter<'a> {
    pub(super) fn new(key: &'a KeyColumns, bits: u32, workers: &'a Workers, sharers: usize) -> Self {
        Self {
            key,
            bits,
            keeper: Keeper::new(workers, sharers),
            waiting: Vec::new(),
            waiting_bytes: 0,
            most_waiting_bytes: workers.partition_bytes().min(PIECE_BYTES << bits),
            parts: vec![Vec::new(); 1 << bits],
        }
    }

    pub(super) fn push(&mut self, batch: RecordBatch) -> Result<()> {
        if self.bits == 0 {
            self.parts[0].push(self.keeper.keep(batch)?);
            return Ok(());
        }
        let (order, starts) = sort_by_id(&self.key.read(&batch)?.partitions(self.bits), self.parts.len());
        let sorted = take_record_batch(&batch, &order)?;
        self.waiting_bytes += batch_bytes(&sorted);
        self.waiting.push((sorted, starts));
        if self.waiting_bytes >= self.most_waiting_bytes { self.flush() } else { Ok(()) }
    }

    pub(super) fn finish(mut self) -> Result<Vec<Vec<Piece>>> {
        self.flush()?;
        Ok(self.parts)
    }

    fn flush(&mut self) -> Result<()> {
        let (batches, starts): (Vec<_>, Vec<_>) = self.waiting.drain(..).unzip();
        self.waiting_bytes = 0;
        let Some(schema) = batches.first().map(RecordBatch::schema_ref) else { return Ok(()) };
        let columns: Vec<_> = (0..schema.fields().len()).map(|column| Splicer::new(&batches, column)).collect();
        let mut slices = Vec::with_capacity(batches.len());
        for (part, pieces) in self.parts.iter_mut().enumerate() {
            let ranges = starts.iter().map(|starts| starts[part] as usize..starts[part + 1] as usize);
            slices.clear();
            slices.extend(ranges.enumerate().filter(|(_, rows)| !rows.is_empty()));
            let rows = slices.iter().map(|(_, rows)| rows.len()).sum();
            if rows > 0 {
                let columns = columns.iter().map(|column| column.splice(&slices, rows)).collect::<Result<_>>()?;
                pieces.push(self.keeper.keep(batch_of(schema, columns, rows)?)?);
            }
        }
        Ok(())
    }
}
