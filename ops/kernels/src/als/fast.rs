//! The fast solver: one or two steps a round, since the other table is about to move anyway.

use pulp::Simd;

use super::cg::Search;
use super::diagonal::Diagonal;
use super::row::Row;
use super::{HalfStep, RowSolver};
use crate::simd::Line;

/// One step is enough for a row whose matrix is close to its diagonal: fairly close if the row is near its
/// solution, and otherwise very close.
const SMALL_LEVERAGE: f32 = 1.0;
const TINY_LEVERAGE: f32 = 0.1;
const SMALL_STEP: f32 = 0.5;
/// A single step falls short, and so does a half-step that holds the other table still. Going further makes up for both.
const OVER_RELAXATION: f32 = 1.3;

pub(super) struct Fast {
    diagonal: Diagonal,
    memory: Vec<Line>,
}

impl RowSolver for Fast {
    const IS_QUICK: bool = true;

    fn new(step: &HalfStep<'_>) -> Self {
        Self { diagonal: Diagonal::new(step.fixed.width()), memory: Search::memory(step.fixed.width()) }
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
        search.aim(simd, &mut self.diagonal);
        let stretch = only_stretch(simd, &search);
        let is_one_enough = leverage < if stretch > 1.0 { SMALL_LEVERAGE } else { TINY_LEVERAGE };
        if !is_one_enough && !search.step::<S, W>(simd, &mut self.diagonal) {
            return search.loss;
        }
        search.finish::<S, W>(simd, if is_one_enough { stretch } else { 1.0 })
    }
}

/// A row with this many ratings always takes one step, since its leverage is at most the rank over its ratings.
pub(super) fn ratings_for_one_step(rank: usize) -> usize {
    (rank as f32 / TINY_LEVERAGE) as usize + 1
}

/// How far a row's only step goes.
#[inline(always)]
pub(super) fn only_stretch<S: Simd>(simd: S, search: &Search<'_>) -> f32 {
    if search.is_step_within(simd, SMALL_STEP) { OVER_RELAXATION } else { 1.0 }
}
