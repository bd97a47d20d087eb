//! Keyed recursion in SQL, and the graph algorithms.

mod graphs;
mod runs;
mod sequential;

use std::sync::Arc;

use cairnflow::stores::Store;
use cairnflow::{Session, SessionBuilder};
use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::common::Result;
use datafusion::datasource::MemTable;
use datafusion::prelude::{DataFrame, SessionContext};

pub(crate) fn builder() -> SessionBuilder {
    Session::builder().store(Store::in_memory()).threads(2)
}

/// Each row's values as text, in the order given.
pub(crate) async fn cells(frame: DataFrame) -> Result<Vec<Vec<String>>> {
    let (options, mut rows) = (FormatOptions::new().with_null("NULL"), Vec::new());
    for batch in frame.collect().await? {
        let columns = batch.columns().iter().map(|column| ArrayFormatter::try_new(column, &options));
        let columns = columns.collect::<Result<Vec<_>, _>>()?;
        rows.extend((0..batch.num_rows()).map(|row| columns.iter().map(|it| it.value(row).to_string()).collect()));
    }
    Ok(rows)
}

/// The rows of a statement, a line each, sorted.
async fn lines(session: &Session, sql: &str) -> Result<Vec<String>> {
    let mut lines: Vec<_> = cells(session.sql(sql).await?).await?.iter().map(|row| row.join(" ")).collect();
    lines.sort();
    Ok(lines)
}

/// Registers a table, in place of any other of that name.
fn register(context: &SessionContext, name: &str, columns: Vec<(&str, ArrayRef)>) -> Result<()> {
    let all = RecordBatch::try_from_iter_with_nullable(columns.into_iter().map(|(name, column)| (name, column, true)))?;
    let rows = all.num_rows();
    let batches = (0..rows).step_by(1024).map(|start| all.slice(start, 1024.min(rows - start))).collect();
    context.deregister_table(name)?;
    context.register_table(name, Arc::new(MemTable::try_new(all.schema(), vec![batches])?)).map(drop)
}
