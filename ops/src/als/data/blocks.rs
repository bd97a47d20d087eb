//! Ratings grouped by row, in blocks that live on the shelf and so may be in memory or on disk.

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use cairnflow_kernels::blocking::{Block, Duplicates, Layout, OwnedBlock, Triple};
use cairnflow_runtime::{Shelf, Shelved};
use datafusion::arrow::array::{ArrayRef, AsArray, Float32Array, LargeListArray, RecordBatch, UInt32Array};
use datafusion::arrow::buffer::OffsetBuffer;
use datafusion::arrow::datatypes::{DataType, Field, Float32Type, Schema, SchemaRef, UInt32Type};
use datafusion::common::Result;
use rayon::prelude::*;

use super::Workspace;

/// Ratings are dealt to blocks this many at a time, or more if that would make tiny pieces.
const CHUNK_RATINGS: usize = 1 << 19;
const LEAST_PIECE_RATINGS: usize = 2048;
/// The blocks that are loaded at once take this small a part of the memory limit.
const WAVES_IN_LIMIT: usize = 16;

static PIECE: LazyLock<SchemaRef> =
    LazyLock::new(|| Arc::new(Schema::new([Arc::new(Field::new("triples", DataType::UInt32, false))])));

/// All rows' ratings. A clone shares them.
#[derive(Clone, Debug)]
pub(in crate::als) struct Blocks(pub(in crate::als) Vec<StoredBlock>);

#[derive(Clone, Debug)]
pub(in crate::als) struct StoredBlock {
    pub(in crate::als) rows: Range<usize>,
    pub(in crate::als) ratings: usize,
    data: Shelved,
}

impl StoredBlock {
    fn keep(rows: Range<usize>, block: OwnedBlock, shelf: &Shelf) -> Result<Self> {
        let (ratings, offsets) = (block.columns.len(), OffsetBuffer::new(block.offsets.into()));
        let list = |values: ArrayRef| -> ArrayRef {
            let field = Arc::new(Field::new_list_field(values.data_type().clone(), false));
            Arc::new(LargeListArray::new(field, offsets.clone(), values, None))
        };
        let (columns, values) =
            (Arc::new(UInt32Array::from(block.columns)), Arc::new(Float32Array::from(block.values)));
        let batch = RecordBatch::try_from_iter([("columns", list(columns)), ("values", list(values))])?;
        Ok(Self { rows, ratings, data: shelf.keep(batch)? })
    }

    /// Sorts all the pieces that were dealt for `rows`.
    pub(in crate::als) fn build(
        rows: Range<usize>,
        pieces: &[RecordBatch],
        duplicates: Duplicates,
        shelf: &Shelf,
    ) -> Result<Self> {
        let triples = pieces.iter().map(|piece| piece.column(0).as_primitive::<UInt32Type>().values().as_chunks().0);
        Self::keep(rows.clone(), OwnedBlock::build(rows, &triples.collect::<Vec<_>>(), duplicates), shelf)
    }

    /// The block whose [`batch`](Self::batch) this was.
    pub(in crate::als) fn of_batch(rows: Range<usize>, batch: RecordBatch, shelf: &Shelf) -> Result<Self> {
        Ok(Self { rows, ratings: batch.column(0).as_list::<i64>().values().len(), data: shelf.keep(batch)? })
    }

    pub(in crate::als) fn batch(&self) -> Result<RecordBatch> {
        self.data.load()
    }

    /// Appends its ratings with rows and columns swapped.
    pub(in crate::als) fn transpose_into(&self, triples: &mut Vec<Triple>) -> Result<()> {
        self.with(|block| block.transpose_into(self.rows.start, triples))
    }

    /// Loads the block for as long as `work` takes.
    pub(in crate::als) fn with<T>(&self, work: impl FnOnce(Block<'_>) -> T) -> Result<T> {
        Ok(work(block_of(&self.batch()?)))
    }
}

/// A view of a [`StoredBlock::batch`].
pub(in crate::als) fn block_of(batch: &RecordBatch) -> Block<'_> {
    let (columns, values) = (batch.column(0).as_list::<i64>(), batch.column(1).as_list::<i64>());
    Block {
        offsets: columns.value_offsets(),
        columns: columns.values().as_primitive::<UInt32Type>().values(),
        values: values.values().as_primitive::<Float32Type>().values(),
    }
}

impl Blocks {
    /// Sorts the ratings that `expand` makes from each of `sources`, which come with their sizes.
    /// `counts` has the ratings of each row, or a little more. Each source is freed once it is used.
    pub(super) fn build<S: Send>(
        counts: &[u64],
        sources: Vec<(usize, S)>,
        expand: impl Fn(S, &mut Vec<Triple>) -> Result<()> + Sync,
        duplicates: Duplicates,
        workspace: &Workspace,
    ) -> Result<Self> {
        let layout = Layout::new(counts);
        let pieces = deal(&layout, sources, expand, workspace)?;
        let build = |(pieces, rows): (Vec<Shelved>, &Range<usize>)| {
            workspace.check_cancelled()?;
            let pieces: Vec<RecordBatch> = pieces.into_iter().map(|piece| piece.load()).collect::<Result<_>>()?;
            StoredBlock::build(rows.clone(), &pieces, duplicates, &workspace.shelf)
        };
        pieces.into_par_iter().zip(layout.blocks()).with_max_len(1).map(build).collect::<Result<_>>().map(Self)
    }

    pub(in crate::als) fn ratings(&self) -> usize {
        self.0.iter().map(|block| block.ratings).sum()
    }

    /// Runs of blocks that may be loaded at once. Each has a block for every thread, however small the limit.
    pub(in crate::als) fn waves(&self, shelf: &Shelf) -> impl Iterator<Item = &[StoredBlock]> {
        let (room, mut rest) = (shelf.limit().unwrap_or(usize::MAX) / WAVES_IN_LIMIT, &self.0[..]);
        std::iter::from_fn(move || {
            let mut bytes = 0;
            let fitting = rest.iter().take_while(|block| {
                bytes += block.data.bytes();
                bytes <= room
            });
            let count = fitting.count().max(rayon::current_num_threads()).min(rest.len());
            rest.split_off(..count).filter(|wave| !wave.is_empty())
        })
    }

    /// Runs `work` on each block's rows and ratings in parallel. The results are in the blocks' order.
    pub(in crate::als) fn map<T: Send>(&self, work: impl Fn(Range<usize>, Block<'_>) -> T + Sync) -> Result<Vec<T>> {
        self.0.par_iter().map(|stored| stored.with(|block| work(stored.rows.clone(), block))).collect()
    }

    /// How many ratings each row has.
    pub(in crate::als) fn row_counts(&self) -> Result<Vec<u64>> {
        Ok(self
            .map(|_, block| block.offsets.windows(2).map(|ends| (ends[1] - ends[0]) as u64).collect::<Vec<_>>())?
            .concat())
    }

    /// The same ratings grouped by their other side, which has `columns` rows.
    pub(in crate::als) fn transpose(&self, columns: usize, workspace: &Workspace) -> Result<Self> {
        let sources = self.0.iter().map(|block| (block.ratings, block)).collect();
        Self::build(&self.column_counts(columns)?, sources, StoredBlock::transpose_into, Duplicates::Keep, workspace)
    }

    /// How many ratings each of the other side's `columns` rows has.
    pub(in crate::als) fn column_counts(&self, columns: usize) -> Result<Vec<u64>> {
        let count = |blocks: &[StoredBlock]| {
            let mut counts = vec![0_u64; columns];
            let mut add = |block: Block<'_>| block.columns.iter().for_each(|&column| counts[column as usize] += 1);
            blocks.iter().try_for_each(|block| block.with(&mut add)).map(|()| counts)
        };
        let shares = self.0.par_chunks(self.0.len().div_ceil(rayon::current_num_threads()).max(1));
        let counts =
            shares.map(count).try_reduce_with(|all, more| Ok(all.iter().zip(more).map(|(a, b)| a + b).collect()));
        Ok(counts.transpose()?.unwrap_or_default())
    }

    /// The ratings that `keep` accepts, in the same blocks. It is given a row, a column, and all the row's columns.
    pub(in crate::als) fn filter(
        &self,
        keep: impl Fn(usize, u32, &[u32]) -> bool + Sync,
        workspace: &Workspace,
    ) -> Result<Self> {
        let filtered = self.map(|rows, block| {
            let kept = block.filter(|row, column| keep(rows.start + row, column, block.row(row).0));
            StoredBlock::keep(rows, kept, &workspace.shelf)
        });
        filtered?.into_iter().collect::<Result<_>>().map(Self)
    }
}

/// Deals the ratings of `sources`, as [`Blocks::build`] takes them, into pieces for each block.
pub(in crate::als) fn deal<S: Send>(
    layout: &Layout,
    sources: Vec<(usize, S)>,
    expand: impl Fn(S, &mut Vec<Triple>) -> Result<()> + Sync,
    workspace: &Workspace,
) -> Result<Vec<Vec<Shelved>>> {
    let chunk_ratings = CHUNK_RATINGS.max(LEAST_PIECE_RATINGS * layout.blocks().len());
    let mut chunks: Vec<(usize, Vec<S>)> = Vec::new();
    for (size, source) in sources {
        match chunks.last_mut().filter(|(ratings, _)| *ratings < chunk_ratings) {
            Some((ratings, chunk)) => {
                *ratings += size;
                chunk.push(source);
            }
            None => chunks.push((size, vec![source])),
        }
    }

    let deal = |(ratings, chunk): (usize, Vec<S>)| -> Result<Vec<Shelved>> {
        workspace.check_cancelled()?;
        let mut triples = Vec::with_capacity(ratings);
        chunk.into_iter().try_for_each(|source| expand(source, &mut triples))?;
        let keep = |piece: Vec<Triple>| {
            let column = Arc::new(UInt32Array::from(piece.into_flattened()));
            workspace.shelf.keep(RecordBatch::try_new(PIECE.clone(), vec![column])?)
        };
        layout.deal(&triples).into_iter().map(keep).collect()
    };
    let mut pieces = vec![Vec::new(); layout.blocks().len()];
    for dealt in chunks.into_par_iter().with_max_len(1).map(deal).collect::<Result<Vec<_>>>()? {
        pieces.iter_mut().zip(dealt).for_each(|(pieces, piece)| pieces.push(piece));
    }
    Ok(pieces)
}
