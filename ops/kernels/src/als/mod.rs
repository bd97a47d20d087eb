//! Half a round of alternating least squares: with one table of factors fixed, solve each row of the other.
//!
//! A row `x`, with intercept `b`, whose ratings name the fixed rows `y`, minimises
//!
//! ```text
//! Σ (weight · s² − 2 · target · s)  +  xᵀ G x  +  ridge · |x|²  +  intercept_ridge · b²,    s = x·y + b
//! ```
//!
//! For explicit feedback the weight is 1, the target is the rating less the other intercepts, and `G`
//! is 0. For implicit feedback (Hu, Koren and Volinsky, 2008) the weight is the confidence less 1, the
//! target is the confidence of a positive rating, and `G = YᵀY` stands for every unrated pair.
//!
//! Both tables are first rotated so that `G` is diagonal. That changes no prediction, makes a product
//! with `G` as cheap as the ridge, and gives conjugate gradients a good diagonal preconditioner. A large
//! fixed table whose `G` is nearly diagonal already is left as it is.

mod basis;
mod cg;
mod cholesky;
mod diagonal;
mod exact;
mod fast;
mod nonnegative;
mod normal;
mod row;
mod short;
mod stripes;
mod sweep;

use std::iter::Sum;
use std::ops::Range;

use pulp::Simd;
use rayon::prelude::*;

pub use basis::{Basis, sample_by_count};

use crate::blocking::Block;
use crate::simd::{Kernel, prefetch};
use crate::{Factors, Isa, RowsMut};

/// A thread takes rows until it has this many, or this many ratings.
const CHUNK_ROWS: usize = 192;
const CHUNK_RATINGS: i64 = 8192;
/// How far ahead the rows to be solved are asked for.
const ROWS_AHEAD: usize = 4;

/// What the ratings mean.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Feedback {
    /// Each rating, as `(rating - center) * scale`, is to be predicted.
    Explicit {
        /// Subtracted from each rating.
        center: f32,
        /// Brings ratings to about 1, where `f32` has room on both sides.
        scale: f32,
        /// Whether rows have intercepts.
        intercepts: bool,
    },
    /// A rating `r` is a preference of 1 if it is positive, or else 0, held with confidence `1 + alpha * |r|`.
    Implicit {
        /// See above.
        alpha: f32,
    },
}

/// How each row is solved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Solver {
    /// A few steps from the row's last value. Over the rounds this reaches the same optimum.
    Fast,
    /// To the precision of `f32`.
    Exact,
}

/// The problem, apart from the data.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Objective {
    /// What the ratings mean.
    pub feedback: Feedback,
    /// Every row's ridge.
    pub flat_ridge: f32,
    /// More ridge for each of a row's ratings, or with implicit feedback each positive one.
    pub ridge_per_rating: f32,
    /// Whether factors must be at least 0.
    pub nonnegative: bool,
    /// How each row is solved.
    pub solver: Solver,
}

/// Parts of the objective, summed over some solved rows.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Loss {
    /// The squared errors of the rows' ratings, and the rows' own penalty.
    pub total: f64,
    /// The penalty alone. With the other table's `total` it makes the whole objective.
    pub penalty: f64,
}

impl Sum for Loss {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |a, b| Self { total: a.total + b.total, penalty: a.penalty + b.penalty })
    }
}

/// Everything that blocks share during one half-step.
#[derive(Clone, Copy)]
pub struct HalfStep<'a> {
    /// The instruction set.
    pub isa: Isa,
    /// The problem.
    pub objective: Objective,
    /// The fixed table, after [`Basis::rotate`].
    pub fixed: &'a Factors,
    /// What `rotate` returned.
    pub basis: &'a Basis,
    /// Asked before each row. Once it is true the rest are left half done.
    pub is_cancelled: &'a (dyn Fn() -> bool + Sync),
}

impl HalfStep<'_> {
    /// Solves some blocks' rows in parallel, starting from their values in the basis before this one, and
    /// returns each block's loss. Which blocks are solved together changes only the speed: more are faster.
    pub fn solve(&self, blocks: Vec<(Block<'_>, RowsMut<'_>)>) -> Vec<Loss> {
        let least_long = stripes::least_ratings(self);
        let mut parts: Vec<_> = blocks.into_par_iter().map(|block| self.chunks(block, least_long)).collect();
        let (long, others): (Vec<_>, Vec<_>) = parts.iter_mut().flatten().partition(|chunk| chunk.is_long);
        // In this order, so that the small tasks fill the gaps that the large ones leave.
        rayon::scope_fifo(|scope| {
            for team in stripes::teams(long, rayon::current_num_threads()) {
                scope.spawn_fifo(|_| stripes::solve(self, team));
            }
            scope.spawn_fifo(|_| others.into_par_iter().with_max_len(1).for_each(Chunk::solve));
        });
        parts.iter().map(|chunks| chunks.iter().map(|chunk| chunk.loss).sum()).collect()
    }

    fn chunks<'a>(&'a self, (block, mut rows): (Block<'a>, RowsMut<'a>), least_long: usize) -> Vec<Chunk<'a>> {
        assert_eq!(block.rows(), rows.rows());
        let is_long = |ends: &[i64]| (ends[1] - ends[0]) as usize >= least_long;
        let (mut chunks, mut first) = (Vec::new(), 0);
        while first < block.rows() {
            let offsets = &block.offsets[first..=(first + CHUNK_ROWS).min(block.rows())];
            let fits = |ends: &&[i64]| ends[1] - offsets[0] <= CHUNK_RATINGS && !is_long(ends);
            let count = offsets.windows(2).take_while(fits).count().max(1);
            let (range, rows) = (first..first + count, rows.take_front(count));
            chunks.push(Chunk { step: self, block, range, rows, is_long: is_long(offsets), loss: Loss::default() });
            first += count;
        }
        chunks
    }
}

struct Chunk<'a> {
    step: &'a HalfStep<'a>,
    block: Block<'a>,
    range: Range<usize>,
    rows: RowsMut<'a>,
    /// Whether it is one row that is swept in stripes.
    is_long: bool,
    loss: Loss,
}

impl Chunk<'_> {
    fn solve(&mut self) {
        let HalfStep { isa, basis, fixed, objective, is_cancelled } = *self.step;
        if is_cancelled() {
            return;
        }
        if let Some(rotation) = &basis.rotation {
            let counts = self.range.clone().map(|row| self.block.offsets[row + 1] - self.block.offsets[row]);
            let rows = self.rows.lines.chunks_exact_mut(fixed.width()).zip(counts);
            rotation.apply(isa, rows.filter(|&(_, count)| count > short::MOST_RATINGS as i64).map(|(row, _)| row));
        }
        // Common widths get their own copy of a solver, with its loops unrolled.
        match (objective.nonnegative, objective.solver, fixed.width()) {
            (true, _, 4) => isa.run(Solving::<nonnegative::CoordinateDescent, 4>::new(self)),
            (true, ..) => isa.run(Solving::<nonnegative::CoordinateDescent, 0>::new(self)),
            (_, Solver::Exact, 4) => isa.run(Solving::<exact::Exact, 4>::new(self)),
            (_, Solver::Exact, _) => isa.run(Solving::<exact::Exact, 0>::new(self)),
            (_, Solver::Fast, 1) => isa.run(Solving::<fast::Fast, 1>::new(self)),
            (_, Solver::Fast, 2) => isa.run(Solving::<fast::Fast, 2>::new(self)),
            (_, Solver::Fast, 4) => isa.run(Solving::<fast::Fast, 4>::new(self)),
            (_, Solver::Fast, _) => isa.run(Solving::<fast::Fast, 0>::new(self)),
        }
    }
}

/// A way to solve one row, with its working memory.
trait RowSolver {
    /// Whether one row is so little work that cancellation can wait for the chunk's end.
    const IS_QUICK: bool;

    fn new(step: &HalfStep<'_>) -> Self;

    /// Improves a row's factors and intercept, and returns the row's share of the objective.
    fn solve<S: Simd, const W: usize, const R: usize>(
        &mut self,
        simd: S,
        row: &row::Row<'_>,
        x: (&mut [crate::simd::Line], &mut f32),
    ) -> f32;
}

/// `WIDTH` is the lines in a row, or 0 where that is known only when running.
struct Solving<'a, 'b, T, const WIDTH: usize>(&'b mut Chunk<'a>, T);

impl<'a, 'b, T: RowSolver, const WIDTH: usize> Solving<'a, 'b, T, WIDTH> {
    fn new(chunk: &'b mut Chunk<'a>) -> Self {
        let solver = T::new(chunk.step);
        Self(chunk, solver)
    }
}

impl<T: RowSolver, const WIDTH: usize> Kernel for Solving<'_, '_, T, WIDTH> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd, const W: usize, const R: usize>(self, simd: S) {
        let Self(chunk, mut solver) = self;
        let (step, block, range, rows) = (chunk.step, chunk.block, chunk.range.clone(), &mut chunk.rows);
        let width = if WIDTH > 0 { WIDTH } else { step.fixed.width() };
        let terms = row::Terms::new(step, block, range.clone());
        let (mut loss, mut short) = (Loss::default(), short::Short::new(width));
        for ((index, x), intercept) in range.zip(rows.lines.chunks_exact_mut(width)).zip(&mut *rows.intercepts) {
            if !T::IS_QUICK && (step.is_cancelled)() {
                break;
            }
            let row = terms.row(simd, index, width);
            let mut solved = None;
            prefetch(x, ROWS_AHEAD * width, width);
            // A short row has not been rotated, since its last value is seldom needed.
            if let Some(rotation) = step.basis.rotation.as_ref().filter(|_| row.count <= short::MOST_RATINGS) {
                solved = short.solve(simd, &row, (x, intercept));
                if solved.is_none() {
                    rotation.apply(step.isa, std::iter::once(&mut *x));
                }
            }
            loss.total += f64::from(match solved {
                Some(loss) => loss,
                None => solver.solve::<S, W, R>(simd, &row, (x, intercept)),
            });
            loss.penalty += f64::from(row.penalty(simd, x, *intercept));
        }
        chunk.loss = loss;
    }
}
