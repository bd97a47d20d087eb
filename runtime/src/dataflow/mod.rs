//! Loops whose step is a query: the [`Loop`] API over DataFrames, and what SQL's keyed recursion lowers to.
//!
//! A loop goes through four forms:
//!
//! 1. `api` builds a node whose children are its first rows, steps and result. DataFusion analyses and
//!    optimizes those as it would any query.
//! 2. `plan` hoists every part that reads no state, and makes it an input of the loop operator.
//! 3. `compile` turns what is left into `engine`'s operators, once for each execution.
//! 4. `rounds` indexes the inputs, and then runs the operators and updates each `state` in every round.

mod api;
mod compile;
mod engine;
mod keys;
mod plan;
mod remote;
mod rounds;
mod state;

pub(crate) use api::checkpoint_sources;
pub use api::{AfterRound, Checkpoint, Key, Loop, LoopBuilder, StateId, Variable};
pub use plan::DataflowPlanner;
pub(crate) use plan::plan_shared;
