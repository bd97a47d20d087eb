//! Delivers events in order, on a thread of its own.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use reqwest::{Client, StatusCode};
use serde_json::Value;
use tokio::sync::{mpsc, oneshot};
use url::Url;

use crate::backends::{setting, with_causes};
use crate::{Error, Location, Result, redact};

const QUEUE_LENGTH: usize = 1024;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const PAUSES: [Duration; 2] = [Duration::from_millis(100), Duration::from_millis(500)];
const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Debug)]
pub(super) struct Sink {
    queue: mpsc::Sender<Message>,
    /// Set when a flush runs out of time, until an event gets through. Later flushes do not wait.
    stalled: Arc<AtomicBool>,
}

enum Message {
    Event(Value),
    Flush(oneshot::Sender<()>),
}

impl Sink {
    pub(super) fn start(target: &str) -> Result<Self> {
        let unusable = |why| Error::Invalid(format!("cannot send OpenLineage events to {}: {why}", redact(target)));
        let target = Target::parse(target).map_err(unusable)?;
        let (queue, inbox) = mpsc::channel(QUEUE_LENGTH);
        let stalled = Arc::<AtomicBool>::default();
        let delivery = target.deliver_all(inbox, stalled.clone());
        let thread = std::thread::Builder::new().name("openlineage".to_owned());
        thread
            .spawn(move || match tokio::runtime::Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => runtime.block_on(delivery),
                Err(error) => tracing::warn!(%error, "OpenLineage events cannot be delivered"),
            })
            .map_err(|error| unusable(error.to_string()))?;
        Ok(Self { queue, stalled })
    }

    pub(super) fn send(&self, event: Value) {
        if self.queue.try_send(Message::Event(event)).is_err() {
            tracing::warn!("an OpenLineage event was dropped, because too many are waiting");
        }
    }

    pub(super) async fn flush(&self) {
        if self.stalled.load(Ordering::Relaxed) {
            return;
        }
        let (done, drained) = oneshot::channel();
        let drain = async {
            // Either fails only if the thread has ended, and then there is nothing to wait for.
            let _ = self.queue.send(Message::Flush(done)).await;
            let _ = drained.await;
        };
        if tokio::time::timeout(FLUSH_TIMEOUT, drain).await.is_err() {
            self.stalled.store(true, Ordering::Relaxed);
            tracing::warn!("some OpenLineage events are not delivered yet, and are lost if the process ends");
        }
    }
}

enum Target {
    File(PathBuf),
    Http(Client, Url),
}

impl Target {
    fn parse(text: &str) -> Result<Self, String> {
        let scheme = text.split_once("://").map(|(scheme, _)| scheme.to_ascii_lowercase());
        if matches!(scheme.as_deref(), Some("http" | "https")) {
            return Self::http(Url::parse(text).map_err(|error| error.to_string())?);
        }
        match Location::parse(text).as_ref().map(Location::local_path) {
            Ok(Some(path)) if path.is_dir() => Err("it is a folder".into()),
            Ok(Some(path)) => Ok(Self::File(path.to_owned())),
            _ => Err("give a file, or an http:// or https:// URL".into()),
        }
    }

    fn http(mut url: Url) -> Result<Self, String> {
        let endpoint = setting("OPENLINEAGE_ENDPOINT").unwrap_or_else(|| "api/v1/lineage".to_owned());
        let (base, endpoint) = (url.path().trim_end_matches('/'), format!("/{}", endpoint.trim_start_matches('/')));
        url.set_path(&format!("{}{endpoint}", base.strip_suffix(&endpoint).unwrap_or(base)));

        let mut headers = HeaderMap::new();
        if let Some(key) = setting("OPENLINEAGE_API_KEY") {
            let bearer = HeaderValue::try_from(format!("Bearer {}", key.trim()));
            let mut bearer = bearer.map_err(|_| "OPENLINEAGE_API_KEY holds a control character")?;
            bearer.set_sensitive(true);
            headers.insert(AUTHORIZATION, bearer);
        }
        // Following a redirect would turn the POST into a GET, and lose the event unnoticed.
        let client = Client::builder().redirect(reqwest::redirect::Policy::none());
        let client = client.default_headers(headers).timeout(REQUEST_TIMEOUT).build();
        Ok(Self::Http(client.map_err(|error| with_causes(&error))?, url))
    }

    async fn deliver_all(self, mut inbox: mpsc::Receiver<Message>, stalled: Arc<AtomicBool>) {
        let mut warned = false;
        while let Some(message) = inbox.recv().await {
            match message {
                Message::Flush(done) => drop(done),
                Message::Event(event) => match self.deliver(&event).await {
                    Ok(()) => {
                        warned = false;
                        stalled.store(false, Ordering::Relaxed);
                    }
                    Err(why) if !warned => {
                        warned = true;
                        tracing::warn!("OpenLineage events are not being delivered: {why}");
                    }
                    Err(_) => {}
                },
            }
        }
    }

    async fn deliver(&self, event: &Value) -> Result<(), String> {
        let (client, url) = match self {
            Self::File(path) => return append(path, event).map_err(|error| format!("{}: {error}", path.display())),
            Self::Http(client, url) => (client, url),
        };
        let mut pauses = PAUSES.into_iter();
        loop {
            let (why, may_pass) = match client.post(url.clone()).json(event).send().await.map(|reply| reply.status()) {
                Ok(status) if status.is_success() => return Ok(()),
                Ok(status) => (status.to_string(), status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS),
                Err(error) => (with_causes(&error.without_url()), true),
            };
            match pauses.next().filter(|_| may_pass) {
                Some(pause) => tokio::time::sleep(pause).await,
                None => return Err(format!("{}: {why}", url.origin().ascii_serialization())),
            }
        }
    }
}

fn append(path: &Path, event: &Value) -> io::Result<()> {
    if let Some(folder) = path.parent() {
        fs::create_dir_all(folder)?;
    }
    // One write, so that the lines of several processes do not interleave.
    OpenOptions::new().create(true).append(true).open(path)?.write_all(format!("{event}\n").as_bytes())
}
