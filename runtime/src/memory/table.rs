//! A materialized table.

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::execution::SendableRecordBatchStream;
use futures::TryStreamExt;

use crate::{Shelf, Shelved};

/// Rows on a [`Shelf`]. A clone shares them.
#[derive(Clone, Debug)]
pub struct Table {
    schema: SchemaRef,
    batches: Vec<Shelved>,
}

impl Table {
    /// A table with no rows.
    pub fn new(schema: SchemaRef) -> Self {
        Self { schema, batches: Vec::new() }
    }

    /// A table of batches that are already on a shelf.
    pub fn from_batches(schema: SchemaRef, batches: impl IntoIterator<Item = Shelved>) -> Self {
        Self { schema, batches: batches.into_iter().filter(|batch| batch.rows() > 0).collect() }
    }

    /// Reads a stream onto a shelf.
    pub async fn collect(mut batches: SendableRecordBatchStream, shelf: &Shelf) -> Result<Self> {
        let mut table = Self::new(batches.schema());
        while let Some(batch) = batches.try_next().await? {
            table.push(shelf, batch)?;
        }
        Ok(table)
    }

    /// Adds rows.
    pub fn push(&mut self, shelf: &Shelf, batch: RecordBatch) -> Result<()> {
        if batch.num_rows() > 0 {
            self.batches.push(shelf.keep(batch)?);
        }
        Ok(())
    }

    /// Adds the rows of a table with the same columns.
    pub(crate) fn append(&mut self, other: Self) {
        self.batches.extend(other.batches);
    }

    /// Its columns.
    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    /// Its batches, none of them empty.
    pub fn batches(&self) -> &[Shelved] {
        &self.batches
    }

    /// Its batches, so that each can be freed once it has been used.
    pub fn into_batches(self) -> Vec<Shelved> {
        self.batches
    }

    /// How many rows it has.
    pub fn rows(&self) -> usize {
        self.batches.iter().map(Shelved::rows).sum()
    }

    /// About how much memory it takes when loaded.
    pub fn bytes(&self) -> usize {
        self.batches.iter().map(Shelved::bytes).sum()
    }
}
