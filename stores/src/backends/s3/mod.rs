//! S3, and the stores that speak its protocol.

mod settings;

use std::io;
use std::sync::Arc;

use async_trait::async_trait;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use object_store::aws::AmazonS3;
use object_store::path::Path;
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore, ObjectStoreExt,
    PutMode, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};
use tokio::sync::OnceCell;
use url::Url;

use super::staging;

/// The codes of errors that waiting does not mend.
const REFUSALS: [&str; 8] = [
    "AccessDenied",
    "AuthorizationHeaderMalformed",
    "ExpiredToken",
    "InvalidAccessKeyId",
    "InvalidBucketName",
    "InvalidToken",
    "RequestTimeTooSkewed",
    "SignatureDoesNotMatch",
];

/// The bucket that `url` names, or why it names none.
pub(super) fn bucket(url: &Url) -> Result<&str, &'static str> {
    if !url.username().is_empty() || url.password().is_some() || url.query().is_some() {
        return Err("an S3 URL holds a bucket and a path only. Give keys in AWS_ACCESS_KEY_ID \
                    and AWS_SECRET_ACCESS_KEY, and write a `?` in the path as %3F");
    }
    if url.port().is_some() {
        return Err("an S3 URL names a bucket. Give the server in AWS_ENDPOINT_URL");
    }
    let allowed = |c: char| c.is_ascii_alphanumeric() || ".-_".contains(c);
    url.host_str()
        .filter(|name| name.starts_with(char::is_alphanumeric) && name.chars().all(allowed))
        .ok_or("it names no valid bucket, as s3://bucket/path does")
}

/// Connects to a bucket with the `AWS_*` settings of the environment.
pub(super) fn connect(bucket: &str) -> crate::Result<Arc<dyn ObjectStore>> {
    Ok(Arc::new(Bucket { inner: settings::client(bucket)?, name: bucket.into(), verified: OnceCell::new() }))
}

/// The client reports a missing bucket as a missing file, and a refused listing as it does an outage.
fn clarify(bucket: &str, error: Error) -> Error {
    let text = error.to_string();
    let code = text.split_once("<Code>").and_then(|(_, rest)| rest.split_once('<')).map(|(code, _)| code);
    let why = match code {
        Some("NoSuchBucket") => format!("the bucket s3://{bucket} does not exist"),
        Some(code) if REFUSALS.contains(&code) && matches!(error, Error::Generic { .. }) => text,
        _ if text.contains("redirect without LOCATION") => {
            format!("s3://{bucket} is in another region: set AWS_REGION")
        }
        _ => return error,
    };
    Error::Generic { store: "S3", source: io::Error::new(io::ErrorKind::InvalidInput, why).into() }
}

/// A bucket whose create-if-absent is tried out before it is relied on.
///
/// Some S3-compatible servers ignore `If-None-Match`. There, two writers would both believe that
/// they had won.
struct Bucket {
    inner: AmazonS3,
    name: Arc<str>,
    verified: OnceCell<()>,
}

impl Bucket {
    fn clarify(&self) -> impl Fn(Error) -> Error + use<> {
        let name = self.name.clone();
        move |error| clarify(&name, error)
    }

    /// Writes beside `path`, since a policy may grant access to that prefix only.
    async fn verify_create(&self, path: &Path) -> Result<()> {
        let probe = staging::beside(path);
        self.inner.put(&probe, PutPayload::new()).await?;
        let create = PutMode::Create.into();
        let again = self.inner.put_opts(&probe, PutPayload::new(), create).await;
        if let Err(error) = self.inner.delete(&probe).await {
            tracing::debug!(%error, "could not remove an empty probe file");
        }
        match again {
            Err(Error::AlreadyExists { .. }) => Ok(()),
            Err(error) => Err(error),
            Ok(_) => Err(Error::NotSupported {
                source: format!(
                    "the server of {self} ignores conditional writes (If-None-Match), so it cannot \
                     keep two writers apart. Upgrade it, or use another store"
                )
                .into(),
            }),
        }
    }
}

impl std::fmt::Display for Bucket {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "s3://{}", self.name)
    }
}

impl std::fmt::Debug for Bucket {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}

#[async_trait]
impl ObjectStore for Bucket {
    async fn put_opts(&self, path: &Path, data: PutPayload, opts: PutOptions) -> Result<PutResult> {
        if opts.mode == PutMode::Create {
            let verify = || self.verify_create(path);
            self.verified.get_or_try_init(verify).await.map_err(self.clarify())?;
        }
        self.inner.put_opts(path, data, opts).await.map_err(self.clarify())
    }

    async fn put_multipart_opts(&self, path: &Path, opts: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        self.inner.put_multipart_opts(path, opts).await.map_err(self.clarify())
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        self.inner.get_opts(path, options).await.map_err(self.clarify())
    }

    fn delete_stream(&self, paths: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        self.inner.delete_stream(paths).map_err(self.clarify()).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        staging::hide(self.inner.list(prefix).map_err(self.clarify()).boxed())
    }

    fn list_with_offset(&self, prefix: Option<&Path>, offset: &Path) -> BoxStream<'static, Result<ObjectMeta>> {
        staging::hide(self.inner.list_with_offset(prefix, offset).map_err(self.clarify()).boxed())
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        let mut listing = self.inner.list_with_delimiter(prefix).await.map_err(self.clarify())?;
        listing.objects.retain(staging::is_published);
        Ok(listing)
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.inner.copy_opts(from, to, options).await.map_err(self.clarify())
    }
}
