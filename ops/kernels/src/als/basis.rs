//! The basis in which a half-step works.

use faer::diag::Diag;
use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::evd::{ComputeEigenvectors, self_adjoint_evd, self_adjoint_evd_scratch};
use faer::{Mat, Par};
use rayon::prelude::*;

use super::{Feedback, Objective, Solver};
use crate::dense::{Rotation, gram};
use crate::simd::{LINE, Line, floats, floats_mut, zeroed_lines};
use crate::{Factors, Isa};

const SAMPLE_ROWS: u64 = 2048;
const ROWS_PER_TASK: usize = 1536;
/// With this many fixed rows for each solved one, multiplying by all of `G` is cheaper than rotating them.
const LOPSIDED: usize = 2;
/// A basis is kept only while a dimension's squared correlations with the others sum, on average, to no more.
const MOST_CORRELATION: f64 = 0.02;

/// What every row of a half-step needs to know about the fixed table as a whole.
#[derive(Clone, Debug)]
pub struct Basis {
    /// Takes rows from the last basis to this one, unless they are the same.
    pub(super) rotation: Option<Rotation>,
    /// The diagonals of `G`, and of the mean of `y yᵀ` over the ratings.
    pub(super) gram_diagonal: Vec<Line>,
    pub(super) mean_diagonal: Vec<Line>,
    /// All their rows, if the solver needs more than that.
    pub(super) gram: Vec<Line>,
    pub(super) mean_square: Vec<Line>,
}

/// Row numbers in which each row appears in proportion to its count of ratings.
pub fn sample_by_count(counts: impl Iterator<Item = u64> + Clone) -> Vec<u32> {
    let step = counts.clone().sum::<u64>().div_ceil(SAMPLE_ROWS).max(1);
    let (mut sample, mut passed) = (Vec::new(), 0);
    for (row, count) in counts.enumerate() {
        passed += count;
        sample.resize(passed.div_ceil(step) as usize, row as u32);
    }
    sample
}

impl Basis {
    /// Rotates `fixed` into the eigenbasis of its Gram matrix, where that is allowed and pays for itself.
    /// `sample` is from [`sample_by_count`] on its rows. Returns `None` if the factors have overflowed.
    pub fn rotate(
        isa: Isa,
        objective: &Objective,
        (fixed, sample): (&mut Factors, &[u32]),
        solved_rows: usize,
    ) -> Option<Self> {
        let (rank, width) = (fixed.rank(), fixed.width());
        let is_implicit = matches!(objective.feedback, Feedback::Implicit { .. });
        let sampled = || gram(isa, &gather(fixed, sample));
        // With no `G`, the basis serves only to precondition, and a sample of the rows is enough.
        let matrix = if is_implicit { gram(isa, fixed) } else { sampled() };
        if !matrix.is_all_finite() {
            return None;
        }

        let (share, zeros) = (1.0 / sample.len().max(1) as f32, zeroed_lines(width));
        let mut basis = Self {
            rotation: None,
            gram_diagonal: zeros.clone(),
            mean_diagonal: zeros,
            gram: vec![],
            mean_square: vec![],
        };
        if objective.nonnegative {
            (basis.gram, basis.mean_square) =
                (scaled_rows(&matrix, is_implicit.into()), scaled_rows(&sampled(), share));
            return Some(basis);
        }
        let is_lopsided = objective.solver == Solver::Fast && fixed.rows() > LOPSIDED * solved_rows;
        let diagonal: Vec<f64> = if is_implicit && is_lopsided && is_nearly_diagonal(&matrix) {
            basis.gram = scaled_rows(&matrix, 1.0);
            (0..rank).map(|d| matrix[(d, d)]).collect()
        } else {
            let (values, vectors) = eigen(&matrix)?;
            // Largest first, so that the leading dimensions carry most of each prediction.
            let rotation = Rotation::new(rank, |row, column| vectors[(row, rank - 1 - column)] as f32);
            let rotate = |rows: &mut [Line]| rotation.apply(isa, rows.chunks_exact_mut(width));
            fixed.lines.par_chunks_mut(ROWS_PER_TASK * width).for_each(rotate);
            basis.rotation = Some(rotation);
            (0..rank).rev().map(|d| values[d].max(0.0)).collect()
        };
        if is_implicit {
            floats_mut(&mut basis.gram_diagonal).iter_mut().zip(diagonal).for_each(|(out, value)| *out = value as f32);
        }
        for &row in sample {
            let means = floats_mut(&mut basis.mean_diagonal).iter_mut();
            means.zip(fixed.row(row as usize)).for_each(|(mean, y)| *mean += share * y * y);
        }
        Some(basis)
    }

    /// Its numbers, for another process.
    pub fn to_floats(&self) -> [&[f32]; 5] {
        let rotation = self.rotation.as_ref().map_or(&[][..], |rotation| &rotation.panels);
        [rotation, &self.gram_diagonal, &self.mean_diagonal, &self.gram, &self.mean_square].map(floats)
    }

    /// The basis of this rank that [`to_floats`](Self::to_floats) gave.
    pub fn from_floats(rank: usize, numbers: [&[f32]; 5]) -> Self {
        let [panels, gram_diagonal, mean_diagonal, gram, mean_square] =
            numbers.map(bytemuck::pod_collect_to_vec::<f32, Line>);
        let rotation = (!panels.is_empty()).then_some(Rotation { rank, panels });
        Self { rotation, gram_diagonal, mean_diagonal, gram, mean_square }
    }
}

fn is_nearly_diagonal(matrix: &Mat<f64>) -> bool {
    let rank = matrix.nrows();
    let correlation = |i: usize, j: usize| matrix[(i, j)].powi(2) / (matrix[(i, i)] * matrix[(j, j)]);
    let sum: f64 = (0..rank).flat_map(|i| (0..i).map(move |j| correlation(i, j))).sum();
    2.0 * sum <= MOST_CORRELATION * rank as f64
}

fn gather(table: &Factors, rows: &[u32]) -> Factors {
    let mut gathered = Factors::zeros(rows.len(), table.rank());
    rows.iter().enumerate().for_each(|(to, &from)| gathered.rows_mut().set(to, table.row(from as usize), 0.0));
    gathered
}

fn scaled_rows(matrix: &Mat<f64>, scale: f32) -> Vec<Line> {
    let (rank, width) = (matrix.nrows(), matrix.nrows().div_ceil(LINE));
    let mut lines = zeroed_lines(rank * width);
    for (i, row) in lines.chunks_mut(width).enumerate() {
        (0..rank).for_each(|j| floats_mut(row)[j] = matrix[(i, j)] as f32 * scale);
    }
    lines
}

/// Eigenvalues in rising order, and their vectors as columns.
fn eigen(matrix: &Mat<f64>) -> Option<(Diag<f64>, Mat<f64>)> {
    let size = matrix.nrows();
    let (mut values, mut vectors) = (Diag::zeros(size), Mat::zeros(size, size));
    let needed = self_adjoint_evd_scratch::<f64>(size, ComputeEigenvectors::Yes, Par::Seq, Default::default());
    let mut memory = MemBuffer::new(needed);
    let stack = MemStack::new(&mut memory);
    self_adjoint_evd(matrix.as_ref(), values.as_mut(), Some(vectors.as_mut()), Par::Seq, stack, Default::default())
        .ok()?;
    Some((values, vectors))
}
