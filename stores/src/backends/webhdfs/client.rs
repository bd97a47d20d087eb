//! Requests to a NameNode, repeated with growing pauses on each NameNode in turn.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use chrono::DateTime;
use object_store::ObjectMeta;
use object_store::path::Path;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::header::{CONTENT_LENGTH, LOCATION};
use reqwest::{Method, RequestBuilder, Response, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use url::Url;

use super::config::{Caller, Config};
use super::failure::{Failure, Kind, Outcome};

/// How long a server may stay silent. It is Hadoop's own socket timeout.
const SILENCE: Duration = Duration::from_secs(60);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.');

pub(super) struct Client {
    pub(super) config: Config,
    http: reqwest::Client,
    /// The NameNode to try first.
    active: AtomicUsize,
}

impl Client {
    pub(super) fn new(config: Config) -> Outcome<Arc<Self>> {
        let http = reqwest::Client::builder()
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .build()?;
        Ok(Arc::new(Self { config, http, active: AtomicUsize::new(0) }))
    }

    /// Repeats `call` while it fails in a way that may pass.
    pub(super) async fn retry<T, F>(self: &Arc<Self>, mut call: impl FnMut(NameNode) -> F) -> Outcome<T>
    where
        F: Future<Output = Outcome<T>>,
    {
        let mut attempts = self.attempts();
        loop {
            match call(attempts.node.clone()).await {
                Ok(value) => return Ok(value),
                Err(failure) => attempts.recover(failure).await?,
            }
        }
    }

    pub(super) fn attempts(self: &Arc<Self>) -> Attempts {
        Attempts { node: self.active(), failures: 0 }
    }

    pub(super) fn active(self: &Arc<Self>) -> NameNode {
        NameNode { client: self.clone(), index: self.active.load(Ordering::Relaxed) }
    }
}

/// The progress of one call through the NameNodes.
pub(super) struct Attempts {
    pub(super) node: NameNode,
    failures: usize,
}

impl Attempts {
    /// Moves to the next NameNode, pausing once all have failed, or gives `failure` back.
    pub(super) async fn recover(&mut self, failure: Failure) -> Outcome<()> {
        let NameNode { client, index } = &mut self.node;
        let nodes = client.config.namenodes.len();
        self.failures += 1;
        let rounds = self.failures / nodes;
        if failure.kind != Kind::Passing || rounds > client.config.retries as usize {
            return Err(failure);
        }
        tracing::debug!(%failure, "a WebHDFS call will be repeated");
        let next = (*index + 1) % nodes;
        // Another call may have moved on already.
        let _ = client.active.compare_exchange(*index, next, Ordering::Relaxed, Ordering::Relaxed);
        *index = next;
        if self.failures.is_multiple_of(nodes) {
            let pause = (FIRST_PAUSE * (1 << (rounds - 1).min(16))).min(LONGEST_PAUSE);
            tokio::time::sleep(pause.mul_f64(rand::random_range(0.75..1.25))).await;
        }
        Ok(())
    }
}

/// A file or folder, as the NameNode describes it.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Status {
    /// The name within a listed folder.
    pub(super) path_suffix: String,
    #[serde(rename = "type")]
    pub(super) kind: EntryKind,
    pub(super) length: u64,
    modification_time: i64,
    /// Follows a file through renames, and is never reused.
    #[serde(default)]
    file_id: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub(super) enum EntryKind {
    File,
    Directory,
    Symlink,
}

impl Status {
    pub(super) fn e_tag(&self) -> String {
        format!("{:x}-{:x}-{:x}", self.file_id, self.modification_time, self.length)
    }

    pub(super) fn meta(&self, location: Path) -> ObjectMeta {
        let last_modified = DateTime::from_timestamp_millis(self.modification_time).unwrap_or_default();
        ObjectMeta { location, last_modified, size: self.length, e_tag: Some(self.e_tag()), version: None }
    }
}

#[derive(Deserialize)]
pub(super) struct Boolean {
    pub(super) boolean: bool,
}

/// One NameNode. Its methods make one attempt each.
#[derive(Clone)]
pub(super) struct NameNode {
    client: Arc<Client>,
    index: usize,
}

impl NameNode {
    /// The status of a file. A folder is not found.
    pub(super) async fn file(&self, path: &Path) -> Outcome<Status> {
        #[derive(Deserialize)]
        struct Reply {
            #[serde(rename = "FileStatus")]
            status: Status,
        }
        let Reply { status } = parse(&self.call(Method::GET, path, "GETFILESTATUS", &[]).await?)?;
        match status.kind {
            EntryKind::File => Ok(status),
            _ => Err(Failure::new(Kind::NotFound, "it is not a file")),
        }
    }

    /// Deletes a file or an empty folder, if it is there.
    pub(super) async fn delete(&self, path: &Path) -> Outcome<()> {
        parse::<Boolean>(&self.call(Method::DELETE, path, "DELETE", &[("recursive", "false")]).await?).map(drop)
    }

    /// The body of the reply to an operation that the NameNode answers itself.
    pub(super) async fn call(&self, method: Method, path: &Path, op: &str, query: &[(&str, &str)]) -> Outcome<Bytes> {
        let response = in_time(self.send(self.request(method, path, op, query).await?)).await?;
        if !response.status().is_success() {
            return Err(Failure::not_webhdfs(response.status()));
        }
        in_time(response.bytes()).await
    }

    /// The start of a file's bytes, from a DataNode or from a gateway that serves them itself.
    pub(super) async fn open(&self, path: &Path, query: &[(&str, &str)]) -> Outcome<Response> {
        let mut response = in_time(self.send(self.request(Method::GET, path, "OPEN", query).await?)).await?;
        if response.status().is_redirection() {
            response = in_time(self.send(self.follow(Method::GET, &response)?)).await?;
        }
        match response.status() {
            StatusCode::OK => Ok(response),
            other => Err(Failure::not_webhdfs(other)),
        }
    }

    /// The request, still without a body, that writes a file to the DataNode that the NameNode picks.
    pub(super) async fn create(&self, path: &Path, query: &[(&str, &str)]) -> Outcome<RequestBuilder> {
        let response = in_time(self.send(self.request(Method::PUT, path, "CREATE", query).await?)).await?;
        self.follow(Method::PUT, &response)
    }

    /// Sends a request, and turns an error reply into its failure.
    pub(super) async fn send(&self, request: RequestBuilder) -> Outcome<Response> {
        let response = request.send().await?;
        let status = response.status();
        if status.is_success() || status.is_redirection() {
            return Ok(response);
        }
        let token = response.url().query_pairs().find(|(name, _)| name == "delegation");
        let token = token.map(|(_, token)| token.into_owned()).filter(|token| !token.is_empty());
        Err(Failure::from_reply(status, &in_time(response.bytes()).await?, token.as_deref()))
    }

    async fn request(&self, method: Method, path: &Path, op: &str, query: &[(&str, &str)]) -> Outcome<RequestBuilder> {
        let mut url = self.address().clone();
        url.set_path(&format!("/webhdfs/v1/{}", utf8_percent_encode(path.as_ref(), ESCAPED)));
        let caller = match &self.client.config.caller {
            Caller::Anonymous => None,
            Caller::User(user) => Some(("user.name", user.clone())),
            Caller::Token(token) => Some(("delegation", token.clone())),
            Caller::TokenFile(file) => Some(("delegation", read_token(file).await?)),
        };
        url.query_pairs_mut().append_pair("op", op).extend_pairs(query).extend_pairs(caller);
        let is_put = method == Method::PUT;
        let request = self.client.http.request(method, url);
        Ok(if is_put { request.header(CONTENT_LENGTH, 0) } else { request })
    }

    fn follow(&self, method: Method, redirect: &Response) -> Outcome<RequestBuilder> {
        let location = redirect.headers().get(LOCATION).filter(|_| redirect.status().is_redirection());
        let location = location.and_then(|location| std::str::from_utf8(location.as_bytes()).ok());
        let url = location.and_then(|location| redirect.url().join(location).ok());
        let url = url.ok_or_else(|| Failure::not_webhdfs(redirect.status()))?;
        if self.address().scheme() == "https" && url.scheme() != "https" {
            return Err(Failure::new(Kind::Refused, "the NameNode redirects swebhdfs to a DataNode without TLS"));
        }
        Ok(self.client.http.request(method, url))
    }

    fn address(&self) -> &Url {
        &self.client.config.namenodes[self.index]
    }
}

async fn read_token(file: &std::path::Path) -> Outcome<String> {
    match tokio::fs::read_to_string(file).await {
        Ok(token) => Ok(token.trim().to_owned()),
        // The setting is not quoted, in case it is the token itself.
        Err(error) => {
            Err(Failure::new(Kind::Unauthenticated, format!("cannot read WEBHDFS_DELEGATION_TOKEN_FILE: {error}")))
        }
    }
}

pub(super) fn parse<T: DeserializeOwned>(body: &[u8]) -> Outcome<T> {
    serde_json::from_slice(body).map_err(|_| Failure::not_webhdfs(StatusCode::OK))
}

/// Gives up on a step that takes longer than [`SILENCE`].
pub(super) async fn in_time<T, E: Into<Failure>>(step: impl Future<Output = Result<T, E>>) -> Outcome<T> {
    tokio::time::timeout(SILENCE, step).await.map_err(|_| Failure::timeout())?.map_err(Into::into)
}
