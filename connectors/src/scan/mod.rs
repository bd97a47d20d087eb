//! Reading a table.
//!
//! Planning gathers [`facts`], chooses a [`split`], and writes one `COPY` statement for each piece
//! of the table. At run time a few connections share a [`snapshot`], and each takes the next piece
//! from a common queue until none is left.

mod batches;
mod copy;
mod exec;
mod facts;
mod filter;
mod packed;
mod planner;
mod ranges;
mod shared;
mod snapshot;
mod split;
mod stream;

pub(crate) use exec::PostgresScanExec;
pub(crate) use filter::filter_sql;
pub(crate) use planner::{Forced, Request, plan};
pub use shared::SharedScan;
