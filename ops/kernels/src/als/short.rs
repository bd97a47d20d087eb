//! A row with a handful of ratings, solved outright. In a shop's data that is half of all rows.
//!
//! Its solution is `D⁻¹ Σ aᵢ yᵢ`, where `D` is the diagonal of `G` plus the ridge, and the amounts solve
//! `(I + weights · K) a = targets` with `Kᵢⱼ = yᵢ D⁻¹ yⱼ`. That costs less than rotating the row's last value.

use pulp::Simd;

use super::row::Row;
use super::sweep::dot_each;
use crate::simd::{Line, multiply, vectors, vectors_mut, zeroed_lines};

pub(super) const MOST_RATINGS: usize = 4;
/// Ratings that outweigh `D` by more than this would leave too little of the `I` in `f32`.
const MOST_LEVERAGE: f32 = 32.0;

type Four = [f32; MOST_RATINGS];

pub(super) struct Short {
    /// `D⁻¹`, which many rows share, for this ridge.
    ridge: f32,
    inverse: Vec<Line>,
    scaled: Vec<Line>,
}

impl Short {
    pub(super) fn new(width: usize) -> Self {
        Self { ridge: f32::NAN, inverse: zeroed_lines(width), scaled: zeroed_lines(width) }
    }

    /// Returns the row's loss, or leaves it alone if the solution would be imprecise.
    #[inline(always)]
    pub(super) fn solve<S: Simd>(&mut self, simd: S, row: &Row<'_>, (x, x_b): (&mut [Line], &mut f32)) -> Option<f32> {
        let (inverse, scaled) = (&mut self.inverse[..row.width], &mut self.scaled[..row.width]);
        if self.ridge != row.ridge {
            self.ridge = row.ridge;
            for (inverse, &gram) in vectors_mut::<S>(inverse).iter_mut().zip(vectors::<S>(&row.basis.gram_diagonal)) {
                *inverse = simd.div_f32s(simd.splat_f32s(1.0), simd.add_f32s(gram, simd.splat_f32s(row.ridge)));
            }
        }
        let inverse_b = row.intercept_ridge.map_or(0.0, f32::recip);

        let quad = row.quads(0, MOST_RATINGS).next()?;
        quad.prefetch_ahead(0..row.width);
        let (fixed, (weights, targets)) = (quad.fixed_rows(), row.first_terms::<MOST_RATINGS>());
        let mut kernel = [[0.0; MOST_RATINGS]; MOST_RATINGS];
        for (dots, y) in kernel.iter_mut().zip(fixed) {
            multiply(simd, scaled, 1.0, inverse, y);
            *dots = each(dot_each(simd, fixed, scaled), |dot| dot + inverse_b);
        }
        if !(0..MOST_RATINGS).fold(true, |all, i| all & (weights[i] * kernel[i][i] <= MOST_LEVERAGE)) {
            return None;
        }

        let amounts = eliminate(kernel, weights, targets);
        for (index, (x, &inverse)) in vectors_mut::<S>(x).iter_mut().zip(vectors::<S>(inverse)).enumerate() {
            let mut sum = simd.splat_f32s(0.0);
            for (y, amount) in fixed.into_iter().zip(amounts) {
                sum = simd.mul_add_e_f32s(simd.splat_f32s(amount), vectors::<S>(y)[index], sum);
            }
            *x = simd.mul_f32s(sum, inverse);
        }
        *x_b = inverse_b * amounts.iter().sum::<f32>();

        // At the minimum the loss is `Σ target · (wanted − score)`, and an explicit error is the amount itself.
        let scores = each(kernel, |entries| inner(entries, amounts));
        Some(inner(targets, if row.is_explicit { amounts } else { each(scores, |score| 1.0 - score) }))
    }
}

/// An array's own `map` is not always inlined, and is then compiled without the instruction set.
#[inline(always)]
fn each<T, U>([a, b, c, d]: [T; MOST_RATINGS], change: impl Fn(T) -> U) -> [U; MOST_RATINGS] {
    [change(a), change(b), change(c), change(d)]
}

#[inline(always)]
fn inner(a: Four, b: Four) -> f32 {
    (a[0] * b[0] + a[1] * b[1]) + (a[2] * b[2] + a[3] * b[3])
}

/// Solves `(I + weights · kernel) a = values`. Every pivot is at least 1, so none need be sought.
#[inline(always)]
fn eliminate(mut columns: [Four; MOST_RATINGS], weights: Four, mut values: Four) -> Four {
    for (j, column) in columns.iter_mut().enumerate() {
        *column = std::array::from_fn(|i| column[i] * weights[i] + f32::from(i == j));
    }
    for j in 0..MOST_RATINGS {
        let multiples: Four = std::array::from_fn(|i| (columns[j][i] - f32::from(i == j)) / columns[j][j]);
        let reduce = |column: Four| std::array::from_fn(|i| column[i] - multiples[i] * column[j]);
        (columns, values) = (each(columns, reduce), reduce(values));
    }
    values
}
