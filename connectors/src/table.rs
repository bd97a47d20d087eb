//! The table provider, and the factory behind `CREATE EXTERNAL TABLE`.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::catalog::{Session, TableProvider, TableProviderFactory};
use datafusion::common::{Result, plan_err};
use datafusion::logical_expr::dml::InsertOp;
use datafusion::logical_expr::{CreateExternalTable, Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;

use crate::connect::Database;
use crate::insert;
use crate::options::Options;
use crate::scan::{self, Forced, PostgresScanExec, Request};
use crate::source::{Origin, Source};
use crate::types::Column;

/// A table, view or query on a Postgres or Greenplum server.
#[derive(Debug)]
pub struct PostgresTable {
    source: Arc<Source>,
    schema: SchemaRef,
    forced: Forced,
}

impl PostgresTable {
    /// Connects and reads the table's columns. `url` and `options` are the `LOCATION` and `OPTIONS`
    /// of `CREATE EXTERNAL TABLE`: one of `dbtable` and `query` is required.
    pub async fn connect(url: &str, options: &HashMap<String, String>) -> Result<Self> {
        let options = Options::parse(options)?;
        let database = Database::connect(url, &options.connection, options.max_connections).await?;
        let mut transaction = database.begin("READ ONLY").await?;
        let origin = Origin::resolve(&transaction, &options).await?;
        let mut source = Source::describe(database, &mut transaction, origin).await?;
        transaction.commit().await?;
        if let Some(names) = &options.text_columns {
            for index in source.find_columns("text_columns", names)? {
                source.columns[index].read_as_text();
            }
        }
        let forced = Forced::new(&source, &options)?;
        Ok(Self::new(source, forced))
    }

    pub(crate) fn new(source: Source, forced: Forced) -> Self {
        let fields: Vec<_> = source.columns.iter().map(Column::field).collect();
        Self { source: Arc::new(source), schema: Arc::new(Schema::new(fields)), forced }
    }

    /// The table's OpenLineage namespace and name: `postgres://host:port` and
    /// `database.schema.table`, or `database.(query)`. Neither holds the connection's credentials.
    pub fn source(&self) -> (String, String) {
        (self.source.database.namespace(), self.source.name())
    }
}

#[async_trait]
impl TableProvider for PostgresTable {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn get_column_default(&self, _column: &str) -> Option<&Expr> {
        Some(&insert::SERVER_DEFAULT)
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
        let support = |filter: &&Expr| match scan::filter_sql(&self.source, filter) {
            Some(_) => TableProviderFilterPushDown::Exact,
            None => TableProviderFilterPushDown::Unsupported,
        };
        Ok(filters.iter().map(support).collect())
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let all = &self.source.columns;
        let columns = match projection {
            Some(indexes) => indexes.iter().map(|&index| all[index].clone()).collect(),
            None => all.clone(),
        };
        let request = Request::new(Arc::clone(&self.source), columns, filters, limit)?;
        let threads = state.config().target_partitions();
        let scan = scan::plan(request, &self.forced, threads).await?;
        Ok(Arc::new(PostgresScanExec::new(scan)))
    }

    async fn insert_into(
        &self,
        _state: &dyn Session,
        input: Arc<dyn ExecutionPlan>,
        operation: InsertOp,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        insert::plan(Arc::clone(&self.source), input, operation)
    }
}

#[derive(Debug)]
pub(crate) struct Factory;

#[async_trait]
impl TableProviderFactory for Factory {
    async fn create(&self, _state: &dyn Session, command: &CreateExternalTable) -> Result<Arc<dyn TableProvider>> {
        let [url] = &command.locations[..] else {
            return plan_err!("a Postgres table has exactly one LOCATION");
        };
        if !(command.schema.fields().is_empty()
            && command.table_partition_cols.is_empty()
            && command.order_exprs.is_empty())
        {
            return plan_err!(
                "a Postgres table takes its columns from the server: leave out the column list, \
                 PARTITIONED BY and WITH ORDER"
            );
        }
        let table = PostgresTable::connect(url, &command.options).await?;
        Ok(Arc::new(table))
    }
}
