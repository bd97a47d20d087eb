//! The documents that describe a run and its checkpoints.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{Dataset, Error, FileRef};

/// Names a run across all its attempts. Later runs sort later.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct RunId(Uuid);

impl RunId {
    /// An id that no other run has.
    pub fn generate() -> Self {
        Self(Uuid::now_v7())
    }
}

impl fmt::Display for RunId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for RunId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let invalid = |_| Error::Invalid(format!("'{text}' is not a run id: cairnflow.runs lists them"));
        text.parse().map(Self).map_err(invalid)
    }
}

impl From<RunId> for String {
    fn from(id: RunId) -> Self {
        id.to_string()
    }
}

impl TryFrom<String> for RunId {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

/// What a run computes. A checkpoint serves only a run with the same job, parameters and inputs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunSpec {
    /// The loop's name, such as `model movies`.
    pub job: String,
    /// Everything but the inputs that decides the result.
    pub parameters: BTreeMap<String, String>,
    /// The rows that the loop read.
    pub inputs: Vec<InputSpec>,
    /// The SQL that started the run, without secrets.
    pub statement: Option<String>,
    /// The tables and files that the inputs came from.
    pub sources: Vec<Dataset>,
    /// What the loop's own code needs to build it again without the statement.
    pub recipe: Option<serde_json::Value>,
}

/// One input of a run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct InputSpec {
    /// The name that the loop gives it.
    pub name: String,
    /// How many rows it has.
    pub rows: u64,
    /// A digest of its rows that ignores their order.
    pub digest: String,
}

impl RunSpec {
    /// Why a checkpoint of `earlier` cannot serve this run, or `None` if it can.
    pub fn difference_from(&self, earlier: &Self) -> Option<String> {
        let mut keys = self.parameters.keys().chain(earlier.parameters.keys());
        if self.job != earlier.job {
            Some("it is another job".to_owned())
        } else if let Some(key) = keys.find(|key| self.parameters.get(*key) != earlier.parameters.get(*key)) {
            Some(format!("{key} has changed"))
        } else if self.inputs != earlier.inputs {
            Some("the input data has changed".to_owned())
        } else {
            None
        }
    }
}

/// The manifest of a checkpoint: the loop's states after some iterations.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    /// How many iterations were complete.
    pub iteration: u64,
    /// The iteration of the checkpoint that this one was computed from.
    pub parent: Option<u64>,
    /// The epoch of the writer that committed it.
    pub epoch: u64,
    /// When it was committed.
    pub created_at: DateTime<Utc>,
    /// The states.
    pub states: Vec<StoredTable>,
    /// The run's inputs, once they have been stored.
    pub inputs: Option<Vec<StoredTable>>,
}

impl Checkpoint {
    /// Every data file that the checkpoint needs.
    pub fn files(&self) -> impl Iterator<Item = &FileRef> {
        self.states.iter().chain(self.inputs.iter().flatten()).flat_map(|table| &table.files)
    }
}

/// A named table whose rows are in Arrow IPC streams.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredTable {
    /// The name that the loop gives it.
    pub name: String,
    /// Its parts, in order.
    pub files: Vec<FileRef>,
}

/// A writer's hold on a run.
#[derive(Serialize, Deserialize)]
pub(super) struct Claim {
    /// Tells two claims of one epoch apart.
    pub(super) writer: RunId,
    pub(super) spec: RunSpec,
}
