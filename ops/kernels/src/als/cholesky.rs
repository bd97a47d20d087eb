//! The exact inverse of a row's matrix `D + ZᵀZ`, where `D` is diagonal and `Z` has a row for each rating.
//!
//! A row with few ratings factors the smaller matrix `I + Z D⁻¹ Zᵀ` instead (the Woodbury identity),
//! so that at a high rank its cost follows its ratings and not the cube of the rank.

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::llt::factor::{cholesky_in_place, cholesky_in_place_scratch};
use faer::{MatMut, Par};
use pulp::Simd;

use super::HalfStep;
use super::cg::Preconditioner;
use super::normal::{NormalMatrix, gather};
use super::row::Row;
use super::sweep::dot_each;
use crate::simd::{LINE, Line, add_scaled, dot, floats, floats_mut, vectors, vectors_mut, zeroed_lines};

/// The share by which a diagonal is raised, so that a matrix that is singular in `f32` still factors.
/// It bends only the direction of a step, and not the solution that the steps head for.
const DAMPING: f32 = 2e-6;
/// The identity loses precision once the ratings outweigh `D` by this much.
const WOODBURY_LIMIT: f32 = 1e4;

pub(super) struct Cholesky {
    normal: NormalMatrix,
    factor: Factor,
    is_dual: bool,
    /// `D^-½`, and `Z D^-½`, for a row with few ratings.
    root_inverse: Vec<Line>,
    scaled: Vec<Line>,
    /// One value for each unknown, and one for each rating.
    unknowns: Vec<Line>,
    ratings: Vec<Line>,
}

impl Cholesky {
    pub(super) fn new(step: &HalfStep<'_>) -> Self {
        let normal = NormalMatrix::new(step);
        let memory = MemBuffer::new(cholesky_in_place_scratch::<f32>(normal.size, Par::Seq, Default::default()));
        let vector = || zeroed_lines(normal.width);
        let (root_inverse, unknowns, ratings) = (vector(), vector(), vector());
        let factor = Factor { size: 0, width: 0, lines: Vec::new(), memory };
        Self { normal, factor, is_dual: false, root_inverse, scaled: Vec::new(), unknowns, ratings }
    }

    /// `base` is the diagonal of `G` plus the ridge.
    #[inline(always)]
    pub(super) fn prepare<S: Simd, const W: usize, const R: usize>(&mut self, simd: S, row: &Row<'_>, base: &[Line]) {
        let size = self.normal.size;
        let diagonal = &mut floats_mut(&mut self.unknowns)[..size];
        diagonal[..row.rank].copy_from_slice(&floats(base)[..row.rank]);
        diagonal[row.rank..].fill(row.intercept_ridge.unwrap_or(0.0));

        self.is_dual = row.count * 4 <= size * 3 && self.prepare_dual(simd, row);
        if !self.is_dual {
            self.normal.fill::<S, W, R>(simd, row);
            let (lines, step) = (floats_mut(&mut self.normal.lines), self.normal.width * LINE + 1);
            lines.iter_mut().step_by(step).zip(floats(&self.unknowns)).for_each(|(entry, base)| *entry += base);
            self.factor.compute(&self.normal.lines, size, self.normal.width);
        }
    }

    /// Factors the matrix with a row for each rating, given `D` in `unknowns`, unless that would be imprecise.
    #[inline(always)]
    fn prepare_dual<S: Simd>(&mut self, simd: S, row: &Row<'_>) -> bool {
        let (size, width) = (self.normal.size, self.normal.width);
        for (out, diagonal) in floats_mut(&mut self.root_inverse).iter_mut().zip(&floats(&self.unknowns)[..size]) {
            *out = 1.0 / diagonal.sqrt();
        }
        self.scaled.clear();
        self.scaled.resize(row.count * width, Line([0.0; LINE]));
        for (rating, z) in self.scaled.chunks_exact_mut(width).enumerate() {
            gather(simd, row, rating, z);
            scale(simd, z, &self.root_inverse);
        }

        let (matrix, dual_width) = (&mut self.normal.lines, row.count.div_ceil(LINE));
        matrix.clear();
        matrix.resize(row.count * dual_width, Line([0.0; LINE]));
        let z = |rating: usize| &self.scaled[rating * width..][..width];
        for i in 0..row.count {
            let out = floats_mut(&mut matrix[i * dual_width..][..dual_width]);
            for j in (0..=i).step_by(4) {
                let others = [z(j), z((j + 1).min(i)), z((j + 2).min(i)), z((j + 3).min(i))];
                out[j..j + 4].copy_from_slice(&dot_each(simd, others, z(i)));
            }
            if out[i] > WOODBURY_LIMIT {
                return false;
            }
            out[i] += 1.0;
        }
        self.factor.compute(matrix, row.count, dual_width);
        true
    }
}

impl Preconditioner for Cholesky {
    #[inline(always)]
    fn apply<S: Simd>(
        &mut self,
        simd: S,
        row: &Row<'_>,
        (residual, residual_b): (&[Line], f32),
        out: &mut [Line],
    ) -> f32 {
        let (size, width) = (self.normal.size, self.normal.width);
        let unknowns = floats_mut(&mut self.unknowns);
        unknowns[..row.rank].copy_from_slice(&floats(residual)[..row.rank]);
        unknowns[row.rank..size].fill(residual_b);

        if self.is_dual {
            scale(simd, &mut self.unknowns, &self.root_inverse);
            self.ratings.fill(Line([0.0; LINE]));
            for (out, z) in floats_mut(&mut self.ratings).iter_mut().zip(self.scaled.chunks_exact(width)) {
                *out = dot(simd, vectors::<S>(z), vectors::<S>(&self.unknowns));
            }
            self.factor.solve(simd, &mut self.ratings);
            for (&amount, z) in floats(&self.ratings).iter().zip(self.scaled.chunks_exact(width)) {
                add_scaled(simd, vectors_mut::<S>(&mut self.unknowns), -amount, vectors::<S>(z));
            }
            scale(simd, &mut self.unknowns, &self.root_inverse);
        } else {
            self.factor.solve(simd, &mut self.unknowns);
        }

        let unknowns = floats(&self.unknowns);
        floats_mut(out)[..row.rank].copy_from_slice(&unknowns[..row.rank]);
        unknowns[row.rank..size].first().copied().unwrap_or(0.0)
    }
}

#[inline(always)]
fn scale<S: Simd>(simd: S, values: &mut [Line], by: &[Line]) {
    for (value, &by) in vectors_mut::<S>(values).iter_mut().zip(vectors::<S>(by)) {
        *value = simd.mul_f32s(*value, by);
    }
}

/// `L` of `L Lᵀ`, with a column in each `width` lines and zeros above the diagonal.
struct Factor {
    size: usize,
    width: usize,
    lines: Vec<Line>,
    memory: MemBuffer,
}

impl Factor {
    /// Factors a matrix from the lower triangle of its rows. One that has overflowed factors as NaN.
    fn compute(&mut self, matrix: &[Line], size: usize, width: usize) {
        (self.size, self.width) = (size, width);
        let (matrix, stride) = (floats(matrix), width * LINE);
        for damping in [DAMPING, 1e2 * DAMPING, 1e4 * DAMPING] {
            self.lines.clear();
            self.lines.resize(size * width, Line([0.0; LINE]));
            let columns = floats_mut(&mut self.lines);
            for i in 0..size {
                columns[i..]
                    .iter_mut()
                    .step_by(stride)
                    .zip(&matrix[i * stride..][..=i])
                    .for_each(|(to, from)| *to = *from);
                columns[i * stride + i] *= 1.0 + damping;
            }
            let lower = MatMut::from_column_major_slice_with_stride_mut(columns, size, size, stride);
            if cholesky_in_place(
                lower,
                Default::default(),
                Par::Seq,
                MemStack::new(&mut self.memory),
                Default::default(),
            )
            .is_ok()
            {
                // faer leaves anything above the diagonal, and solving reads whole lines.
                let columns = floats_mut(&mut self.lines).chunks_exact_mut(stride.max(1));
                return columns.enumerate().for_each(|(j, column)| column[j / LINE * LINE..j].fill(0.0));
            }
        }
        self.lines.fill(Line([f32::NAN; LINE]));
    }

    /// Solves `L Lᵀ x = values` in place.
    #[inline(always)]
    fn solve<S: Simd>(&self, simd: S, values: &mut [Line]) {
        let values = &mut values[..self.width];
        for j in 0..self.size {
            let column = &self.lines[j * self.width..][..self.width];
            let solved = floats(values)[j] / floats(column)[j];
            add_scaled(simd, vectors_mut::<S>(&mut values[j / LINE..]), -solved, vectors::<S>(&column[j / LINE..]));
            floats_mut(values)[j] = solved;
        }
        for j in (0..self.size).rev() {
            let column = &self.lines[j * self.width..][..self.width];
            let value = std::mem::take(&mut floats_mut(values)[j]);
            let known = dot(simd, vectors::<S>(&values[j / LINE..]), vectors::<S>(&column[j / LINE..]));
            floats_mut(values)[j] = (value - known) / floats(column)[j];
        }
    }
}
