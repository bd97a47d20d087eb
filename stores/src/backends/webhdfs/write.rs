//! Writing. HDFS shows a file while it is written, so it gets a hidden name first and is renamed whole.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::future::{BoxFuture, Shared};
use futures::stream::{self, BoxStream};
use futures::{FutureExt, SinkExt, StreamExt, TryFutureExt, TryStreamExt};
use object_store::path::Path;
use object_store::{MultipartUpload, PutPayload, PutResult, Result, UploadPart};
use reqwest::header::CONTENT_TYPE;
use reqwest::{Body, Method, StatusCode};
use tokio::sync::{mpsc, oneshot};

use super::client::{Boolean, Client, NameNode, Status, in_time, parse};
use super::failure::{Failure, Kind, Outcome};
use crate::backends::staging;

/// A body up to this long leaves in one piece, and a longer one must not stall between pieces.
const PIECE: usize = 64 << 10;

type Contents = BoxStream<'static, Outcome<Bytes>>;

/// Writes the `length` bytes that each call of `contents` gives.
pub(super) async fn put(
    client: &Arc<Client>,
    target: &Path,
    replace: bool,
    length: u64,
    contents: impl Fn() -> Contents + Sync,
) -> Outcome<PutResult> {
    let contents = &contents;
    let stage = |node: NameNode| async move {
        // A new name for each attempt, since a DataNode may still be acting on the last.
        let staged = staging::beside(target);
        let written = async {
            if length > PIECE as u64 {
                reserve(&node, &staged).await?;
            }
            write(&node, &staged, contents()).await
        };
        match written.await {
            Ok(status) => Ok((staged, status)),
            Err(failure) => {
                tokio::spawn(discard(client.clone(), staged));
                Err(failure)
            }
        }
    };
    let (staged, status) = client.retry(stage).await?;
    publish(client, staged, status, target, replace).await
}

/// Creates an empty file. A DataNode that refuses a long body hangs up on it, and its reason is lost.
async fn reserve(node: &NameNode, staged: &Path) -> Outcome<()> {
    write(node, staged, stream::empty().boxed()).await.map(drop)
}

async fn write(node: &NameNode, staged: &Path, mut contents: Contents) -> Outcome<Status> {
    // Without SYNC_BLOCK, a closed file may be in the DataNodes' page caches only.
    let request = node.create(staged, &[("overwrite", "true"), ("createflag", "CREATE,SYNC_BLOCK")]).await?;
    let (mut pieces, body) = futures::channel::mpsc::channel::<Bytes>(1);
    let body = Body::wrap_stream(body.map(Ok::<_, std::convert::Infallible>));
    let reply = node.send(request.header(CONTENT_TYPE, "application/octet-stream").body(body));

    let mut length = 0;
    let feed = async {
        while let Some(mut bytes) = contents.try_next().await? {
            length += bytes.len() as u64;
            while !bytes.is_empty() {
                let piece = bytes.split_to(bytes.len().min(PIECE));
                // A closed channel means that the request has ended, and `reply` will say how.
                in_time(pieces.send(piece).map(|_| Ok::<_, Failure>(()))).await?;
            }
        }
        pieces.close_channel();
        Ok::<_, Failure>(())
    };
    let mut reply = std::pin::pin!(reply);
    let response = tokio::select! {
        biased;
        fed = feed => match fed {
            Ok(()) => in_time(reply).await?,
            Err(failure) => return Err(failure),
        },
        early = &mut reply => return Err(early.err().unwrap_or_else(incomplete)),
    };
    if response.status() != StatusCode::CREATED {
        return Err(Failure::not_webhdfs(response.status()));
    }
    match node.file(staged).await {
        Ok(status) if status.length == length => Ok(status),
        Err(failure) if failure.kind != Kind::NotFound => Err(failure),
        _ => Err(incomplete()),
    }
}

fn incomplete() -> Failure {
    Failure::new(Kind::Passing, "the DataNode did not keep the whole file")
}

async fn publish(client: &Arc<Client>, staged: Path, status: Status, to: &Path, replace: bool) -> Outcome<PutResult> {
    match rename(client, &staged, &status, to, replace).await {
        Ok(()) => Ok(PutResult { e_tag: Some(status.e_tag()), version: None }),
        Err(failure) => {
            discard(client.clone(), staged).await;
            Err(failure)
        }
    }
}

/// Atomically moves the file that `status` describes into an existing folder.
pub(super) async fn rename(
    client: &Arc<Client>,
    from: &Path,
    status: &Status,
    to: &Path,
    replace: bool,
) -> Outcome<()> {
    // With an option, even NONE, RENAME says why it fails and never moves a file into a folder.
    let query = &[("destination", &*format!("/{to}")), ("renameoptions", if replace { "OVERWRITE" } else { "NONE" })];
    let attempt = |node: NameNode| async move {
        let source_is_gone = match node.call(Method::PUT, from, "RENAME", query).await {
            Ok(reply) if reply.is_empty() || parse::<Boolean>(&reply)?.boolean => return Ok(()),
            // A gateway that ignores the option gives no reason.
            Ok(_) => false,
            Err(failure) if failure.kind == Kind::NotFound => true,
            Err(failure) => return Err(failure),
        };
        match node.file(to).await {
            // An earlier attempt did it, and its reply was lost.
            Ok(found) if found == *status => Ok(()),
            Ok(_) if !replace => Err(Failure::new(Kind::AlreadyExists, "another file has the name")),
            Ok(_) if !source_is_gone => Err(Failure::new(Kind::Refused, "the server cannot replace a file atomically")),
            Err(failure) if failure.kind != Kind::NotFound => Err(failure),
            _ => Err(Failure::new(Kind::Other, "the file could not be renamed, or was removed meanwhile")),
        }
    };
    client.retry(attempt).await
}

async fn discard(client: Arc<Client>, staged: Path) {
    if let Err(failure) = client.active().delete(&staged).await {
        tracing::debug!(%failure, %staged, "a hidden file stays until the next VACUUM");
    }
}

/// Streams its parts to a DataNode as one request, so it holds only those that have yet to leave.
/// For the same reason it cannot start over if that request fails.
pub(super) struct Upload {
    target: Path,
    /// Dropping this before [`Message::Complete`] abandons the file.
    messages: Option<mpsc::UnboundedSender<Message>>,
    outcome: Shared<BoxFuture<'static, Outcome<PutResult>>>,
}

enum Message {
    /// The sender is told when the part's turn has come.
    Part(PutPayload, oneshot::Sender<()>),
    Complete,
}

impl Upload {
    pub(super) async fn start(client: &Arc<Client>, target: &Path) -> Outcome<Self> {
        let find_node = |node: NameNode| async move {
            let staged = staging::beside(target);
            reserve(&node, &staged).await.map(|()| (node, staged))
        };
        let (node, staged) = client.retry(find_node).await?;

        let (messages, inbox) = mpsc::unbounded_channel();
        let parts = stream::try_unfold(inbox, |mut inbox| async move {
            match inbox.recv().await.ok_or_else(ended)? {
                Message::Complete => Ok::<_, Failure>(None),
                Message::Part(payload, taken) => {
                    let _ = taken.send(());
                    Ok(Some((contents(payload), inbox)))
                }
            }
        });
        let (client, to) = (client.clone(), target.clone());
        let task = tokio::spawn(async move {
            match write(&node, &staged, parts.try_flatten().boxed()).await {
                Ok(status) => publish(&client, staged, status, &to, true).await,
                Err(failure) => {
                    discard(client, staged).await;
                    Err(failure)
                }
            }
        });
        let outcome = task.unwrap_or_else(|error| Err(Failure::new(Kind::Other, error.to_string())));
        Ok(Self { target: target.clone(), messages: Some(messages), outcome: outcome.boxed().shared() })
    }
}

pub(super) fn contents(payload: PutPayload) -> Contents {
    stream::iter(payload).map(Ok).boxed()
}

fn ended() -> Failure {
    Failure::new(Kind::Refused, "the upload was already completed or aborted")
}

impl std::fmt::Debug for Upload {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Upload").field("target", &self.target).finish_non_exhaustive()
    }
}

// A message that cannot be sent finds the task ended, and `outcome` says why.
#[async_trait]
impl MultipartUpload for Upload {
    fn put_part(&mut self, data: PutPayload) -> UploadPart {
        let (taken, turn) = oneshot::channel();
        if let Some(messages) = &self.messages {
            let _ = messages.send(Message::Part(data, taken));
        }
        let (outcome, target) = (self.outcome.clone(), self.target.clone());
        turn.or_else(|_| async move { Err(outcome.await.err().unwrap_or_else(ended).at(target)) }).boxed()
    }

    async fn complete(&mut self) -> Result<PutResult> {
        let _ = self.messages.take().ok_or_else(|| ended().at(&self.target))?.send(Message::Complete);
        self.outcome.clone().await.map_err(|failure| failure.at(&self.target))
    }

    async fn abort(&mut self) -> Result<()> {
        self.messages.take().ok_or_else(|| ended().at(&self.target))?;
        let _ = self.outcome.clone().await;
        Ok(())
    }
}
