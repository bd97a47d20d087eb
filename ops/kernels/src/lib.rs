//! The numeric kernels of Cairnflow's recommender, on plain slices.
//!
//! Each kernel is written once over [`pulp`]'s vectors, and the instruction set is chosen when it
//! runs. Work is cut into pieces by the data alone and sums are taken in a fixed order, so a result
//! does not depend on the number of threads.

pub mod als;
pub mod blocking;
mod dense;
mod factors;
mod simd;
pub mod topk;

pub use factors::{Factors, RowsMut, mix};
pub use simd::Isa;
