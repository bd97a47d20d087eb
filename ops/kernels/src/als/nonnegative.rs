//! Nonnegative least squares by coordinate descent from a row's last value.

use pulp::Simd;

use super::normal::NormalMatrix;
use super::row::Row;
use super::sweep::{Pass, sweep};
use super::{HalfStep, RowSolver, Solver};
use crate::dense::multiply_symmetric;
use crate::simd::{LINE, Line, add_scaled, dot, floats, floats_mut, vectors, vectors_mut, zeroed_lines};

pub(super) struct CoordinateDescent {
    normal: NormalMatrix,
    residual: Vec<Line>,
    most_cycles: usize,
    /// Cycles end once one gains less than this share of what all have gained.
    tolerance: f32,
}

impl RowSolver for CoordinateDescent {
    const IS_QUICK: bool = false;

    fn new(step: &HalfStep<'_>) -> Self {
        let normal = NormalMatrix::new(step);
        let (most_cycles, tolerance) = if step.objective.solver == Solver::Exact { (1000, 1e-9) } else { (8, 0.02) };
        Self { residual: zeroed_lines(normal.width), normal, most_cycles, tolerance }
    }

    #[inline(always)]
    fn solve<S: Simd, const W: usize, const R: usize>(
        &mut self,
        simd: S,
        row: &Row<'_>,
        x: &mut [Line],
        intercept: &mut f32,
    ) -> f32 {
        let (size, width) = (self.normal.size, self.normal.width);
        self.fill_matrix::<S, W, R>(simd, row);

        self.residual.fill(Line([0.0; LINE]));
        let residual = &mut self.residual[..row.width];
        multiply_symmetric(simd, &row.basis.gram, &floats(x)[..row.rank], residual);
        let mut loss = dot(simd, vectors::<S>(residual), vectors::<S>(x)) + row.penalty(simd, x, *intercept);
        floats_mut(residual).iter_mut().zip(floats(x)).for_each(|(residual, x)| *residual = -*residual - row.ridge * x);
        let sums = sweep::<S, W>(simd, row, Pass::Residual, (x, *intercept), residual);
        loss += sums.squares;
        if let Some(ridge) = row.intercept_ridge {
            floats_mut(&mut self.residual)[row.rank] = sums.coefficients - ridge * *intercept;
        }

        let mut gained = 0.0;
        for _ in 0..self.most_cycles {
            let mut cycle_gain = 0.0;
            for d in 0..size {
                let coefficients = &self.normal.lines[d * width..][..width];
                let (slope, curvature) = (floats(&self.residual)[d], floats(coefficients)[d]);
                let (value, least) =
                    if d < row.rank { (&mut floats_mut(x)[d], 0.0) } else { (&mut *intercept, f32::MIN) };
                let next = (*value + slope / curvature).max(least);
                let change = next - std::mem::replace(value, next);
                if change != 0.0 {
                    cycle_gain += change * (2.0 * slope - change * curvature);
                    add_scaled(simd, vectors_mut::<S>(&mut self.residual), -change, vectors::<S>(coefficients));
                }
            }
            gained += cycle_gain;
            if cycle_gain <= self.tolerance * gained {
                break;
            }
        }
        loss - gained
    }
}

impl CoordinateDescent {
    /// The whole matrix: both triangles, with `G` and the ridges.
    #[inline(always)]
    fn fill_matrix<S: Simd, const W: usize, const R: usize>(&mut self, simd: S, row: &Row<'_>) {
        self.normal.fill::<S, W, R>(simd, row);
        let NormalMatrix { size, width, ref mut lines, .. } = self.normal;
        let (matrix, stride) = (floats_mut(lines), width * LINE);
        for i in 0..size {
            matrix[i * stride + i] += if i < row.rank { row.ridge } else { row.intercept_ridge.unwrap_or(0.0) };
            (0..i).for_each(|j| matrix[j * stride + i] = matrix[i * stride + j]);
        }
        for (sums, gram) in lines.chunks_exact_mut(width).zip(row.basis.gram.chunks_exact(row.width)) {
            add_scaled(simd, vectors_mut::<S>(sums), 1.0, vectors::<S>(gram));
        }
    }
}
