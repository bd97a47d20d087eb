//! One row's least-squares problem, with explicit and implicit feedback in one form.
#![allow(unsafe_code)]

use std::ops::Range;

use pulp::Simd;

use super::sweep::BATCH;
use super::{Basis, Feedback, HalfStep, Objective};
use crate::blocking::Block;
use crate::simd::{LINE, Line, dot, prefetch, vectors};

/// The least ridge for each rating. It keeps a row finite when its problem has many solutions, and is
/// too small for `f32` to notice otherwise.
const LEAST_RIDGE: f32 = 1e-6;
/// An intercept is shrunk as if by this many average ratings, or by the row's ridge if that is less.
const INTERCEPT_RIDGE: f32 = 4.0;

/// About what the nearest cache holds.
const CACHED_LINES: usize = 384;
/// Zeros after a chunk's last rating, so that batches and the rows asked for ahead need no special end.
const PADDING: usize = 2 * BATCH;

/// A chunk's ratings.
pub(super) struct Terms<'a> {
    step: &'a HalfStep<'a>,
    block: Block<'a>,
    first: usize,
    /// Each is a row of the fixed table.
    columns: Vec<u32>,
    weights: Vec<f32>,
    targets: Vec<f32>,
}

/// See the module above for the terms.
pub(super) struct Row<'a> {
    fixed: &'a [Line],
    pub(super) basis: &'a Basis,
    pub(super) rank: usize,
    pub(super) width: usize,
    pub(super) count: usize,
    /// These three begin with the row's ratings, and run on into those of later rows and the padding.
    columns: &'a [u32],
    pub(super) weights: &'a [f32],
    targets: &'a [f32],
    pub(super) is_explicit: bool,
    /// Whether its fixed rows stay in the nearest cache from one pass to the next.
    pub(super) stays_cached: bool,
    pub(super) total_weight: f32,
    /// The ratings that add to the ridge.
    pub(super) counted: f32,
    pub(super) ridge: f32,
    /// `None` holds the intercept at 0.
    pub(super) intercept_ridge: Option<f32>,
}

impl<'a> Terms<'a> {
    #[inline(always)]
    pub(super) fn new(step: &'a HalfStep<'a>, block: Block<'a>, rows: Range<usize>) -> Self {
        let ratings = block.offsets[rows.start] as usize..block.offsets[rows.end] as usize;
        let (columns, values) = (&block.columns[ratings.clone()], &block.values[ratings.clone()]);
        assert!((columns.iter().fold(0, |most, &column| most.max(column)) as usize) < step.fixed.rows());
        let (mut weights, mut targets) = (vec![0.0; values.len() + PADDING], vec![0.0; values.len() + PADDING]);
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
        Self { step, block, first: ratings.start, columns: [columns, &[0; PADDING]].concat(), weights, targets }
    }

    #[inline(always)]
    pub(super) fn row<S: Simd>(&self, simd: S, index: usize, width: usize) -> Row<'_> {
        assert_eq!(width, self.step.fixed.width());
        let start = self.block.offsets[index] as usize - self.first;
        let count = self.block.offsets[index + 1] as usize - self.first - start;
        let (columns, weights, targets) = (&self.columns[start..], &self.weights[start..], &self.targets[start..]);
        let stays_cached = count * width <= CACHED_LINES;
        let mut row = Row { columns, weights, targets, width, stays_cached, ..Row::without_ratings(self.step, count) };
        if !row.is_explicit {
            let (mut weights, mut positives) = (simd.splat_f32s(0.0), simd.splat_f32s(0.0));
            for first in (0..count).step_by(S::F32_LANES) {
                // A target is 0, or at least 1.
                let (weight, target) = row.terms(simd, first, present::<S>(count - first));
                (weights, positives) = (
                    simd.add_f32s(weights, weight),
                    simd.add_f32s(positives, simd.min_f32s(target, simd.splat_f32s(1.0))),
                );
            }
            (row.total_weight, row.counted) = (simd.reduce_sum_f32s(weights), simd.reduce_sum_f32s(positives));
        }
        row.set_ridges(&self.step.objective);
        row
    }
}

impl<'a> Row<'a> {
    /// A row that stands for `count` ratings of weight 1, and cannot be swept.
    #[inline(always)]
    pub(super) fn without_ratings(step: &HalfStep<'a>, count: usize) -> Self {
        Self {
            fixed: &step.fixed.lines,
            basis: step.basis,
            rank: step.fixed.rank(),
            width: step.fixed.width(),
            count,
            columns: &[],
            weights: &[],
            targets: &[],
            is_explicit: matches!(step.objective.feedback, Feedback::Explicit { .. }),
            stays_cached: false,
            total_weight: count as f32,
            counted: count as f32,
            ridge: 0.0,
            intercept_ridge: None,
        }
    }

    #[inline(always)]
    pub(super) fn set_ridges(&mut self, objective: &Objective) {
        let ridge = objective.flat_ridge + objective.ridge_per_rating * self.counted;
        self.ridge = ridge.max(LEAST_RIDGE * self.count.max(1) as f32);
        if let Feedback::Explicit { intercepts: true, .. } = objective.feedback {
            self.intercept_ridge = Some(self.ridge.min(INTERCEPT_RIDGE));
        }
    }
}

static ONES_THEN_ZEROS: [[f32; LINE]; 2] = [[1.0; LINE], [0.0; LINE]];

/// A vector whose first `count` lanes are 1, and whose others are 0.
#[inline(always)]
pub(super) fn present<S: Simd>(count: usize) -> S::f32s {
    unaligned::<S>(ONES_THEN_ZEROS.as_flattened(), LINE - count.min(LINE))
}

#[inline(always)]
fn unaligned<S: Simd>(values: &[f32], first: usize) -> S::f32s {
    bytemuck::pod_read_unaligned(bytemuck::cast_slice(&values[first..first + S::F32_LANES]))
}

/// Four consecutive ratings, and the four that are a batch further on.
#[derive(Clone, Copy)]
pub(super) struct Quad<'a> {
    row: &'a Row<'a>,
    columns: &'a [u32; 4],
    ahead: &'a [u32; 4],
}

impl<'a> Quad<'a> {
    #[inline(always)]
    pub(super) fn fixed_rows(self) -> [&'a [Line]; 4] {
        let mut rows = [self.row.fixed; 4];
        for (row, &column) in rows.iter_mut().zip(self.columns) {
            let first = column as usize * self.row.width;
            // SAFETY: the columns are those of `Terms`, which has checked that each, and 0, is a row of
            // `fixed`, and that its rows have `width` lines.
            *row = unsafe { self.row.fixed.get_unchecked(first..first + self.row.width) };
        }
        rows
    }

    /// Asks for some lines of the fixed rows of the ratings further on.
    #[inline(always)]
    pub(super) fn prefetch_ahead(self, lines: Range<usize>) {
        for &column in self.ahead {
            prefetch(self.row.fixed, column as usize * self.row.width + lines.start, lines.end - lines.start);
        }
    }
}

impl Row<'_> {
    /// `count` ratings from `first` on, rounded up to fours.
    #[inline(always)]
    pub(super) fn quads(&self, first: usize, count: usize) -> impl Iterator<Item = Quad<'_>> {
        let fours = |first: usize| self.columns[first..][..count.next_multiple_of(4)].as_chunks().0;
        fours(first).iter().zip(fours(first + BATCH)).map(|(columns, ahead)| Quad { row: self, columns, ahead })
    }

    /// A vector of weights and one of targets, from the rating `first` on, each times `present`.
    #[inline(always)]
    pub(super) fn terms<S: Simd>(&self, simd: S, first: usize, present: S::f32s) -> (S::f32s, S::f32s) {
        (
            simd.mul_f32s(unaligned::<S>(self.weights, first), present),
            simd.mul_f32s(unaligned::<S>(self.targets, first), present),
        )
    }

    /// The first weights and targets, with zeros in any places past the row's end.
    #[inline(always)]
    pub(super) fn first_terms<const N: usize>(&self) -> ([f32; N], [f32; N]) {
        let present = &ONES_THEN_ZEROS.as_flattened()[LINE - self.count.min(LINE)..][..N];
        let (weights, targets) = (&self.weights[..N], &self.targets[..N]);
        (std::array::from_fn(|i| weights[i] * present[i]), std::array::from_fn(|i| targets[i] * present[i]))
    }

    /// The fixed row that a rating names. That of a later rating is asked for.
    #[inline(always)]
    pub(super) fn fixed_row(&self, rating: usize) -> &[Line] {
        prefetch(self.fixed, self.columns[rating + LINE] as usize * self.width, self.width);
        &self.fixed[self.columns[rating] as usize * self.width..][..self.width]
    }

    #[inline(always)]
    pub(super) fn penalty<S: Simd>(&self, simd: S, x: &[Line], intercept: f32) -> f32 {
        self.ridge * dot(simd, vectors::<S>(x), vectors::<S>(x))
            + self.intercept_ridge.unwrap_or(0.0) * intercept * intercept
    }
}
