//! The kernels against plain `f64` versions, on every instruction set that this processor has.

mod als;
mod blocking;
mod topk;

use proptest::test_runner::{Config, RngSeed};

/// The same cases on every run.
fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}
