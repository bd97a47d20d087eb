//! WebHDFS against servers that fail in chosen ways.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use cairnflow_stores::{Location, Store};
use object_store::{Error, ObjectStore, ObjectStoreExt, PutMode};
use serde_json::json;

use crate::support::http::{Reply, Request, Server};
use crate::support::{assert_mentions, in_child_with};

const TOKEN: &str = "HAAEcm9vdARyb290_SECRET-0";

fn open(server: &Server, query: &str) -> Arc<dyn ObjectStore> {
    Location::parse(&format!("webhdfs://{}/store?{query}", server.address)).unwrap().open().unwrap()
}

fn exception(status: u16, name: &str, message: &str) -> Reply {
    Reply::new(status, &json!({ "RemoteException": { "exception": name, "message": message } }).to_string())
}

fn status(name: &str, id: u64, length: u64, modified: i64) -> serde_json::Value {
    json!({ "pathSuffix": name, "type": "FILE", "fileId": id, "length": length, "modificationTime": modified })
}

fn file(id: u64, length: u64) -> Reply {
    Reply::new(200, &json!({ "FileStatus": status("", id, length, 0) }).to_string())
}

fn page(entries: &[serde_json::Value], remaining: u64) -> Reply {
    let partial = json!({ "FileStatuses": { "FileStatus": entries } });
    let listing = json!({ "DirectoryListing": { "partialListing": partial, "remainingEntries": remaining } });
    Reply::new(200, &listing.to_string())
}

fn op(request: &Request) -> String {
    request.parameter("op").unwrap()
}

/// A NameNode and DataNode in one, which gives each operation its replies in turn.
async fn scripted(script: impl IntoIterator<Item = (&'static str, Reply)>) -> Server {
    let mut script = VecDeque::from_iter(script);
    Server::start(move |request| {
        let op = op(request);
        if matches!(&*op, "OPEN" | "CREATE") && request.parameter("datanode").is_none() {
            return Reply::with_header(307, &format!("Location: {}&datanode=1", request.url), "");
        }
        match script.iter().position(|step| step.0 == op).and_then(|at| script.remove(at)) {
            Some((_, reply)) => reply,
            None if op == "DELETE" => Reply::new(200, r#"{"boolean":true}"#),
            None => exception(400, "IllegalArgumentException", &format!("{op} was not expected")),
        }
    })
    .await
}

async fn read(store: &dyn ObjectStore) -> object_store::Result<bytes::Bytes> {
    store.get(&"file".into()).await?.bytes().await
}

#[tokio::test]
async fn failover_sticks_to_the_namenode_that_answers() {
    let dead = Server::start(|_| Reply::lost()).await;
    let message = "Failed to obtain user group information: SecretManager$InvalidToken: StandbyException";
    let standby = Server::start(move |_| exception(403, "SecurityException", message)).await;
    let active = Server::start(|_| file(1, 5)).await;
    let store = open(&dead, &format!("retries=0&namenodes={},{}", standby.address, active.address));
    for _ in 0..3 {
        assert_eq!(store.head(&"file".into()).await.unwrap().size, 5);
    }
    assert_eq!([&dead, &standby, &active].map(|server| server.requests().len()), [1, 1, 3]);
}

#[tokio::test]
async fn passing_failures_are_retried_up_to_the_limit() {
    let failures = [Reply::new(503, ""), exception(403, "RetriableException", "safe mode"), Reply::lost()];
    let script = || failures.iter().cloned().chain([file(1, 5)]).map(|reply| ("GETFILESTATUS", reply));
    open(&scripted(script()).await, "retries=3").head(&"file".into()).await.unwrap();
    assert_mentions(open(&scripted(script()).await, "retries=1").head(&"file".into()).await.unwrap_err(), "safe mode");
}

#[tokio::test]
async fn refusals_are_explained_and_not_retried() {
    for (reply, explanation) in [
        (Reply::with_header(401, "WWW-Authenticate: Negotiate", "<html>"), "demands Kerberos"),
        (Reply::with_header(401, "WWW-Authenticate: Negotiate", ""), "WEBHDFS_DELEGATION_TOKEN"),
        (exception(403, "InvalidToken", "token is expired"), "GETDELEGATIONTOKEN"),
        (exception(403, "AccessControlException", "Permission denied\n\tat Stack"), "Permission denied"),
        (Reply::new(404, "It looks like you are making an HTTP request to an IPC port"), "HTTP port"),
        (Reply::new(200, "<html>"), "not WebHDFS"),
    ] {
        let server = Server::start(move |_| reply.clone()).await;
        let error = Store::new(open(&server, "")).models().get("m").await.unwrap_err();
        assert!(matches!(error, cairnflow_stores::Error::Invalid(_)), "{error:?}");
        assert_mentions(error, explanation);
        assert_eq!(server.requests().len(), 1);
    }
}

#[tokio::test]
async fn no_error_holds_the_token() {
    let answers: [fn(&Request) -> Reply; 5] = [
        |_| Reply::lost(),
        |request| Reply::new(500, request.url.as_str()),
        |request| exception(403, "IOException", request.url.as_str()),
        |_| exception(400, "IllegalArgumentException", &format!("Invalid value for delegation: {TOKEN}")),
        |request| Reply::with_header(307, &format!("Location: {}", request.url), ""),
    ];
    for answer in answers {
        let server = Server::start(answer).await;
        let store = open(&server, &format!("delegation={TOKEN}&user.name=ann&retries=0"));
        let errors = [read(&store).await.unwrap_err(), store.put(&"file".into(), "1".into()).await.unwrap_err()];
        assert!(!format!("{} {} {errors:?}", errors[0], errors[1]).contains("SECRET"), "{errors:?}");
        for request in server.requests() {
            assert_eq!(
                (request.parameter("delegation").as_deref(), request.parameter("user.name")),
                (Some(TOKEN), None)
            );
        }
    }
}

#[tokio::test]
async fn a_token_file_is_read_again_for_each_request() {
    let folder = tempfile::TempDir::new().unwrap();
    if in_child_with(&[("WEBHDFS_DELEGATION_TOKEN_FILE", folder.path().join("token").to_str().unwrap())]).await {
        let server = Server::start(|_| file(1, 5)).await;
        let store = open(&server, "");
        assert_mentions(store.head(&"file".into()).await.unwrap_err(), "cannot read WEBHDFS_DELEGATION_TOKEN_FILE");
        for token in ["first", "renewed"] {
            std::fs::write(std::env::var("WEBHDFS_DELEGATION_TOKEN_FILE").unwrap(), format!("{token}\n")).unwrap();
            store.head(&"file".into()).await.unwrap();
            assert_eq!(server.requests().pop().unwrap().parameter("delegation").unwrap(), token);
        }
    }
}

#[tokio::test]
async fn a_broken_read_carries_on_where_it_stopped() {
    let cut_short = Reply::Raw("HTTP/1.1 200 -\r\nContent-Length: 6\r\n\r\nabc".into());
    let opens = [("OPEN", cut_short), ("OPEN", Reply::new(200, "def"))];
    let server = scripted(opens.into_iter().chain(vec![("GETFILESTATUS", file(1, 6)); 3])).await;
    assert_eq!(read(&open(&server, "")).await.unwrap(), "abcdef");
    let resumed = server.requests().into_iter().rfind(|request| op(request) == "OPEN").unwrap();
    assert_eq!([resumed.parameter("offset").unwrap(), resumed.parameter("length").unwrap()], ["3", "3"]);
}

#[tokio::test]
async fn a_read_never_mixes_two_versions() {
    let server = scripted([
        ("GETFILESTATUS", file(1, 3)),
        ("OPEN", Reply::new(200, "new")),
        ("GETFILESTATUS", file(2, 5)),
        ("GETFILESTATUS", file(2, 5)),
        ("OPEN", Reply::new(200, "newer")),
        ("GETFILESTATUS", file(2, 5)),
    ])
    .await;
    assert_eq!(read(&open(&server, "")).await.unwrap(), "newer");

    let long = "x".repeat(2 << 20);
    let script = [("GETFILESTATUS", file(1, 2 << 20)), ("OPEN", Reply::new(200, &long)), ("GETFILESTATUS", file(2, 1))];
    assert_mentions(read(&open(&scripted(script).await, "")).await.unwrap_err(), "changed while it was read");
}

#[tokio::test]
async fn a_lost_reply_to_a_rename_is_settled_by_the_file_id() {
    for (id_at_target, ours) in [(7, true), (8, false)] {
        let server = scripted([
            ("CREATE", Reply::new(201, "")),
            ("GETFILESTATUS", file(7, 1)),
            ("RENAME", Reply::lost()),
            ("RENAME", exception(404, "FileNotFoundException", "rename source is not found")),
            ("GETFILESTATUS", file(id_at_target, 1)),
        ])
        .await;
        match open(&server, "").put_opts(&"file".into(), "1".into(), PutMode::Create.into()).await {
            Ok(_) => assert!(ours),
            Err(error) => assert!(!ours && matches!(error, Error::AlreadyExists { .. }), "{error}"),
        }
    }
}

#[tokio::test]
async fn a_rename_that_answers_false_is_a_failure() {
    let server = scripted([
        ("CREATE", Reply::new(201, "")),
        ("GETFILESTATUS", file(7, 1)),
        ("RENAME", Reply::new(200, r#"{"boolean":false}"#)),
        ("GETFILESTATUS", file(8, 1)),
    ])
    .await;
    assert_mentions(open(&server, "").put(&"file".into(), "1".into()).await.unwrap_err(), "cannot replace");
}

#[tokio::test]
async fn a_short_write_is_repeated_under_a_new_name() {
    let server = scripted([
        ("CREATE", Reply::new(201, "")),
        ("GETFILESTATUS", file(7, 2)),
        ("CREATE", Reply::new(201, "")),
        ("GETFILESTATUS", file(8, 5)),
        ("RENAME", Reply::new(200, "")),
    ])
    .await;
    open(&server, "").put(&"file".into(), "whole".into()).await.unwrap();
    let requests = server.requests();
    let written: Vec<_> = requests.iter().filter(|request| request.body == b"whole").map(|r| r.url.path()).collect();
    assert_ne!(written[0], written[1]);
    assert_eq!(requests.iter().find(|request| op(request) == "RENAME").unwrap().url.path(), written[1]);
}

#[tokio::test]
async fn a_failed_upload_says_why_and_publishes_nothing() {
    let full = exception(403, "DSQuotaExceededException", "The DiskSpace quota is exceeded");
    let server = scripted([("CREATE", Reply::new(201, "")), ("GETFILESTATUS", file(7, 0)), ("CREATE", full)]).await;
    let mut upload = open(&server, "").put_multipart(&"file".into()).await.unwrap();
    upload.put_part("1".into()).await.unwrap();
    assert_mentions(upload.complete().await.unwrap_err(), "quota");
    assert_eq!(op(&server.requests().pop().unwrap()), "DELETE");
}

#[tokio::test]
async fn a_listing_that_does_not_advance_ends() {
    let server = Server::start(|_| page(&[status("a", 1, 1, 0)], 5)).await;
    assert_mentions(open(&server, "").list_with_delimiter(None).await.unwrap_err(), "next page");
}

#[tokio::test]
async fn vacuum_removes_stale_staged_files_only() {
    let staged = |digit: &str| format!(".cairnflow-staging-{}#0", digit.repeat(32));
    let now = chrono::Utc::now().timestamp_millis();
    let entries = [status(&staged("1"), 1, 1, 0), status(&staged("2"), 2, 1, now), status("foreign", 3, 1, 0)];
    let server = Server::start(move |request| match (&*op(request), request.url.path()) {
        ("DELETE", "/webhdfs/v1/store/lineage") => exception(403, "PathIsNotEmptyDirectoryException", ""),
        ("DELETE", _) => Reply::new(200, r#"{"boolean":true}"#),
        (_, "/webhdfs/v1/store/lineage") => page(&entries, 0),
        _ => page(&[], 0),
    })
    .await;
    let store = Store::open(&format!("webhdfs://{}/store", server.address)).unwrap();
    assert_eq!(store.vacuum(Duration::from_secs(3600)).await.unwrap().files, 1);
    let deleted = server.requests().into_iter().find(|request| op(request) == "DELETE").unwrap();
    assert_mentions(deleted.url.path(), &"1".repeat(32));
}
