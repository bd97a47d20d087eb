//! The command as a user runs it. One binary, since each takes long to link.

mod command;
mod crashes;
mod docs;
mod loops;
mod nightly;
mod support;
