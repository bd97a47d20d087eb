//! Listing. The NameNode gives one folder at a time, in pages.

use std::sync::Arc;

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use object_store::path::{Path, PathPart};
use object_store::{ListResult, ObjectMeta, Result};
use reqwest::Method;
use serde::Deserialize;

use super::client::{Client, EntryKind, NameNode, Status, parse};
use super::failure::{Failure, Kind};

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Reply {
    directory_listing: Listing,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Listing {
    partial_listing: Partial,
    remaining_entries: u64,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Partial {
    file_statuses: Statuses,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Statuses {
    file_status: Vec<Status>,
}

/// A page that has yet to be read.
struct Page {
    folder: Path,
    after: Option<String>,
}

/// Every file under `folder`, staged ones too.
pub(super) fn walk(client: Arc<Client>, folder: Path) -> BoxStream<'static, Result<ObjectMeta>> {
    let pages = stream::try_unfold((client, vec![Page { folder, after: None }]), |(client, mut pending)| async move {
        let Some(page) = pending.pop() else { return Result::<_>::Ok(None) };
        let mut found = ListResult { common_prefixes: Vec::new(), objects: Vec::new() };
        pending.extend(page.read(&client, &mut found).await?);
        pending.extend(found.common_prefixes.into_iter().rev().map(|folder| Page { folder, after: None }));
        Ok(Some((stream::iter(found.objects).map(Ok), (client, pending))))
    });
    pages.try_flatten().boxed()
}

/// The files and folders directly in `folder`, staged files too.
pub(super) async fn children(client: &Arc<Client>, folder: Path) -> Result<ListResult> {
    let mut found = ListResult { common_prefixes: Vec::new(), objects: Vec::new() };
    let mut next = Some(Page { folder, after: None });
    while let Some(page) = next {
        next = page.read(client, &mut found).await?;
    }
    Ok(found)
}

impl Page {
    /// Adds this page to `found`, and returns the one after it.
    async fn read(self, client: &Arc<Client>, found: &mut ListResult) -> Result<Option<Self>> {
        // Hadoop documents `startAfter`, but 3.5 ignores the parameter unless it is in lower case.
        let query: &[_] = &Vec::from_iter(self.after.as_deref().map(|name| ("startafter", name)));
        let folder = &self.folder;
        let call = |node: NameNode| async move {
            parse::<Reply>(&node.call(Method::GET, folder, "LISTSTATUS_BATCH", query).await?)
        };
        let listing = match client.retry(call).await {
            Ok(reply) => reply.directory_listing,
            Err(failure) if failure.kind == Kind::NotFound => return Ok(None),
            Err(failure) => return Err(failure.at(folder)),
        };

        let entries = listing.partial_listing.file_statuses.file_status;
        // A file lists as itself, with no name.
        for entry in entries.iter().filter(|entry| !entry.path_suffix.is_empty()) {
            let name = PathPart::parse(&entry.path_suffix);
            let path = folder.clone().join(name.map_err(|e| Failure::new(Kind::Refused, e.to_string()).at(folder))?);
            match entry.kind {
                EntryKind::File => found.objects.push(entry.meta(path)),
                EntryKind::Directory => found.common_prefixes.push(path),
                EntryKind::Symlink => {}
            }
        }
        let after = entries.into_iter().next_back().map(|entry| entry.path_suffix);
        match listing.remaining_entries {
            0 => Ok(None),
            _ if after.is_some() && after != self.after => Ok(Some(Self { after, ..self })),
            _ => Err(Failure::new(Kind::Refused, "the server does not move on to the next page").at(folder)),
        }
    }
}
