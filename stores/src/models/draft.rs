//! A version of a model on its way into the catalog.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use chrono::Utc;
use object_store::ObjectStoreExt;
use parking_lot::Mutex;

use super::layout::{ModelFolder, is_part_name, part_name};
use super::{GRACE, IfExists, ModelManifest, Models, Version};
use crate::{Error, FileRef, Result, RunId, Scratch};

/// Collects a version's files. Nobody sees them until [`publish`](Self::publish) succeeds.
#[derive(Debug)]
pub struct ModelDraft {
    models: Models,
    folder: ModelFolder,
    id: RunId,
    files: Mutex<BTreeMap<String, FileRef>>,
}

impl ModelDraft {
    pub(super) fn new(models: Models, folder: ModelFolder) -> Self {
        Self { models, folder, id: RunId::generate(), files: Mutex::default() }
    }

    /// Stores one Parquet part of a table, whose name is made of `a-z` and `_`.
    /// Parts may be written at the same time.
    pub async fn write_part(&self, table: &str, part: usize, parquet: Bytes) -> Result<FileRef> {
        self.write(checked_part_name(table, part)?, parquet).await
    }

    /// As [`write_part`](Self::write_part), for a file in this store's scratch folder, which the store copies.
    pub async fn adopt_part(&self, table: &str, part: usize, scratch: &Scratch, file: &FileRef) -> Result<()> {
        let name = checked_part_name(table, part)?;
        let (from, to) = (scratch.path(&file.name), self.folder.file(self.id, &name));
        self.models.retry.run(|| async { Ok(self.models.objects.copy(&from, &to).await?) }).await?;
        self.files.lock().insert(name.clone(), FileRef { name, ..file.clone() });
        Ok(())
    }

    /// Makes this the model's current version.
    pub async fn publish(
        self,
        model_type: &str,
        run_id: Option<RunId>,
        metadata: serde_json::Value,
        if_exists: IfExists,
    ) -> Result<ModelManifest> {
        let files = std::mem::take(&mut *self.files.lock()).into_values().collect();
        let (name, model_type) = (self.folder.name.clone(), model_type.to_owned());
        let manifest = ModelManifest { name, id: self.id, model_type, created_at: Utc::now(), run_id, metadata, files };

        // The old model gives way only to one that is all there.
        let stored = self.models.objects_in(&self.folder.data(self.id)).await?;
        for file in &manifest.files {
            if !stored.iter().any(|object| object.location.filename() == Some(&file.name) && object.size == file.size) {
                return Err(Error::damaged(&file.name, "the store did not keep it whole"));
            }
        }

        let lost_to_a_rival = AtomicBool::new(false);
        let name_is_free = |current: &Result<_>| {
            lost_to_a_rival.store(current.is_ok(), Ordering::Relaxed);
            if_exists == IfExists::Replace || matches!(current, Ok(None))
        };
        if !self.models.commit(&self.folder, &Version::Model(manifest.clone()), name_is_free).await? {
            // A manifest that cannot be read may be our own.
            if lost_to_a_rival.into_inner() {
                self.models.delete(stored.into_iter().map(|object| object.location).collect()).await?;
            }
            return Err(Error::AlreadyExists(format!("model '{}'", self.folder.name)));
        }
        self.models.tidy(&self.folder, GRACE).await;
        Ok(manifest)
    }

    pub(super) async fn publish_copy(self, source: &ModelManifest, if_exists: IfExists) -> Result<ModelManifest> {
        // Reading each file proves it whole before it can replace a good model.
        for file in &source.files {
            self.write(file.name.clone(), self.models.read(source, file).await?).await?;
        }
        self.publish(&source.model_type, source.run_id, source.metadata.clone(), if_exists).await
    }

    async fn write(&self, name: String, bytes: Bytes) -> Result<FileRef> {
        let path = self.folder.file(self.id, &name);
        let file = FileRef::describe(name, &bytes).await?;
        self.models.retry.run(|| async { Ok(self.models.objects.put(&path, bytes.clone().into()).await?) }).await?;
        self.files.lock().insert(file.name.clone(), file.clone());
        Ok(file)
    }
}

fn checked_part_name(table: &str, part: usize) -> Result<String> {
    let name = part_name(table, part);
    if !is_part_name(&name) {
        return Err(Error::Invalid(format!("the name of a model's table is made of a-z and _, unlike '{table}'")));
    }
    Ok(name)
}
