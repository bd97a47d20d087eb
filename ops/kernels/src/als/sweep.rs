//! One pass over a row's ratings, where nearly all the time goes.
//!
//! Ratings are taken a batch at a time: first the dot product of each fixed row with a vector, then
//! the coefficients, and then, while those rows are still in the nearest cache, their weighted sum.
//! No stage waits on its own results, and the requests for the next batch's rows are spread over them.

use pulp::Simd;

use super::row::{Row, present};
use crate::simd::{LINE, Line, floats, floats_mut, load, store, sum_each, vectors, vectors_mut};

/// The most ratings taken at once, which is also how far ahead their rows are asked for.
pub(super) const BATCH: usize = 2 * LINE;

/// What a pass computes from each rating's score `s = v·y + offset`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pass {
    /// Adds `Σ (target − weight · s) y` to the output, and sums the squared errors.
    Residual,
    /// Adds `Σ (weight · s) y` to the output, and sums `weight · s²`.
    Product,
    /// Sums `weight · s²` alone, at half the cost.
    Curvature,
}

/// A pass's scalar results.
#[derive(Clone, Copy, Default)]
pub(super) struct Sums {
    /// The sum of the coefficients of `y`, which is the intercept's part of the output.
    pub(super) coefficients: f32,
    pub(super) squares: f32,
}

impl Sums {
    #[inline(always)]
    pub(super) fn add(&mut self, more: Self) {
        (self.coefficients, self.squares) = (self.coefficients + more.coefficients, self.squares + more.squares);
    }
}

#[inline(always)]
pub(super) fn sweep<S: Simd, const W: usize>(
    simd: S,
    row: &Row<'_>,
    pass: Pass,
    (v, offset): (&[Line], f32),
    out: &mut [Line],
) -> Sums {
    let (v, out) = (&v[..row.width], &mut out[..row.width]);
    let is_cold = pass == Pass::Residual || !row.stays_cached;
    let early_lines = if pass == Pass::Curvature { row.width } else { row.width.div_ceil(2) };
    let mut sums = [simd.splat_f32s(0.0); 2];
    let mut batch = [Line([0.0; LINE]); BATCH / LINE];

    let (mut first, step) = (0, if row.width <= 8 { BATCH } else { BATCH / 2 });
    while first < row.count {
        let count = (row.count - first).min(step);
        // Spare places hold later rows' ratings, which `weigh` gives no weight.
        for (quad, dots) in row.quads(first, count).zip(floats_mut(&mut batch).as_chunks_mut().0) {
            if is_cold {
                quad.prefetch_ahead(0..early_lines);
            }
            *dots = dot_each(simd, quad.fixed_rows(), v);
        }
        weigh(simd, row, pass, (first, count), offset, &mut batch, &mut sums);
        if pass != Pass::Curvature {
            let late_lines = if is_cold { early_lines..row.width } else { 0..0 };
            WeightedSum { row, first, count, coefficients: floats(&batch), late_lines }.add_to::<S, W>(simd, out);
        }
        first += count;
    }
    Sums { coefficients: simd.reduce_sum_f32s(sums[0]), squares: simd.reduce_sum_f32s(sums[1]) }
}

/// The dot product of each of four rows with `v`.
#[inline(always)]
pub(super) fn dot_each<S: Simd>(simd: S, rows: [&[Line]; 4], v: &[Line]) -> [f32; 4] {
    let (v, mut dots) = (vectors::<S>(v), [simd.splat_f32s(0.0); 4]);
    let mut ys = [v; 4];
    for (y, row) in ys.iter_mut().zip(rows) {
        *y = &vectors::<S>(row)[..v.len()];
    }
    for (i, &v) in v.iter().enumerate() {
        for (dot, y) in dots.iter_mut().zip(ys) {
            *dot = simd.mul_add_e_f32s(y[i], v, *dot);
        }
    }
    sum_each(simd, dots)
}

/// Turns a batch's dot products into the coefficients of their fixed rows, and adds to the two sums.
#[inline(always)]
fn weigh<S: Simd>(
    simd: S,
    row: &Row<'_>,
    pass: Pass,
    (first, count): (usize, usize),
    offset: f32,
    batch: &mut [Line],
    sums: &mut [S::f32s; 2],
) {
    for (index, dots) in
        vectors_mut::<S>(batch).iter_mut().enumerate().take(count.next_multiple_of(4).div_ceil(S::F32_LANES))
    {
        let done = index * S::F32_LANES;
        let (weight, target) = row.terms(simd, first + done, present::<S>(count.saturating_sub(done)));
        let score = simd.add_f32s(*dots, simd.splat_f32s(offset));
        let weighted = simd.mul_f32s(weight, score);
        let coefficient = if pass == Pass::Residual { simd.sub_f32s(target, weighted) } else { weighted };
        let square = match pass {
            Pass::Residual if row.is_explicit => simd.mul_f32s(coefficient, coefficient),
            // The confidence times the squared error, less the `score²` that `G` has counted.
            Pass::Residual => simd.sub_f32s(target, simd.mul_f32s(score, simd.add_f32s(target, coefficient))),
            Pass::Product | Pass::Curvature => simd.mul_f32s(coefficient, score),
        };
        (*dots, *sums) = (coefficient, [simd.add_f32s(sums[0], coefficient), simd.add_f32s(sums[1], square)]);
    }
}

/// `Σ coefficient · y` over a batch.
struct WeightedSum<'a> {
    row: &'a Row<'a>,
    first: usize,
    count: usize,
    coefficients: &'a [f32],
    /// The lines of the next batch's rows that have not been asked for yet.
    late_lines: std::ops::Range<usize>,
}

impl WeightedSum<'_> {
    /// Takes as many lines of the output at a time as the registers hold.
    #[inline(always)]
    fn add_to<S: Simd, const W: usize>(mut self, simd: S, out: &mut [Line]) {
        let mut line = 0;
        while line < out.len() {
            line += match out.len() - line {
                4.. if W <= 4 => self.add_lines::<S, W, 4>(simd, line, out),
                2.. if W <= 4 => self.add_lines::<S, W, 2>(simd, line, out),
                _ => self.add_lines::<S, W, 1>(simd, line, out),
            };
            self.late_lines = 0..0;
        }
    }

    #[inline(always)]
    fn add_lines<S: Simd, const W: usize, const N: usize>(&self, simd: S, line: usize, out: &mut [Line]) -> usize {
        // A short output has two sums, so that each addition need not wait for the last.
        let (mut sums, sets) = ([[[simd.splat_f32s(0.0); W]; N]; 2], if N * W <= 4 { 2 } else { 1 });
        let out = &mut out[line..][..N];
        for (sum, line) in sums[0].iter_mut().zip(&*out) {
            *sum = load::<S, W>(line);
        }
        for (quad, coefficients) in self.row.quads(self.first, self.count).zip(self.coefficients.as_chunks::<4>().0) {
            if !self.late_lines.is_empty() {
                quad.prefetch_ahead(self.late_lines.clone());
            }
            for (place, y) in quad.fixed_rows().into_iter().enumerate() {
                let coefficient = simd.splat_f32s(coefficients[place]);
                for (sum, &y) in sums[place % sets].as_flattened_mut().iter_mut().zip(vectors::<S>(&y[line..][..N])) {
                    *sum = simd.mul_add_e_f32s(coefficient, y, *sum);
                }
            }
        }
        let [mut total, second] = sums;
        if sets == 2 {
            for (total, &second) in total.as_flattened_mut().iter_mut().zip(second.as_flattened()) {
                *total = simd.add_f32s(*total, second);
            }
        }
        for (line, total) in out.iter_mut().zip(total) {
            *line = store::<S, W>(total);
        }
        N
    }
}
