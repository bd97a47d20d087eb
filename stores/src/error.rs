//! The one error type of this crate.

use std::io::ErrorKind;

/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in kinds that tell the caller what to do.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The named thing is not there.
    #[error("{0} does not exist")]
    NotFound(String),
    /// The named thing is there already.
    #[error("{0} already exists")]
    AlreadyExists(String),
    /// Stored bytes are not the ones that were written.
    #[error("{what} is damaged: {why}")]
    Damaged {
        /// The file or document.
        what: String,
        /// How it differs.
        why: String,
    },
    /// Another process has taken the run over, or has finished or removed it.
    #[error("another process has taken over run {0}")]
    Fenced(String),
    /// The request cannot succeed as it stands.
    #[error("{0}")]
    Invalid(String),
    /// The back end failed. Trying again may help.
    #[error("the store failed: {0}")]
    Backend(#[source] Box<dyn std::error::Error + Send + Sync>),
}

impl Error {
    pub(crate) fn damaged(what: impl ToString, why: impl ToString) -> Self {
        Self::Damaged { what: what.to_string(), why: why.to_string() }
    }
}

impl From<object_store::Error> for Error {
    fn from(error: object_store::Error) -> Self {
        use object_store::Error::*;
        match error {
            NotFound { path, .. } => Self::NotFound(path),
            AlreadyExists { path, .. } => Self::AlreadyExists(path),
            Generic { .. } | JoinError { .. } if !is_refusal(&error) => Self::Backend(error.into()),
            _ => Self::Invalid(format!("the store refused: {error}")),
        }
    }
}

/// Stores report most failures as `Generic`, also those that waiting cannot mend.
fn is_refusal(error: &(dyn std::error::Error + 'static)) -> bool {
    use ErrorKind::{InvalidFilename, InvalidInput, NotADirectory, PermissionDenied, ReadOnlyFilesystem};
    std::iter::successors(Some(error), |error| error.source())
        .filter_map(|cause| cause.downcast_ref::<std::io::Error>())
        .any(|io| {
            matches!(io.kind(), PermissionDenied | ReadOnlyFilesystem | NotADirectory | InvalidFilename | InvalidInput)
        })
}

/// Turns "not there" into `None`.
pub(crate) fn optional<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error::NotFound(_)) => Ok(None),
        other => other.map(Some),
    }
}
