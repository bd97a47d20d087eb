//! The matrix of a row's normal equations, written out.

use pulp::Simd;

use super::row::Row;
use super::{Feedback, HalfStep};
use crate::dense::{GRAM_DEPTH, add_outer_products};
use crate::simd::{LINE, Line, add_scaled, floats_mut, vectors, vectors_mut, zeroed_lines};

/// `Σ weight · y yᵀ`, where `y` has a 1 after its factors if there are intercepts.
pub(super) struct NormalMatrix {
    /// The unknowns: the factors, and then any intercept.
    pub(super) size: usize,
    /// Lines in each row of `lines`.
    pub(super) width: usize,
    pub(super) lines: Vec<Line>,
    gathered: Vec<Line>,
}

impl NormalMatrix {
    pub(super) fn new(step: &HalfStep<'_>) -> Self {
        let has_intercept = matches!(step.objective.feedback, Feedback::Explicit { intercepts: true, .. });
        let size = step.fixed.rank() + usize::from(has_intercept);
        let width = size.div_ceil(LINE);
        Self { size, width, lines: Vec::new(), gathered: zeroed_lines(GRAM_DEPTH * width) }
    }

    #[inline(always)]
    fn clear(&mut self) {
        self.lines.clear();
        self.lines.resize(self.size * self.width, Line([0.0; LINE]));
    }

    /// The whole matrix that the row would have if its ratings were of average fixed rows, in a basis without a rotation.
    #[inline(always)]
    pub(super) fn fill_as_average<S: Simd>(&mut self, simd: S, row: &Row<'_>) {
        self.clear();
        for (sums, mean) in self.lines.chunks_exact_mut(self.width).zip(row.basis.mean_square.chunks_exact(row.width)) {
            add_scaled(simd, vectors_mut::<S>(sums), row.total_weight, vectors::<S>(mean));
        }
        if row.intercept_ridge.is_some() {
            floats_mut(&mut self.lines)[row.rank * (self.width * LINE + 1)] = row.total_weight;
        }
    }

    /// Copies the lower triangle to the upper.
    #[inline(always)]
    pub(super) fn mirror(&mut self) {
        let (matrix, stride) = (floats_mut(&mut self.lines), self.width * LINE);
        (0..self.size).for_each(|i| (0..i).for_each(|j| matrix[j * stride + i] = matrix[i * stride + j]));
    }

    /// Only the lower triangle is meaningful.
    #[inline(always)]
    pub(super) fn fill<S: Simd, const W: usize, const R: usize>(&mut self, simd: S, row: &Row<'_>) {
        self.clear();
        for first in (0..row.count).step_by(GRAM_DEPTH) {
            let gathered = &mut self.gathered[..(row.count - first).min(GRAM_DEPTH) * self.width];
            for (rating, out) in (first..).zip(gathered.chunks_exact_mut(self.width)) {
                gather(simd, row, rating, out);
            }
            add_outer_products::<S, W, R>(simd, &mut self.lines, self.size, (gathered, &[]), self.width);
        }
    }
}

/// Sets `out` to `√weight · y` for one rating.
#[inline(always)]
pub(super) fn gather<S: Simd>(simd: S, row: &Row<'_>, rating: usize, out: &mut [Line]) {
    let root = row.weights[rating].sqrt();
    for (out, &y) in vectors_mut::<S>(out).iter_mut().zip(vectors::<S>(row.fixed_row(rating))) {
        *out = simd.mul_f32s(simd.splat_f32s(root), y);
    }
    if row.intercept_ridge.is_some() {
        floats_mut(out)[row.rank] = root;
    }
}
