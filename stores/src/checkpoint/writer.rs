//! The one writer of a run: data files first, then the manifest, and only then any deletion.

use std::collections::HashSet;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use chrono::Utc;
use parking_lot::Mutex;

use super::manifest::Claim;
use super::names::Name;
use crate::{Checkpoint, Checkpoints, Error, FileRef, Result, RunId, StoredTable, document};

/// Writes a run's checkpoints, one at a time, until a later epoch is claimed.
#[derive(Debug)]
pub struct RunWriter {
    checkpoints: Checkpoints,
    run: RunId,
    epoch: u64,
    /// The id in our claim.
    id: RunId,
    next_file: AtomicU64,
    next_heartbeat: AtomicU64,
    latest: Mutex<Option<Checkpoint>>,
}

impl RunWriter {
    pub(super) fn new(checkpoints: Checkpoints, run: RunId, epoch: u64, id: RunId) -> Self {
        Self { checkpoints, run, epoch, id, next_file: 0.into(), next_heartbeat: 0.into(), latest: Mutex::new(None) }
    }

    /// The run.
    pub fn run(&self) -> RunId {
        self.run
    }

    /// 1 for the run's first writer, and one more for each takeover.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// Makes `checkpoint`, which the run has resumed from, the parent of the next one.
    pub fn continue_from(&self, checkpoint: Checkpoint) {
        *self.latest.lock() = Some(checkpoint);
    }

    /// Whether the next checkpoint inherits stored inputs from its parent.
    pub fn has_inputs(&self) -> bool {
        self.latest.lock().as_ref().is_some_and(|checkpoint| checkpoint.inputs.is_some())
    }

    /// Stores a data file for the next commit. A file that the commit does not list is deleted by it.
    pub async fn write_file(&self, bytes: Bytes) -> Result<FileRef> {
        let name = Name::Data { epoch: self.epoch, sequence: self.next_file.fetch_add(1, Ordering::Relaxed) };
        let file = FileRef::describe(name.to_string(), &bytes).await?;
        self.checkpoints.create(self.run, name, bytes).await?;
        Ok(file)
    }

    /// Commits a checkpoint, and then deletes all but it and its parent.
    /// `inputs` need be given only once in a run.
    pub async fn commit(
        &self,
        iteration: u64,
        states: Vec<StoredTable>,
        inputs: Option<Vec<StoredTable>>,
    ) -> Result<()> {
        // Checked first, since a later writer deletes our files, and our manifest would then mislead it.
        self.list_as_owner().await?;
        let parent = self.latest.lock().clone();
        let checkpoint = Checkpoint {
            iteration,
            parent: parent.as_ref().map(|parent| parent.iteration),
            epoch: self.epoch,
            created_at: Utc::now(),
            states,
            inputs: inputs.or_else(|| parent.as_ref()?.inputs.clone()),
        };
        self.checkpoints.create(self.run, manifest_name(&checkpoint), document::encode(&checkpoint)?).await?;
        self.continue_from(checkpoint.clone());

        match self.keep_only(&Vec::from_iter(parent.into_iter().chain([checkpoint]))).await {
            Err(error) if !matches!(error, Error::Fenced(_)) => {
                tracing::warn!(run = %self.run, %error, "old checkpoints stay until the next commit");
                Ok(())
            }
            outcome => outcome,
        }
    }

    async fn keep_only(&self, kept: &[Checkpoint]) -> Result<()> {
        let files: HashSet<&str> = kept.iter().flat_map(Checkpoint::files).map(|file| file.name.as_str()).collect();
        let mut unneeded = self.list_as_owner().await?;
        unneeded.retain(|name| match name {
            Name::Manifest { .. } => kept.iter().all(|checkpoint| manifest_name(checkpoint) != *name),
            Name::Data { .. } => !files.contains(name.to_string().as_str()),
            Name::Heartbeat { .. } | Name::Claim { .. } => false,
        });
        self.checkpoints.delete(self.run, &unneeded).await
    }

    /// Shows that the run is alive.
    pub async fn heartbeat(&self) -> Result<()> {
        let mut earlier = self.list_as_owner().await?;
        earlier.retain(|name| matches!(name, Name::Heartbeat { .. }));
        let name = Name::Heartbeat { epoch: self.epoch, sequence: self.next_heartbeat.fetch_add(1, Ordering::Relaxed) };
        self.checkpoints.create(self.run, name, Bytes::new()).await?;
        self.checkpoints.delete(self.run, &earlier).await
    }

    /// Removes the run, whose result is safe.
    pub async fn finish(&self) -> Result<()> {
        self.checkpoints.delete(self.run, &self.list_as_owner().await?).await
    }

    /// The run's entries, or [`Error::Fenced`] unless ours is the last claim.
    async fn list_as_owner(&self) -> Result<Vec<Name>> {
        let (names, _) = self.checkpoints.list(self.run).await?;
        match names.last() {
            Some(&name @ Name::Claim { epoch }) if epoch == self.epoch => {
                // Epochs start over once a run is removed, so the number alone proves nothing.
                let claim = self.checkpoints.read_intact::<Claim>(self.run, name).await?;
                if claim.is_none_or(|claim| claim.writer == self.id) {
                    return Ok(names);
                }
            }
            Some(Name::Claim { .. }) => {}
            // The run was removed, so what is there is what we wrote since.
            _ => self.checkpoints.delete(self.run, &names).await?,
        }
        Err(Error::Fenced(self.run.to_string()))
    }
}

fn manifest_name(checkpoint: &Checkpoint) -> Name {
    Name::Manifest { iteration: checkpoint.iteration, epoch: checkpoint.epoch }
}
