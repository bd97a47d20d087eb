//! Algorithms on Cairnflow's loop operator. They use only its public API, so yours can do as much.

pub mod als;
mod catalog;
pub mod graph;
mod options;

pub use catalog::open_manifest;
pub use options::{FromOption, OptionValue, Options, nearest};
