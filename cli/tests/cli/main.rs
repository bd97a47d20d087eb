//! The command as a user runs it. One binary, since each takes long to link.

mod command;
mod crashes;
mod loops;
mod nightly;
mod support;
