//! One pass over a row's ratings, where nearly all the time goes.
//!
//! Ratings are taken in groups: first the dot product of each fixed row with a vector, then, while
//! those rows are still in the nearest cache, their weighted sum.

use pulp::Simd;

use super::row::Row;
use crate::simd::{Line, prefetch, sum_each, vectors, vectors_mut};

/// The most ratings taken at once.
pub(super) const GROUP: usize = 8;
/// How many ratings ahead fixed rows are asked for.
const PREFETCH_DISTANCE: usize = 16;
/// A row whose fixed rows take more lines than this does not stay in the nearest cache between passes.
const CACHED_LINES: usize = 384;

/// From `GROUP - n` on: `n` ones and then zeros.
const ONES_THEN_ZEROS: [f32; 2 * GROUP] = [1., 1., 1., 1., 1., 1., 1., 1., 0., 0., 0., 0., 0., 0., 0., 0.];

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
pub(super) struct Sums {
    /// The sum of the coefficients of `y`, which is the intercept's part of the output.
    pub(super) coefficients: f32,
    pub(super) squares: f32,
}

struct Sweep<'a, S: Simd> {
    simd: S,
    row: &'a Row<'a>,
    pass: Pass,
    v: &'a [S::f32s],
    offset: f32,
    out: &'a mut [S::f32s],
    coefficients: [f32; 4],
    squares: [f32; 4],
}

#[inline(always)]
pub(super) fn sweep<S: Simd>(
    simd: S,
    row: &Row<'_>,
    pass: Pass,
    (v, offset): (&[Line], f32),
    out: &mut [Line],
) -> Sums {
    let (v, out) = (vectors::<S>(&v[..row.width]), vectors_mut::<S>(&mut out[..row.width]));
    let mut sweep = Sweep { simd, row, pass, v, offset, out, coefficients: [0.0; 4], squares: [0.0; 4] };
    let is_cold = pass == Pass::Residual || row.count * row.width > CACHED_LINES;

    let mut first = 0;
    while first + GROUP <= row.count {
        sweep.group::<2>(first, GROUP, is_cold);
        first += GROUP;
    }
    match row.count - first {
        0 => {}
        left @ 1..=4 => sweep.group::<1>(first, left, is_cold),
        left => sweep.group::<2>(first, left, is_cold),
    }
    Sums { coefficients: total(sweep.coefficients), squares: total(sweep.squares) }
}

impl<S: Simd> Sweep<'_, S> {
    /// Takes `count` ratings as `QUADS` fours. Spare places repeat the last rating with no weight.
    #[inline(always)]
    fn group<const QUADS: usize>(&mut self, first: usize, count: usize, is_cold: bool) {
        let (simd, row, length) = (self.simd, self.row, self.v.len());
        if is_cold && let Some(ahead) = row.columns.get(first + PREFETCH_DISTANCE..first + PREFETCH_DISTANCE + count) {
            for &column in ahead {
                prefetch(row.fixed, column as usize * row.width, row.width);
            }
        }

        let mut ys = [[self.v; 4]; QUADS];
        for (place, y) in ys.as_flattened_mut().iter_mut().enumerate() {
            *y = &vectors::<S>(row.fixed_row(first + place.min(count - 1)))[..length];
        }

        let mut dots = [[simd.splat_f32s(0.0); 4]; QUADS];
        for i in 0..length {
            for (dot, y) in dots.as_flattened_mut().iter_mut().zip(ys.as_flattened()) {
                *dot = simd.mul_add_e_f32s(y[i], self.v[i], *dot);
            }
        }

        let mut scales = [[simd.splat_f32s(0.0); 4]; QUADS];
        for quad in 0..QUADS {
            let coefficients = self.weigh(
                sum_each(simd, dots[quad]),
                first + 4 * quad,
                four(&ONES_THEN_ZEROS, GROUP - count + 4 * quad),
            );
            for place in 0..4 {
                scales[quad][place] = simd.splat_f32s(coefficients[place]);
            }
        }

        if self.pass != Pass::Curvature {
            let out = &mut self.out[..length];
            for i in 0..length {
                let mut sum = out[i];
                for (&scale, y) in scales.as_flattened().iter().zip(ys.as_flattened()) {
                    sum = simd.mul_add_e_f32s(scale, y[i], sum);
                }
                out[i] = sum;
            }
        }
    }

    /// Turns four dot products into the coefficients of their fixed rows, and adds to the sums.
    #[inline(always)]
    fn weigh(&mut self, dots: [f32; 4], first: usize, present: [f32; 4]) -> [f32; 4] {
        let (weights, targets) = (four(self.row.weights, first), four(self.row.targets, first));
        let (mut coefficients, mut squares) = ([0.0; 4], [0.0; 4]);
        for i in 0..4 {
            let (score, weight, target) = (dots[i] + self.offset, weights[i] * present[i], targets[i] * present[i]);
            coefficients[i] = if self.pass == Pass::Residual { target - weight * score } else { weight * score };
            squares[i] = match self.pass {
                Pass::Residual if self.row.is_explicit => coefficients[i] * coefficients[i],
                // The confidence times the squared error, less the `score²` that `G` has counted.
                Pass::Residual => target - score * (target + coefficients[i]),
                Pass::Product | Pass::Curvature => coefficients[i] * score,
            };
        }
        for i in 0..4 {
            self.coefficients[i] += coefficients[i];
            self.squares[i] += squares[i];
        }
        coefficients
    }
}

/// The sum of the first `count` weights, and how many of the targets are positive.
#[inline(always)]
pub(super) fn total_weight_and_positives(weights: &[f32], targets: &[f32], count: usize) -> (f32, f32) {
    let (mut weight, mut positives) = ([0.0; 4], [0.0; 4]);
    for first in (0..count).step_by(4) {
        let present = four(&ONES_THEN_ZEROS, GROUP - (count - first).min(4));
        let (weights, targets) = (four(weights, first), four(targets, first));
        for i in 0..4 {
            weight[i] += weights[i] * present[i];
            positives[i] += if targets[i] > 0.0 { present[i] } else { 0.0 };
        }
    }
    (total(weight), total(positives))
}

#[inline(always)]
fn four(values: &[f32], first: usize) -> [f32; 4] {
    let four = &values[first..first + 4];
    [four[0], four[1], four[2], four[3]]
}

#[inline(always)]
fn total([a, b, c, d]: [f32; 4]) -> f32 {
    (a + c) + (b + d)
}
