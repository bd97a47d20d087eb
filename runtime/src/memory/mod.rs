//! Data that is charged to the memory pool, and moves to disk when the pool runs short.

pub mod ipc;
mod shelf;
mod spill;
mod table;

pub use shelf::{Shelf, Shelved};
pub(crate) use shelf::{batch_bytes, take_bytes, without_unused_text};
pub use table::Table;
