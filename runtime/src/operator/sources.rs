//! The tables and files that a loop's inputs read, for lineage.

use std::sync::Arc;

use cairnflow_stores::{Dataset, redact};
use datafusion::common::Result;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::datasource::listing::{ListingTable, ListingTableUrl};
use datafusion::datasource::physical_plan::FileScanConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::{LogicalPlan, TableScan};
use datafusion::object_store::ObjectMeta;
use datafusion::physical_plan::ExecutionPlan;
use xxhash_rust::xxh3::xxh3_64;

use crate::SourceNamer;
use crate::dataflow::checkpoint_sources;

/// A table with more files is recorded as its folder, with a digest of their versions.
const MOST_FILES_LISTED: usize = 100;

pub(crate) fn of(
    logical: &[&LogicalPlan],
    physical: &[Arc<dyn ExecutionPlan>],
    namer: SourceNamer,
) -> Result<Vec<Dataset>> {
    let files = scanned_files(physical)?;
    let mut sources = Vec::new();
    for plan in logical {
        plan.apply_with_subqueries(|node| {
            sources.extend(match node {
                LogicalPlan::TableScan(scan) => of_scan(scan, &files, namer(node)),
                _ => namer(node),
            });
            Ok(TreeNodeRecursion::Continue)
        })?;
    }
    sources.sort();
    sources.dedup();
    Ok(sources)
}

fn of_scan(scan: &TableScan, files: &[ObjectMeta], mut datasets: Vec<Dataset>) -> Vec<Dataset> {
    let (name, provider) = (redact(scan.table_name.table()), source_as_provider(&scan.source).ok());
    if let Some(sources) = provider.as_deref().and_then(checkpoint_sources) {
        return sources.to_vec();
    }
    if let Some(listing) = provider.as_deref().and_then(|provider| provider.downcast_ref::<ListingTable>()) {
        datasets.extend(listing.table_paths().iter().flat_map(|url| of_folder(url, files)));
    }
    if datasets.is_empty() {
        datasets.push(Dataset { namespace: "memory".to_owned(), name: name.clone(), version: None, table: None });
    }
    datasets.into_iter().map(|dataset| Dataset { table: Some(name.clone()), ..dataset }).collect()
}

fn of_folder(url: &ListingTableUrl, files: &[ObjectMeta]) -> Vec<Dataset> {
    let dataset = |path: &str, version| match url.scheme() {
        "file" => Dataset { namespace: "file".to_owned(), name: format!("/{path}"), version, table: None },
        _ => {
            let namespace = redact(url.object_store().as_str().trim_end_matches('/'));
            Dataset { namespace, name: path.to_owned(), version, table: None }
        }
    };
    let version = |file: &ObjectMeta| {
        file.version.clone().unwrap_or_else(|| format!("{} bytes, {}", file.size, file.last_modified.to_rfc3339()))
    };
    let files: Vec<_> = files.iter().filter(|file| url.contains(&file.location, false)).collect();
    if (1..=MOST_FILES_LISTED).contains(&files.len()) {
        return files.iter().map(|file| dataset(file.location.as_ref(), Some(version(file)))).collect();
    }
    let listing: String = files.iter().map(|file| format!("{} {}\n", file.location, version(file))).collect();
    vec![dataset(url.prefix().as_ref(), Some(format!("{} files, {:016x}", files.len(), xxh3_64(listing.as_bytes()))))]
}

fn scanned_files(plans: &[Arc<dyn ExecutionPlan>]) -> Result<Vec<ObjectMeta>> {
    let mut files = Vec::new();
    for plan in plans {
        plan.apply(|node| {
            let source = node.downcast_ref::<DataSourceExec>().map(DataSourceExec::data_source);
            if let Some(scan) = source.and_then(|source| source.downcast_ref::<FileScanConfig>()) {
                files.extend(
                    scan.file_groups.iter().flat_map(|group| group.iter()).map(|file| file.object_meta.clone()),
                );
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
    }
    files.sort_by(|a, b| a.location.cmp(&b.location));
    files.dedup_by(|a, b| a.location == b.location);
    Ok(files)
}
