//! Rows that have not been computed yet.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;

use super::{Keeper, Relation, Workers, batch_of};
use crate::dataflow::keys::KeyColumns;

/// Takes a task's batches, none of them empty.
pub(crate) type Emit<'a> = &'a mut dyn FnMut(RecordBatch) -> Result<()>;

type Produce<'a> = Box<dyn Fn(Task, Emit<'_>) -> Result<()> + Sync + 'a>;

/// Says that rows lie in `2^bits` partitions, at least two, by the hash of some columns.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Placement {
    pub(super) columns: Vec<usize>,
    pub(super) bits: u32,
}

impl Placement {
    pub(crate) fn by(key: &KeyColumns, bits: u32) -> Option<Self> {
        (bits > 0).then(|| Self { columns: key.columns().to_vec(), bits })
    }

    pub(super) fn bits_of(placement: &Option<Self>) -> u32 {
        placement.as_ref().map_or(0, |placement| placement.bits)
    }

    /// The placement after its columns have moved, if all are still there.
    pub(crate) fn moved(self, new_position: impl Fn(usize) -> Option<usize>) -> Option<Self> {
        Some(Self { columns: self.columns.into_iter().map(new_position).collect::<Option<_>>()?, ..self })
    }
}

/// Work that one thread does.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Task {
    /// What the flow knows it by.
    pub(super) id: usize,
    /// The partition of its rows. It means nothing to the reader of a flow with no placement.
    pub(crate) part: usize,
    /// About how many rows it handles.
    pub(super) rows: usize,
}

impl Task {
    /// A task for each partition that has rows.
    pub(crate) fn for_parts(rows: impl Iterator<Item = usize>) -> Vec<Self> {
        rows.enumerate().filter(|&(_, rows)| rows > 0).map(|(part, rows)| Self { id: part, part, rows }).collect()
    }
}

/// Tasks, and how to run one. With a placement, no two tasks have the same partition.
pub(crate) struct Flow<'a> {
    pub(super) schema: SchemaRef,
    pub(super) tasks: Vec<Task>,
    pub(super) placement: Option<Placement>,
    pub(super) produce: Produce<'a>,
}

/// Neighbouring tasks that one thread runs into one sink. Joining the sinks in order keeps the rows
/// in order, so a result does not depend on timing.
pub(super) struct Share<'a> {
    produce: &'a Produce<'a>,
    tasks: &'a [Task],
    workers: &'a Workers,
    /// How many shares the flow has.
    pub(super) count: usize,
}

impl Share<'_> {
    /// Hands each batch, with its partition, to `sink`.
    pub(super) fn run(&self, sink: &mut dyn FnMut(usize, RecordBatch) -> Result<()>) -> Result<()> {
        self.tasks.iter().try_for_each(|&task| {
            self.workers.context().check_cancelled()?;
            (self.produce)(task, &mut |batch| sink(task.part, batch))
        })
    }
}

impl<'a> Flow<'a> {
    pub(crate) fn new(
        schema: SchemaRef,
        tasks: Vec<Task>,
        placement: Option<Placement>,
        produce: impl Fn(Task, Emit<'_>) -> Result<()> + Sync + 'a,
    ) -> Self {
        Self { schema, tasks, placement, produce: Box::new(produce) }
    }

    pub(super) fn union(schema: SchemaRef, flows: Vec<Self>) -> Self {
        let origins: Vec<_> =
            flows.iter().enumerate().flat_map(|(flow, it)| it.tasks.iter().map(move |&task| (flow, task))).collect();
        let tasks = origins.iter().enumerate().map(|(id, (_, task))| Task { id, part: 0, rows: task.rows }).collect();
        let producers: Vec<_> = flows.into_iter().map(|flow| flow.produce).collect();
        Self::new(schema, tasks, None, move |task, emit| {
            let (flow, task) = origins[task.id];
            producers[flow](task, emit)
        })
    }

    /// Changes each batch. The new columns are `schema`, and lie as `placement` says.
    pub(super) fn map(
        self,
        schema: SchemaRef,
        placement: Option<Placement>,
        change: impl Fn(RecordBatch) -> Result<RecordBatch> + Sync + 'a,
    ) -> Self {
        let produce = self.produce;
        Self::new(schema, self.tasks, placement, move |task, emit| {
            produce(task, &mut |batch| match change(batch)? {
                batch if batch.num_rows() == 0 => Ok(()),
                batch => emit(batch),
            })
        })
    }

    /// Keeps some columns, as the fields of `schema`.
    pub(super) fn select(self, columns: &'a [usize], schema: &'a SchemaRef) -> Self {
        let placement = self.placement.clone().and_then(|it| it.moved(|old| columns.iter().position(|&c| c == old)));
        self.map(schema.clone(), placement, move |batch| {
            batch_of(schema, columns.iter().map(|&column| batch.column(column).clone()).collect(), batch.num_rows())
        })
    }

    pub(super) fn rows(&self) -> usize {
        self.tasks.iter().map(|task| task.rows).fold(0, usize::saturating_add)
    }

    /// The bits of its partitions by `key`, or 0 if it is not partitioned by that.
    pub(super) fn bits_by(&self, key: &KeyColumns) -> u32 {
        self.placement.as_ref().filter(|placement| placement.columns == key.columns()).map_or(0, |it| it.bits)
    }

    /// Runs every task, in shares of about equal rows.
    pub(super) fn each_share<T: Send>(
        &self,
        workers: &Workers,
        consume: &(dyn Fn(&Share<'_>) -> Result<T> + Sync),
    ) -> Result<Vec<T>> {
        let rows = self.rows();
        let rows_each = rows.div_ceil(workers.shares(rows)).max(1);
        let mut rows_before = 0_usize;
        let shares: Vec<_> = self
            .tasks
            .chunk_by(|task, next| {
                let middle = rows_before.saturating_add(task.rows / 2);
                rows_before = rows_before.saturating_add(task.rows);
                middle / rows_each == rows_before.saturating_add(next.rows / 2) / rows_each
            })
            .collect();
        let count = shares.len();
        workers
            .map(count, rows, &|share| consume(&Share { produce: &self.produce, tasks: shares[share], workers, count }))
    }

    /// Computes the rows, and leaves them in the partitions that they have.
    pub(crate) fn collect(self, workers: &Workers) -> Result<Arc<Relation>> {
        let placement = self.placement.clone();
        self.collect_as(placement, workers)
    }

    /// `placement` is the flow's own, or none.
    pub(super) fn collect_as(self, placement: Option<Placement>, workers: &Workers) -> Result<Arc<Relation>> {
        let last_part = (1 << Placement::bits_of(&placement)) - 1;
        let shares = self.each_share(workers, &|share| {
            let (mut keeper, mut parts) = (Keeper::new(workers, share.count), vec![Vec::new(); last_part + 1]);
            share.run(&mut |part, batch| {
                parts[part.min(last_part)].push(keeper.keep(batch)?);
                Ok(())
            })?;
            Ok(parts)
        })?;
        Ok(Relation::of_shares(self.schema, placement, shares))
    }
}
