//! Reading a range of one version of a file, and carrying on after a broken connection.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{Attributes, GetOptions, GetResult, GetResultPayload, Result};
use reqwest::Response;

use super::client::{Client, NameNode, Status, in_time};
use super::failure::{Failure, Kind, Outcome};

/// A read up to this long is finished before it is returned, so it can start over if the file is replaced.
const LONGEST_BUFFERED_READ: u64 = 1 << 20;
const RESTARTS: u32 = 20;

pub(super) async fn get(client: &Arc<Client>, path: &Path, options: GetOptions) -> Result<GetResult> {
    let mut restarts = 0;
    loop {
        let status = client.retry(|node| async move { node.file(path).await }).await.map_err(|f| f.at(path))?;
        let meta = status.meta(path.clone());
        options.check_preconditions(&meta)?;
        let range = match &options.range {
            Some(range) => {
                range.as_range(meta.size).map_err(|e| Failure::new(Kind::Refused, e.to_string()).at(path))?
            }
            None => 0..meta.size,
        };

        let mut body = read(client, path, status, if options.head { 0..0 } else { range.clone() });
        if range.end - range.start <= LONGEST_BUFFERED_READ {
            body = match body.try_collect::<Vec<_>>().await {
                Ok(chunks) => stream::iter(chunks).map(Ok).boxed(),
                Err(failure) if failure.kind == Kind::Changed && restarts < RESTARTS => {
                    restarts += 1;
                    continue;
                }
                Err(failure) => return Err(failure.at(path)),
            };
        }
        let path = path.clone();
        let payload = GetResultPayload::Stream(body.map_err(move |failure| failure.at(&path)).boxed());
        return Ok(GetResult { payload, meta, range, attributes: Attributes::new() });
    }
}

/// The bytes in `range` of the version that `status` describes.
pub(super) fn read(
    client: &Arc<Client>,
    path: &Path,
    status: Status,
    range: Range<u64>,
) -> BoxStream<'static, Outcome<Bytes>> {
    let reader = Reader { client: client.clone(), path: path.clone(), status, left: range, response: None };
    stream::try_unfold(reader, |mut reader| async move {
        if reader.left.is_empty() { Ok(None) } else { Ok(Some((reader.next().await?, reader))) }
    })
    .boxed()
}

struct Reader {
    client: Arc<Client>,
    path: Path,
    status: Status,
    left: Range<u64>,
    response: Option<Response>,
}

impl Reader {
    async fn next(&mut self) -> Outcome<Bytes> {
        let mut attempts = self.client.attempts();
        let mut resuming = false;
        loop {
            match self.try_next(&attempts.node, resuming).await {
                Ok(chunk) => return Ok(chunk),
                Err(failure) => attempts.recover(failure).await?,
            }
            resuming = true;
        }
    }

    async fn try_next(&mut self, node: &NameNode, resuming: bool) -> Outcome<Bytes> {
        if resuming {
            self.check_unchanged(node).await?;
        }
        let wanted = self.left.end - self.left.start;
        let mut response = match self.response.take() {
            Some(response) => response,
            None => {
                let (offset, length) = (self.left.start.to_string(), wanted.to_string());
                node.open(&self.path, &[("offset", &offset), ("length", &length)]).await?
            }
        };
        let chunk = in_time(response.chunk()).await?.filter(|chunk| chunk.len() as u64 <= wanted);
        let chunk = chunk.ok_or_else(|| Failure::new(Kind::Passing, "the server sent the wrong number of bytes"))?;
        // OPEN goes by name and cannot ask for a version. So the last bytes are held back until the
        // name is seen to be still this file's.
        if chunk.len() as u64 == wanted {
            self.check_unchanged(node).await?;
        }
        self.left.start += chunk.len() as u64;
        self.response = Some(response);
        Ok(chunk)
    }

    async fn check_unchanged(&mut self, node: &NameNode) -> Outcome<()> {
        if node.file(&self.path).await? == self.status {
            return Ok(());
        }
        Err(Failure::new(Kind::Changed, "the file changed while it was read"))
    }
}
