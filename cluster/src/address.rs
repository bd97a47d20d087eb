//! Where a scheduler is.

use std::fmt;
use std::str::FromStr;

use datafusion::common::{DataFusionError, Result, config_datafusion_err};
use url::Url;

/// The scheduler's port, unless another is given.
const DEFAULT_PORT: u16 = 50050;

#[derive(Clone, Debug)]
pub(crate) struct Address {
    /// In brackets if it is an IPv6 address.
    pub(crate) host: String,
    pub(crate) port: u16,
}

impl FromStr for Address {
    type Err = DataFusionError;

    fn from_str(text: &str) -> Result<Self> {
        let full = if text.contains("://") { text.to_owned() } else { format!("df://{text}") };
        let is_bare = |url: &Url| {
            let has_login = !url.username().is_empty() || url.password().is_some();
            url.scheme() == "df" && !has_login && matches!(url.path(), "" | "/") && url.query().is_none()
        };
        let address = Url::parse(&full)
            .ok()
            .filter(is_bare)
            .and_then(|url| Some(Self { host: url.host_str()?.to_owned(), port: url.port().unwrap_or(DEFAULT_PORT) }));
        // The text is not quoted, since what is wrong with it may be that it holds a password.
        address
            .ok_or_else(|| config_datafusion_err!("write a scheduler's address as df://HOST:PORT, with nothing more"))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}
