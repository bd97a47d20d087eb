//! Cairnflow as a program that embeds it sees it. One binary, since each takes long to link.

mod embedding;
mod files;
mod loops;
mod models;
mod recovery;
mod slt;
mod support;
