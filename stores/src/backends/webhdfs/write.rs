//! Writing. HDFS shows a file while it is written, so it gets a hidden name first and is renamed whole.

use std::sync::Arc;

use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, SinkExt, StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{PutPayload, PutResult};
use reqwest::header::CONTENT_TYPE;
use reqwest::{Body, Method, StatusCode};

use super::client::{Boolean, Client, NameNode, Status, in_time, parse};
use super::failure::{Failure, Kind, Outcome};
use crate::backends::staging;

/// A body up to this long leaves in one piece, and a longer one must not stall between pieces.
const PIECE: usize = 64 << 10;

pub(super) type Contents = BoxStream<'static, Outcome<Bytes>>;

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
pub(super) async fn reserve(node: &NameNode, staged: &Path) -> Outcome<()> {
    write(node, staged, stream::empty().boxed()).await.map(drop)
}

pub(super) async fn write(node: &NameNode, staged: &Path, mut contents: Contents) -> Outcome<Status> {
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

pub(super) async fn publish(
    client: &Arc<Client>,
    staged: Path,
    status: Status,
    to: &Path,
    replace: bool,
) -> Outcome<PutResult> {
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

pub(super) async fn discard(client: Arc<Client>, staged: Path) {
    if let Err(failure) = client.active().delete(&staged).await {
        tracing::debug!(%failure, %staged, "a hidden file stays until the next VACUUM");
    }
}

pub(super) fn contents(payload: PutPayload) -> Contents {
    stream::iter(payload).map(Ok).boxed()
}
