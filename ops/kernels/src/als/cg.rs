//! Preconditioned conjugate gradients from a row's last value.
//!
//! Each step knows the loss along its line exactly, so the loss never rises, and how much it falls is
//! known without another pass.

use pulp::Simd;

use super::row::Row;
use super::sweep::{Pass, Sums, sweep};
use crate::dense::multiply_symmetric;
use crate::simd::{Line, add_scaled, dot, floats, floats_mut, multiply, vectors, vectors_mut, zeroed_lines};

/// Below this a step cannot be told from rounding, and dividing by it could overflow.
const NEGLIGIBLE: f32 = 1e-24;

/// An approximate inverse of a row's matrix.
pub(super) trait Preconditioner {
    /// Applies the inverse to a residual and its intercept's part. Returns the intercept's part of `out`.
    fn apply<S: Simd>(&mut self, simd: S, row: &Row<'_>, residual: (&[Line], f32), out: &mut [Line]) -> f32;
}

/// The search for one row. Names that end in `_b` are the intercept's part of the vector of the same name.
pub(super) struct Search<'a> {
    row: &'a Row<'a>,
    x: &'a mut [Line],
    x_b: &'a mut f32,
    /// The diagonal of `G` plus the ridge.
    pub(super) base: &'a [Line],
    base_b: f32,
    residual: &'a mut [Line],
    residual_b: f32,
    direction: &'a mut [Line],
    direction_b: f32,
    scratch: &'a mut [Line],
    slope: f32,
    /// The row's share of the objective.
    pub(super) loss: f32,
}

impl<'a> Search<'a> {
    /// Working memory for rows of `width` lines.
    pub(super) fn memory(width: usize) -> Vec<Line> {
        zeroed_lines(4 * width)
    }

    /// Finds the loss and the residual at `x`, in one pass.
    #[inline(always)]
    pub(super) fn begin<S: Simd, const W: usize>(
        simd: S,
        row: &'a Row<'a>,
        x: (&'a mut [Line], &'a mut f32),
        memory: &'a mut [Line],
    ) -> Self {
        let mut search = Self::before_ratings(simd, row, x, memory);
        let sums = sweep::<S, W>(simd, row, Pass::Residual, (search.x, *search.x_b), search.residual);
        search.add_sums(sums);
        search
    }

    /// As [`begin`](Self::begin), from the output of a residual pass that is already made.
    #[inline(always)]
    pub(super) fn begin_from<S: Simd>(
        simd: S,
        row: &'a Row<'a>,
        x: (&'a mut [Line], &'a mut f32),
        memory: &'a mut [Line],
        (residual, sums): (&[Line], Sums),
    ) -> Self {
        let mut search = Self::before_ratings(simd, row, x, memory);
        add_scaled(simd, vectors_mut::<S>(search.residual), 1.0, vectors::<S>(residual));
        search.add_sums(sums);
        search
    }

    #[inline(always)]
    fn before_ratings<S: Simd>(
        simd: S,
        row: &'a Row<'a>,
        (x, x_b): (&'a mut [Line], &'a mut f32),
        memory: &'a mut [Line],
    ) -> Self {
        let (base, rest) = memory.split_at_mut(row.width);
        let (residual, rest) = rest.split_at_mut(row.width);
        let (direction, rest) = rest.split_at_mut(row.width);
        let (scratch, x) = (&mut rest[..row.width], &mut x[..row.width]);
        let base_b = row.intercept_ridge.unwrap_or(0.0);
        for (base, &gram) in vectors_mut::<S>(base).iter_mut().zip(vectors::<S>(&row.basis.gram_diagonal[..row.width]))
        {
            *base = simd.add_f32s(gram, simd.splat_f32s(row.ridge));
        }
        let loss = base_product(simd, row, residual, -1.0, base, x) + base_b * *x_b * *x_b;
        let residual_b = -base_b * *x_b;
        Self { row, x, x_b, base, base_b, residual, residual_b, direction, direction_b: 0.0, scratch, slope: 0.0, loss }
    }

    #[inline(always)]
    fn add_sums(&mut self, sums: Sums) {
        (self.loss, self.residual_b) = (self.loss + sums.squares, self.residual_b + sums.coefficients);
    }

    /// With the intercept's part.
    pub(super) fn direction(&self) -> (&[Line], f32) {
        (self.direction, self.direction_b)
    }

    /// Chooses a first direction. The steps that follow must use the same preconditioner.
    #[inline(always)]
    pub(super) fn aim<S: Simd>(&mut self, simd: S, preconditioner: &mut impl Preconditioner) {
        self.direction_b = preconditioner.apply(simd, self.row, (self.residual, self.residual_b), self.direction);
        self.slope =
            dot(simd, vectors::<S>(self.residual), vectors::<S>(self.direction)) + self.residual_b * self.direction_b;
    }

    /// Moves to the least loss along the direction, and chooses the next, in one pass.
    /// Returns false if there is nothing left to gain.
    #[inline(always)]
    pub(super) fn step<S: Simd, const W: usize>(&mut self, simd: S, preconditioner: &mut impl Preconditioner) -> bool {
        let quadratic = self.multiply_base(simd);
        let sums = sweep::<S, W>(simd, self.row, Pass::Product, (self.direction, self.direction_b), self.scratch);
        let Some(length) = self.advance(simd, quadratic + sums.squares, 1.0) else { return false };
        add_scaled(simd, vectors_mut::<S>(self.residual), -length, vectors::<S>(self.scratch));
        self.residual_b -= length * (self.base_b * self.direction_b + sums.coefficients);

        let fresh_b = preconditioner.apply(simd, self.row, (self.residual, self.residual_b), self.scratch);
        let slope = dot(simd, vectors::<S>(self.residual), vectors::<S>(self.scratch)) + self.residual_b * fresh_b;
        let kept = slope / self.slope;
        for (direction, &fresh) in vectors_mut::<S>(self.direction).iter_mut().zip(vectors::<S>(self.scratch)) {
            *direction = simd.mul_add_e_f32s(simd.splat_f32s(kept), *direction, fresh);
        }
        (self.direction_b, self.slope) = (kept * self.direction_b + fresh_b, slope);
        true
    }

    /// Moves `stretch` times as far as the least loss along the direction, in half a pass, and returns the loss.
    /// Any stretch between 0 and 2 lowers it.
    #[inline(always)]
    pub(super) fn finish<S: Simd, const W: usize>(self, simd: S, stretch: f32) -> f32 {
        let sums = sweep::<S, W>(simd, self.row, Pass::Curvature, (self.direction, self.direction_b), self.scratch);
        self.finish_from(simd, sums, stretch)
    }

    /// As [`finish`](Self::finish), from a curvature pass that is already made.
    #[inline(always)]
    pub(super) fn finish_from<S: Simd>(mut self, simd: S, sums: Sums, stretch: f32) -> f32 {
        let quadratic = self.multiply_base(simd);
        self.advance(simd, quadratic + sums.squares, stretch);
        self.loss
    }

    /// Leaves the direction's product with `G` and the ridge in `scratch`, and returns their part of the curvature.
    #[inline(always)]
    fn multiply_base<S: Simd>(&mut self, simd: S) -> f32 {
        base_product(simd, self.row, self.scratch, 1.0, self.base, self.direction)
            + self.base_b * self.direction_b * self.direction_b
    }

    /// Returns the step's length.
    #[inline(always)]
    fn advance<S: Simd>(&mut self, simd: S, curvature: f32, stretch: f32) -> Option<f32> {
        if self.slope < NEGLIGIBLE || curvature < NEGLIGIBLE {
            return None;
        }
        let length = stretch * self.slope / curvature;
        add_scaled(simd, vectors_mut::<S>(self.x), length, vectors::<S>(self.direction));
        *self.x_b += length * self.direction_b;
        self.loss -= (2.0 - stretch) * length * self.slope;
        Some(length)
    }

    /// Whether the direction is shorter than this share of the row.
    #[inline(always)]
    pub(super) fn is_step_within<S: Simd>(&self, simd: S, share: f32) -> bool {
        let (x, direction) = (vectors::<S>(self.x), vectors::<S>(self.direction));
        dot(simd, direction, direction) <= share * share * dot(simd, x, x)
    }

    /// Whether the row is certainly within this share of its own size from the solution, in the norm of `base`.
    /// The row's matrix is at least `base`, so the residual over `base` bounds the error.
    #[inline(always)]
    pub(super) fn is_solved_within<S: Simd>(&mut self, simd: S, share: f32) -> bool {
        let size = multiply(simd, self.scratch, 1.0, self.base, self.x) + self.base_b * *self.x_b * *self.x_b;
        let mut error = simd.splat_f32s(0.0);
        for (&residual, &base) in vectors::<S>(self.residual).iter().zip(vectors::<S>(self.base)) {
            error = simd.mul_add_e_f32s(simd.div_f32s(residual, base), residual, error);
        }
        let error_b = self.row.intercept_ridge.map_or(0.0, |ridge| self.residual_b * self.residual_b / ridge);
        simd.reduce_sum_f32s(error) + error_b <= share * share * size
    }
}

/// Sets `out = sign · (G + ridge) v`, and returns `vᵀ (G + ridge) v`.
#[inline(always)]
fn base_product<S: Simd>(simd: S, row: &Row<'_>, out: &mut [Line], sign: f32, diagonal: &[Line], v: &[Line]) -> f32 {
    if row.basis.gram.is_empty() {
        return multiply(simd, out, sign, diagonal, v);
    }
    multiply_symmetric(simd, &row.basis.gram, &floats(v)[..row.rank], out);
    add_scaled(simd, vectors_mut::<S>(out), row.ridge, vectors::<S>(v));
    let quadratic = dot(simd, vectors::<S>(out), vectors::<S>(v));
    floats_mut(out).iter_mut().for_each(|value| *value *= sign);
    quadratic
}
