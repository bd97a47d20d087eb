//! The diagonal that a row's matrix would have if its ratings were of average fixed rows.

use pulp::Simd;

use super::cg::Preconditioner;
use super::row::Row;
use crate::simd::{Line, dot, multiply, vectors, vectors_mut, zeroed_lines};

pub(super) struct Diagonal {
    inverse: Vec<Line>,
    inverse_b: f32,
}

impl Diagonal {
    pub(super) fn new(width: usize) -> Self {
        Self { inverse: zeroed_lines(width), inverse_b: 0.0 }
    }

    /// Returns the leverage of the row's average rating: its term of the matrix, relative to the diagonal.
    /// While that is small no rating stands out, and the diagonal is close to the matrix.
    #[inline(always)]
    pub(super) fn prepare<S: Simd>(&mut self, simd: S, row: &Row<'_>) -> f32 {
        let (inverse, mean_square) =
            (vectors_mut::<S>(&mut self.inverse[..row.width]), vectors::<S>(&row.basis.mean_diagonal[..row.width]));
        let gram = vectors::<S>(&row.basis.gram_diagonal[..row.width]);
        for (inverse, (&gram, &mean_square)) in inverse.iter_mut().zip(gram.iter().zip(mean_square)) {
            let base = simd.add_f32s(gram, simd.splat_f32s(row.ridge));
            let diagonal = simd.mul_add_e_f32s(simd.splat_f32s(row.total_weight), mean_square, base);
            *inverse = simd.div_f32s(simd.splat_f32s(1.0), diagonal);
        }
        self.inverse_b = row.intercept_ridge.map_or(0.0, |ridge| 1.0 / (row.total_weight + ridge));
        row.total_weight / row.count.max(1) as f32 * dot(simd, inverse, mean_square)
    }
}

impl Preconditioner for Diagonal {
    #[inline(always)]
    fn apply<S: Simd>(
        &mut self,
        simd: S,
        row: &Row<'_>,
        (residual, residual_b): (&[Line], f32),
        out: &mut [Line],
    ) -> f32 {
        multiply(simd, out, 1.0, &self.inverse[..row.width], residual);
        self.inverse_b * residual_b
    }
}
