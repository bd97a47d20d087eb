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

/// `R` lines, held in registers. Where a line is one vector, the registers hold two tiles.
pub(crate) type Tile<S, const W: usize, const R: usize> = [[<S as Simd>::f32s; W]; R];

/// For each `d` below `depth`: `tiles[l][r] += left[r][d * left_step] * rights[l][d * right_step]`.
#[inline(always)]
pub(crate) fn multiply_tile<S: Simd, const W: usize, const R: usize, const L: usize>(
    simd: S,
    mut tiles: [Tile<S, W, R>; L],
    depth: usize,
    (left, left_step): ([&[f32]; R], usize),
    (rights, right_step): ([&[Line]; L], usize),
) -> [Tile<S, W, R>; L] {
    let Some(last) = depth.checked_sub(1) else { return tiles };
    assert!(rights.iter().all(|right| last * right_step < right.len()));
    assert!(left.iter().all(|left| last * left_step < left.len()));
    for d in 0..depth {
        let mut lines = [[simd.splat_f32s(0.0); W]; L];
        for l in 0..L {
            // SAFETY: `d <= last`, and the assertions cover `last`.
            lines[l] = load::<S, W>(unsafe { rights[l].get_unchecked(d * right_step) });
        }
        for r in 0..R {
            // SAFETY: as above.
            let scale = simd.splat_f32s(*unsafe { left[r].get_unchecked(d * left_step) });
            for l in 0..L {
                for w in 0..W {
                    tiles[l][r][w] = simd.mul_add_e_f32s(scale, lines[l][w], tiles[l][r][w]);
                }
            }
        }
    }
    tiles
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

/// Adds `rowsᵀ · rows` to the lower triangle of `sum`, and to some entries above it.
/// `rows` have `width` lines, and `sum` has `size` such rows. `next` is brought into the cache meanwhile.
#[inline(always)]
pub(crate) fn add_outer_products<S: Simd, const W: usize, const R: usize>(
    simd: S,
    sum: &mut [Line],
    size: usize,
    (rows, next): (&[Line], &[Line]),
    width: usize,
) {
    let (depth, zero) = (rows.len() / width, [[simd.splat_f32s(0.0); W]; R]);
    let mut unasked = next.chunks((next.len() * R).div_ceil(2 * size).max(1));
    for first in (0..size).step_by(R) {
        let (left, end) = ((tile_rows::<R>(floats(rows), 1, first, size), width * LINE), (first + R).min(size));
        let (mut line, lines, sum) = (0, end.div_ceil(LINE), &mut sum[first * width..end * width]);
        while line < lines {
            if let Some(asked) = unasked.next() {
                prefetch(asked, 0, asked.len());
            }
            line += if W == 1 && line + 1 < lines {
                let tiles = multiply_tile(simd, [zero; 2], depth, left, ([&rows[line..], &rows[line + 1..]], width));
                add_tiles(simd, sum, (line, width), &tiles)
            } else {
                add_tiles(simd, sum, (line, width), &multiply_tile(simd, [zero], depth, left, ([&rows[line..]], width)))
            };
        }
    }
}

/// Adds tiles to the rows of `sum`, side by side from `line` on, and returns how many there are.
#[inline(always)]
fn add_tiles<S: Simd, const W: usize, const R: usize>(
    simd: S,
    sum: &mut [Line],
    (line, width): (usize, usize),
    tiles: &[Tile<S, W, R>],
) -> usize {
    for (line, tile) in (line..).zip(tiles) {
        for (row, products) in sum.chunks_exact_mut(width).zip(tile) {
            for (sum, &product) in vectors_mut::<S>(&mut row[line..=line]).iter_mut().zip(products) {
                *sum = simd.add_f32s(*sum, product);
            }
        }
    }
    tiles.len()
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
        let mut runs = self.lines.chunks(GRAM_DEPTH * self.width).peekable();
        while let Some(rows) = runs.next() {
            let next = runs.peek().copied().unwrap_or_default();
            add_outer_products::<S, W, R>(simd, &mut sum, self.rank, (rows, next), self.width);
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
            let together = if W == 1 { 2 } else { 1 };
            for (line, panels) in (0..).step_by(together).zip(panels.chunks(together * rank)) {
                for first in (0..count).step_by(R) {
                    rest.iter().skip(first).take(R).for_each(|row| prefetch(row, line, together));
                    let (left, rows) =
                        ((tile_rows::<R>(floats(&copy), width * LINE, first, count), 1), &mut rows[first..]);
                    if W == 1 && panels.len() > rank {
                        let tiles = multiply_tile(simd, [zero; 2], rank, left, ([panels, &panels[rank..]], 1));
                        store_tiles::<S, W, R>(rows, line, &tiles);
                    } else {
                        store_tiles::<S, W, R>(rows, line, &multiply_tile(simd, [zero], rank, left, ([panels], 1)));
                    }
                }
            }
            later = rest;
        }
    }
}

/// Writes tiles to `rows`, side by side from `line` on.
#[inline(always)]
fn store_tiles<S: Simd, const W: usize, const R: usize>(
    rows: &mut [&mut [Line]],
    line: usize,
    tiles: &[Tile<S, W, R>],
) {
    for (line, tile) in (line..).zip(tiles) {
        for (row, &products) in rows.iter_mut().zip(tile) {
            row[line] = store::<S, W>(products);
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
