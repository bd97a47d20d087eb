//! A transaction on a connection of its own.
//!
//! All work happens inside one and leaves no session state behind, so a pooler in transaction mode
//! can stand between us and the server.

use std::error::Error as _;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use datafusion::common::{DataFusionError, Result, exec_datafusion_err, exec_err};
use tokio::runtime::Handle;
use tokio::sync::OwnedSemaphorePermit;
use tokio_postgres::types::Type;
use tokio_postgres::{Client, SimpleQueryMessage, SimpleQueryRow};

use super::database::{Pool, Server};
use super::settings::Link;
use crate::types::Column;

const CANCEL_TIMEOUT: Duration = Duration::from_secs(5);

/// Settings for a transaction that moves rows, as `pg_dump` would make them. The timeouts would
/// count the time that the consumer takes, and the formats shape values that arrive as text.
const TRANSFER_SETTINGS: &[(&str, &str)] = &[
    ("statement_timeout", "0"),
    ("transaction_timeout", "0"),
    ("idle_in_transaction_session_timeout", "0"),
    ("DateStyle", "ISO"),
    ("IntervalStyle", "postgres"),
    ("extra_float_digits", "3"),
];

/// Dropping it before [`commit`](Self::commit) cancels its work on the server and rolls it back.
pub(crate) struct Transaction {
    link: CancelOnDrop,
    pool: Arc<Pool>,
    slot: Option<OwnedSemaphorePermit>,
    has_prepared_statements: bool,
}

impl Transaction {
    pub(super) fn new(link: Link, pool: Arc<Pool>) -> Self {
        Self { link: CancelOnDrop(Some(link)), pool, slot: None, has_prepared_statements: false }
    }

    pub(super) fn holding(self, slot: Option<OwnedSemaphorePermit>) -> Self {
        Self { slot, ..self }
    }

    pub(crate) fn client(&self) -> &Client {
        let link = self.link.0.as_ref();
        &link.expect("only `commit` takes the link").client
    }

    pub(crate) async fn execute(&self, sql: &str) -> Result<()> {
        self.rows(sql).await.map(drop)
    }

    pub(crate) async fn rows(&self, sql: &str) -> Result<Vec<Row>> {
        tracing::debug!(sql, "Postgres statement");
        let messages = self.client().simple_query(sql).await;
        let messages = messages.map_err(server_error)?.into_iter();
        let rows = messages.filter_map(|message| match message {
            SimpleQueryMessage::Row(row) => Some(Row(row)),
            _ => None,
        });
        Ok(rows.collect())
    }

    pub(crate) async fn row(&self, sql: &str) -> Result<Row> {
        match self.rows(sql).await?.pop() {
            Some(row) => Ok(row),
            None => exec_err!("Postgres returned no row for: {sql}"),
        }
    }

    /// The columns that a query would return.
    pub(crate) async fn describe(&mut self, sql: &str) -> Result<Vec<Column>> {
        let statement = self.client().prepare(sql).await.map_err(server_error)?;
        let columns = statement.columns().iter();
        // The driver looks such types up with statements that it never closes.
        let is_custom = |c: &tokio_postgres::Column| Type::from_oid(c.type_().oid()).is_none();
        self.has_prepared_statements |= columns.clone().any(is_custom);
        Ok(columns.map(|column| Column::new(column.name(), column.type_(), column.type_modifier())).collect())
    }

    /// Applies those of [`TRANSFER_SETTINGS`] and `extra` that are free on this server.
    pub(crate) async fn prepare_transfer(&self, server: &Server, extra: &[(&str, &str)]) -> Result<()> {
        // Not `set_config`: Greenplum passes that call to the segments without the transaction's
        // snapshot, and each then takes its own.
        let statements: Vec<_> = (TRANSFER_SETTINGS.iter().chain(extra))
            .filter(|(name, _)| server.free_settings.contains(*name))
            .map(|(name, value)| format!("SET LOCAL {name} = {value}"))
            .collect();
        self.execute(&statements.join("; ")).await
    }

    /// Fails if any statement did, even one whose error came after its last row.
    pub(crate) async fn commit(mut self) -> Result<()> {
        // Alone, COMMIT would roll a failed transaction back and report success.
        self.execute(match self.has_prepared_statements {
            true => "DEALLOCATE ALL; COMMIT",
            false => "SELECT 1; COMMIT",
        })
        .await?;
        let link = self.link.0.take();
        if let Some(link) = link.filter(|_| !self.has_prepared_statements && self.slot.is_some()) {
            self.pool.put_back(link);
        }
        Ok(())
    }
}

struct CancelOnDrop(Option<Link>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        let Some(link) = self.0.take() else { return };
        let Ok(runtime) = Handle::try_current() else {
            return link.driver.abort();
        };
        // A backend notices a closed socket only when it next writes, which can take hours.
        runtime.spawn(async move {
            let token = link.client.cancel_token();
            let cancel = token.cancel_query(link.connector.clone());
            let _ = tokio::time::timeout(CANCEL_TIMEOUT, cancel).await;
            link.driver.abort();
        });
    }
}

/// A row of a catalog query, as text.
pub(crate) struct Row(SimpleQueryRow);

impl Row {
    pub(crate) fn optional<T: FromStr>(&self, index: usize) -> Option<T> {
        self.0.try_get(index).ok()??.parse().ok()
    }

    pub(crate) fn get<T: FromStr>(&self, index: usize) -> Result<T> {
        let unexpected = || exec_datafusion_err!("Postgres gave an unexpected catalog value");
        self.optional(index).ok_or_else(unexpected)
    }

    pub(crate) fn is_true(&self, index: usize) -> bool {
        self.optional(index) == Some('t')
    }
}

pub(crate) fn server_error(error: tokio_postgres::Error) -> DataFusionError {
    exec_datafusion_err!("Postgres: {}", explain(&error))
}

/// The driver's own message names only the kind of error.
pub(super) fn explain(error: &tokio_postgres::Error) -> String {
    match (error.as_db_error(), error.source()) {
        (Some(error), _) => {
            let notes = [error.detail(), error.hint(), error.where_()];
            let notes = notes.into_iter().flatten();
            notes.fold(error.message().to_owned(), |text, note| format!("{text} ({note})"))
        }
        (None, Some(cause)) => format!("{error}: {cause}"),
        (None, None) => error.to_string(),
    }
}
