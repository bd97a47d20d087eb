//! The command as a user runs it. One binary, since each takes long to link.

#[cfg(feature = "cluster")]
mod cluster;
mod command;
mod crashes;
mod docs;
mod loops;
mod nightly;
mod support;
