//! One execution of a loop.

mod checkpointer;
mod driver;
mod journal;
mod metrics;
mod resume;
mod tables;

pub(crate) use driver::Driver;
pub(crate) use journal::Journal;
pub(crate) use metrics::LoopMetrics;
