//! WebHDFS on real HDFS, beyond the shared suites.

use std::sync::Arc;

use cairnflow_stores::{Location, connect};
use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use object_store::{Error, ObjectStore, ObjectStoreExt, PutMode};
use url::Url;

use crate::support::{assert_mentions, hdfs_folder, setting_or_skip};

fn open(location: &str) -> Arc<dyn ObjectStore> {
    Location::parse(location).unwrap().open().unwrap()
}

/// What the NameNode itself lists in `folder`, hidden files too.
async fn raw_names(folder: &str) -> Vec<String> {
    let url = Url::parse(folder).unwrap();
    let listing = format!("http://{}/webhdfs/v1{}?op=LISTSTATUS&user.name=ann", url.authority(), url.path());
    let reply: serde_json::Value = reqwest::get(listing).await.unwrap().json().await.unwrap();
    let entries = reply["FileStatuses"]["FileStatus"].as_array().unwrap();
    entries.iter().map(|entry| entry["pathSuffix"].as_str().unwrap().to_owned()).collect()
}

#[tokio::test]
async fn odd_names_survive_a_listing_of_several_pages() {
    let Some(folder) = hdfs_folder() else { return };
    let store = open(&format!("{folder}/a+b%20c%3Bd%25"));
    let names = (0..45).map(|number| Path::parse(format!("{number:02} +&=;%41#?{{ü}}")).unwrap());
    let names: Vec<_> = names.collect();
    let store = &store;
    let put = |name: Path| async move { store.put(&name, name.to_string().into()).await.map(drop) };
    stream::iter(names.clone()).map(put).buffer_unordered(8).try_collect::<()>().await.unwrap();

    assert_eq!(store.list(None).map_ok(|file| file.location).try_collect::<Vec<_>>().await.unwrap(), names);
    assert_eq!(store.list_with_delimiter(None).await.unwrap().objects.len(), names.len());
    assert_eq!(store.get(&names[0]).await.unwrap().bytes().await.unwrap(), names[0].to_string());
    assert_eq!(raw_names(&folder).await, ["a+b c;d%"]);
}

#[tokio::test]
async fn a_standby_namenode_is_passed_over() {
    let Some(folder) = hdfs_folder() else { return };
    let Some(standby) = setting_or_skip("CAIRNFLOW_TEST_HDFS_STANDBY") else { return };
    let active = Url::parse(&folder).unwrap();
    let alone = format!("webhdfs://{standby}{}?retries=0", active.path());
    assert_mentions(open(&alone).head(&"small".into()).await.unwrap_err(), "StandbyException");

    // Each new store begins at the standby, which redirects a write before anything refuses it.
    let fresh = || open(&format!("{alone}&namenodes={}", active.authority()));
    fresh().put(&"small".into(), "1".into()).await.unwrap();
    fresh().put(&"large".into(), vec![2; 8 << 20].into()).await.unwrap();
    let mut upload = fresh().put_multipart(&"parts".into()).await.unwrap();
    upload.put_part("3".into()).await.unwrap();
    upload.complete().await.unwrap();
    assert_eq!(fresh().get(&"parts".into()).await.unwrap().bytes().await.unwrap(), "3");
    assert_eq!(fresh().list(None).try_collect::<Vec<_>>().await.unwrap().len(), 3);
}

#[tokio::test]
async fn permissions_go_by_the_user_name() {
    let Some(folder) = hdfs_folder() else { return };
    let bob = open(&format!("webhdfs://bob@{}/not-bobs", Url::parse(&folder).unwrap().authority()));
    for size in [1, 16 << 20] {
        let error = bob.put(&"other".into(), vec![0; size].into()).await.unwrap_err();
        assert!(matches!(error, Error::PermissionDenied { .. }), "{error}");
        assert_mentions(error, "user=bob");
    }
}

#[tokio::test]
async fn nothing_hidden_or_empty_is_left_behind() {
    let Some(folder) = hdfs_folder() else { return };
    let store = open(&folder);
    store.put(&"a/b/file".into(), "1".into()).await.unwrap();
    store.put_opts(&"a/b/file".into(), "2".into(), PutMode::Create.into()).await.unwrap_err();
    store.put_multipart(&"a/b/aborted".into()).await.unwrap().abort().await.unwrap();
    for mode in [PutMode::Create, PutMode::Overwrite] {
        assert_mentions(store.put_opts(&"a/b".into(), "3".into(), mode.into()).await.unwrap_err(), "directories");
    }
    assert_mentions(store.put(&"a/b/x:y".into(), "4".into()).await.unwrap_err(), "Invalid");
    assert_eq!(raw_names(&format!("{folder}/a/b")).await, ["file"]);

    store.delete(&"a".into()).await.unwrap_err();
    store.delete(&"a/b/file".into()).await.unwrap();
    assert!(raw_names(&folder).await.is_empty());
}

#[tokio::test]
async fn a_reader_sees_one_version_of_a_file_that_is_being_replaced() {
    let Some(folder) = hdfs_folder() else { return };
    let url = Url::parse(&folder).unwrap();
    let (store, path) = (connect(&url).unwrap(), Path::from_url_path(url.path()).unwrap().join("file"));
    let version = |number: u8| vec![number; 1000 * usize::from(number)];
    store.put(&path, version(1).into()).await.unwrap();
    let write = async {
        for number in 2..=12 {
            store.put(&path, version(number).into()).await.unwrap();
        }
    };
    let read = async {
        let mut seen = 0;
        while seen < 12 {
            let bytes = store.get(&path).await.unwrap().bytes().await.unwrap();
            seen = bytes[0];
            assert!(bytes == version(seen));
        }
    };
    tokio::join!(write, read);
}
