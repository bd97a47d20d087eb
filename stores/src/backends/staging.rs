//! The names of files that are not meant to be seen, such as one that is still being written.

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, future};
use object_store::path::{Path, PathPart};
use object_store::{ObjectMeta, Result};
use uuid::Uuid;

const PREFIX: &str = ".cairnflow-staging-";
/// `LocalFileSystem` neither lists nor addresses a name that ends in `#` and digits.
const SUFFIX: &str = "#0";

/// A file name that no other writer uses.
pub(super) fn new_name() -> String {
    format!("{PREFIX}{}{SUFFIX}", Uuid::new_v4().simple())
}

/// Whether `name` came from [`new_name`].
pub(super) fn is_staged(name: &str) -> bool {
    name.strip_prefix(PREFIX)
        .and_then(|rest| rest.strip_suffix(SUFFIX))
        .is_some_and(|id| id.len() == 32 && Uuid::try_parse(id).is_ok())
}

/// A new staging path in the folder of `target`.
pub(super) fn beside(target: &Path) -> Path {
    let name = new_name();
    let name = PathPart::parse(&name).expect("a staging name has no slash or control character");
    target.parent().unwrap_or_default().join(name)
}

pub(super) fn is_published(file: &ObjectMeta) -> bool {
    !file.location.filename().is_some_and(is_staged)
}

/// Drops the staged files from a listing.
pub(super) fn hide(listing: BoxStream<'static, Result<ObjectMeta>>) -> BoxStream<'static, Result<ObjectMeta>> {
    listing.try_filter(|file| future::ready(is_published(file))).boxed()
}
