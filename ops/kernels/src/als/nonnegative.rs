//! Nonnegative least squares by coordinate descent from a row's last value.
//!
//! Forming a row's matrix is most of the cost. So the fast solver first descends on the matrix that the
//! row would have if its ratings were of average fixed rows, and checks that step against the real ones.

use pulp::Simd;

use super::normal::NormalMatrix;
use super::row::Row;
use super::sweep::{Pass, sweep};
use super::{HalfStep, RowSolver, Solver};
use crate::dense::multiply_symmetric;
use crate::simd::{LINE, Line, add_scaled, dot, floats, floats_mut, vectors, vectors_mut, zeroed_lines};

/// Cycles end after `most_cycles`, or once one gains less than `tolerance` of what all have gained.
#[derive(Clone, Copy)]
struct Effort {
    most_cycles: usize,
    tolerance: f32,
}

const FAST: Effort = Effort { most_cycles: 8, tolerance: 0.02 };
const EXACT: Effort = Effort { most_cycles: 1000, tolerance: 1e-9 };
/// A guessed step is taken if the least loss along it lies at least this far along.
const TRUSTED_SHARE: f32 = 0.6;

pub(super) struct CoordinateDescent {
    solver: Solver,
    normal: NormalMatrix,
    /// The factors' part, and then any intercept's.
    residual: Vec<Line>,
    guess: Vec<Line>,
    scratch: Vec<Line>,
}

impl RowSolver for CoordinateDescent {
    const IS_QUICK: bool = false;

    fn new(step: &HalfStep<'_>) -> Self {
        let normal = NormalMatrix::new(step);
        let (residual, guess) = (zeroed_lines(normal.width), zeroed_lines(step.fixed.width()));
        Self { solver: step.objective.solver, scratch: residual.clone(), residual, guess, normal }
    }

    #[inline(always)]
    fn solve<S: Simd, const W: usize, const R: usize>(
        &mut self,
        simd: S,
        row: &Row<'_>,
        (x, intercept): (&mut [Line], &mut f32),
    ) -> f32 {
        self.residual.fill(Line([0.0; LINE]));
        let residual = &mut self.residual[..row.width];
        let mut loss = quadratic_terms(simd, row, (x, *intercept), residual);
        floats_mut(residual).iter_mut().zip(floats(x)).for_each(|(residual, x)| *residual = -*residual - row.ridge * x);
        let sums = sweep::<S, W>(simd, row, Pass::Residual, (x, *intercept), residual);
        loss += sums.squares;
        if let Some(ridge) = row.intercept_ridge {
            floats_mut(&mut self.residual)[row.rank] = sums.coefficients - ridge * *intercept;
        }

        if self.solver == Solver::Fast
            && let Some(gain) = self.try_guess::<S, W>(simd, row, (x, intercept))
        {
            return loss - gain;
        }
        self.normal.fill::<S, W, R>(simd, row);
        self.normal.mirror();
        add_base(simd, &mut self.normal, row);
        let effort = if self.solver == Solver::Fast { FAST } else { EXACT };
        loss - descend(simd, (&self.normal, row.rank), &mut self.residual, (x, intercept), effort)
    }
}

impl CoordinateDescent {
    /// Returns the gain, or leaves the row alone if the average matrix is too unlike its own.
    #[inline(always)]
    fn try_guess<S: Simd, const W: usize>(
        &mut self,
        simd: S,
        row: &Row<'_>,
        (x, intercept): (&mut [Line], &mut f32),
    ) -> Option<f32> {
        let Self { normal, residual, guess, scratch, .. } = self;
        normal.fill_as_average(simd, row);
        add_base(simd, normal, row);
        scratch.copy_from_slice(residual);
        guess.copy_from_slice(x);
        let mut guess_b = *intercept;
        descend(simd, (normal, row.rank), scratch, (guess, &mut guess_b), FAST);

        let (step, step_b) = (guess, guess_b - *intercept);
        add_scaled(simd, vectors_mut::<S>(step), -1.0, vectors::<S>(x));
        let residual_b = floats(residual)[row.rank..normal.size].first().copied().unwrap_or(0.0);
        let slope = dot(simd, vectors::<S>(step), vectors::<S>(residual)) + step_b * residual_b;
        let curvature = quadratic_terms(simd, row, (step, step_b), &mut scratch[..row.width])
            + sweep::<S, W>(simd, row, Pass::Curvature, (step, step_b), scratch).squares;
        (slope >= TRUSTED_SHARE * curvature).then(|| {
            add_scaled(simd, vectors_mut::<S>(x), 1.0, vectors::<S>(step));
            *intercept = guess_b;
            2.0 * slope - curvature
        })
    }
}

/// The terms of the loss that have no rating in them. `G v` is left in `out`.
#[inline(always)]
fn quadratic_terms<S: Simd>(simd: S, row: &Row<'_>, (v, v_b): (&[Line], f32), out: &mut [Line]) -> f32 {
    multiply_symmetric(simd, &row.basis.gram, &floats(v)[..row.rank], out);
    dot(simd, vectors::<S>(out), vectors::<S>(v)) + row.penalty(simd, v, v_b)
}

/// Adds `G` and the ridges.
#[inline(always)]
fn add_base<S: Simd>(simd: S, matrix: &mut NormalMatrix, row: &Row<'_>) {
    let NormalMatrix { width, ref mut lines, .. } = *matrix;
    for (sums, gram) in lines.chunks_exact_mut(width).zip(row.basis.gram.chunks_exact(row.width)) {
        add_scaled(simd, vectors_mut::<S>(sums), 1.0, vectors::<S>(gram));
    }
    for (d, entry) in floats_mut(lines).iter_mut().step_by(width * LINE + 1).enumerate() {
        *entry += if d < row.rank { row.ridge } else { row.intercept_ridge.unwrap_or(0.0) };
    }
}

/// Returns how much the loss has fallen. The first `rank` unknowns are kept from going below 0.
#[inline(always)]
fn descend<S: Simd>(
    simd: S,
    (matrix, rank): (&NormalMatrix, usize),
    residual: &mut [Line],
    (x, intercept): (&mut [Line], &mut f32),
    effort: Effort,
) -> f32 {
    let mut gained = 0.0;
    for _ in 0..effort.most_cycles {
        let mut cycle_gain = 0.0;
        for (d, coefficients) in matrix.lines.chunks_exact(matrix.width).enumerate() {
            let (slope, curvature) = (floats(residual)[d], floats(coefficients)[d]);
            let (value, least) = if d < rank { (&mut floats_mut(x)[d], 0.0) } else { (&mut *intercept, f32::MIN) };
            let next = (*value + slope / curvature).max(least);
            let change = next - std::mem::replace(value, next);
            if change != 0.0 {
                cycle_gain += change * (2.0 * slope - change * curvature);
                add_scaled(simd, vectors_mut::<S>(residual), -change, vectors::<S>(coefficients));
            }
        }
        gained += cycle_gain;
        if cycle_gain <= effort.tolerance * gained {
            break;
        }
    }
    gained
}
