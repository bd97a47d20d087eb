//! The catalog of models.

use std::time::Duration;

use bytes::Bytes;
use cairnflow_stores::IfExists::{self, Fail, Replace};
use cairnflow_stores::{Error, ModelManifest, Result, Store};
use futures::FutureExt;
use futures::future::join_all;
use tempfile::TempDir;

use crate::support::faulty::{Fault, Faulty};
use crate::support::{
    DAY, assert_mentions, backdate, file_named, files_under, flip_last_byte, local_store, make_newer_format, plant,
};

/// Publishes a model whose one file, and whose metadata, is `text`.
pub(crate) async fn publish(store: &Store, name: &str, text: &str, if_exists: IfExists) -> Result<ModelManifest> {
    let draft = store.models().draft(name)?;
    draft.write_part("factors", 0, text.to_owned().into()).await?;
    draft.publish("test", None, text.into(), if_exists).await
}

pub(crate) async fn contents(store: &Store, name: &str) -> Result<Bytes> {
    let model = store.models().get(name).await?.ok_or_else(|| Error::NotFound(name.into()))?;
    let bytes = store.models().read(&model, &model.files[0]).await?;
    assert_eq!(bytes, model.metadata.as_str().unwrap(), "the manifest and the file are of one version");
    Ok(bytes)
}

fn parts_in(folder: &TempDir) -> usize {
    files_under(folder.path()).iter().filter(|file| file.extension().is_some_and(|end| end == "parquet")).count()
}

#[tokio::test]
async fn a_model_is_created_replaced_renamed_and_dropped() {
    let (folder, store) = local_store();
    let first = publish(&store, "m", "1", Fail).await.unwrap();
    assert!(matches!(publish(&store, "m", "2", Fail).await, Err(Error::AlreadyExists(_))));
    assert_eq!(parts_in(&folder), 1);

    publish(&store, "m", "3", Replace).await.unwrap();
    assert_eq!(store.models().read(&first, &first.files[0]).await.unwrap(), "1", "its readers can finish");
    store.models().rename("m", "n", Fail).await.unwrap();
    assert_eq!(contents(&store, "n").await.unwrap(), "3");
    assert_eq!(Vec::from_iter(store.models().list().await.unwrap().into_iter().map(|model| model.0)), ["n"]);

    let dropped = store.models().get("n").await.unwrap().unwrap();
    assert!(store.models().remove("n").await.unwrap());
    assert!(!store.models().remove("n").await.unwrap());
    assert_mentions(store.models().read(&dropped, &dropped.files[0]).await.unwrap_err(), "dropped or replaced");
    publish(&store, "n", "4", Fail).await.unwrap();
    assert_eq!(contents(&store, "n").await.unwrap(), "4");
}

#[tokio::test]
async fn no_name_leaves_its_folder_or_meets_another() {
    let outer = TempDir::new().unwrap();
    let root = outer.path().join("a/b/store");
    let store = Store::open(root.to_str().unwrap()).unwrap();
    let mut names =
        ["..", ".", "../../x", "/etc/x", "a/b", "a\\b", "a", "A", "=41", "%41", "a\0", "a\n", " ", "é", "x#1"];
    for name in names {
        publish(&store, name, name, Fail).await.unwrap();
    }
    for name in names {
        assert_eq!(contents(&store, name).await.unwrap(), name);
    }
    names.sort();
    assert_eq!(Vec::from_iter(store.models().list().await.unwrap().into_iter().map(|model| model.0)), names);
    assert_eq!(files_under(outer.path()), files_under(&root.join("models")));

    for name in [String::new(), "é".repeat(41)] {
        assert_mentions(store.models().get(&name).await.unwrap_err(), "a model's name must have");
    }
    assert_mentions(store.models().draft("m").unwrap().write_part("../x", 0, "1".into()).await.unwrap_err(), "a-z");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reader_sees_whole_versions_while_two_writers_replace_them() {
    let (_folder, store) = local_store();
    publish(&store, "m", "first", Fail).await.unwrap();
    let write = async |writer: u8| {
        for version in 0..10 {
            publish(&store, "m", &format!("{writer} {version}"), Replace).await.unwrap();
        }
    };
    let read = async { while !contents(&store, "m").await.unwrap().ends_with(b"9") {} };
    tokio::join!(join_all([write(1), write(2)]), read);
    assert!(contents(&store, "m").await.unwrap().ends_with(b"9"));
}

#[tokio::test]
async fn a_slow_writer_cannot_publish_behind_the_current_version() {
    let store = Store::in_memory();
    let ((faults, faulty), rival) = (Faulty::over(&store), store.clone());
    let overtake = async move {
        publish(&rival, "m", "rival", Fail).await.unwrap();
        assert!(rival.models().remove("m").await.unwrap());
    };
    faults.plan("put", "manifest-1", Fault::After(overtake.boxed()));
    publish(&faulty, "m", "slow", Fail).await.unwrap();
    assert_eq!(contents(&store, "m").await.unwrap(), "slow");
}

#[tokio::test]
async fn a_lost_reply_never_costs_the_new_model_its_files() {
    for if_exists in [Fail, Replace] {
        for bad_reads in 0..3 {
            let (folder, store) = local_store();
            let (faults, faulty) = Faulty::over(&store);
            faults.plan("put", "factors", Fault::LoseReply);
            faults.plan("put", "manifest-1", Fault::LoseReply);
            (0..bad_reads).for_each(|_| faults.plan("get", "manifest-1", Fault::Garble));
            let outcome = publish(&faulty, "m", "1", if_exists).await;
            assert!(outcome.is_ok() || bad_reads == 2, "{outcome:?}");
            faults.assert_all_struck();

            backdate(folder.path(), DAY);
            store.vacuum(Duration::ZERO).await.unwrap();
            assert_eq!(contents(&store, "m").await.unwrap(), "1");
        }
    }
}

#[tokio::test]
async fn a_draft_that_is_not_whole_leaves_the_old_model() {
    let (folder, store) = local_store();
    let draft = store.models().draft("m").unwrap();
    draft.write_part("factors", 0, "long".into()).await.unwrap();
    std::fs::write(file_named(folder.path(), "factors"), "lo").unwrap();
    publish(&store, "m", "old", Fail).await.unwrap();
    assert!(matches!(draft.publish("test", None, "long".into(), Replace).await, Err(Error::Damaged { .. })));
    assert_eq!(contents(&store, "m").await.unwrap(), "old");
}

#[tokio::test]
async fn a_part_that_is_written_again_is_listed_once() {
    let store = Store::in_memory();
    let draft = store.models().draft("m").unwrap();
    draft.write_part("factors", 0, "1".into()).await.unwrap();
    draft.write_part("factors", 0, "2".into()).await.unwrap();
    assert_eq!(draft.publish("test", None, "2".into(), Fail).await.unwrap().files.len(), 1);
    assert_eq!(contents(&store, "m").await.unwrap(), "2");
}

#[tokio::test]
async fn a_damaged_model_is_an_error_until_it_is_replaced() {
    type Damage = fn(&std::path::Path);
    for (part, damage, why) in [
        ("factors", flip_last_byte as Damage, "of model 'm' is damaged"),
        ("factors", |file| std::fs::remove_file(file).unwrap(), "it is missing"),
        ("manifest", flip_last_byte, "the manifest of model 'm' is damaged"),
        ("manifest", make_newer_format, "upgrade Cairnflow"),
    ] {
        let (folder, store) = local_store();
        publish(&store, "m", "1", Fail).await.unwrap();
        damage(&file_named(folder.path(), part));
        assert_mentions(contents(&store, "m").await.unwrap_err(), why);
        backdate(folder.path(), DAY);
        assert_eq!(store.vacuum(Duration::ZERO).await.unwrap().files, 0);

        publish(&store, "m", "2", Fail).await.unwrap_err();
        publish(&store, "m", "3", Replace).await.unwrap();
        assert_eq!(contents(&store, "m").await.unwrap(), "3");
    }
}

#[tokio::test]
async fn a_name_that_is_taken_but_never_listed_is_an_error() {
    let (folder, store) = local_store();
    plant(&folder.path().join("models/m/manifest-1.json/file"));
    assert_mentions(publish(&store, "m", "1", Replace).await.unwrap_err(), "manifest-1.json");
}

#[tokio::test]
async fn vacuum_removes_old_versions_and_dead_drafts_only() {
    let (folder, store) = local_store();
    publish(&store, "m", "1", Fail).await.unwrap();
    let current = publish(&store, "m", "2", Replace).await.unwrap();
    store.models().draft("m").unwrap().write_part("factors", 0, "dead".into()).await.unwrap();
    let in_version = format!("m/{}/notes.txt", current.id);
    let foreign = ["m/manifest-01.json", "m/mine/factors-00000.parquet", "Other/manifest-1.json", &in_version];
    let foreign = foreign.map(|name| folder.path().join("models").join(name));
    foreign.iter().for_each(|file| plant(file));
    assert_eq!(store.vacuum(Duration::ZERO).await.unwrap().files, 0);

    backdate(folder.path(), DAY);
    let live = store.models().draft("m").unwrap();
    live.write_part("factors", 0, "3".into()).await.unwrap();
    assert_eq!(store.vacuum(Duration::ZERO).await.unwrap().files, 3);
    assert_eq!(contents(&store, "m").await.unwrap(), "2");

    live.publish("test", None, "3".into(), Replace).await.unwrap();
    assert_eq!(contents(&store, "m").await.unwrap(), "3");
    store.models().remove("m").await.unwrap();
    assert!(foreign.iter().all(|file| file.exists()));
}
