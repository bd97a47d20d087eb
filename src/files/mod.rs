//! Files as tables: `FROM 'ratings.parquet'`, on any kind of store.

mod csv;
mod csv_integer;
mod registry;

use std::collections::HashSet;
use std::sync::Arc;

use async_trait::async_trait;
use cairnflow_stores::redact;
use datafusion::catalog::{DynamicFileCatalog, TableProvider, UrlTableFactory};
use datafusion::common::{Result, plan_err};
use datafusion::datasource::listing::{ListingOptions, ListingTable, ListingTableConfig, ListingTableUrl};
use datafusion::execution::SessionState;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};
use futures::TryStreamExt;

pub(crate) use csv::CsvFactory;
pub use csv_integer::CsvInteger;
pub(crate) use registry::ConnectingRegistry;

const COMPRESSIONS: [(&str, &str); 4] = [("gz", "gzip"), ("bz2", "bzip2"), ("xz", "xz"), ("zst", "zstd")];

/// Lets a statement's quoted names stand for files. A bare name never does, so a folder that happens
/// to be called `ratings` does not get in the way of a table of that name.
pub(crate) fn allow_in(state: &mut SessionState, statement: &[TokenWithSpan]) {
    let quoted = statement.iter().filter_map(|token| match &token.token {
        Token::SingleQuotedString(text) => Some(text.clone()),
        Token::Word(word) if word.quote_style.is_some() && word.value.contains(['.', '/']) => Some(word.value.clone()),
        _ => None,
    });
    let files = Arc::new(Files { quoted: quoted.collect(), state: state.clone() });
    state.register_catalog_list(Arc::new(DynamicFileCatalog::new(state.catalog_list().clone(), files)));
}

#[derive(Debug)]
struct Files {
    quoted: HashSet<String>,
    state: SessionState,
}

#[async_trait]
impl UrlTableFactory for Files {
    async fn try_new(&self, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        if !self.quoted.contains(name) {
            return Ok(None);
        }
        let (state, url) = (&self.state, ListingTableUrl::parse(name)?);
        let store = state.runtime_env().object_store(&url)?;
        // Spark and Hadoop leave `_SUCCESS` and hidden checksums beside the data.
        let is_data = |file: &str| !url.is_collection() || !file.starts_with(['_', '.']);
        let files = url.list_all_files(state, store.as_ref(), "").await?;
        let mut names = files.try_filter_map(|file| {
            std::future::ready(Ok(file.location.filename().filter(|file| is_data(file)).map(str::to_owned)))
        });
        let first = match names.try_next().await {
            Ok(Some(first)) => first,
            // Perhaps a table that is about to be created, whose name is also a string in the statement.
            Ok(None) if !name.contains(['.', '/']) => return Ok(None),
            Ok(None) => return plan_err!("there is no file at '{}'", redact(name)),
            Err(error) => return Err(error),
        };

        let config = ListingTableConfig::new(url.clone()).with_listing_options(options_for(&first, state)?);
        let config = config.infer_partitions_from_path(state).await?.infer_schema(state).await?;
        csv::keep_ids_apart(Arc::new(ListingTable::try_new(config)?), state, name).await.map(Some)
    }
}

/// The format that a file's name gives.
fn options_for(file: &str, state: &SessionState) -> Result<ListingOptions> {
    let compression = COMPRESSIONS.into_iter().find(|(suffix, _)| file.rsplit('.').next() == Some(suffix));
    let stem = compression.map_or(file, |(suffix, _)| file[..file.len() - suffix.len()].trim_end_matches('.'));
    let extension = stem.rsplit_once('.').map_or("", |(_, extension)| extension);

    let mut options: Vec<(&str, &str)> =
        compression.map(|(_, codec)| ("format.compression", codec)).into_iter().collect();
    let format = match extension.to_lowercase().as_str() {
        "tsv" => {
            options.push(("format.delimiter", "\t"));
            "csv".to_owned()
        }
        "jsonl" | "ndjson" => "json".to_owned(),
        other => other.to_owned(),
    };
    let Some(factory) = state.get_file_format_factory(&format) else {
        return plan_err!(
            "the name '{file}' does not give a format: use CREATE EXTERNAL TABLE … STORED AS CSV, PARQUET, JSON or ARROW"
        );
    };
    let options = options.into_iter().map(|(key, value)| (key.to_owned(), value.to_owned())).collect();
    Ok(ListingOptions::new(factory.create(state, &options)?)
        .with_file_extension(&file[stem.len() - extension.len() - 1..]))
}
