//! Dense products, all built on one register tile.
//!
//! Each output is summed in one order wherever it falls in a tile. A general matrix library does not
//! promise that, and it is what lets rows be cut into any blocks without changing a bit.
#![allow(unsafe_code)]

use faer::Mat;
use pulp::Simd;

use crate::simd::{Kernel, LINE, Line, floats, load, prefetch, store, vectors, vectors_mut, zeroed_lines};
use crate::{Factors, Isa};

/// Rows whose outer products are summed at once. They stay in the first-level cache.
pub(crate) const GRAM_DEPTH: usize = 64;
/// Rows that are summed in `f32` before the sum moves to `f64`.
const GRAM_LEAF: usize = 4096;

/// `R` lines, held in registers.
pub(crate) type Tile<S, const W: usize, const R: usize> = [[<S as Simd>::f32s; W]; R];

/// For each `d` below `depth`: `tile[r] += left[r][d * left_step] * right[d * right_step]`.
#[inline(always)]
pub(crate) fn multiply_tile<S: Simd, const W: usize, const R: usize>(
    simd: S,
    mut tile: Tile<S, W, R>,
    depth: usize,
    (left, left_step): ([&[f32]; R], usize),
    (right, right_step): (&[Line], usize),
) -> Tile<S, W, R> {
    let Some(last) = depth.checked_sub(1) else { return tile };
    assert!(last * right_step < right.len() && left.iter().all(|left| last * left_step < left.len()));
    for d in 0..depth {
        // SAFETY: `d <= last`, and the assertion covers `last`.
        let line = load::<S, W>(unsafe { right.get_unchecked(d * right_step) });
        for r in 0..R {
            // SAFETY: as above.
            let scale = simd.splat_f32s(*unsafe { left[r].get_unchecked(d * left_step) });
            for w in 0..W {
                tile[r][w] = simd.mul_add_e_f32s(scale, line[w], tile[r][w]);
            }
        }
    }
    tile
}

/// `R` slices of `values`, `step` apart from `first * step`. Past `count` the last one repeats.
#[inline(always)]
fn tile_rows<const R: usize>(values: &[f32], step: usize, first: usize, count: usize) -> [&[f32]; R] {
    let mut rows = [values; R];
    for (r, row) in rows.iter_mut().enumerate() {
        *row = &values[(first + r).min(count - 1) * step..];
    }
    rows
}

/// Adds `leftᵀ · right` to the lower triangle of `sum`, and to some entries above it.
/// `left` and `right` have rows of `width` lines, and `sum` has `size` such rows.
#[inline(always)]
pub(crate) fn add_outer_products<S: Simd, const W: usize, const R: usize>(
    simd: S,
    sum: &mut [Line],
    size: usize,
    (left, right): (&[Line], &[Line]),
    width: usize,
) {
    let (depth, zero) = (left.len() / width, [[simd.splat_f32s(0.0); W]; R]);
    for first in (0..size).step_by(R) {
        let (columns, end) = (tile_rows::<R>(floats(left), 1, first, size), (first + R).min(size));
        for line in 0..end.div_ceil(LINE) {
            let tile = multiply_tile(simd, zero, depth, (columns, width * LINE), (&right[line..], width));
            for (row, products) in (first..end).zip(&tile) {
                let sums = vectors_mut::<S>(std::slice::from_mut(&mut sum[row * width + line]));
                for (sum, &product) in sums.iter_mut().zip(products) {
                    *sum = simd.add_f32s(*sum, product);
                }
            }
        }
    }
}

/// `YᵀY`.
pub(crate) fn gram(isa: Isa, table: &Factors) -> Mat<f64> {
    fn halves(isa: Isa, lines: &[Line], rank: usize, width: usize) -> Vec<f64> {
        let leaves = (lines.len() / width).div_ceil(GRAM_LEAF);
        if leaves <= 1 {
            return floats(&isa.run(GramLeaf { lines, rank, width })).iter().map(|&sum| sum.into()).collect();
        }
        let (front, back) = lines.split_at(leaves / 2 * GRAM_LEAF * width);
        let (mut sum, rest) = rayon::join(|| halves(isa, front, rank, width), || halves(isa, back, rank, width));
        sum.iter_mut().zip(rest).for_each(|(sum, rest)| *sum += rest);
        sum
    }
    let (rank, width) = (table.rank(), table.width());
    let lower = halves(isa, &table.lines, rank, width);
    Mat::from_fn(rank, rank, |i, j| lower[i.max(j) * width * LINE + i.min(j)])
}

struct GramLeaf<'a> {
    lines: &'a [Line],
    rank: usize,
    width: usize,
}

impl Kernel for GramLeaf<'_> {
    type Output = Vec<Line>;

    #[inline(always)]
    fn run<S: Simd, const W: usize, const R: usize>(self, simd: S) -> Vec<Line> {
        let mut sum = zeroed_lines(self.rank * self.width);
        for rows in self.lines.chunks(GRAM_DEPTH * self.width) {
            add_outer_products::<S, W, R>(simd, &mut sum, self.rank, (rows, rows), self.width);
        }
        sum
    }
}

/// A square matrix that rows are multiplied by, cut into panels one line wide.
#[derive(Clone, Debug)]
pub(crate) struct Rotation {
    pub(crate) rank: usize,
    pub(crate) panels: Vec<Line>,
}

impl Rotation {
    pub(crate) fn new(rank: usize, entry: impl Fn(usize, usize) -> f32) -> Self {
        let mut panels = zeroed_lines(rank.div_ceil(LINE) * rank);
        for column in 0..rank {
            for row in 0..rank {
                panels[column / LINE * rank + row].0[column % LINE] = entry(row, column);
            }
        }
        Self { rank, panels }
    }

    /// Multiplies each row by the matrix, in place.
    pub(crate) fn apply<'a>(&self, isa: Isa, rows: impl Iterator<Item = &'a mut [Line]>) {
        isa.run(Rotate { rotation: self, rows: &mut rows.collect::<Vec<_>>() });
    }
}

struct Rotate<'a, 'b> {
    rotation: &'a Rotation,
    rows: &'a mut [&'b mut [Line]],
}

impl Kernel for Rotate<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd, const W: usize, const R: usize>(self, simd: S) {
        let Rotation { rank, ref panels } = *self.rotation;
        let (width, zero) = (rank.div_ceil(LINE), [[simd.splat_f32s(0.0); W]; R]);
        // Several tiles' rows at a time, so that a panel is used more than once while it is in cache.
        let (mut copy, mut later) = (zeroed_lines(self.rows.len().min(4 * R) * width), self.rows);
        while !later.is_empty() {
            let (count, rows) = (later.len().min(4 * R), std::mem::take(&mut later));
            let (rows, rest) = rows.split_at_mut(count);
            for (copy, row) in copy.chunks_exact_mut(width).zip(&*rows) {
                copy.iter_mut().zip(&**row).for_each(|(copy, line)| *copy = store::<S, W>(load::<S, W>(line)));
            }
            for (line, panel) in panels.chunks(rank).enumerate() {
                for first in (0..count).step_by(R) {
                    rest.iter().skip(first).take(R).for_each(|row| prefetch(row, line, 1));
                    let left = tile_rows::<R>(floats(&copy), width * LINE, first, count);
                    let tile = multiply_tile(simd, zero, rank, (left, 1), (panel, 1));
                    for (row, &products) in rows[first..].iter_mut().zip(&tile) {
                        row[line] = store::<S, W>(products);
                    }
                }
            }
            later = rest;
        }
    }
}

/// `out = matrix · x`, for a symmetric matrix with as many rows as `x` has values.
#[inline(always)]
pub(crate) fn multiply_symmetric<S: Simd>(simd: S, matrix: &[Line], x: &[f32], out: &mut [Line]) {
    /// Eight sums, so that no addition waits for the last.
    const HELD: usize = 8;
    let (matrix, out) = (vectors::<S>(matrix), vectors_mut::<S>(out));
    let (stride, (eights, rest)) = (out.len(), out.as_chunks_mut::<HELD>());
    for (index, out) in eights.iter_mut().enumerate() {
        *out = sum_rows(simd, (matrix, stride), index * HELD, x);
    }
    let (first, (pairs, last)) = (stride - rest.len(), rest.as_chunks_mut::<2>());
    for (index, out) in pairs.iter_mut().enumerate() {
        *out = sum_rows(simd, (matrix, stride), first + index * 2, x);
    }
    if let [out] = last {
        [*out] = sum_rows(simd, (matrix, stride), stride - 1, x);
    }
}

/// `N` vectors, from `first` on, of the sum of the rows times `scales`.
#[inline(always)]
fn sum_rows<S: Simd, const N: usize>(
    simd: S,
    (rows, stride): (&[S::f32s], usize),
    first: usize,
    scales: &[f32],
) -> [S::f32s; N] {
    let mut sums = [simd.splat_f32s(0.0); N];
    for (row, &scale) in rows.chunks_exact(stride).zip(scales) {
        for (sum, &entry) in sums.iter_mut().zip(&row[first..first + N]) {
            *sum = simd.mul_add_e_f32s(simd.splat_f32s(scale), entry, *sum);
        }
    }
    sums
}
