//! The S3 client's settings: `AWS_*` variables, and below them the profile in `~/.aws`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use object_store::ClientConfigKey;
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Key, S3ConditionalPut, S3CopyIfNotExists};
use url::Url;

use crate::backends::{redact, setting};
use crate::{Error, Result};

pub(super) fn client(bucket: &str) -> Result<AmazonS3> {
    // The client's default of 30 s covers the whole body, which large files cannot meet.
    let mut builder = AmazonS3Builder::new()
        .with_config(Key::Client(ClientConfigKey::Timeout), "5m")
        .with_copy_if_not_exists(S3CopyIfNotExists::Multipart);
    for (name, value) in settings()? {
        if let Ok(key) = name.to_ascii_lowercase().parse() {
            check(&name, key, &value)?;
            builder = builder.with_config(key, value);
        }
    }
    let endpoint = builder.get_config_value(&Key::S3Endpoint).or_else(|| builder.get_config_value(&Key::Endpoint));
    if endpoint.is_some_and(|url| url.starts_with("http://")) {
        builder = builder.with_allow_http(true);
    }
    let builder = builder.with_bucket_name(bucket).with_conditional_put(S3ConditionalPut::ETagMatch);
    builder.build().map_err(|error| Error::Invalid(format!("the AWS_* settings are not valid: {error}")))
}

/// Every setting, under the name of its variable.
fn settings() -> Result<BTreeMap<String, String>> {
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let names = names.filter(|name| name.starts_with("AWS_"));
    let values = names.filter_map(|name| setting(&name).map(|value| (name, value.trim().to_owned())));
    let mut settings: BTreeMap<_, _> = values.collect();
    let any_of = |names: [&str; 2]| names.iter().any(|name| settings.contains_key(*name));
    let has_region = any_of(["AWS_REGION", "AWS_DEFAULT_REGION"]);
    let has_identity = any_of(["AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE"]);
    let has_endpoint = any_of(["AWS_ENDPOINT_URL", "AWS_ENDPOINT"]);

    let chosen = setting("AWS_PROFILE");
    let name = chosen.as_deref().unwrap_or("default");
    let mut profile = section("AWS_CONFIG_FILE", "config", name);
    profile.extend(section("AWS_SHARED_CREDENTIALS_FILE", "credentials", name));
    if chosen.is_some() && !has_identity && !profile.contains_key("aws_access_key_id") {
        // Going on would use the machine's role, which is not who the user asked to be.
        return Err(Error::Invalid(format!(
            "the AWS profile '{name}' holds no keys. For single sign-on or a role, first run \
             `eval \"$(aws configure export-credentials --format env)\"`"
        )));
    }
    for (in_file, variable, is_set) in [
        ("region", "AWS_REGION", has_region),
        ("endpoint_url", "AWS_ENDPOINT_URL", has_endpoint),
        ("aws_access_key_id", "AWS_ACCESS_KEY_ID", has_identity),
        ("aws_secret_access_key", "AWS_SECRET_ACCESS_KEY", has_identity),
        ("aws_session_token", "AWS_SESSION_TOKEN", has_identity),
    ] {
        settings.extend(profile.remove(in_file).filter(|_| !is_set).map(|value| (variable.to_owned(), value)));
    }
    Ok(settings)
}

/// A profile's values in the file that `variable` names, or else in `~/.aws/<usual>`.
fn section(variable: &str, usual: &str, profile: &str) -> BTreeMap<String, String> {
    let file = setting(variable).map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".aws").join(usual)));
    let text = file.and_then(|file| std::fs::read_to_string(file).ok()).unwrap_or_default();
    let header = |line: &str| Some(line.strip_prefix('[')?.split_once(']')?.0.trim().to_owned());
    let is_ours = |name: String| name.strip_prefix("profile ").unwrap_or(&name).trim() == profile;
    let lines = text.lines().map(str::trim).skip_while(|line| !header(line).is_some_and(is_ours)).skip(1);
    let pairs = lines.take_while(|line| header(line).is_none()).filter_map(|line| line.split_once('='));
    pairs.map(|(name, value)| (name.trim().to_ascii_lowercase(), value.trim().to_owned())).collect()
}

/// The client panics on a value that cannot go in a header or a URL.
fn check(name: &str, key: Key, value: &str) -> Result<()> {
    let is_endpoint = |url: Url| {
        (value.starts_with("http://") || value.starts_with("https://"))
            && url.username().is_empty()
            && url.query().is_none()
            && value.chars().all(|c| c.is_ascii_graphic())
    };
    let fault = match key {
        _ if value.contains(char::is_control) => "holds a control character".to_owned(),
        Key::Endpoint | Key::S3Endpoint if !Url::parse(value).is_ok_and(is_endpoint) => {
            format!("must look like https://host:port, but is {}", redact(value))
        }
        Key::Region | Key::DefaultRegion if !value.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)) => {
            format!("must look like us-east-1, but is {value}")
        }
        _ => return Ok(()),
    };
    Err(Error::Invalid(format!("{name} {fault}")))
}
