//! A whole database as a DataFusion catalog.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::{CatalogProvider, SchemaProvider, TableProvider};
use datafusion::common::{Result, plan_err};
use datafusion::logical_expr::TableType;

use crate::PostgresTable;
use crate::connect::Database;
use crate::options::Options;
use crate::scan::Forced;
use crate::source::{Origin, READABLE_KINDS, Relation, Source};

/// Every schema of a Postgres or Greenplum database that the user may use.
///
/// Schemas and table names are listed once. Each statement looks its own tables up afresh, so it
/// sees new tables and changed columns.
#[derive(Debug)]
pub struct PostgresCatalog {
    schemas: BTreeMap<String, Arc<PostgresSchema>>,
}

impl PostgresCatalog {
    /// Connects and lists the database. The options are `max_connections` and any connection
    /// parameter, such as `user` or `sslmode`.
    pub async fn connect(url: &str, options: &HashMap<String, String>) -> Result<Self> {
        let options = Options::parse(options)?;
        let table_options =
            [&options.dbtable, &options.dbschema, &options.query, &options.partition_column, &options.text_columns];
        if table_options.into_iter().any(Option::is_some) || options.partitions.is_some() {
            return plan_err!(
                "an attached database takes only max_connections and connection parameters; \
                 the other options belong to CREATE EXTERNAL TABLE"
            );
        }
        let database = Database::connect(url, &options.connection, options.max_connections).await?;
        let transaction = database.begin("READ ONLY").await?;
        let listing = format!(
            "SELECT nspname, relname, relkind IN ('v', 'm')
             FROM pg_namespace n LEFT JOIN pg_class c
                 ON relnamespace = n.oid AND relkind IN {READABLE_KINDS}
             WHERE nspname !~ '^pg_' AND nspname <> 'information_schema'
                 AND has_schema_privilege(n.oid, 'USAGE')"
        );
        let rows = transaction.rows(&listing).await?;
        transaction.commit().await?;

        let mut listed = BTreeMap::<String, BTreeMap<_, _>>::new();
        for row in rows {
            let table_type = match row.is_true(2) {
                true => TableType::View,
                false => TableType::Base,
            };
            let table = row.optional(1).map(|name| (name, table_type));
            listed.entry(row.get(0)?).or_default().extend(table);
        }
        let schemas = listed.into_iter().map(|(name, tables)| {
            let schema = PostgresSchema { database: Arc::clone(&database), name: name.clone(), tables };
            (name, Arc::new(schema))
        });
        Ok(Self { schemas: schemas.collect() })
    }
}

impl CatalogProvider for PostgresCatalog {
    fn schema_names(&self) -> Vec<String> {
        self.schemas.keys().cloned().collect()
    }

    fn schema(&self, name: &str) -> Option<Arc<dyn SchemaProvider>> {
        Some(Arc::clone(self.schemas.get(name)?) as _)
    }
}

#[derive(Debug)]
struct PostgresSchema {
    database: Arc<Database>,
    name: String,
    tables: BTreeMap<String, TableType>,
}

#[async_trait]
impl SchemaProvider for PostgresSchema {
    fn table_names(&self) -> Vec<String> {
        self.tables.keys().cloned().collect()
    }

    fn table_exist(&self, name: &str) -> bool {
        self.tables.contains_key(name)
    }

    async fn table_type(&self, name: &str) -> Result<Option<TableType>> {
        Ok(self.tables.get(name).copied())
    }

    async fn table(&self, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        let mut transaction = self.database.begin("READ ONLY").await?;
        let mut table = None;
        if let Some(relation) = Relation::find(&transaction, Some(&self.name), name).await? {
            let (database, origin) = (Arc::clone(&self.database), Origin::Relation(relation));
            let source = Source::describe(database, &mut transaction, origin).await?;
            table = Some(Arc::new(PostgresTable::new(source, Forced::default())) as _);
        }
        transaction.commit().await?;
        Ok(table)
    }
}
