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
use crate::{Error, Result, Retry, RunId};

const CONCURRENT_DELETES: usize = 8;

impl Models {
    pub(crate) async fn vacuum(&self, retain: Duration) -> Result<u64> {
        let mut removed = 0;
        for folder in self.folders().await? {
            // A draft may be waiting out an outage, so it gets at least as long as that takes.
            removed += self.sweep(&folder, retain, Some(retain.max(self.retry.patient))).await?;
        }
        Ok(removed)
    }

    /// Sweeps after a commit, which has succeeded whatever happens here.
    pub(super) async fn tidy(&self, folder: &ModelFolder) {
        let once = Self { retry: Retry { brief: Duration::ZERO, ..self.retry }, ..self.clone() };
        if let Err(error) = once.sweep(folder, GRACE, None).await {
            tracing::warn!(model = folder.name, %error, "old versions stay until the next VACUUM");
        }
    }

    /// Deletes versions that were replaced `grace` ago, and files of no version that have been idle
    /// for `orphan_age`. Returns how many objects went.
    pub(super) async fn sweep(&self, folder: &ModelFolder, grace: Duration, orphan_age: Option<Duration>) -> Result<u64> {
        let mut manifests = BTreeMap::new();
        let mut files = BTreeMap::<RunId, Vec<ObjectMeta>>::new();
        for object in self.objects_in(&folder.path).await? {
            if let Some(number) = folder.manifest_number(&object.location) {
                manifests.insert(number, object.last_modified);
            } else if let Some(id) = folder.version_of(&object.location) {
                files.entry(id).or_default().push(object);
            }
        }

        let (mut old_files, mut old_manifests) = (Vec::new(), Vec::new());
        let (mut in_use, mut every_manifest_read) = (HashSet::new(), true);
        for &number in manifests.keys() {
            let expired = manifests.range(number + 1..).next().is_some_and(|(_, &replaced)| age(replaced) >= grace);
            match self.version(folder, number).await {
                Ok(Some(version)) if expired => old_files.extend(files.remove(&version.id).into_iter().flatten()),
                Ok(version) => in_use.extend(version.map(|version| version.id)),
                Err(error @ Error::Backend(_)) => return Err(error),
                Err(_) => every_manifest_read &= expired,
            }
            if expired {
                old_manifests.push(folder.manifest(number));
            }
        }
        if let Some(orphan_age) = orphan_age.filter(|_| every_manifest_read) {
            files.retain(|id, files| !in_use.contains(id) && files.iter().all(|file| age(file.last_modified) >= orphan_age));
            old_files.extend(files.into_values().flatten());
        }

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
