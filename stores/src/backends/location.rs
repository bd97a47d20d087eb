//! Turns the text that names a store into an [`ObjectStore`].

use std::fmt;
use std::path::{Component, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use object_store::ObjectStore;
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use url::Url;

use super::webhdfs::{self, WebHdfs};
use super::{DurableFileSystem, redact, s3, setting};
use crate::{Error, Result};

const KINDS: &str = "use a path, or a file://, memory://, s3://, webhdfs:// or swebhdfs:// URL";

/// A folder on local disk, in memory, on S3 or on HDFS. It prints without its secrets.
#[derive(Clone)]
pub struct Location {
    kind: Kind,
    /// The folder, from the root of its file system or bucket.
    prefix: Path,
}

#[derive(Clone)]
enum Kind {
    Local(PathBuf),
    Memory(Url, Arc<InMemory>),
    S3(Url),
    Hdfs(Url),
}

impl Location {
    /// Reads a path, or a `file`, `memory`, `s3`, `s3a`, `webhdfs` or `swebhdfs` URL.
    ///
    /// A path is taken as written, from the working folder if it is relative. A URL's path is
    /// percent-decoded. Each `memory://` location is a new, empty store, which its clones share.
    pub fn parse(text: &str) -> Result<Self> {
        Self::recognise(text).map_err(|why| unusable(text, why))
    }

    fn recognise(text: &str) -> Result<Self, String> {
        if text.contains(|c: char| c.is_ascii_control()) {
            return Err("it holds a control character".into());
        }
        if !is_url(text) {
            return Self::local(text.as_ref());
        }
        let url = Url::parse(text).map_err(|error| error.to_string())?;
        if url.fragment().is_some() {
            return Err("write a `#` in a URL as %23".into());
        }
        let kind = match url.scheme() {
            "file" if url.query().is_some() => return Err("write a `?` in a URL as %3F".into()),
            "file" => {
                let path = url.to_file_path();
                return Self::local(&path.map_err(|()| "write a file URL as file:///path")?);
            }
            "memory" => Kind::Memory(url.clone(), Arc::default()),
            "s3" | "s3a" => {
                s3::bucket(&url)?;
                Kind::S3(url.clone())
            }
            "webhdfs" | "swebhdfs" => {
                webhdfs::Config::new(&url, setting)?;
                Kind::Hdfs(url.clone())
            }
            other => return Err(unknown_scheme(other)),
        };
        let prefix = Path::from_url_path(url.path()).map_err(|error| error.to_string())?;
        Ok(Self { kind, prefix })
    }

    fn local(path: &std::path::Path) -> Result<Self, String> {
        if path.as_os_str().is_empty() {
            return Err("it is empty".into());
        }
        let absolute = std::path::absolute(path).map_err(|error| error.to_string())?;
        let mut folder = PathBuf::new();
        for component in absolute.components() {
            if component == Component::ParentDir {
                // After a link, `..` is the parent of the link's target.
                folder = folder.canonicalize().unwrap_or(folder);
                folder.pop();
            } else {
                folder.push(component);
            }
        }
        Ok(Self {
            prefix: Path::from_absolute_path(&folder).map_err(|error| error.to_string())?,
            kind: Kind::Local(folder),
        })
    }

    /// The store whose root is this folder. Nothing is created until the first write.
    pub fn open(&self) -> Result<Arc<dyn ObjectStore>> {
        let whole: Arc<dyn ObjectStore> = match &self.kind {
            Kind::Local(folder) => {
                let existing = folder.ancestors().find(|path| path.exists());
                if let Some(file) = existing.filter(|path| !path.is_dir()) {
                    let why = format!("{} is a file, not a folder", file.display());
                    return Err(unusable(&self.to_string(), why));
                }
                Arc::new(DurableFileSystem::new().pruning_below(folder))
            }
            Kind::Memory(_, store) => store.clone(),
            Kind::S3(url) => connect(url)?,
            Kind::Hdfs(url) => Arc::new(hdfs(url, Some(self.prefix.clone()))?),
        };
        Ok(Arc::new(PrefixStore::new(whole, self.prefix.clone())))
    }

    /// The absolute path of the folder, if it is on local disk.
    pub fn local_path(&self) -> Option<&std::path::Path> {
        match &self.kind {
            Kind::Local(folder) => Some(folder),
            _ => None,
        }
    }

    /// Text by which another process, with credentials of its own, can open it. `None` for one in memory.
    pub fn without_credentials(&self) -> Option<String> {
        match &self.kind {
            Kind::Local(folder) => folder.to_str().map(str::to_owned),
            Kind::Memory(..) => None,
            Kind::S3(url) | Kind::Hdfs(url) => {
                let is_plain = |pair: &&str| !redact(&format!("s3://bucket?{pair}")).ends_with("***");
                let query = url.query().unwrap_or_default().split('&').filter(is_plain).collect::<Vec<_>>().join("&");
                let mut url = url.clone();
                url.set_query(Some(query.as_str()).filter(|query| !query.is_empty()));
                url.set_password(None).ok().map(|()| url.into())
            }
        }
    }

    /// Removes the hidden, half-written files that killed processes left under `folder`, and counts them.
    pub(crate) async fn remove_stale_staging(&self, folder: &str, older_than: Duration) -> Result<u64> {
        match &self.kind {
            Kind::Local(root) => {
                let folder = root.join(folder);
                let sweep = move || DurableFileSystem::remove_stale_staging(&folder, older_than);
                let swept = tokio::task::spawn_blocking(sweep).await.map_err(|error| Error::Backend(error.into()))?;
                swept.map_err(|error| Error::Backend(error.into()))
            }
            Kind::Hdfs(url) => {
                let folder = self.prefix.clone().join(folder);
                Ok(hdfs(url, Some(self.prefix.clone()))?.remove_stale_staging(folder, older_than).await?)
            }
            Kind::Memory(..) | Kind::S3(_) => Ok(0),
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.kind {
            Kind::Local(folder) => folder.display().fmt(f),
            Kind::Memory(url, _) | Kind::S3(url) | Kind::Hdfs(url) => redact(url.as_str()).fmt(f),
        }
    }
}

impl fmt::Debug for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Location({self})")
    }
}

/// The whole bucket or file system that `url` is on. The URL's path is ignored.
///
/// This sends no request. Each call with a `memory://` URL makes a new, empty store.
pub fn connect(url: &Url) -> Result<Arc<dyn ObjectStore>> {
    match url.scheme() {
        "file" => Ok(Arc::new(DurableFileSystem::new())),
        "memory" => Ok(Arc::new(InMemory::new())),
        "s3" | "s3a" => s3::connect(s3::bucket(url).map_err(|why| unusable(url.as_str(), why))?),
        "webhdfs" | "swebhdfs" => Ok(Arc::new(hdfs(url, None)?)),
        other => Err(unusable(url.as_str(), unknown_scheme(other))),
    }
}

fn hdfs(url: &Url, prune_below: Option<Path>) -> Result<WebHdfs> {
    WebHdfs::new(webhdfs::Config::new(url, setting).map_err(|why| unusable(url.as_str(), why))?, prune_below)
}

/// A mistyped `s3:/bucket` counts, so that it is refused and does not become a local folder.
fn is_url(text: &str) -> bool {
    let in_scheme = |c: char| c.is_ascii_alphanumeric() || "+-.".contains(c);
    text.trim_start().split_once(":/").is_some_and(|(scheme, _)| {
        // One letter is a Windows drive.
        scheme.len() > 1
            && scheme.starts_with(|c: char| c.is_ascii_alphabetic())
            && scheme.split(':').all(|part| part.chars().all(in_scheme))
    })
}

fn unknown_scheme(scheme: &str) -> String {
    match scheme {
        "hdfs" => "HDFS is reached over WebHDFS; write webhdfs://namenode:9870/path".into(),
        _ => format!("{scheme}:// is not supported; {KINDS}"),
    }
}

fn unusable(text: &str, why: impl fmt::Display) -> Error {
    let text = redact(&format!("'{}'", text.replace('\'', "''")));
    Error::Invalid(format!("cannot use the location {text}: {why}"))
}
