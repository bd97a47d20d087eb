//! The catalog of models.
//!
//! A model is a folder of data files and a numbered manifest. The highest number is the current
//! version, and a new one is committed by create-if-absent, so a reader sees one version or the next.

mod draft;
mod layout;
mod sweep;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use chrono::{DateTime, Utc};
use futures::TryStreamExt;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, PutMode};
use serde::{Deserialize, Serialize};

pub use draft::ModelDraft;
pub(crate) use layout::FOLDER;
use layout::ModelFolder;

use crate::{Dataset, Error, FileRef, Result, Retry, RunId, document};

/// How long a replaced version's files stay for those who are still reading them.
const GRACE: Duration = Duration::from_secs(3600);
/// A number that stays taken this often, and is never listed, is not held by a rival's manifest.
const TRIES_PER_NUMBER: u32 = 10;

/// One version of a model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModelManifest {
    /// The model's name.
    pub name: String,
    /// Names this version, and the folder of its files.
    pub id: RunId,
    /// Says which code can read it, such as `matrix_factorization`.
    pub model_type: String,
    /// When it was stored.
    pub created_at: DateTime<Utc>,
    /// The run that trained it. An imported model has none.
    pub run_id: Option<RunId>,
    /// Whatever its type needs besides the files.
    pub metadata: serde_json::Value,
    /// Its data files.
    pub files: Vec<FileRef>,
}

impl ModelManifest {
    /// The bytes of all its files.
    pub fn size(&self) -> u64 {
        self.files.iter().map(|file| file.size).sum()
    }

    /// This version as lineage names it.
    pub fn dataset(&self) -> Dataset {
        let (namespace, name) = ("cairnflow://models".to_owned(), self.name.clone());
        Dataset { namespace, name, version: Some(self.id.to_string()), table: None }
    }
}

/// What to do when a model's name is taken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum IfExists {
    /// Fail, and leave the old model.
    #[default]
    Fail,
    /// Replace the old model.
    Replace,
}

/// What a manifest holds.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Version {
    Model(ModelManifest),
    /// The id tells two drops apart.
    Dropped(RunId),
}

/// The models of a [`Store`](crate::Store).
#[derive(Clone, Debug)]
pub struct Models {
    objects: Arc<dyn ObjectStore>,
    retry: Retry,
}

impl Models {
    pub(crate) fn new(objects: Arc<dyn ObjectStore>, retry: Retry) -> Self {
        Self { objects, retry }
    }

    /// The name of every model, in order, with its current version or the reason that cannot be read.
    pub async fn list(&self) -> Result<Vec<(String, Result<ModelManifest>)>> {
        let mut models = Vec::new();
        for folder in self.folders().await? {
            match self.head(&folder).await?.1 {
                Ok(None) => {}
                Ok(Some(manifest)) => models.push((folder.name, Ok(manifest))),
                Err(unreadable) => models.push((folder.name, Err(unreadable))),
            }
        }
        models.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(models)
    }

    /// The current version of a model, or `None`.
    pub async fn get(&self, name: &str) -> Result<Option<ModelManifest>> {
        self.head(&ModelFolder::new(name)?).await?.1
    }

    /// Whether the name is taken, even by a damaged model.
    pub async fn exists(&self, name: &str) -> Result<bool> {
        Ok(!matches!(self.head(&ModelFolder::new(name)?).await?.1, Ok(None)))
    }

    /// One of a version's files, checked against its size and checksum.
    pub async fn read(&self, model: &ModelManifest, file: &FileRef) -> Result<Bytes> {
        let read = self.fetch(&ModelFolder::new(&model.name)?.file(model.id, &file.name)).await;
        if matches!(read, Err(Error::NotFound(_))) && self.get(&model.name).await?.is_none_or(|now| now.id != model.id)
        {
            return Err(Error::Invalid(format!("model '{}' was dropped or replaced while it was read", model.name)));
        }
        file.verify(read).await.map_err(|error| match error {
            Error::Damaged { what, why } => Error::damaged(format!("{what} of model '{}'", model.name), why),
            other => other,
        })
    }

    /// The folder of a version's files, within the store.
    pub fn folder_of(&self, model: &ModelManifest) -> Result<Path> {
        Ok(ModelFolder::new(&model.name)?.data(model.id))
    }

    /// Fails if the store refuses to write this model, which is better known before training than after.
    /// A failure that may pass is let go.
    pub async fn check_writable(&self, name: &str) -> Result<()> {
        let probe = ModelFolder::new(name)?.file(RunId::generate(), &layout::part_name("probe", 0));
        let written = self.objects.put(&probe, Bytes::new().into()).await.map_err(Error::from);
        self.objects.delete(&probe).await.ok();
        match written {
            Err(refusal @ Error::Invalid(_)) => Err(refusal),
            _ => Ok(()),
        }
    }

    /// Begins a new version, which nobody sees until it is published.
    pub fn draft(&self, name: &str) -> Result<ModelDraft> {
        Ok(ModelDraft::new(Self { retry: self.retry.patiently(), ..self.clone() }, ModelFolder::new(name)?))
    }

    /// Drops a model and deletes its files. Returns whether there was one.
    pub async fn remove(&self, name: &str) -> Result<bool> {
        let folder = ModelFolder::new(name)?;
        let dropped =
            self.commit(&folder, &Version::Dropped(RunId::generate()), |current| !matches!(current, Ok(None))).await?;
        if dropped {
            self.tidy(&folder, Duration::ZERO).await;
        }
        Ok(dropped)
    }

    /// Stores a model's current version under another name as well.
    pub async fn copy(&self, from: &str, to: &str, if_exists: IfExists) -> Result<ModelManifest> {
        self.copy_version(&self.require(from).await?, to, if_exists).await
    }

    /// Gives a model another name. A crash midway leaves it under both names, never under neither.
    pub async fn rename(&self, from: &str, to: &str, if_exists: IfExists) -> Result<ModelManifest> {
        let source = self.require(from).await?;
        if from == to {
            return Ok(source);
        }
        let renamed = self.copy_version(&source, to, if_exists).await?;
        let folder = ModelFolder::new(from)?;
        let unchanged =
            |current: &Result<Option<ModelManifest>>| matches!(current, Ok(Some(now)) if now.id == source.id);
        self.commit(&folder, &Version::Dropped(RunId::generate()), unchanged).await?;
        self.tidy(&folder, GRACE).await;
        Ok(renamed)
    }

    async fn require(&self, name: &str) -> Result<ModelManifest> {
        self.get(name).await?.ok_or_else(|| Error::NotFound(format!("model '{name}'")))
    }

    async fn copy_version(&self, source: &ModelManifest, to: &str, if_exists: IfExists) -> Result<ModelManifest> {
        if if_exists == IfExists::Fail && self.exists(to).await? {
            return Err(Error::AlreadyExists(format!("model '{to}'")));
        }
        self.draft(to)?.publish_copy(source, if_exists).await
    }

    /// Commits `next` on top of the current version if that is `acceptable`, and returns whether it was.
    async fn commit(
        &self,
        folder: &ModelFolder,
        next: &Version,
        acceptable: impl Fn(&Result<Option<ModelManifest>>) -> bool,
    ) -> Result<bool> {
        let bytes = document::encode(next)?;
        let (mut last_number, mut tries) = (0, 0);
        loop {
            let (number, current) = self.head(folder).await?;
            // Our last try did commit, though neither its reply nor reading it back said so.
            if matches!((&current, next), (Ok(Some(current)), Version::Model(ours)) if current.id == ours.id) {
                return Ok(true);
            }
            if !acceptable(&current) {
                return Ok(false);
            }
            let path = folder.manifest(number + 1);
            (last_number, tries) = (number, if number == last_number { tries + 1 } else { 1 });
            if tries > TRIES_PER_NUMBER {
                return Err(Error::Invalid(format!("the store neither accepts nor lists {path}")));
            }
            let create = || async {
                self.objects.put_opts(&path, bytes.clone().into(), PutMode::Create.into()).await?;
                Ok(())
            };
            match document::confirm_created(self.retry.run(create).await, &bytes, self.fetch(&path)).await {
                Err(Error::AlreadyExists(_)) => tracing::debug!(model = folder.name, "lost a race for a version"),
                outcome => return outcome.map(|()| true),
            }
        }
    }

    /// The highest version number, and what that version holds or why it cannot be read.
    async fn head(&self, folder: &ModelFolder) -> Result<(u64, Result<Option<ModelManifest>>)> {
        let mut vanished = None;
        loop {
            let list = || async { Ok(self.objects.list_with_delimiter(Some(&folder.path)).await?) };
            let listing = self.retry.run(list).await?;
            let numbers = listing.objects.iter().filter_map(|object| folder.manifest_number(&object.location));
            let Some(number) = numbers.max() else { return Ok((0, Ok(None))) };
            match self.version(folder, number).await {
                // A newer version was committed, and this one swept, since the listing.
                Ok(Err(Error::NotFound(_))) if vanished != Some(number) => vanished = Some(number),
                read => return Ok((number, read?)),
            }
        }
    }

    /// What a version holds, or why it cannot be read. The outer error is the store's failure or refusal.
    async fn version(&self, folder: &ModelFolder, number: u64) -> Result<Result<Option<ModelManifest>>> {
        let bytes = match self.fetch(&folder.manifest(number)).await {
            Err(missing @ Error::NotFound(_)) => return Ok(Err(missing)),
            fetched => fetched?,
        };
        let version = document::decode(&format!("the manifest of model '{}'", folder.name), &bytes);
        Ok(version.map(|version| match version {
            // The folder may have been copied from another model's.
            Version::Model(manifest) => Some(ModelManifest { name: folder.name.clone(), ..manifest }),
            Version::Dropped(_) => None,
        }))
    }

    async fn folders(&self) -> Result<Vec<ModelFolder>> {
        let root = layout::root();
        let listing = self.retry.run(|| async { Ok(self.objects.list_with_delimiter(Some(&root)).await?) }).await?;
        Ok(listing.common_prefixes.iter().filter_map(ModelFolder::at).collect())
    }

    async fn objects_in(&self, folder: &Path) -> Result<Vec<object_store::ObjectMeta>> {
        self.retry.run(|| async { Ok(self.objects.list(Some(folder)).try_collect().await?) }).await
    }

    async fn fetch(&self, path: &Path) -> Result<Bytes> {
        self.retry.run(|| async { Ok(self.objects.get(path).await?.bytes().await?) }).await
    }
}
