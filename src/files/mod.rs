//! Files as tables: `FROM 'ratings.parquet'`, on any kind of store.

mod csv;
mod csv_integer;
mod held;
mod names;
mod registry;
mod writes;

use std::collections::HashSet;
use std::sync::Arc;

use async_trait::async_trait;
use cairnflow_stores::redact;
use datafusion::catalog::{DynamicFileCatalog, TableProvider, UrlTableFactory};
use datafusion::common::{Result, plan_err};
use datafusion::datasource::listing::{ListingTable, ListingTableConfig, ListingTableUrl};
use datafusion::execution::SessionState;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};
use futures::TryStreamExt;

pub(crate) use csv::CsvFactory;
pub use csv_integer::CsvInteger;
pub(crate) use names::{advise_quotes, complete_copy};
pub(crate) use registry::ConnectingRegistry;
pub(crate) use writes::AbandonFailedWrites;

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

        let config = ListingTableConfig::new(url.clone()).with_listing_options(names::options_for(&first, state)?);
        let config = config.infer_partitions_from_path(state).await?.infer_schema(state).await?;
        csv::keep_ids_apart(Arc::new(ListingTable::try_new(config)?), state, name).await.map(Some)
    }
}
