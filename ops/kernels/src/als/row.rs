//! One row's least-squares problem, with explicit and implicit feedback in one form.

use std::ops::Range;

use pulp::Simd;

use super::sweep::GROUP;
use super::{Basis, Feedback, HalfStep, Objective};
use crate::blocking::Block;
use crate::simd::{Line, dot, vectors};

/// The least ridge for each rating. It keeps a row finite when its problem has many solutions, and is
/// too small for `f32` to notice otherwise.
const LEAST_RIDGE: f32 = 1e-6;
/// An intercept is shrunk as if by this many average ratings, or by the row's ridge if that is less.
const INTERCEPT_RIDGE: f32 = 4.0;

/// The weights and targets of a chunk's ratings, each followed by a group of zeros.
pub(super) struct Terms<'a> {
    step: &'a HalfStep<'a>,
    block: Block<'a>,
    first: usize,
    weights: Vec<f32>,
    targets: Vec<f32>,
}

/// See the module above for the terms.
pub(super) struct Row<'a> {
    pub(super) fixed: &'a [Line],
    pub(super) basis: &'a Basis,
    pub(super) rank: usize,
    pub(super) width: usize,
    pub(super) count: usize,
    /// These three begin with the row's ratings, and run on into those of later rows.
    pub(super) columns: &'a [u32],
    pub(super) weights: &'a [f32],
    pub(super) targets: &'a [f32],
    pub(super) is_explicit: bool,
    pub(super) total_weight: f32,
    pub(super) ridge: f32,
    /// `None` holds the intercept at 0.
    pub(super) intercept_ridge: Option<f32>,
}

impl<'a> Terms<'a> {
    #[inline(always)]
    pub(super) fn new(step: &'a HalfStep<'a>, block: Block<'a>, rows: Range<usize>) -> Self {
        let ratings = block.offsets[rows.start] as usize..block.offsets[rows.end] as usize;
        let (columns, values) = (&block.columns[ratings.clone()], &block.values[ratings.clone()]);
        let (mut weights, mut targets) = (vec![0.0; values.len() + GROUP], vec![0.0; values.len() + GROUP]);
        let terms = weights.iter_mut().zip(&mut targets).zip(values);
        match step.objective.feedback {
            Feedback::Explicit { center, scale, intercepts } => {
                for ((weight, target), rating) in terms {
                    (*weight, *target) = (1.0, (rating - center) * scale);
                }
                if intercepts {
                    let fixed = step.fixed.intercepts();
                    targets.iter_mut().zip(columns).for_each(|(target, &column)| *target -= fixed[column as usize]);
                }
            }
            Feedback::Implicit { alpha } => {
                for ((weight, target), &rating) in terms {
                    *weight = alpha * rating.abs();
                    *target = if rating > 0.0 { 1.0 + *weight } else { 0.0 };
                }
            }
        }
        Self { step, block, first: ratings.start, weights, targets }
    }

    #[inline(always)]
    pub(super) fn row(&self, index: usize, width: usize) -> Row<'_> {
        let Objective { feedback, flat_ridge, ridge_per_rating, .. } = self.step.objective;
        let start = self.block.offsets[index] as usize;
        let count = self.block.offsets[index + 1] as usize - start;
        let (weights, targets) = (&self.weights[start - self.first..], &self.targets[start - self.first..]);

        let (total_weight, counted) = match feedback {
            Feedback::Explicit { .. } => (count as f32, count as f32),
            Feedback::Implicit { .. } => super::sweep::total_weight_and_positives(weights, targets, count),
        };
        let ridge = (flat_ridge + ridge_per_rating * counted).max(LEAST_RIDGE * count.max(1) as f32);
        let has_intercept = matches!(feedback, Feedback::Explicit { intercepts: true, .. });
        Row {
            fixed: &self.step.fixed.lines,
            basis: self.step.basis,
            rank: self.step.fixed.rank(),
            columns: &self.block.columns[start..],
            is_explicit: matches!(feedback, Feedback::Explicit { .. }),
            intercept_ridge: has_intercept.then_some(ridge.min(INTERCEPT_RIDGE)),
            width,
            count,
            weights,
            targets,
            total_weight,
            ridge,
        }
    }
}

impl Row<'_> {
    /// The fixed row that a rating names.
    #[inline(always)]
    pub(super) fn fixed_row(&self, rating: usize) -> &[Line] {
        &self.fixed[self.columns[rating] as usize * self.width..][..self.width]
    }

    #[inline(always)]
    pub(super) fn penalty<S: Simd>(&self, simd: S, x: &[Line], intercept: f32) -> f32 {
        self.ridge * dot(simd, vectors::<S>(x), vectors::<S>(x))
            + self.intercept_ridge.unwrap_or(0.0) * intercept * intercept
    }
}
