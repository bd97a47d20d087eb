//! S3's settings, and servers that only look like S3.

use cairnflow_stores::{Error, IfExists, RunRecord, Store};

use crate::models::publish;
use crate::support::http::{Reply, Server};
use crate::support::{assert_mentions, in_child_with, s3_folder};

fn settings(endpoint: &str) -> [(&str, &str); 3] {
    [("AWS_ENDPOINT_URL", endpoint), ("AWS_ACCESS_KEY_ID", "key"), ("AWS_SECRET_ACCESS_KEY", "hunter2")]
}

#[tokio::test]
async fn a_server_that_ignores_conditional_writes_is_refused() {
    let server = Server::start(|request| match &*request.method {
        "PUT" => Reply::with_header(200, "ETag: \"1\"", ""),
        "GET" => Reply::new(200, "<ListBucketResult></ListBucketResult>"),
        _ => Reply::new(200, "<DeleteResult></DeleteResult>"),
    })
    .await;
    if in_child_with(&settings(&format!("http://{}", server.address))).await {
        let store = Store::open("s3://bucket/store").unwrap();
        let claim = store.checkpoints().claim(cairnflow_stores::RunId::generate(), &Default::default()).await;
        assert_mentions(claim.unwrap_err(), "ignores conditional writes");
        assert!(!format!("{store:?} {:?}", store.objects()).contains("hunter2"));
    } else {
        assert!(server.requests().iter().all(|request| !request.url.path().contains("claim")));
    }
}

#[tokio::test]
async fn a_profile_gives_what_the_variables_do_not() {
    let server = Server::start(|_| Reply::new(200, "<ListBucketResult></ListBucketResult>")).await;
    let folder = tempfile::TempDir::new().unwrap();
    let (config, credentials) = (folder.path().join("config"), folder.path().join("credentials"));
    std::fs::write(&config, "[default]\nregion = other\n[profile work]\nregion = eu-north-1\n").unwrap();
    let keys = |id| format!("aws_access_key_id = {id}\naws_secret_access_key=s\n");
    std::fs::write(&credentials, format!("[work]\n{}[default]\n{}", keys("WORK"), keys("OTHER"))).unwrap();
    let variables = [
        ("AWS_ENDPOINT_URL", &*format!("http://{}", server.address)),
        // Should the profile be missed, the client asks this server for keys, and no other.
        ("AWS_METADATA_ENDPOINT", &*format!("http://{}", server.address)),
        ("AWS_PROFILE", "work"),
        ("AWS_CONFIG_FILE", config.to_str().unwrap()),
        ("AWS_SHARED_CREDENTIALS_FILE", credentials.to_str().unwrap()),
    ];
    if in_child_with(&variables).await {
        assert!(Store::open("s3://bucket").unwrap().run_records().await.unwrap().is_empty());
    } else {
        let signature = &server.requests()[0].headers["authorization"];
        assert_mentions(signature, "Credential=WORK/");
        assert_mentions(signature, "/eu-north-1/");
    }
}

#[tokio::test]
async fn a_profile_without_keys_is_an_error() {
    if in_child_with(&[("AWS_PROFILE", "sso")]).await {
        assert_mentions(Store::open("s3://bucket").unwrap_err(), "export-credentials");
    }
}

#[tokio::test]
async fn an_endpoint_without_a_scheme_is_an_error() {
    if in_child_with(&settings("localhost:9000")).await {
        assert_mentions(Store::open("s3://bucket").unwrap_err(), "AWS_ENDPOINT_URL must look like");
    }
}

#[tokio::test]
async fn wrong_keys_are_refused_and_not_retried() {
    let Some(folder) = s3_folder() else { return };
    if in_child_with(&settings(&std::env::var("AWS_ENDPOINT_URL").unwrap())).await {
        let store = Store::open(&folder).unwrap();
        let list = store.models().get("m").await.unwrap_err();
        let put = publish(&store, "m", "1", IfExists::Fail).await.unwrap_err();
        for error in [list, put] {
            assert!(matches!(error, Error::Invalid(_)), "{error:?}");
            assert_mentions(error, "InvalidAccessKeyId");
        }
    }
}

#[tokio::test]
async fn a_missing_bucket_is_named() {
    let Some(_) = s3_folder() else { return };
    let store = Store::open("s3://absent/store").unwrap();
    let list = store.models().get("m").await.unwrap_err();
    let put = store.record_run(&RunRecord::start("job")).await.unwrap_err();
    for error in [list, put] {
        assert!(matches!(error, Error::Invalid(_)), "{error:?}");
        assert_mentions(error, "the bucket s3://absent does not exist");
    }
}
