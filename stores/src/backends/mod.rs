//! Where stores live: local disk, memory, S3 and HDFS, each behind [`ObjectStore`].
//!
//! [`ObjectStore`]: object_store::ObjectStore

mod local;
mod location;
mod redact;
mod s3;
mod staging;
mod webhdfs;

use std::fmt::Display;

use object_store::{Attributes, PutMode, PutOptions};

use local::DurableFileSystem;
pub use location::{Location, connect};
pub use redact::redact;

/// The value of an environment variable. An empty one counts as unset.
pub(crate) fn setting(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// An error with its causes, which is where an HTTP client says what happened.
pub(crate) fn with_causes(error: &(dyn std::error::Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |error| error.source());
    redact(&chain.map(ToString::to_string).collect::<Vec<_>>().join(": "))
}

/// Whether a put may replace a file. Refuses the options that file systems do not have.
fn may_replace(options: &PutOptions, store: &dyn Display) -> object_store::Result<bool> {
    refuse_attributes(&options.attributes, store)?;
    match options.mode {
        PutMode::Overwrite => Ok(true),
        PutMode::Create => Ok(false),
        PutMode::Update(_) => Err(not_implemented("a conditional update", store)),
    }
}

fn refuse_attributes(attributes: &Attributes, store: &dyn Display) -> object_store::Result<()> {
    if attributes.is_empty() { Ok(()) } else { Err(not_implemented("a put with attributes", store)) }
}

fn not_implemented(operation: &str, store: &dyn Display) -> object_store::Error {
    object_store::Error::NotImplemented { operation: operation.into(), implementer: store.to_string() }
}
