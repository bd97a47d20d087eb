//! Local disk: empty folders, and the files that a killed process leaves.

use std::time::Duration;

use cairnflow_stores::{Location, connect};
use futures::future::join_all;
use futures::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{ObjectStoreExt, PutMode};
use tempfile::TempDir;

use crate::support::{DAY, backdate, files_under, local_store, plant};

#[tokio::test]
async fn deleting_prunes_folders_below_the_root_only() {
    let outer = TempDir::new().unwrap();
    let root = outer.path().join("a/root");
    let store = Location::parse(root.to_str().unwrap()).unwrap().open().unwrap();
    assert_eq!(store.list(None).count().await, 0);
    assert!(!outer.path().join("a").exists(), "nothing is made before the first write");

    store.put(&"x/y/file".into(), "1".into()).await.unwrap();
    store.delete(&"x/y/file".into()).await.unwrap();
    assert_eq!(std::fs::read_dir(&root).unwrap().count(), 0);

    let everything = connect(&"file:///".parse().unwrap()).unwrap();
    let whole = Path::from_absolute_path(root.join("kept/file")).unwrap();
    everything.put(&whole, "1".into()).await.unwrap();
    everything.delete(&whole).await.unwrap();
    assert!(root.join("kept").is_dir());
}

#[tokio::test(flavor = "multi_thread")]
async fn pruning_never_fails_a_put_or_a_listing() {
    let (folder, store) = local_store();
    let workers = (0..4).map(|worker| {
        let (objects, path) = (store.objects().clone(), Path::from(format!("a/b/c/{worker}")));
        tokio::spawn(async move {
            for _ in 0..100 {
                objects.put_opts(&path, "1".into(), PutMode::Create.into()).await.unwrap();
                let listed: Vec<_> = objects.list(None).try_collect().await.unwrap();
                assert!(listed.iter().any(|file| file.location == path));
                objects.delete(&path).await.unwrap();
            }
        })
    });
    join_all(workers).await.into_iter().for_each(Result::unwrap);
    assert!(files_under(folder.path()).is_empty());
}

#[tokio::test]
async fn renaming_a_file_to_itself_keeps_it() {
    let ((_folder, store), path) = (local_store(), Path::from("a/file"));
    store.objects().put(&path, "1".into()).await.unwrap();
    store.objects().rename(&path, &path).await.unwrap();
    store.objects().rename_if_not_exists(&path, &path).await.unwrap_err();
    assert_eq!(store.objects().get(&path).await.unwrap().bytes().await.unwrap(), "1");
}

#[tokio::test]
async fn an_upload_with_a_part_missing_is_not_published() {
    let (folder, store) = local_store();
    let mut upload = store.objects().put_multipart(&"file".into()).await.unwrap();
    drop(upload.put_part("never awaited".into()));
    upload.put_part("second".into()).await.unwrap();
    upload.complete().await.unwrap_err();
    assert!(files_under(folder.path()).is_empty());
}

#[tokio::test]
async fn vacuum_removes_stale_staged_files_and_no_look_alikes() {
    let (folder, store) = local_store();
    let killed = store.objects().put_multipart(&"lineage/killed".into()).await.unwrap();
    std::mem::forget(killed);
    let foreign = [".cairnflow-staging-notes#0", "report#1"].map(|name| folder.path().join("lineage").join(name));
    foreign.iter().for_each(|file| plant(file));
    backdate(folder.path(), DAY);
    let mut live = store.objects().put_multipart(&"lineage/live".into()).await.unwrap();

    assert_eq!(store.vacuum(Duration::ZERO).await.unwrap().files, 1);
    live.complete().await.unwrap();
    assert_eq!(files_under(folder.path()).len(), 3);
    assert!(foreign.iter().all(|file| file.exists()));
}
