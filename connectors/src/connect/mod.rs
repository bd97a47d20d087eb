//! Connections: where they go, how they are secured, and how they are shared.

mod database;
mod files;
mod settings;
mod tls;
mod transaction;
mod url;

pub(crate) use database::{Database, Server};
pub(crate) use transaction::{Transaction, server_error};
pub use url::redact;
pub(crate) use url::{Parameters, is_parameter};
