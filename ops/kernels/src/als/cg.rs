//! Preconditioned conjugate gradients from a row's last value.
//!
//! The fast solver preconditions by a diagonal. The exact solver preconditions by a Cholesky factor,
//! so its first step solves the row and its second refines away the rounding. Every step is an exact
//! line search, so the loss never rises, and how much it falls is known without another pass.

use pulp::Simd;

use super::row::Row;
use super::sweep::{Pass, sweep};
use super::{HalfStep, RowSolver};
use crate::simd::{Line, add_scaled, dot, vectors, vectors_mut, zeroed_lines};

const STEPS: usize = 2;
/// Below this a step cannot be told from rounding, and dividing by it could overflow.
const NEGLIGIBLE: f32 = 1e-24;

pub(super) type Fast = ConjugateGradient<Diagonal>;

/// An approximate inverse of a row's matrix.
pub(super) trait Preconditioner {
    const IS_QUICK: bool;

    fn new(step: &HalfStep<'_>) -> Self;

    /// `base` is the diagonal of `G` plus the ridge.
    fn prepare<S: Simd, const W: usize, const R: usize>(&mut self, simd: S, row: &Row<'_>, base: &[Line]);

    /// Applies the inverse to a residual and its intercept's part. Returns the intercept's part of `out`.
    fn apply<S: Simd>(&mut self, simd: S, row: &Row<'_>, residual: (&[Line], f32), out: &mut [Line]) -> f32;
}

pub(super) struct ConjugateGradient<P> {
    preconditioner: P,
    memory: Vec<Line>,
}

impl<P: Preconditioner> RowSolver for ConjugateGradient<P> {
    const IS_QUICK: bool = P::IS_QUICK;

    fn new(step: &HalfStep<'_>) -> Self {
        Self { preconditioner: P::new(step), memory: zeroed_lines(4 * step.fixed.width()) }
    }

    // Names that end in `_b` are the intercept's part of the vector of the same name.
    #[inline(always)]
    fn solve<S: Simd, const W: usize, const R: usize>(
        &mut self,
        simd: S,
        row: &Row<'_>,
        x: &mut [Line],
        x_b: &mut f32,
    ) -> f32 {
        let (base, rest) = self.memory.split_at_mut(row.width);
        let (residual, rest) = rest.split_at_mut(row.width);
        let (direction, rest) = rest.split_at_mut(row.width);
        let (scratch, x) = (&mut rest[..row.width], &mut x[..row.width]);
        let base_b = row.intercept_ridge.unwrap_or(0.0);
        for (base, &gram) in vectors_mut::<S>(base).iter_mut().zip(vectors::<S>(&row.basis.gram[..row.width])) {
            *base = simd.add_f32s(gram, simd.splat_f32s(row.ridge));
        }
        self.preconditioner.prepare::<S, W, R>(simd, row, base);

        let mut loss = multiply(simd, residual, -1.0, base, x) + base_b * *x_b * *x_b;
        let sums = sweep::<S, W>(simd, row, Pass::Residual, (x, *x_b), residual);
        loss += sums.squares;
        let mut residual_b = sums.coefficients - base_b * *x_b;

        let mut direction_b = self.preconditioner.apply(simd, row, (residual, residual_b), direction);
        let mut slope = dot(simd, vectors::<S>(residual), vectors::<S>(direction)) + residual_b * direction_b;
        for step in 1..=STEPS {
            let mut curvature = multiply(simd, scratch, 1.0, base, direction) + base_b * direction_b * direction_b;
            let sums = match step {
                STEPS => sweep::<S, W>(simd, row, Pass::Curvature, (direction, direction_b), scratch),
                _ => sweep::<S, W>(simd, row, Pass::Product, (direction, direction_b), scratch),
            };
            curvature += sums.squares;
            if slope < NEGLIGIBLE || curvature < NEGLIGIBLE {
                break;
            }
            let length = slope / curvature;
            add_scaled(simd, vectors_mut::<S>(x), length, vectors::<S>(direction));
            *x_b += length * direction_b;
            loss -= length * slope;
            if step == STEPS {
                break;
            }

            add_scaled(simd, vectors_mut::<S>(residual), -length, vectors::<S>(scratch));
            residual_b -= length * (sums.coefficients + base_b * direction_b);
            let scratch_b = self.preconditioner.apply(simd, row, (residual, residual_b), scratch);
            let next_slope = dot(simd, vectors::<S>(residual), vectors::<S>(scratch)) + residual_b * scratch_b;
            let kept = next_slope / slope;
            for (direction, &fresh) in vectors_mut::<S>(direction).iter_mut().zip(vectors::<S>(scratch)) {
                *direction = simd.mul_add_e_f32s(simd.splat_f32s(kept), *direction, fresh);
            }
            (direction_b, slope) = (kept * direction_b + scratch_b, next_slope);
        }
        loss
    }
}

/// Sets `out = sign · diagonal · v`, and returns `vᵀ · diagonal · v`.
#[inline(always)]
fn multiply<S: Simd>(simd: S, out: &mut [Line], sign: f32, diagonal: &[Line], v: &[Line]) -> f32 {
    let mut sum = simd.splat_f32s(0.0);
    for ((out, &diagonal), &v) in vectors_mut::<S>(out).iter_mut().zip(vectors::<S>(diagonal)).zip(vectors::<S>(v)) {
        let product = simd.mul_f32s(diagonal, v);
        sum = simd.mul_add_e_f32s(product, v, sum);
        *out = simd.mul_f32s(simd.splat_f32s(sign), product);
    }
    simd.reduce_sum_f32s(sum)
}

/// The diagonal that the row's matrix would have if its ratings were of average fixed rows.
pub(super) struct Diagonal {
    inverse: Vec<Line>,
    inverse_b: f32,
}

impl Preconditioner for Diagonal {
    const IS_QUICK: bool = true;

    fn new(step: &HalfStep<'_>) -> Self {
        Self { inverse: zeroed_lines(step.fixed.width()), inverse_b: 0.0 }
    }

    #[inline(always)]
    fn prepare<S: Simd, const W: usize, const R: usize>(&mut self, simd: S, row: &Row<'_>, base: &[Line]) {
        let terms = vectors::<S>(base).iter().zip(vectors::<S>(&row.basis.mean_square[..row.width]));
        for (inverse, (&base, &mean_square)) in vectors_mut::<S>(&mut self.inverse[..row.width]).iter_mut().zip(terms) {
            let diagonal = simd.mul_add_e_f32s(simd.splat_f32s(row.total_weight), mean_square, base);
            *inverse = simd.div_f32s(simd.splat_f32s(1.0), diagonal);
        }
        self.inverse_b = row.intercept_ridge.map_or(0.0, |ridge| 1.0 / (row.total_weight + ridge));
    }

    #[inline(always)]
    fn apply<S: Simd>(
        &mut self,
        simd: S,
        row: &Row<'_>,
        (residual, residual_b): (&[Line], f32),
        out: &mut [Line],
    ) -> f32 {
        multiply(simd, out, 1.0, &self.inverse[..row.width], residual);
        self.inverse_b * residual_b
    }
}
