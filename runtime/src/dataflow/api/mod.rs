//! What a program calls to build a loop.

mod builder;
mod checkpoint;
mod fit;
mod frames;
mod hook;
mod key;

pub use builder::{LoopBuilder, StateId};
pub use checkpoint::Checkpoint;
pub(crate) use checkpoint::checkpoint_sources;
pub use frames::{Loop, Variable};
pub use hook::AfterRound;
pub use key::Key;
