//! Where stores live: local disk, memory, S3 and HDFS, each behind [`ObjectStore`].
//!
//! [`ObjectStore`]: object_store::ObjectStore

mod local;
mod location;
mod redact;
mod s3;
mod staging;

pub use local::DurableFileSystem;
pub use location::{Location, connect};
pub use redact::redact;

/// The value of an environment variable. An empty one counts as unset.
pub(crate) fn setting(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn not_implemented(operation: &str, store: &dyn std::fmt::Display) -> object_store::Error {
    object_store::Error::NotImplemented {
        operation: operation.into(),
        implementer: store.to_string(),
    }
}
