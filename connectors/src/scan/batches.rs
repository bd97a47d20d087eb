//! Collects decoded rows into batches of bounded size, and charges them to the memory pool.

use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::common::{DataFusionError, Result, exec_datafusion_err};
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};

use super::packed::Packing;
use super::planner::Scan;
use crate::types::{Cursor, Decoder, Fault, MALFORMED, decoder};

/// A batch ends once it took this many bytes on the wire.
const BATCH_BYTES: usize = 1 << 20;
const MIN_BATCH_BYTES: usize = 16 << 10;
/// One being built, one waiting to be queued, and one in the queue.
const BATCHES_HELD: usize = 3;

pub(super) struct Batches<'a> {
    scan: &'a Scan,
    decoders: Vec<Box<dyn Decoder>>,
    rows: usize,
    bytes: usize,
    pub(super) max_rows: usize,
    max_bytes: usize,
    reservation: MemoryReservation,
}

impl<'a> Batches<'a> {
    /// Reserves now, before operators that spill have filled the pool. A tight pool gets smaller
    /// batches.
    pub(super) fn new(scan: &'a Scan, context: &TaskContext) -> Result<Self> {
        let reservation = MemoryConsumer::new("PostgresScanExec").register(context.memory_pool());
        let mut max_bytes = BATCH_BYTES;
        while let Err(error) = reservation.try_resize(BATCHES_HELD * max_bytes) {
            max_bytes /= 2;
            if max_bytes < MIN_BATCH_BYTES {
                return Err(error);
            }
        }
        Ok(Self {
            scan,
            decoders: scan.request.columns.iter().map(decoder).collect(),
            rows: 0,
            bytes: 0,
            max_rows: context.session_config().batch_size().max(1),
            max_bytes,
            reservation,
        })
    }

    /// Whether the batch should end before it takes this much more. An empty one takes anything.
    #[inline]
    pub(super) fn is_full_for(&self, rows: usize, bytes: usize) -> bool {
        self.rows > 0 && (self.rows + rows > self.max_rows || self.bytes + bytes > self.max_bytes)
    }

    #[inline]
    pub(super) fn push_row(&mut self, row: &[u8]) -> Result<()> {
        let mut fields = Cursor(row);
        for (column, decoder) in self.decoders.iter_mut().enumerate() {
            if let Err(fault) = fields.field().and_then(|value| decoder.push(value)) {
                return Err(self.error(column, fault));
            }
        }
        self.rows += 1;
        self.bytes += row.len();
        Ok(())
    }

    pub(super) fn push_run(&mut self, packing: &Packing, rows: usize, lanes: &[u8]) -> Result<()> {
        (packing.unpack(lanes, rows, &mut self.decoders)).map_err(|(column, fault)| self.error(column, fault))?;
        self.rows += rows;
        self.bytes += lanes.len();
        Ok(())
    }

    /// Whether the pool had no room for batches of the usual size.
    pub(super) fn is_cramped(&self) -> bool {
        self.max_bytes < BATCH_BYTES
    }

    /// For a scan of no columns.
    pub(super) fn push_empty_rows(&mut self, rows: usize) {
        self.rows += rows;
    }

    pub(super) fn finish(&mut self) -> Result<RecordBatch> {
        let arrays = self.decoders.iter_mut().map(|decoder| decoder.finish());
        let arrays = arrays.collect::<Result<_, _>>()?;
        let options = RecordBatchOptions::new().with_row_count(Some(self.rows));
        let schema = Arc::clone(&self.scan.schema);
        let batch = RecordBatch::try_new_with_options(schema, arrays, &options)?;
        (self.rows, self.bytes) = (0, 0);
        // One row can exceed the bound, and some types are wider in Arrow than on the wire.
        let held = BATCHES_HELD * batch.get_array_memory_size();
        if held > self.reservation.size() && self.reservation.try_resize(held).is_err() {
            if batch.num_rows() > 1 && self.max_bytes > MIN_BATCH_BYTES {
                // This batch exists already, and the next ones can be smaller.
                self.max_bytes /= 2;
                self.reservation.resize(held);
            } else {
                self.reservation.try_resize(held)?;
            }
        }
        Ok(batch)
    }

    #[cold]
    fn error(&self, column: usize, fault: Fault) -> DataFusionError {
        let request = &self.scan.request;
        let (name, table) = (request.columns[column].quoted_name(), request.source.name());
        if fault == MALFORMED {
            return exec_datafusion_err!("Postgres sent {fault} for column {name} of {table}");
        }
        exec_datafusion_err!(
            "column {name} of {table} holds {fault}, which Arrow cannot represent: read it as \
             text with CREATE EXTERNAL TABLE … OPTIONS (text_columns '{name}')"
        )
    }
}
