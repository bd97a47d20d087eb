//! JSON documents that state their format version and checksum themselves.
//!
//! A document starts `{"checksum":"<32 hex digits>",` and the checksum covers every byte after that.

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::file::checksum;
use crate::{Error, Result};

const FORMAT_VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    format_version: u32,
    body: T,
}

fn header(rest: &[u8]) -> String {
    format!(r#"{{"checksum":"{}","#, checksum(rest))
}

pub(crate) fn encode(body: &impl Serialize) -> Result<Bytes> {
    let json = serde_json::to_vec_pretty(&Envelope { format_version: FORMAT_VERSION, body })
        .map_err(|error| Error::Invalid(format!("cannot write a document: {error}")))?;
    let rest = &json[1..];
    Ok([header(rest).as_bytes(), rest].concat().into())
}

pub(crate) fn decode<T: DeserializeOwned>(name: &str, bytes: &[u8]) -> Result<T> {
    match bytes.split_at_checked(header(&[]).len()) {
        Some((head, rest)) if head == header(rest).as_bytes() => {}
        _ => return Err(Error::damaged(name, "its checksum does not match")),
    }
    let unreadable = |error| Error::damaged(name, error);
    let version = serde_json::from_slice::<Envelope<serde::de::IgnoredAny>>(bytes).map_err(unreadable)?.format_version;
    if version > FORMAT_VERSION {
        return Err(Error::Invalid(format!(
            "{name} has format version {version}, and this release reads up to {FORMAT_VERSION}: upgrade Cairnflow"
        )));
    }
    Ok(serde_json::from_slice::<Envelope<T>>(bytes).map_err(unreadable)?.body)
}

/// Settles a create-if-absent that was repeated: finding our own bytes means that only the reply was lost.
pub(crate) async fn confirm_created(
    created: Result<()>,
    ours: &Bytes,
    read: impl Future<Output = Result<Bytes>>,
) -> Result<()> {
    match created {
        Err(Error::AlreadyExists(_)) if crate::error::optional(read.await)?.as_ref() == Some(ours) => Ok(()),
        other => other,
    }
}
