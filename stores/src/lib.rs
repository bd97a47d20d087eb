//! Where Cairnflow keeps what outlasts a process: checkpoints, lineage and models.
//!
//! A [`Store`] bundles the three, by default on one object store. [`CheckpointStore`] and
//! [`LineageStore`] are small traits that move bytes and records. The protocol that makes a commit
//! safe (epochs, checksums, commit before delete) is written once above them, in [`Checkpoints`],
//! so a back end cannot get it wrong. `docs/formats.md` describes what is stored.

mod backends;
mod checkpoint;
pub mod conformance;
mod document;
mod error;
mod file;
mod lineage;
mod models;
mod retry;
mod scratch;
mod store;

pub use backends::{Location, connect, redact};
pub use checkpoint::{
    Checkpoint, CheckpointStore, Checkpoints, Entry, InputSpec, ObjectCheckpointStore, RunId, RunSpec, RunWriter,
    StoredTable, UnfinishedRun,
};
pub use error::{Error, Result};
pub use file::FileRef;
pub use lineage::{Dataset, LineageStore, ObjectLineageStore, OpenLineage, RunRecord, RunStatus};
pub use models::{IfExists, ModelDraft, ModelManifest, Models};
pub use retry::Retry;
pub use scratch::Scratch;
pub use store::{HEARTBEAT_INTERVAL, Store, Vacuumed};
