//! Choosing an instruction set, and the few vector operations that `pulp` lacks.
//!
//! A kernel is compiled for an instruction set only as far as it is inlined into [`Isa::run`], which
//! is why the functions that kernels call are `#[inline(always)]`.
#![allow(unsafe_code)]

use std::sync::OnceLock;

use bytemuck::{Pod, Zeroable};
use pulp::{Simd, WithSimd};

/// Floats in a cache line.
pub(crate) const LINE: usize = 16;

/// A cache line of floats: a whole number of vectors on every instruction set.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C, align(64))]
pub(crate) struct Line(pub(crate) [f32; LINE]);

pub(crate) fn zeroed_lines(count: usize) -> Vec<Line> {
    bytemuck::zeroed_vec(count)
}

#[inline(always)]
pub(crate) fn floats(lines: &[Line]) -> &[f32] {
    bytemuck::cast_slice(lines)
}

#[inline(always)]
pub(crate) fn floats_mut(lines: &mut [Line]) -> &mut [f32] {
    bytemuck::cast_slice_mut(lines)
}

#[inline(always)]
pub(crate) fn vectors<S: Simd>(lines: &[Line]) -> &[S::f32s] {
    bytemuck::cast_slice(lines)
}

#[inline(always)]
pub(crate) fn vectors_mut<S: Simd>(lines: &mut [Line]) -> &mut [S::f32s] {
    bytemuck::cast_slice_mut(lines)
}

#[inline(always)]
pub(crate) fn load<S: Simd, const W: usize>(line: &Line) -> [S::f32s; W] {
    vectors::<S>(std::slice::from_ref(line)).try_into().expect("W vectors make a line")
}

#[inline(always)]
pub(crate) fn store<S: Simd, const W: usize>(vectors: [S::f32s; W]) -> Line {
    Line(bytemuck::cast_slice(&vectors).try_into().expect("W vectors make a line"))
}

/// Code that is generic over the instruction set.
pub(crate) trait Kernel {
    type Output;

    /// `W` vectors make a [`Line`], and the registers hold a tile of `R` lines.
    fn run<S: Simd, const W: usize, const R: usize>(self, simd: S) -> Self::Output;
}

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub struct Isa(Choice);

#[derive(Clone, Copy, Debug)]
enum Choice {
    #[cfg(target_arch = "x86_64")]
    Avx512(pulp::x86::V4),
    #[cfg(target_arch = "x86_64")]
    Avx2(pulp::x86::V3),
    #[cfg(target_arch = "aarch64")]
    Neon(pulp::aarch64::Neon),
    Portable,
}

impl Isa {
    /// Every one that this processor has, fastest first.
    pub fn available() -> Vec<Self> {
        let choices = [
            #[cfg(target_arch = "x86_64")]
            pulp::x86::V4::try_new().map(Choice::Avx512),
            #[cfg(target_arch = "x86_64")]
            pulp::x86::V3::try_new().map(Choice::Avx2),
            #[cfg(target_arch = "aarch64")]
            pulp::aarch64::Neon::try_new().map(Choice::Neon),
            Some(Choice::Portable),
        ];
        choices.into_iter().flatten().map(Self).collect()
    }

    /// The fastest, or the one that `CAIRNFLOW_ISA` names.
    pub fn chosen() -> Result<Self, String> {
        static CHOSEN: OnceLock<Result<Isa, String>> = OnceLock::new();
        let choose = || {
            let (available, wanted) = (Self::available(), std::env::var("CAIRNFLOW_ISA").unwrap_or_default());
            available.iter().copied().find(|isa| wanted.is_empty() || isa.name() == wanted).ok_or_else(|| {
                let names: Vec<_> = available.iter().map(|isa| isa.name()).collect();
                format!("CAIRNFLOW_ISA is '{wanted}', and this processor has only {}", names.join(", "))
            })
        };
        CHOSEN.get_or_init(choose).clone()
    }

    /// `avx512`, `avx2`, `neon` or `portable`.
    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Choice::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Choice::Avx2(_) => "avx2",
            #[cfg(target_arch = "aarch64")]
            Choice::Neon(_) => "neon",
            Choice::Portable => "portable",
        }
    }

    pub(crate) fn run<K: Kernel>(self, kernel: K) -> K::Output {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Choice::Avx512(simd) => Simd::vectorize(simd, Shaped::<K, 1, 12>(kernel)),
            #[cfg(target_arch = "x86_64")]
            Choice::Avx2(simd) => Simd::vectorize(simd, Shaped::<K, 2, 6>(kernel)),
            #[cfg(target_arch = "aarch64")]
            Choice::Neon(simd) => Simd::vectorize(simd, Shaped::<K, 4, 6>(kernel)),
            Choice::Portable => Simd::vectorize(pulp::Scalar, Shaped::<K, LINE, 2>(kernel)),
        }
    }
}

struct Shaped<K, const W: usize, const R: usize>(K);

impl<K: Kernel, const W: usize, const R: usize> WithSimd for Shaped<K, W, R> {
    type Output = K::Output;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> K::Output {
        self.0.run::<S, W, R>(simd)
    }
}

/// The dot product of two equally long rows.
#[inline(always)]
pub(crate) fn dot<S: Simd>(simd: S, a: &[S::f32s], b: &[S::f32s]) -> f32 {
    let mut sum = simd.splat_f32s(0.0);
    for (&a, &b) in a.iter().zip(b) {
        sum = simd.mul_add_e_f32s(a, b, sum);
    }
    simd.reduce_sum_f32s(sum)
}

/// `out += scale * row`.
#[inline(always)]
pub(crate) fn add_scaled<S: Simd>(simd: S, out: &mut [S::f32s], scale: f32, row: &[S::f32s]) {
    let scale = simd.splat_f32s(scale);
    for (out, &value) in out.iter_mut().zip(row) {
        *out = simd.mul_add_e_f32s(scale, value, *out);
    }
}

/// Sets `out = sign · diagonal · v`, and returns `vᵀ · diagonal · v`.
#[inline(always)]
pub(crate) fn multiply<S: Simd>(simd: S, out: &mut [Line], sign: f32, diagonal: &[Line], v: &[Line]) -> f32 {
    let mut sum = simd.splat_f32s(0.0);
    for ((out, &diagonal), &v) in vectors_mut::<S>(out).iter_mut().zip(vectors::<S>(diagonal)).zip(vectors::<S>(v)) {
        let product = simd.mul_f32s(diagonal, v);
        sum = simd.mul_add_e_f32s(product, v, sum);
        *out = simd.mul_f32s(simd.splat_f32s(sign), product);
    }
    simd.reduce_sum_f32s(sum)
}

/// The sum of each vector's lanes. Summing four together shares the shuffles.
#[inline(always)]
pub(crate) fn sum_each<S: Simd>(simd: S, four: [S::f32s; 4]) -> [f32; 4] {
    #[cfg(target_arch = "x86_64")]
    if S::F32_LANES >= 8 {
        use std::arch::x86_64::*;
        // SAFETY: `Isa::run` passes vectors of 8 or more lanes only on a processor that has AVX.
        return unsafe {
            let mut folded = [_mm256_setzero_ps(); 4];
            for (folded, vector) in folded.iter_mut().zip(&four) {
                let (low, high) = bytemuck::bytes_of(vector).split_at(size_of::<__m256>());
                *folded = bytemuck::pod_read_unaligned(low);
                if !high.is_empty() {
                    *folded = _mm256_add_ps(*folded, bytemuck::pod_read_unaligned(high));
                }
            }
            let [a, b, c, d] = folded;
            let ab = _mm256_add_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            let cd = _mm256_add_ps(_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
            let all = _mm256_add_ps(_mm256_shuffle_ps::<0x44>(ab, cd), _mm256_shuffle_ps::<0xee>(ab, cd));
            bytemuck::cast(_mm_add_ps(_mm256_castps256_ps128(all), _mm256_extractf128_ps::<1>(all)))
        };
    }
    let [a, b, c, d] = four;
    [simd.reduce_sum_f32s(a), simd.reduce_sum_f32s(b), simd.reduce_sum_f32s(c), simd.reduce_sum_f32s(d)]
}

/// Asks for `count` values, from `values[first]` on, to be brought into the cache.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub(crate) fn prefetch<T>(values: &[T], first: usize, count: usize) {
    #[cfg(target_arch = "x86_64")]
    for place in first..first + count {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: a prefetch is only a hint. It cannot fault, whatever the address.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(values.as_ptr().wrapping_add(place).cast()) }
    }
}
