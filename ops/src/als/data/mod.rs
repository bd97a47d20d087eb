//! From a user's rows to ratings in blocks: finding the columns, checking them, numbering the ids, sorting.

mod blocks;
mod check;
mod columns;
mod factor_rows;
mod ids;
mod strings;

use std::sync::atomic::{AtomicUsize, Ordering};

use cairnflow_kernels::blocking::{Duplicates, Triple};
use cairnflow_runtime::{LoopContext, Shelf, Shelved, Table};
use datafusion::arrow::array::{AsArray, RecordBatch};
use datafusion::arrow::datatypes::Float32Type;
use datafusion::common::Result;

pub(super) use blocks::{Blocks, StoredBlock, block_of, deal};
pub(super) use check::{Faults, find_faults, refuse_faults};
pub(super) use columns::{ColumnNames, find_column, id_column, require_column};
pub(super) use factor_rows::{FactorRows, factor_fields, factor_rows, factor_rows_batch};
pub(super) use ids::{Ids, UNKNOWN, conform};
pub(super) use strings::{Strings, read_numbered};

/// Where long work keeps its data, and how it learns that it should stop.
#[derive(Clone)]
pub(super) struct Workspace {
    pub(super) shelf: Shelf,
    context: Option<LoopContext>,
}

impl Workspace {
    pub(super) fn new(shelf: Shelf) -> Self {
        Self { shelf, context: None }
    }

    pub(super) fn of_loop(context: &LoopContext) -> Self {
        Self { shelf: context.shelf().clone(), context: Some(context.clone()) }
    }

    pub(super) fn check_cancelled(&self) -> Result<()> {
        self.context.as_ref().map_or(Ok(()), LoopContext::check_cancelled)
    }
}

/// Rows of user, item and perhaps rating, with nothing missing and their users numbered.
pub(super) struct Interactions {
    table: Table,
    pub(super) users: Ids,
    user_counts: Vec<u64>,
}

impl Interactions {
    /// `table` has the columns that [`ColumnNames::select`] gives.
    pub(super) fn new(table: Table, workspace: &Workspace) -> Result<Self> {
        let table = check::complete_rows(table, workspace)?;
        let (users, user_counts) = Ids::collect(&table, 0, workspace)?;
        Ok(Self { table, users, user_counts })
    }

    pub(super) fn rows(&self) -> usize {
        self.table.rows()
    }

    pub(super) fn collect_items(&self, workspace: &Workspace) -> Result<Ids> {
        Ok(Ids::collect(&self.table, 1, workspace)?.0)
    }

    /// Blocks the ratings by user. Those of items that are not in `items` are left out, and counted.
    pub(super) fn into_blocks(
        self,
        items: &Ids,
        duplicates: Duplicates,
        workspace: &Workspace,
    ) -> Result<(Ids, Blocks, usize)> {
        let Self { table, users, user_counts } = self;
        let unknown = AtomicUsize::new(0);
        let encode = |batch: Shelved, triples: &mut Vec<Triple>| {
            unknown.fetch_add(number_rows(&batch.load()?, &users, items, triples)?, Ordering::Relaxed);
            Ok(())
        };
        let batches = table.into_batches().into_iter().map(|batch| (batch.rows(), batch));
        let blocks = Blocks::build(&user_counts, batches.collect(), encode, duplicates, workspace)?;
        Ok((users, blocks, unknown.into_inner()))
    }
}

/// Appends a batch's ratings by row numbers. Those of items that are not in `items` are left out, and counted.
pub(super) fn number_rows(batch: &RecordBatch, users: &Ids, items: &Ids, triples: &mut Vec<Triple>) -> Result<usize> {
    let pairs = users.rows_of(batch.column(0))?.into_iter().zip(items.rows_of(batch.column(1))?);
    let start = triples.len();
    triples.extend(pairs.map(|(user, item)| [user, item, 1_f32.to_bits()]));
    if let Some(ratings) = batch.columns().get(2) {
        let ratings = ratings.as_primitive::<Float32Type>().values();
        triples[start..].iter_mut().zip(ratings).for_each(|(triple, rating)| triple[2] = rating.to_bits());
    }
    if triples[start..].iter().all(|triple| triple[1] != UNKNOWN) {
        return Ok(0);
    }
    Ok(triples.extract_if(start.., |triple| triple[1] == UNKNOWN).count())
}
