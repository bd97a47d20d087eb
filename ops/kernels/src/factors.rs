//! A table of factors: one row of floats, and an intercept, for each user or item.

use rayon::prelude::*;

use crate::simd::{LINE, Line, floats, floats_mut, zeroed_lines};

/// Rows are padded with zeros to whole cache lines. Offsets are `usize`, so rows times rank may pass 2³¹.
#[derive(Clone, Debug, PartialEq)]
pub struct Factors {
    rank: usize,
    pub(crate) lines: Vec<Line>,
    intercepts: Vec<f32>,
}

/// Some consecutive rows of a table, to be changed.
#[derive(Debug)]
pub struct RowsMut<'a> {
    rank: usize,
    pub(crate) lines: &'a mut [Line],
    pub(crate) intercepts: &'a mut [f32],
}

impl Factors {
    /// A table of zeros. `rank` must be at least 1.
    pub fn zeros(rows: usize, rank: usize) -> Self {
        assert!(rank > 0, "the rank is at least 1");
        Self { rank, lines: zeroed_lines(rows * rank.div_ceil(LINE)), intercepts: vec![0.0; rows] }
    }

    /// Rows of about this `length` in random directions, which depend on `seed` and the row's number alone.
    pub fn random(rows: usize, rank: usize, seed: u64, length: f32, nonnegative: bool) -> Self {
        let mut factors = Self::zeros(rows, rank);
        let (width, scale) = (factors.width(), length * (3.0 / rank as f32).sqrt() / i16::MAX as f32);
        factors.lines.par_chunks_mut(width).with_min_len(1024).enumerate().for_each(|(row, lines)| {
            let stream = mix(mix(seed) ^ row as u64);
            for (index, four) in floats_mut(lines)[..rank].chunks_mut(4).enumerate() {
                let bits = mix(stream.wrapping_add(index as u64));
                for (lane, value) in four.iter_mut().enumerate() {
                    let uniform = f32::from((bits >> (16 * lane)) as i16) * scale;
                    *value = if nonnegative { uniform.abs() } else { uniform };
                }
            }
        });
        factors
    }

    /// The memory that a table takes.
    pub fn bytes_for(rows: usize, rank: usize) -> usize {
        rows.saturating_mul(rank.div_ceil(LINE) * size_of::<Line>() + size_of::<f32>())
    }

    /// How many rows there are.
    pub fn rows(&self) -> usize {
        self.intercepts.len()
    }

    /// How many factors a row has.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// A row's factors.
    pub fn row(&self, row: usize) -> &[f32] {
        &floats(self.padded_row(row))[..self.rank]
    }

    /// Each row's intercept.
    pub fn intercepts(&self) -> &[f32] {
        &self.intercepts
    }

    /// All rows, to be changed.
    pub fn rows_mut(&mut self) -> RowsMut<'_> {
        RowsMut { rank: self.rank, lines: &mut self.lines, intercepts: &mut self.intercepts }
    }

    /// Adds `amount` to the first factor of every row.
    pub fn add_to_first_factor(&mut self, amount: f32) {
        let width = self.width();
        self.lines.par_chunks_mut(width).with_min_len(1024).for_each(|row| row[0].0[0] += amount);
    }

    /// Multiplies every factor by `factors`, and every intercept by `intercepts`.
    pub fn scale(&mut self, factors: f32, intercepts: f32) {
        floats_mut(&mut self.lines)
            .par_chunks_mut(1 << 16)
            .for_each(|chunk| chunk.iter_mut().for_each(|x| *x *= factors));
        self.intercepts.iter_mut().for_each(|intercept| *intercept *= intercepts);
    }

    /// Lines in a row.
    #[inline(always)]
    pub(crate) fn width(&self) -> usize {
        self.rank.div_ceil(LINE)
    }

    #[inline(always)]
    pub(crate) fn padded_row(&self, row: usize) -> &[Line] {
        &self.lines[row * self.width()..][..self.width()]
    }
}

impl<'a> RowsMut<'a> {
    /// How many rows there are.
    pub fn rows(&self) -> usize {
        self.intercepts.len()
    }

    /// Splits off the first `rows` rows.
    pub fn take_front(&mut self, rows: usize) -> RowsMut<'a> {
        let (lines, intercepts);
        (lines, self.lines) = std::mem::take(&mut self.lines).split_at_mut(rows * self.rank.div_ceil(LINE));
        (intercepts, self.intercepts) = std::mem::take(&mut self.intercepts).split_at_mut(rows);
        RowsMut { rank: self.rank, lines, intercepts }
    }

    /// Sets a row. `factors` has one value for each of the table's.
    pub fn set(&mut self, row: usize, factors: &[f32], intercept: f32) {
        floats_mut(&mut self.lines[row * self.rank.div_ceil(LINE)..])[..self.rank].copy_from_slice(factors);
        self.intercepts[row] = intercept;
    }
}

/// A step of SplitMix64: bits that look random, and are the same on every machine.
pub fn mix(word: u64) -> u64 {
    let word = word.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let word = (word ^ (word >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ (word >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ (word >> 31)
}
