//! `INSERT INTO` and `INSERT OVERWRITE`: binary `COPY` in one transaction.

use std::collections::BTreeMap;
use std::fmt;
use std::pin::pin;
use std::sync::{Arc, LazyLock};

use async_trait::async_trait;
use bytes::{BufMut, Bytes};
use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::compute::{CastOptions, cast_with_options};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::metadata::FieldMetadata;
use datafusion::common::{Result, ScalarValue, exec_datafusion_err, exec_err, plan_err};
use datafusion::datasource::sink::{DataSink, DataSinkExec};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::dml::InsertOp;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan};
use futures::{SinkExt, Stream, StreamExt, TryStreamExt, stream};

use crate::connect::{Transaction, server_error};
use crate::source::{Relation, Source};
use crate::types::{COPY_HEADER, COPY_TRAILER, Column, Encoder, Scalar, encoder};

const MESSAGE_BYTES: usize = 256 << 10;
const STAGING_TABLE: &str = "pg_temp.cairnflow_staging";
const OMITTED: &str = "postgres.omitted";

/// DataFusion fills the columns that an `INSERT` leaves out. This NULL's metadata tells them from
/// given ones, so that the server can apply its defaults and sequences.
pub(crate) static SERVER_DEFAULT: LazyLock<Expr> = LazyLock::new(|| {
    let metadata = BTreeMap::from([(OMITTED.to_owned(), String::new())]);
    Expr::Literal(ScalarValue::Null, Some(FieldMetadata::from(metadata)))
});

pub(crate) fn plan(
    source: Arc<Source>,
    input: Arc<dyn ExecutionPlan>,
    operation: InsertOp,
) -> Result<Arc<dyn ExecutionPlan>> {
    let Some(target) = source.relation().cloned() else {
        return plan_err!("cannot insert into a Postgres query: name a table with dbtable");
    };
    if operation == InsertOp::Replace {
        return plan_err!("Postgres tables take INSERT INTO and INSERT OVERWRITE, not REPLACE");
    }
    let schema = input.schema();
    let (given, needed) = (schema.fields().len(), source.columns.len());
    if given != needed {
        return plan_err!("{target} has {needed} columns, but the input has {given}");
    }
    let columns = source.columns.iter().cloned().enumerate();
    let sink = PostgresSink {
        columns: columns.filter(|(index, _)| !schema.field(*index).metadata().contains_key(OMITTED)).collect(),
        source,
        target,
        schema,
        overwrites: operation == InsertOp::Overwrite,
    };
    Ok(Arc::new(DataSinkExec::new(input, Arc::new(sink), None)))
}

#[derive(Debug)]
struct PostgresSink {
    source: Arc<Source>,
    target: Relation,
    schema: SchemaRef,
    /// The columns to write, each with its index in the input.
    columns: Vec<(usize, Column)>,
    overwrites: bool,
}

impl DisplayAs for PostgresSink {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let (server, name) = (self.source.database.namespace(), self.source.name());
        let overwrites = self.overwrites;
        write!(f, "PostgresSink({server}/{name}, overwrite={overwrites})")
    }
}

#[async_trait]
impl DataSink for PostgresSink {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    async fn write_all(&self, mut batches: SendableRecordBatchStream, _context: &Arc<TaskContext>) -> Result<u64> {
        // Take no lock while the input is being computed, or is still taking its own.
        let first = batches.try_next().await?;
        let batches = stream::iter(first.map(Ok)).chain(batches.fuse());

        let database = &self.source.database;
        let mut transaction = database.begin("ISOLATION LEVEL READ COMMITTED").await?;
        transaction.prepare_transfer(&database.server, &[]).await?;
        if self.overwrites {
            self.clear(&transaction).await?;
        }
        self.source.check_unchanged(&mut transaction).await?;
        let rows = if self.needs_staging(&transaction).await? {
            self.write_through_staging(&transaction, batches).await?
        } else {
            let target = self.target.to_string();
            self.copy(&transaction, &target, batches).await?
        };
        transaction.commit().await?;
        Ok(rows)
    }
}

impl PostgresSink {
    fn list(&self, item: impl Fn(&Column) -> String) -> String {
        let items: Vec<_> = self.columns.iter().map(|(_, c)| item(c)).collect();
        items.join(", ")
    }

    /// `TRUNCATE` would wait for the table's readers, and this statement may be one of them.
    async fn clear(&self, transaction: &Transaction) -> Result<()> {
        let (target, oid) = (&self.target, self.target.oid_sql());
        let kind = format!("SELECT relkind IN ('r', 'p') FROM pg_class WHERE oid = {oid}");
        if !transaction.row(&kind).await?.is_true(0) {
            return exec_err!("cannot overwrite {target}: it is a view or a foreign table");
        }
        // This admits readers, and keeps two overwrites from leaving the rows of both.
        let lock = format!("LOCK TABLE {target} IN EXCLUSIVE MODE");
        transaction.execute(&lock).await?;
        let cascades = format!(
            "{} SELECT conrelid::regclass FROM pg_constraint
             WHERE contype = 'f' AND confdeltype IN ('c', 'n', 'd')
                 AND confrelid IN (SELECT oid FROM tree) AND conrelid NOT IN (SELECT oid FROM tree)",
            target.tree_sql()
        );
        if let Some(row) = transaction.rows(&cascades).await?.pop() {
            let other: String = row.get(0)?;
            return exec_err!(
                "cannot overwrite {target}: the ON DELETE action of a foreign key would change \
                 {other} as well"
            );
        }
        transaction.execute(&format!("DELETE FROM {target}")).await
    }

    /// `COPY` cannot cast from text, write to a view, follow rules or obey row policies.
    async fn needs_staging(&self, transaction: &Transaction) -> Result<bool> {
        let has_policies = match self.source.database.server.version {
            90500.. => "row_security_active(oid)",
            _ => "false",
        };
        let oid = self.target.oid_sql();
        let sql = format!("SELECT relhasrules OR {has_policies} FROM pg_class WHERE oid = {oid}");
        let needs_casts = (self.columns.iter()).any(|(_, column)| column.scalar == Scalar::Other);
        Ok(needs_casts || transaction.row(&sql).await?.is_true(0))
    }

    async fn write_through_staging(
        &self,
        transaction: &Transaction,
        batches: impl Stream<Item = Result<RecordBatch>>,
    ) -> Result<u64> {
        let definitions = self.list(|c| format!("{} {}", c.quoted_name(), c.encoded_type_sql()));
        let create = format!("CREATE TEMP TABLE {STAGING_TABLE} ({definitions}) ON COMMIT DROP");
        transaction.execute(&create).await?;
        self.copy(transaction, STAGING_TABLE, batches).await?;
        let insert = format!(
            "INSERT INTO {} ({}) SELECT {} FROM {STAGING_TABLE}",
            self.target,
            self.list(Column::quoted_name),
            self.list(|c| format!("{}::{}", c.quoted_name(), c.type_sql())),
        );
        let rows = transaction.client().execute(&insert, &[]).await;
        rows.map_err(server_error)
    }

    async fn copy(
        &self,
        transaction: &Transaction,
        table: &str,
        batches: impl Stream<Item = Result<RecordBatch>>,
    ) -> Result<u64> {
        let names = self.list(Column::quoted_name);
        let sql = format!("COPY {table} ({names}) FROM STDIN (FORMAT binary)");
        let sink = transaction.client().copy_in(&sql).await;
        let mut sink = pin!(sink.map_err(server_error)?);
        let header = Bytes::from_static(COPY_HEADER);
        sink.feed(header).await.map_err(server_error)?;
        let mut batches = pin!(batches);
        while let Some(batch) = batches.try_next().await? {
            let arrays = self.arrays(&batch)?;
            let mut rows = 0..batch.num_rows();
            while !rows.is_empty() {
                let message = self.encode(&arrays, &mut rows)?;
                sink.feed(message).await.map_err(server_error)?;
            }
        }
        let trailer = Bytes::from_static(COPY_TRAILER);
        sink.feed(trailer).await.map_err(server_error)?;
        sink.finish().await.map_err(server_error)
    }

    /// SQL has cast the input already, but a data frame's may have other types.
    fn arrays(&self, batch: &RecordBatch) -> Result<Vec<ArrayRef>> {
        let strict = CastOptions { safe: false, ..CastOptions::default() };
        let cast = |(index, column): &(usize, Column)| {
            cast_with_options(batch.column(*index), &column.data_type(), &strict)
                .map_err(|cause| exec_datafusion_err!("cannot write column {}: {cause}", column.quoted_name()))
        };
        self.columns.iter().map(cast).collect()
    }

    /// Takes one message's worth from the front of `rows`.
    fn encode(&self, arrays: &[ArrayRef], rows: &mut std::ops::Range<usize>) -> Result<Bytes> {
        let encoders: Vec<(&Column, Encoder<'_>)> =
            (self.columns.iter().zip(arrays)).map(|((_, column), array)| (column, encoder(column, array))).collect();
        let mut message = Vec::new();
        while message.len() < MESSAGE_BYTES
            && let Some(row) = rows.next()
        {
            message.put_u16(encoders.len() as u16);
            for (column, encode) in &encoders {
                encode(row, &mut message).map_err(|fault| {
                    let (name, target) = (column.quoted_name(), &self.target);
                    exec_datafusion_err!("cannot write {fault} to column {name} of {target}")
                })?;
            }
        }
        Ok(message.into())
    }
}
