//! Sorting ratings into blocks of rows, in two passes that each touch little memory at a time.
//!
//! Ratings are first dealt into pieces by block, and each block is then built from its pieces alone.
//! Pieces can wait on disk in between, so ratings of any number sort in bounded memory.

use std::ops::Range;

use crate::simd::prefetch;

/// A block has about this many ratings, so that building it stays in the cache.
const BLOCK_RATINGS: u64 = 1 << 18;
/// Past this many blocks they grow instead, since each chunk of input makes a piece for every block.
const MOST_BLOCKS: u64 = 1024;

/// Triples in about a cache line and a half.
const WRITE_AHEAD: usize = 8;

/// A row, a column, and the bits of a rating.
pub type Triple = [u32; 3];

/// Consecutive rows in compressed sparse form. Offsets have 64 bits.
#[derive(Clone, Copy, Debug)]
pub struct Block<'a> {
    /// Row `i` has the ratings `offsets[i]..offsets[i + 1]`.
    pub offsets: &'a [i64],
    /// Each rating's row in the other table, rising within a row.
    pub columns: &'a [u32],
    /// The ratings.
    pub values: &'a [f32],
}

impl<'a> Block<'a> {
    /// How many rows it has.
    pub fn rows(&self) -> usize {
        self.offsets.len() - 1
    }

    /// A row's columns and ratings.
    pub fn row(&self, row: usize) -> (&'a [u32], &'a [f32]) {
        let ratings = self.offsets[row] as usize..self.offsets[row + 1] as usize;
        (&self.columns[ratings.clone()], &self.values[ratings])
    }

    /// Appends its ratings with rows and columns swapped. Its own rows count from `first_row`.
    pub fn transpose_into(&self, first_row: usize, triples: &mut Vec<Triple>) {
        for row in 0..self.rows() {
            let ((columns, values), row) = (self.row(row), (first_row + row) as u32);
            triples.extend(columns.iter().zip(values).map(|(&column, value)| [column, row, value.to_bits()]));
        }
    }

    /// The block with only the ratings that `keep` accepts, by row and column.
    pub fn filter(&self, keep: impl Fn(usize, u32) -> bool) -> OwnedBlock {
        let mut kept = OwnedBlock { offsets: vec![0], ..OwnedBlock::default() };
        for row in 0..self.rows() {
            let (columns, values) = self.row(row);
            for place in (0..columns.len()).filter(|&place| keep(row, columns[place])) {
                kept.columns.push(columns[place]);
                kept.values.push(values[place]);
            }
            kept.offsets.push(kept.columns.len() as i64);
        }
        kept
    }
}

/// A [`Block`] that owns its data.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct OwnedBlock {
    /// See [`Block::offsets`].
    pub offsets: Vec<i64>,
    /// See [`Block::columns`].
    pub columns: Vec<u32>,
    /// See [`Block::values`].
    pub values: Vec<f32>,
}

/// What a pair that is rated twice means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Duplicates {
    /// Two observations.
    Keep,
    /// One rating, their sum.
    Add,
}

impl OwnedBlock {
    /// Builds the block of `rows` from all its pieces. Neither their order nor that within them matters.
    pub fn build(rows: Range<usize>, pieces: &[&[Triple]], duplicates: Duplicates) -> Self {
        let mut starts = vec![0; rows.len() + 1];
        for piece in pieces {
            piece.iter().for_each(|triple| starts[triple[0] as usize - rows.start + 1] += 1);
        }
        (0..rows.len()).for_each(|row| starts[row + 1] += starts[row]);

        let (mut next, mut entries) = (starts.clone(), vec![0_u64; starts[rows.len()]]);
        for piece in pieces {
            for &[row, column, value] in *piece {
                let place = &mut next[row as usize - rows.start];
                entries[*place] = u64::from(column) << 32 | u64::from(value);
                *place += 1;
            }
        }

        let (column, value) = (|entry: &u64| (entry >> 32) as u32, |entry: &u64| f32::from_bits(*entry as u32));
        let mut offsets = Vec::with_capacity(starts.len());
        let (mut columns, mut values) = (Vec::with_capacity(entries.len()), Vec::with_capacity(entries.len()));
        offsets.push(0);
        for bounds in starts.windows(2) {
            let row = &mut entries[bounds[0]..bounds[1]];
            row.sort_unstable();
            if duplicates == Duplicates::Add && row.windows(2).any(|pair| column(&pair[0]) == column(&pair[1])) {
                for same in row.chunk_by(|a, b| column(a) == column(b)) {
                    columns.push(column(&same[0]));
                    values.push(same.iter().map(|entry| f64::from(value(entry))).sum::<f64>() as f32);
                }
            } else {
                columns.extend(row.iter().map(column));
                values.extend(row.iter().map(value));
            }
            offsets.push(columns.len() as i64);
        }
        columns.shrink_to_fit();
        values.shrink_to_fit();
        Self { offsets, columns, values }
    }

    /// A view of it.
    pub fn view(&self) -> Block<'_> {
        Block { offsets: &self.offsets, columns: &self.columns, values: &self.values }
    }
}

/// Which rows make each block. It depends on the data alone, never on memory or threads.
#[derive(Clone, Debug)]
pub struct Layout {
    blocks: Vec<Range<usize>>,
    block_of_row: Vec<u16>,
}

impl Layout {
    /// Cuts rows, given the count of ratings in each, into blocks of about equal work.
    pub fn new(counts: &[u64]) -> Self {
        let target = BLOCK_RATINGS.max(counts.iter().sum::<u64>().div_ceil(MOST_BLOCKS));
        let (mut blocks, mut block_of_row) = (Vec::new(), Vec::with_capacity(counts.len()));
        let (mut first, mut ratings) = (0, 0);
        for (row, count) in counts.iter().enumerate() {
            block_of_row.push(blocks.len() as u16);
            ratings += count;
            if ratings >= target || row + 1 == counts.len() {
                blocks.push(first..row + 1);
                (first, ratings) = (row + 1, 0);
            }
        }
        Self { blocks, block_of_row }
    }

    /// The layout that has these [`blocks`](Self::blocks).
    pub fn of_blocks(blocks: Vec<Range<usize>>) -> Self {
        let block_of_row = blocks.iter().zip(0..).flat_map(|(rows, block)| rows.clone().map(move |_| block)).collect();
        Self { blocks, block_of_row }
    }

    /// Each block's rows.
    pub fn blocks(&self) -> &[Range<usize>] {
        &self.blocks
    }

    /// Deals ratings into one piece for each block, keeping their order.
    pub fn deal(&self, triples: &[Triple]) -> Vec<Vec<Triple>> {
        let blocks: Vec<u16> = triples.iter().map(|triple| self.block_of_row[triple[0] as usize]).collect();
        let mut sizes = vec![0; self.blocks.len()];
        blocks.iter().for_each(|&block| sizes[usize::from(block)] += 1);
        let mut pieces: Vec<Vec<Triple>> = sizes.into_iter().map(Vec::with_capacity).collect();
        for (triple, block) in triples.iter().zip(blocks) {
            let piece = &mut pieces[usize::from(block)];
            // The processor cannot foresee this many streams of writes by itself.
            prefetch(piece, piece.len() + WRITE_AHEAD, 1);
            piece.push(*triple);
        }
        pieces
    }
}
