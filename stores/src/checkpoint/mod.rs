//! Checkpoints: the back-end trait, and the commit protocol above it.

mod manifest;
mod names;
mod objects;
mod runs;
mod writer;

use std::fmt::Debug;

use async_trait::async_trait;
use bytes::Bytes;
use chrono::{DateTime, Utc};

pub use manifest::{Checkpoint, InputSpec, RunId, RunSpec, StoredTable};
pub(crate) use objects::FOLDER;
pub use objects::ObjectCheckpointStore;
pub use runs::{Checkpoints, UnfinishedRun};
pub use writer::RunWriter;

use crate::Result;

/// Holds immutable named entries, grouped by run.
///
/// Names are short, and made of ASCII letters, digits, `-` and `.`. Report a failure that may pass
/// as [`Error::Backend`](crate::Error::Backend), and the call is repeated.
#[async_trait]
pub trait CheckpointStore: Debug + Send + Sync {
    /// Adds an entry, whole or not at all, and durably. Of several callers with one name exactly one
    /// succeeds, and the others get [`Error::AlreadyExists`](crate::Error::AlreadyExists).
    async fn create(&self, run: RunId, name: &str, bytes: Bytes) -> Result<()>;

    /// An entry's bytes, or [`Error::NotFound`](crate::Error::NotFound).
    async fn read(&self, run: RunId, name: &str) -> Result<Bytes>;

    /// Removes an entry. Removing one that is absent succeeds.
    async fn delete(&self, run: RunId, name: &str) -> Result<()>;

    /// A run's entries, in any order, including every one whose `create` has returned.
    async fn entries(&self, run: RunId) -> Result<Vec<Entry>>;

    /// Every run that has entries, in any order. Runs that no longer have any may be listed too.
    async fn runs(&self) -> Result<Vec<RunId>>;
}

/// An entry of a [`CheckpointStore`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// The name that it was created with.
    pub name: String,
    /// When it was created.
    pub created_at: DateTime<Utc>,
}
