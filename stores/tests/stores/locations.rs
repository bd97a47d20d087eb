//! The text that names a store, and the secrets in it.

use cairnflow_stores::{Location, redact};
use object_store::ObjectStoreExt;
use tempfile::TempDir;

use crate::support::{assert_mentions, plant};

#[tokio::test]
async fn a_path_is_taken_as_written() {
    let outer = TempDir::new().unwrap();
    for name in ["a b", "100%", "%41", "%2e%2e", "run#1", "what?", "[x]*{y}", "it's", "back\\slash", "ü🙀", "a:b"] {
        let folder = outer.path().join(name);
        let location = Location::parse(folder.to_str().unwrap()).unwrap();
        assert_eq!(location.local_path(), Some(&*folder));
        let store = location.open().unwrap();
        store.put(&"file".into(), name.into()).await.unwrap();
        assert_eq!(std::fs::read_to_string(folder.join("file")).unwrap(), name);
        assert_eq!(store.list_with_delimiter(None).await.unwrap().objects[0].location.as_ref(), "file");
    }
}

#[test]
fn relative_paths_and_file_urls_are_resolved() {
    let here = std::env::current_dir().unwrap();
    let path = |text| Location::parse(text).unwrap().local_path().unwrap().to_owned();
    assert_eq!(path("./absent/../.cairnflow/"), here.join(".cairnflow"));
    assert_eq!(path("file:///data/a%20b").to_str(), Some("/data/a b"));
    assert_eq!(Location::parse("s3a://bucket/x").unwrap().local_path(), None);
}

#[test]
fn a_bad_location_says_why_and_keeps_its_secrets() {
    for (text, why) in [
        ("", "empty"),
        ("a\nb", "control character"),
        ("gs://bucket/x", "gs:// is not supported"),
        ("hdfs://namenode:8020/x", "webhdfs://namenode:9870"),
        ("file://host/x", "file:///path"),
        ("s3:/bucket/x", "no valid bucket"),
        ("s3://", "no valid bucket"),
        ("s3://localhost:9000/bucket", "AWS_ENDPOINT_URL"),
        ("s3://bucket/a#b", "%23"),
        ("s3://bucket/a//b", "empty"),
        ("s3://key:SECRET@bucket/x", "AWS_SECRET_ACCESS_KEY"),
        ("s3a://key:SECRET/SECRET@bucket/x", "port"),
        ("webhdfs:///x", "no NameNode"),
        ("webhdfs://ann:SECRET@namenode/x", "no password"),
        ("webhdfs://namenode/x?token=SECRET", "delegation"),
        ("webhdfs://namenode/x?delegation=SECRET&namenodes=a/b", "host:port"),
        ("webhdfs://namenode/x?retries=many", "retries"),
    ] {
        let error = Location::parse(text).unwrap_err().to_string();
        assert_mentions(&error, why);
        assert!(!error.replace("AWS_SECRET", "").contains("SECRET"), "{error}");
    }
}

#[test]
fn a_file_is_not_a_store() {
    let outer = TempDir::new().unwrap();
    plant(&outer.path().join("file"));
    let location = Location::parse(outer.path().join("file/store").to_str().unwrap()).unwrap();
    assert_mentions(location.open().unwrap_err(), "is a file, not a folder");
}

#[test]
fn a_location_prints_without_its_token() {
    let location = Location::parse("swebhdfs://namenode/x?delegation=SECRET").unwrap();
    let store = location.open().unwrap();
    assert_eq!(location.to_string(), "swebhdfs://namenode/x?delegation=***");
    assert!(!format!("{location:?} {store} {store:?}").contains("SECRET"));
}

#[test]
fn redact_masks_secrets() {
    for (text, expected) in [
        ("postgresql://ann:pw@db/shop", "postgresql://ann:***@db/shop"),
        ("postgresql://ann:p@ss@db:5432/shop", "postgresql://ann:***@db:5432/shop"),
        ("postgresql://ann:p/s?s#@db/shop", "postgresql://ann:***@db/shop"),
        ("postgresql://ann:1234/pw@db/shop", "postgresql://ann:***@db/shop"),
        ("postgresql://ann@corp:pw@db/shop", "postgresql://ann@corp:***@db/shop"),
        ("postgresql://ann:a=b@c@db/shop?user=a@b", "postgresql://ann:***@db/shop?user=a@b"),
        ("at postgresql://ann:two words@db/shop now", "at postgresql://ann:***@db/shop now"),
        (
            "'jdbc:postgresql://db/x?user=a&password=it''s so' OPTIONS",
            "'jdbc:postgresql://db/x?user=a&password=***' OPTIONS",
        ),
        ("url (http://n:1/v1?op=OPEN&delegation=t) failed", "url (http://n:1/v1?op=OPEN&delegation=***) failed"),
        (
            "https://b/k?X-Amz-Signature=s&X-Amz-Security-Token=t&v=1",
            "https://b/k?X-Amz-Signature=***&X-Amz-Security-Token=***&v=1",
        ),
        ("https://h/?sig=s and https://t0ken@h/é", "https://h/?sig=*** and https://***@h/é"),
        ("s3://a:b@c,s3://d:e@f", "s3://a:***@c,s3://d:***@f"),
    ] {
        assert_eq!(redact(text), expected);
    }
}

#[test]
fn redact_leaves_the_rest() {
    for text in [
        "",
        "://",
        "postgresql://ann@db:5432/shop",
        "postgresql://a:1,b:2/shop?user=ann@corp",
        "http://[::1]:80/a@b",
        "webhdfs://n:9870/user/ann@CORP/x?user.name=ann",
        "no answer from http://127.0.0.1:9870: ask ann@corp",
        "SELECT 's3://bucket/key=1/a@b.csv', 'a:b@c'",
    ] {
        assert_eq!(redact(text), text);
    }
}

#[test]
fn redact_takes_any_text() {
    let pieces =
        ["http://", "s3://", ":", "@", "/", "?", "&", "=", "'", "\"", "\\", "(", ")", " ", "\n", "é", "token", "1"];
    let mut random = <rand::rngs::StdRng as rand::SeedableRng>::seed_from_u64(1);
    for _ in 0..20_000 {
        let noise: String = (0..10).map(|_| pieces[rand::Rng::random_range(&mut random, 0..pieces.len())]).collect();
        let text = format!("{noise}\n 'postgresql://ann:SECRET@db/x?password=SECRET'");
        assert!(!redact(&text).contains("SECRET"), "{text}");
    }
}
