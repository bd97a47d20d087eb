//! A loop operator for DataFusion whose plan does not grow, and which resumes after a crash.
//!
//! A loop has invariant inputs, named states, a step and a stop rule. Its [`LoopBody`] says what
//! those are, and [`loop_plan`] makes it a plan. When the plan runs, the operator reads each input
//! once, runs [`Rounds`] until they stop, and checkpoints the states in the background. Running the
//! same loop on the same rows again carries on from the last checkpoint.
//!
//! `run/driver.rs` is the loop itself.

mod body;
mod context;
pub mod dataflow;
mod environment;
mod input;
mod memory;
mod operator;
mod options;
mod progress;
pub mod remote;
mod run;

pub use body::{LoopBody, LoopDescription, NamedRows, Output, Round, Rounds, Stop, Tables};
pub use context::LoopContext;
pub use environment::{Environment, SourceNamer, Statement, external};
use input::Digest;
pub use input::Input;
pub use memory::{Shelf, Shelved, Table, ipc};
pub use operator::{LoopExec, LoopNode, LoopPlanner, fenced, loop_plan, unfenced};
pub use options::LoopOptions;
pub use progress::{Observer, Phase, Progress};
