//! Materialized rows, in partitions.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::execution::SendableRecordBatchStream;
use futures::TryStreamExt;

use super::{Flow, Placement, Task, Workers, conform, slices};
use crate::memory::batch_bytes;
use crate::{NamedRows, Shelved, Table};

/// The most that one stage of a round holds outside the shelf.
const MOST_LOOSE_BYTES: usize = 2 << 20;

/// A batch. Those of a small round are loose, since shelving would cost more than the round.
#[derive(Clone, Debug)]
pub(crate) enum Piece {
    Loose(RecordBatch),
    Shelved(Shelved),
}

impl Piece {
    pub(crate) fn load(&self) -> Result<RecordBatch> {
        match self {
            Self::Loose(batch) => Ok(batch.clone()),
            Self::Shelved(batch) => batch.load(),
        }
    }

    pub(crate) fn rows(&self) -> usize {
        match self {
            Self::Loose(batch) => batch.num_rows(),
            Self::Shelved(batch) => batch.rows(),
        }
    }

    pub(crate) fn bytes(&self) -> usize {
        match self {
            Self::Loose(batch) => batch_bytes(batch),
            Self::Shelved(batch) => batch.bytes(),
        }
    }
}

/// Leaves batches loose until its allowance is spent, and shelves the rest.
pub(crate) struct Keeper<'a> {
    workers: &'a Workers,
    allowance: usize,
}

impl<'a> Keeper<'a> {
    /// One of the `sharers` keepers of a stage.
    pub(crate) fn new(workers: &'a Workers, sharers: usize) -> Self {
        Self { workers, allowance: workers.partition_bytes().min(MOST_LOOSE_BYTES) / sharers }
    }

    pub(crate) fn keep(&mut self, batch: RecordBatch) -> Result<Piece> {
        let Some(left) = self.allowance.checked_sub(batch_bytes(&batch)) else {
            return Ok(Piece::Shelved(self.workers.shelve(batch)?));
        };
        self.allowance = left;
        Ok(Piece::Loose(batch))
    }
}

#[derive(Debug)]
pub(crate) struct Relation {
    pub(crate) schema: SchemaRef,
    /// One part for each partition of the placement, or a single one. No piece is empty.
    pub(crate) parts: Vec<Vec<Piece>>,
    pub(crate) placement: Option<Placement>,
}

impl Relation {
    /// Reads the rows of one of DataFusion's own plans.
    pub(crate) async fn collect(
        mut batches: SendableRecordBatchStream,
        schema: &SchemaRef,
        workers: &Workers,
    ) -> Result<Arc<Self>> {
        let (mut keeper, mut pieces) = (Keeper::new(workers, 1), Vec::new());
        while let Some(batch) = batches.try_next().await? {
            if batch.num_rows() > 0 {
                pieces.push(keeper.keep(conform(&batch, schema)?)?);
            }
        }
        Ok(Self::unplaced(schema.clone(), pieces))
    }

    pub(crate) fn unplaced(schema: SchemaRef, pieces: Vec<Piece>) -> Arc<Self> {
        Arc::new(Self { schema, parts: vec![pieces], placement: None })
    }

    pub(crate) fn of_table(table: Table) -> Arc<Self> {
        Self::unplaced(table.schema().clone(), table.into_batches().into_iter().map(Piece::Shelved).collect())
    }

    /// Joins the partitions that each share of a flow has filled, in order.
    pub(super) fn of_shares(
        schema: SchemaRef,
        placement: Option<Placement>,
        shares: Vec<Vec<Vec<Piece>>>,
    ) -> Arc<Self> {
        let mut shares = shares.into_iter();
        let mut parts = shares.next().unwrap_or_else(|| vec![Vec::new(); 1 << Placement::bits_of(&placement)]);
        for share in shares {
            parts.iter_mut().zip(share).for_each(|(part, pieces)| part.extend(pieces));
        }
        Arc::new(Self { schema, parts, placement })
    }

    pub(crate) fn bits(&self) -> u32 {
        Placement::bits_of(&self.placement)
    }

    pub(crate) fn pieces(&self) -> impl Iterator<Item = &Piece> {
        self.parts.iter().flatten()
    }

    pub(crate) fn rows(&self) -> usize {
        self.pieces().map(Piece::rows).sum()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.pieces().map(Piece::bytes).sum()
    }

    /// Its batches. Each is freed once it has been read, unless the relation is still held elsewhere.
    pub(crate) fn batches(&self) -> impl Iterator<Item = Result<RecordBatch>> + Send + use<> {
        self.pieces().cloned().collect::<Vec<_>>().into_iter().map(|piece| piece.load())
    }

    pub(crate) fn snapshot(&self, name: String) -> NamedRows {
        NamedRows { name, schema: self.schema.clone(), bytes: self.bytes(), batches: Box::new(self.batches()) }
    }

    /// A task for each partition, or with no partitions, for each piece.
    pub(crate) fn flow<'a>(self: &Arc<Self>) -> Flow<'a> {
        let tasks = match self.placement {
            Some(_) => Task::for_parts(self.parts.iter().map(|pieces| pieces.iter().map(Piece::rows).sum())),
            None => self.pieces().enumerate().map(|(id, piece)| Task { id, part: 0, rows: piece.rows() }).collect(),
        };
        let relation = self.clone();
        Flow::new(self.schema.clone(), tasks, self.placement.clone(), move |task, emit| {
            let pieces = match relation.placement {
                Some(_) => &relation.parts[task.part],
                None => &relation.parts[0][task.id..=task.id],
            };
            pieces.iter().try_for_each(|piece| slices(piece.load()?).try_for_each(&mut *emit))
        })
    }
}
