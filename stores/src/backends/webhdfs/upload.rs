//! Writing a file in parts.

use std::sync::Arc;

use async_trait::async_trait;
use futures::future::{BoxFuture, Shared};
use futures::stream::{self};
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt};
use object_store::path::Path;
use object_store::{MultipartUpload, PutPayload, PutResult, Result, UploadPart};
use tokio::sync::{mpsc, oneshot};

use super::client::{Client, NameNode};
use super::failure::{Failure, Kind, Outcome};
use super::write::{contents, discard, publish, reserve, write};
use crate::backends::staging;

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
