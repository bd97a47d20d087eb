//! The account of one attempt at a run.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use crate::RunId;
use crate::store::{LIVENESS, age};

/// A table, file or model, named as OpenLineage names them.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Dataset {
    /// Where it lives, such as `file`, `s3://bucket` or `postgres://host:5432`.
    pub namespace: String,
    /// Its name there.
    pub name: String,
    /// What tells its contents at one time from those at another, where the source has such a thing.
    pub version: Option<String>,
    /// The name that the statement used for it.
    pub table: Option<String>,
}

/// How an attempt stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RunStatus {
    /// It was under way when the record was written.
    Running,
    /// It delivered its result.
    Finished,
    /// It ended with an error.
    Failed,
    /// Its caller stopped it.
    Cancelled,
}

/// One attempt at a run: the first, or one that resumed it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunRecord {
    /// The run.
    pub run_id: RunId,
    /// Counts from 1.
    pub attempt: u64,
    /// The loop's name, such as `model movies`.
    pub job: String,
    /// The SQL that started the run, without secrets.
    pub statement: Option<String>,
    /// How the attempt stands.
    pub status: RunStatus,
    /// When the attempt began.
    pub started_at: DateTime<Utc>,
    /// When this record was written.
    pub updated_at: DateTime<Utc>,
    /// Iterations complete, counting those of earlier attempts.
    pub iterations: u64,
    /// The iteration of the checkpoint that this attempt began from.
    pub resumed_from: Option<u64>,
    /// The iterations at which it committed checkpoints. Each was computed from the one before,
    /// and the first from `resumed_from`.
    pub checkpoints: Vec<u64>,
    /// What the run read.
    pub inputs: Vec<Dataset>,
    /// What it produced.
    pub outputs: Vec<Dataset>,
    /// Why it failed, without secrets.
    pub error: Option<String>,
}

impl RunRecord {
    /// The first attempt at a new run, starting now.
    pub fn start(job: impl Into<String>) -> Self {
        let now = Utc::now();
        Self {
            run_id: RunId::generate(),
            attempt: 1,
            job: job.into(),
            statement: None,
            status: RunStatus::Running,
            started_at: now,
            updated_at: now,
            iterations: 0,
            resumed_from: None,
            checkpoints: Vec::new(),
            inputs: Vec::new(),
            outputs: Vec::new(),
            error: None,
        }
    }

    /// The status in a word. A running attempt that has been silent for a minute is `abandoned`.
    pub fn status_word(&self) -> &'static str {
        match self.status {
            RunStatus::Running if age(self.updated_at) >= LIVENESS => "abandoned",
            RunStatus::Running => "running",
            RunStatus::Finished => "finished",
            RunStatus::Failed => "failed",
            RunStatus::Cancelled => "cancelled",
        }
    }
}
