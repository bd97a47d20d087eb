//! Finding, reading, claiming and expiring unfinished runs.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use chrono::{DateTime, Utc};
use futures::{StreamExt, TryStreamExt, stream};
use serde::de::DeserializeOwned;

use super::manifest::Claim;
use super::names::Name;
use crate::error::optional;
use crate::store::{LIVENESS, age};
use crate::{
    Checkpoint, CheckpointStore, Error, FileRef, Result, Retry, RunId, RunSpec, RunWriter, Vacuumed, document,
};

const CONCURRENT_CALLS: usize = 8;

/// The checkpoint protocol, on any [`CheckpointStore`].
#[derive(Clone, Debug)]
pub struct Checkpoints {
    store: Arc<dyn CheckpointStore>,
    retry: Retry,
}

/// A run that has been claimed and has not finished.
#[derive(Clone, Debug)]
pub struct UnfinishedRun {
    /// The run.
    pub id: RunId,
    /// What it computes.
    pub spec: RunSpec,
    /// Its checkpoints whose manifests are intact, newest first.
    pub checkpoints: Vec<Checkpoint>,
    /// When its writer last showed life.
    pub active_at: DateTime<Utc>,
}

impl Checkpoints {
    pub(crate) fn new(store: Arc<dyn CheckpointStore>, retry: Retry) -> Self {
        Self { store, retry }
    }

    /// Every unfinished run that this release can read, newest first.
    pub async fn unfinished(&self) -> Result<Vec<UnfinishedRun>> {
        let mut ids = self.retry.run(|| self.store.runs()).await?;
        ids.sort_by(|a, b| b.cmp(a));
        let runs: Vec<_> = stream::iter(ids).map(|id| self.find(id)).buffered(CONCURRENT_CALLS).try_collect().await?;
        Ok(runs.into_iter().flatten().collect())
    }

    /// One unfinished run, or `None` if it has finished, has expired or is damaged past reading.
    pub async fn find(&self, id: RunId) -> Result<Option<UnfinishedRun>> {
        let (names, Some(active_at)) = self.list(id).await? else { return Ok(None) };
        let mut claim = None::<Claim>;
        let mut checkpoints = Vec::new();
        for &name in names.iter().rev() {
            match name {
                Name::Claim { .. } if claim.is_none() => claim = self.read_intact(id, name).await?,
                Name::Manifest { .. } => checkpoints.extend(self.read_intact::<Checkpoint>(id, name).await?),
                _ => {}
            }
        }
        Ok(claim.map(|claim| UnfinishedRun { id, spec: claim.spec, checkpoints, active_at }))
    }

    /// A data file's bytes, checked against its size and checksum.
    pub async fn read(&self, run: RunId, file: &FileRef) -> Result<Bytes> {
        file.verify(self.get(run, &file.name).await).await
    }

    /// Becomes the run's one writer by claiming the next epoch, which fences out any earlier writer.
    pub async fn claim(&self, run: RunId, spec: &RunSpec) -> Result<RunWriter> {
        let (writer, mut epoch) = (RunId::generate(), 0);
        let claim = document::encode(&Claim { writer, spec: spec.clone() })?;
        loop {
            epoch = self.list(run).await?.0.iter().map(|name| name.epoch()).fold(epoch, u64::max) + 1;
            match self.create(run, Name::Claim { epoch }, claim.clone()).await {
                Err(Error::AlreadyExists(_)) => tracing::debug!(%run, epoch, "lost a race for an epoch"),
                outcome => return outcome.map(|()| RunWriter::new(self.clone(), run, epoch, writer)),
            }
        }
    }

    /// Removes the runs that have shown no life for `idle`.
    pub async fn expire(&self, idle: Duration) -> Result<Vacuumed> {
        let mut removed = Vacuumed::default();
        for run in self.retry.run(|| self.store.runs()).await? {
            let (names, active_at) = self.list(run).await?;
            if active_at.is_some_and(|time| age(time) >= idle.max(LIVENESS)) {
                removed.runs += 1;
                removed.files += names.len() as u64;
                self.delete(run, &names).await?;
            }
        }
        Ok(removed)
    }

    /// Our entries in order, and when the newest was made.
    pub(super) async fn list(&self, run: RunId) -> Result<(Vec<Name>, Option<DateTime<Utc>>)> {
        let entries = self.retry.run(|| self.store.entries(run)).await?;
        let (mut names, times): (Vec<_>, Vec<_>) =
            entries.iter().filter_map(|entry| Some((Name::parse(&entry.name)?, entry.created_at))).unzip();
        names.sort();
        Ok((names, times.into_iter().max()))
    }

    pub(super) async fn create(&self, run: RunId, name: Name, bytes: Bytes) -> Result<()> {
        let name = name.to_string();
        let created = self.retry.run(|| self.store.create(run, &name, bytes.clone())).await;
        document::confirm_created(created, &bytes, self.get(run, &name)).await
    }

    /// Deletes sorted names kind by kind, so that a crash midway leaves no manifest without its data.
    pub(super) async fn delete(&self, run: RunId, names: &[Name]) -> Result<()> {
        for kind in names.chunk_by(|a, b| std::mem::discriminant(a) == std::mem::discriminant(b)) {
            let texts: Vec<String> = kind.iter().map(Name::to_string).collect();
            let delete = |name: String| async move { self.retry.run(|| self.store.delete(run, &name)).await };
            stream::iter(texts).map(delete).buffer_unordered(CONCURRENT_CALLS).try_collect::<()>().await?;
        }
        Ok(())
    }

    async fn get(&self, run: RunId, name: &str) -> Result<Bytes> {
        self.retry.run(|| self.store.read(run, name)).await
    }

    /// A document, unless it is missing, damaged or too new. A store that fails or refuses is an error.
    pub(super) async fn read_intact<T: DeserializeOwned>(&self, run: RunId, name: Name) -> Result<Option<T>> {
        let name = name.to_string();
        let Some(bytes) = optional(self.get(run, &name).await)? else { return Ok(None) };
        let decoded = document::decode(&name, &bytes);
        Ok(decoded.inspect_err(|error| tracing::warn!(%run, %error, "passing over a document")).ok())
    }
}
