//! The exact solver.
//!
//! A row whose matrix is near its diagonal takes cheap steps until its error is proved to be as small
//! as rounding. Any other is preconditioned by a Cholesky factor, so that one step solves it and a
//! second refines away the rounding.

use pulp::Simd;

use super::cg::Search;
use super::cholesky::Cholesky;
use super::diagonal::Diagonal;
use super::row::Row;
use super::{HalfStep, RowSolver};
use crate::simd::Line;

/// About the error that rounding to `f32` leaves in a factored solve.
const PRECISION: f32 = 2e-6;
/// A row usually needs between these numbers of cheap steps, unless its leverage is higher than this.
const FEWEST_STEPS: usize = 8;
const MOST_STEPS: usize = 32;
const MOST_LEVERAGE: f32 = 4.0;

pub(super) struct Exact {
    diagonal: Diagonal,
    cholesky: Cholesky,
    memory: Vec<Line>,
}

impl RowSolver for Exact {
    const IS_QUICK: bool = false;

    fn new(step: &HalfStep<'_>) -> Self {
        let width = step.fixed.width();
        Self { diagonal: Diagonal::new(width), cholesky: Cholesky::new(step), memory: Search::memory(width) }
    }

    #[inline(always)]
    fn solve<S: Simd, const W: usize, const R: usize>(
        &mut self,
        simd: S,
        row: &Row<'_>,
        x: (&mut [Line], &mut f32),
    ) -> f32 {
        let leverage = self.diagonal.prepare(simd, row);
        let mut search = Search::begin::<S, W>(simd, row, x, &mut self.memory);
        let affordable = steps_that_factoring_costs(row).min(MOST_STEPS);
        if leverage < MOST_LEVERAGE && affordable >= FEWEST_STEPS {
            search.aim(simd, &mut self.diagonal);
            for _ in 0..affordable {
                let has_moved = search.step::<S, W>(simd, &mut self.diagonal);
                if search.is_solved_within(simd, PRECISION) {
                    return search.loss;
                } else if !has_moved {
                    break;
                }
            }
        }
        self.cholesky.prepare::<S, W, R>(simd, row, search.base);
        search.aim(simd, &mut self.cholesky);
        if search.step::<S, W>(simd, &mut self.cholesky) { search.finish::<S, W>(simd, 1.0) } else { search.loss }
    }
}

/// Forming the matrix grows with the rank squared and factoring it with the cube, and a step only with the rank.
fn steps_that_factoring_costs(row: &Row<'_>) -> usize {
    row.rank / 4 + row.rank * row.rank / (2 * row.count + 1)
}
