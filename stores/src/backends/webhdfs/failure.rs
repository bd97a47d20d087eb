//! What a failed call means. Hadoop answers 403 for most things, so the exception's name decides.

use std::io;

use object_store::Error;
use reqwest::StatusCode;
use serde::Deserialize;

use crate::backends::{redact, with_causes};

const USE_A_TOKEN: &str = "Get a delegation token after `kinit`, with `curl --negotiate -u : \
    'http://NAMENODE:9870/webhdfs/v1/?op=GETDELEGATIONTOKEN'`, and put its urlString in WEBHDFS_DELEGATION_TOKEN";

pub(super) type Outcome<T> = Result<T, Failure>;

#[derive(Clone, Debug)]
pub(super) struct Failure {
    pub(super) kind: Kind,
    message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// Worth another try, on the next NameNode.
    Passing,
    NotFound,
    AlreadyExists,
    Denied,
    Unauthenticated,
    /// The request can never succeed as it stands.
    Refused,
    /// The file was replaced while it was read.
    Changed,
    /// Not worth repeating at once, though the caller may start over.
    Other,
}

#[derive(Deserialize)]
struct Reply {
    #[serde(rename = "RemoteException")]
    remote: RemoteException,
}

#[derive(Deserialize)]
struct RemoteException {
    exception: String,
    message: Option<String>,
}

impl Failure {
    pub(super) fn new(kind: Kind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    pub(super) fn timeout() -> Self {
        Self::new(Kind::Passing, "the server did not answer in time")
    }

    /// Reads an error reply. `token` is masked, since servers quote the parameters that they reject.
    pub(super) fn from_reply(status: StatusCode, body: &[u8], token: Option<&str>) -> Self {
        let remote = serde_json::from_slice::<Reply>(body).ok().map(|reply| reply.remote);
        let Some(RemoteException { exception, message }) = remote else {
            return Self::from_status(status);
        };
        let mut message = message.unwrap_or_default();
        if let Some(token) = token {
            message = message.replace(token, "***");
        }
        // The lines after the first are a Java stack trace.
        let message = redact(message.lines().next().unwrap_or_default());
        let kind = match exception.as_str() {
            // A standby cannot check a token, and says so inside a security exception.
            "SecurityException" | "InvalidToken" if message.contains("StandbyException") => Kind::Passing,
            "SecurityException" | "InvalidToken" | "AuthenticationException" => Kind::Unauthenticated,
            // A path through a file.
            "AccessControlException" if message.ends_with("(is not a directory)") => Kind::NotFound,
            "AccessControlException" | "AuthorizationException" => Kind::Denied,
            "FileNotFoundException" => Kind::NotFound,
            "FileAlreadyExistsException" => Kind::AlreadyExists,
            "ParentNotDirectoryException"
            | "PathIsNotEmptyDirectoryException"
            | "PathComponentTooLongException"
            | "InvalidPathException"
            | "UnsupportedOperationException" => Kind::Refused,
            _ if status == StatusCode::BAD_REQUEST || message.ends_with("must both be directories") => Kind::Refused,
            name if name.ends_with("ExceededException") => Kind::Other,
            // A standby, safe mode, and the many ways in which a DataNode can be out of reach.
            _ => Kind::Passing,
        };
        match kind {
            Kind::Unauthenticated => Self::new(kind, format!("{exception}: {message}. {USE_A_TOKEN}")),
            _ => Self::new(kind, format!("{exception}: {message}")),
        }
    }

    /// A reply from something in front of WebHDFS. Its body may quote the URL, so it is left out.
    fn from_status(status: StatusCode) -> Self {
        match status.as_u16() {
            401 => Self::new(
                Kind::Unauthenticated,
                format!("the cluster demands Kerberos, or does not accept the token. {USE_A_TOKEN}"),
            ),
            403 => Self::new(Kind::Denied, format!("the server answered {status}. With Kerberos: {USE_A_TOKEN}")),
            408 | 429 | 500.. => Self::new(Kind::Passing, format!("the server answered {status}")),
            _ => Self::not_webhdfs(status),
        }
    }

    pub(super) fn not_webhdfs(status: StatusCode) -> Self {
        let hint = "Is this the NameNode's HTTP port (usually 9870, or 9871 for swebhdfs)?";
        Self::new(Kind::Refused, format!("the server's answer ({status}) is not WebHDFS. {hint}"))
    }

    /// The error for a caller who asked about `path`.
    pub(super) fn at(self, path: impl ToString) -> Error {
        let (path, Self { kind, message }) = (path.to_string(), self);
        let generic = |kind| {
            let source = io::Error::new(kind, format!("/{path}: {message}")).into();
            Error::Generic { store: "WebHDFS", source }
        };
        match kind {
            Kind::NotFound => Error::NotFound { path, source: message.into() },
            Kind::AlreadyExists => Error::AlreadyExists { path, source: message.into() },
            Kind::Denied => Error::PermissionDenied { path, source: message.into() },
            Kind::Unauthenticated => Error::Unauthenticated { path, source: message.into() },
            Kind::Refused => generic(io::ErrorKind::InvalidInput),
            Kind::Passing | Kind::Changed | Kind::Other => generic(io::ErrorKind::Other),
        }
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

impl From<reqwest::Error> for Failure {
    fn from(error: reqwest::Error) -> Self {
        // The URL holds the token, so only its origin is told.
        let server = error.url().map_or("the server".into(), |url| url.origin().ascii_serialization());
        let causes = with_causes(&error.without_url());
        let kind = if causes.contains("invalid peer certificate") { Kind::Refused } else { Kind::Passing };
        Self::new(kind, format!("no answer from {server}: {causes}"))
    }
}
