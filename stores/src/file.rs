//! References to data files, which carry what is needed to notice damage.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// A data file as a manifest lists it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileRef {
    /// The file's name within its run or model.
    pub name: String,
    /// Its length in bytes.
    pub size: u64,
    /// The 128-bit XXH3 of its bytes, in hexadecimal.
    pub checksum: String,
}

impl FileRef {
    pub(crate) async fn describe(name: String, bytes: &Bytes) -> Result<Self> {
        Ok(Self { name, size: bytes.len() as u64, checksum: checksum_off_thread(bytes).await? })
    }

    /// Passes on what a read gave, if it is this file.
    pub(crate) async fn verify(&self, read: Result<Bytes>) -> Result<Bytes> {
        let why = match read {
            Err(Error::NotFound(_)) => "it is missing".to_owned(),
            Err(other) => return Err(other),
            Ok(bytes) if bytes.len() as u64 != self.size => format!("it has {} bytes, not {}", bytes.len(), self.size),
            Ok(bytes) if checksum_off_thread(&bytes).await? == self.checksum => return Ok(bytes),
            Ok(_) => "its checksum does not match".to_owned(),
        };
        Err(Error::damaged(&self.name, why))
    }
}

pub(crate) fn checksum(bytes: &[u8]) -> String {
    format!("{:032x}", xxhash_rust::xxh3::xxh3_128(bytes))
}

async fn checksum_off_thread(bytes: &Bytes) -> Result<String> {
    let bytes = bytes.clone();
    tokio::task::spawn_blocking(move || checksum(&bytes)).await.map_err(|error| Error::Backend(error.into()))
}
