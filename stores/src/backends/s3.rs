//! S3, and the stores that speak its protocol.

use std::sync::Arc;

use async_trait::async_trait;
use futures::stream::BoxStream;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey, S3ConditionalPut, S3CopyIfNotExists};
use object_store::path::Path;
use object_store::{
    ClientConfigKey, CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta,
    ObjectStore, ObjectStoreExt, PutMode, PutMultipartOptions, PutOptions, PutPayload, PutResult,
    Result,
};
use tokio::sync::OnceCell;
use url::Url;

use super::{redact, setting, staging};
use crate::Error;

/// The bucket that `url` names, or why it names none.
pub(super) fn bucket(url: &Url) -> Result<&str, &'static str> {
    if !url.username().is_empty() || url.password().is_some() || url.query().is_some() {
        return Err(
            "an S3 URL holds a bucket and a path only. Give keys in AWS_ACCESS_KEY_ID \
                    and AWS_SECRET_ACCESS_KEY, and write a `?` in the path as %3F",
        );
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
    // The client's default of 30 s covers the whole body, which large files cannot meet.
    let mut builder = AmazonS3Builder::new()
        .with_config(AmazonS3ConfigKey::Client(ClientConfigKey::Timeout), "5m")
        .with_copy_if_not_exists(S3CopyIfNotExists::Multipart);
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    for name in names.filter(|name| name.starts_with("AWS_")) {
        if let (Ok(key), Some(value)) = (name.to_ascii_lowercase().parse(), setting(&name)) {
            check_setting(&name, key, value.trim())?;
            builder = builder.with_config(key, value.trim());
        }
    }
    let endpoint = builder
        .get_config_value(&AmazonS3ConfigKey::S3Endpoint)
        .or_else(|| builder.get_config_value(&AmazonS3ConfigKey::Endpoint));
    if endpoint.is_some_and(|url| url.starts_with("http://")) {
        builder = builder.with_allow_http(true);
    }
    let inner = builder
        .with_bucket_name(bucket)
        .with_conditional_put(S3ConditionalPut::ETagMatch)
        .build()
        .map_err(|error| Error::Invalid(format!("the AWS_* settings are not valid: {error}")))?;
    Ok(Arc::new(Bucket {
        inner: Arc::new(inner),
        name: bucket.to_owned(),
        verified: OnceCell::new(),
    }))
}

/// The client panics on a value that cannot go in a header or a URL.
fn check_setting(name: &str, key: AmazonS3ConfigKey, value: &str) -> crate::Result<()> {
    let is_endpoint = |url: Url| {
        matches!(url.scheme(), "http" | "https")
            && value.starts_with(&url[..url::Position::BeforeUsername])
            && url.username().is_empty()
            && url.query().is_none()
            && value.chars().all(|c| c.is_ascii_graphic())
    };
    let fault = match key {
        _ if value.contains(char::is_control) => "holds a control character".to_owned(),
        AmazonS3ConfigKey::Endpoint | AmazonS3ConfigKey::S3Endpoint
            if !Url::parse(value).is_ok_and(is_endpoint) =>
        {
            format!("must look like https://host:port, but is {}", redact(value))
        }
        AmazonS3ConfigKey::Region | AmazonS3ConfigKey::DefaultRegion
            if !value
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)) =>
        {
            format!("must look like us-east-1, but is {value}")
        }
        _ => return Ok(()),
    };
    Err(Error::Invalid(format!("{name} {fault}")))
}

/// A bucket whose create-if-absent is tried out before it is relied on.
///
/// Some S3-compatible servers ignore `If-None-Match`. There, two writers would both believe that
/// they had won.
struct Bucket {
    inner: Arc<dyn ObjectStore>,
    name: String,
    verified: OnceCell<()>,
}

impl Bucket {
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
            Err(object_store::Error::AlreadyExists { .. }) => Ok(()),
            Err(error) => Err(error),
            Ok(_) => Err(object_store::Error::NotSupported {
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
            self.verified.get_or_try_init(verify).await?;
        }
        self.inner.put_opts(path, data, opts).await
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        opts: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.inner.put_multipart_opts(path, opts).await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        self.inner.get_opts(path, options).await
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        self.inner.delete_stream(paths)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        staging::hide(self.inner.list(prefix))
    }

    fn list_with_offset(
        &self,
        prefix: Option<&Path>,
        offset: &Path,
    ) -> BoxStream<'static, Result<ObjectMeta>> {
        staging::hide(self.inner.list_with_offset(prefix, offset))
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        let mut listing = self.inner.list_with_delimiter(prefix).await?;
        listing.objects.retain(staging::is_published);
        Ok(listing)
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.inner.copy_opts(from, to, options).await
    }
}
