//! Every back end passes `object_store`'s suite and ours.

use std::sync::Arc;

use cairnflow_stores::{IfExists, Location, ObjectCheckpointStore, ObjectLineageStore, Store, conformance};
use futures::future::join_all;
use object_store::{Error, integration};
use tempfile::TempDir;

use crate::models::{contents, publish};
use crate::support::{hdfs_folder, s3_folder};

async fn check_object_store(location: &str) {
    let store = Location::parse(location).unwrap().open().unwrap();
    integration::put_get_delete_list(&store).await;
    integration::stream_get(&store).await;
    integration::put_get_attributes(&store).await;
    integration::get_opts(&store).await;
    integration::put_opts(&store, false).await;
    integration::list_uses_directories_correctly(&store).await;
    integration::list_with_delimiter(&store).await;
    integration::rename_and_copy(&store).await;
    integration::copy_if_not_exists(&store).await;
    integration::copy_rename_nonexistent_object(&store).await;
    integration::list_with_offset_exclusivity(&store).await;
    integration::multipart_race_condition(&store, true).await;
    integration::multipart_out_of_order(&store).await;
    assert!(matches!(integration::get_nonexistent_object(&store, None).await, Err(Error::NotFound { .. })));
}

async fn check_conformance(location: &str) {
    let store = Store::open(location).unwrap();
    conformance::check_checkpoint_store(Arc::new(ObjectCheckpointStore::new(store.objects().clone()))).await;
    conformance::check_lineage_store(Arc::new(ObjectLineageStore::new(store.objects().clone()))).await;

    let rivals = ["a", "b", "c", "d"];
    let outcomes = join_all(rivals.map(|rival| publish(&store, "Föö/bar", rival, IfExists::Fail))).await;
    let winners: Vec<_> = rivals.iter().zip(outcomes).filter(|(_, outcome)| outcome.is_ok()).collect();
    assert_eq!(winners.len(), 1);
    assert_eq!(contents(&store, "Föö/bar").await.unwrap(), *winners[0].0);
    assert!(store.models().remove("Föö/bar").await.unwrap());
    assert_eq!(store.vacuum(std::time::Duration::ZERO).await.unwrap(), Default::default());
}

#[tokio::test]
async fn local_disk_is_an_object_store() {
    check_object_store(TempDir::new().unwrap().path().to_str().unwrap()).await;
}

#[tokio::test]
async fn hdfs_is_an_object_store() {
    let Some(folder) = hdfs_folder() else { return };
    check_object_store(&folder).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn memory_conforms() {
    check_conformance("memory://").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn local_disk_conforms() {
    check_conformance(TempDir::new().unwrap().path().to_str().unwrap()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn s3_conforms() {
    let Some(folder) = s3_folder() else { return };
    check_conformance(&folder).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn hdfs_conforms() {
    let Some(folder) = hdfs_folder() else { return };
    check_conformance(&folder).await;
}

#[tokio::test]
#[should_panic(expected = "a taken name must be AlreadyExists")]
async fn a_store_that_overwrites_does_not_conform() {
    use cairnflow_stores::{CheckpointStore, Entry, Result, RunId};

    #[derive(Debug)]
    struct Overwriting(ObjectCheckpointStore);

    #[async_trait::async_trait]
    impl CheckpointStore for Overwriting {
        async fn create(&self, run: RunId, name: &str, bytes: bytes::Bytes) -> Result<()> {
            self.0.delete(run, name).await?;
            self.0.create(run, name, bytes).await
        }
        async fn read(&self, run: RunId, name: &str) -> Result<bytes::Bytes> {
            self.0.read(run, name).await
        }
        async fn delete(&self, run: RunId, name: &str) -> Result<()> {
            self.0.delete(run, name).await
        }
        async fn entries(&self, run: RunId) -> Result<Vec<Entry>> {
            self.0.entries(run).await
        }
        async fn runs(&self) -> Result<Vec<RunId>> {
            self.0.runs().await
        }
    }

    let inner = ObjectCheckpointStore::new(Store::in_memory().objects().clone());
    conformance::check_checkpoint_store(Arc::new(Overwriting(inner))).await;
}
