//! Deleting replaced versions, and the files of drafts that were never published.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStoreExt};

use super::layout::ModelFolder;
use super::{GRACE, Models};
use crate::error::optional;
use crate::store::age;
use crate::{Result, Retry, RunId};

const CONCURRENT_DELETES: usize = 8;

impl Models {
    pub(crate) async fn vacuum(&self, retain: Duration) -> Result<u64> {
        let mut removed = 0;
        for folder in self.folders().await? {
            // A draft may be waiting out an outage in each of the three calls that publish it.
            let orphan_age = retain.max(self.retry.patient.saturating_mul(3));
            removed += self.sweep(&folder, retain, Some(orphan_age)).await?;
        }
        Ok(removed)
    }

    /// Sweeps after a commit, which has succeeded whatever happens here.
    pub(super) async fn tidy(&self, folder: &ModelFolder, grace: Duration) {
        let once = Self { retry: Retry { brief: Duration::ZERO, ..self.retry }, ..self.clone() };
        if let Err(error) = once.sweep(folder, grace, None).await {
            tracing::warn!(model = folder.name, %error, "old versions stay until the next VACUUM");
        }
    }

    /// Deletes the files of versions that were replaced `grace` ago, and files of no version that have
    /// been idle for `orphan_age`. Returns how many objects went.
    pub(super) async fn sweep(
        &self,
        folder: &ModelFolder,
        grace: Duration,
        orphan_age: Option<Duration>,
    ) -> Result<u64> {
        let mut manifests = BTreeMap::new();
        let mut files = BTreeMap::<RunId, Vec<ObjectMeta>>::new();
        for object in self.objects_in(&folder.path).await? {
            if let Some(number) = folder.manifest_number(&object.location) {
                manifests.insert(number, object.last_modified);
            } else if let Some(id) = folder.version_of(&object.location) {
                files.entry(id).or_default().push(object);
            }
        }

        let (mut in_use, mut replaced, mut old_manifests) = (HashSet::new(), HashSet::new(), Vec::new());
        for &number in manifests.keys() {
            let replaced_for = manifests.range(number + 1..).next().map(|(_, &time)| age(time));
            let expired = replaced_for.is_some_and(|time| time >= grace);
            match self.version(folder, number).await? {
                Ok(version) if expired => replaced.extend(version.map(|version| version.id)),
                Ok(version) => in_use.extend(version.map(|version| version.id)),
                Err(_) if expired => {}
                // Any of the files may be this version's.
                Err(_) => return Ok(0),
            }
            // The number stays taken for longer, or a slow writer could commit it behind the current version.
            if replaced_for.is_some_and(|time| time >= grace.max(GRACE)) {
                old_manifests.push(folder.manifest(number));
            }
        }
        let is_idle = |file: &ObjectMeta| orphan_age.is_some_and(|limit| age(file.last_modified) >= limit);
        files.retain(|id, files| !in_use.contains(id) && (replaced.contains(id) || files.iter().all(is_idle)));
        let old_files = Vec::from_iter(files.into_values().flatten());

        let removed = (old_files.len() + old_manifests.len()) as u64;
        self.delete(old_files.into_iter().map(|file| file.location).collect()).await?;
        self.delete(old_manifests).await?;
        Ok(removed)
    }

    pub(super) async fn delete(&self, paths: Vec<Path>) -> Result<()> {
        let delete = |path: Path| async move {
            optional(self.retry.run(|| async { Ok(self.objects.delete(&path).await?) }).await).map(drop)
        };
        stream::iter(paths).map(delete).buffer_unordered(CONCURRENT_DELETES).try_collect().await
    }
}
