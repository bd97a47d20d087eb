//! What a table stands for on the server: a relation or a query, and its columns.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use datafusion::common::{Result, exec_err, plan_err};
use serde::{Deserialize, Serialize};

use crate::connect::{Database, Transaction};
use crate::options::Options;
use crate::sql::{parse_names, quote_name, quote_text};
use crate::types::Column;

/// The `relkind`s that can be read: tables, partitioned, foreign, views and materialized views.
pub(crate) const READABLE_KINDS: &str = "('r', 'p', 'f', 'v', 'm')";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Relation {
    pub(crate) schema: String,
    pub(crate) name: String,
}

impl Relation {
    /// Looks a name up as it is spelled, in `schema` or else on the search path.
    pub(crate) async fn find(transaction: &Transaction, schema: Option<&str>, name: &str) -> Result<Option<Self>> {
        let place = match schema {
            Some(schema) => format!("nspname = {}", quote_text(schema)),
            None => "pg_table_is_visible(c.oid)".to_owned(),
        };
        let sql = format!(
            "SELECT nspname, relname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
             WHERE relname = {} AND {place} AND relkind IN {READABLE_KINDS}",
            quote_text(name)
        );
        let Some(row) = transaction.rows(&sql).await?.pop() else {
            return Ok(None);
        };
        let (schema, name) = (row.get(0)?, row.get(1)?);
        Ok(Some(Self { schema, name }))
    }

    /// Takes `dbtable` as it is spelled, and failing that as SQL: `Sales.Orders` or `"a.b"`.
    async fn resolve(transaction: &Transaction, schema: Option<&str>, name: &str) -> Result<Self> {
        let mut found = Self::find(transaction, schema, name).await?;
        if found.is_none() {
            found = match (schema, &parse_names(name, '.')[..]) {
                (_, [name]) => Self::find(transaction, schema, name).await?,
                (None, [schema, name]) => Self::find(transaction, Some(schema), name).await?,
                _ => None,
            };
        }
        match (found, schema) {
            (Some(relation), _) => Ok(relation),
            (None, Some(schema)) => plan_err!("the Postgres schema '{schema}' has no table '{name}'"),
            (None, None) => plan_err!("Postgres has no table '{name}'; if it is not on the search path, give dbschema"),
        }
    }

    /// An expression for its oid.
    pub(crate) fn oid_sql(&self) -> String {
        format!("{}::regclass::oid", quote_text(&self.to_string()))
    }

    /// A `WITH` clause that defines `tree(oid)`: the relation and all its partitions or children.
    pub(crate) fn tree_sql(&self) -> String {
        format!(
            "WITH RECURSIVE tree (oid) AS (
                 SELECT oid FROM pg_class WHERE oid = {}
                 UNION ALL SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = tree.oid)",
            self.oid_sql()
        )
    }
}

/// The name as SQL.
impl fmt::Display for Relation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", quote_name(&self.schema), quote_name(&self.name))
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Origin {
    Relation(Relation),
    Query(String),
}

impl Origin {
    /// A query may give `dblink` a connection string. Such a query is never shown, recorded or shared.
    pub(crate) fn may_hold_secret(&self) -> bool {
        let Self::Query(query) = self else { return false };
        ["password", "://"].iter().any(|sign| query.to_lowercase().contains(sign))
    }

    pub(crate) async fn resolve(transaction: &Transaction, options: &Options) -> Result<Self> {
        let schema = options.dbschema.as_deref();
        match (&options.dbtable, &options.query) {
            // Spark's way to give a query: `(SELECT …) AS name`.
            (Some(subquery), None) if subquery.starts_with('(') && schema.is_none() => {
                Ok(Self::Query(format!("SELECT * FROM {subquery}")))
            }
            (Some(name), None) => {
                let relation = Relation::resolve(transaction, schema, name).await?;
                Ok(Self::Relation(relation))
            }
            (None, Some(_)) if schema.is_some() => {
                plan_err!("dbschema does not apply to a query: name the schema in the query")
            }
            (None, Some(query)) => Ok(Self::Query(query.trim().trim_end_matches(';').to_owned())),
            _ => plan_err!("a Postgres table needs exactly one of the options dbtable and query"),
        }
    }
}

impl fmt::Debug for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.may_hold_secret() { f.write_str("***") } else { fmt::Display::fmt(self, f) }
    }
}

/// The item for a `FROM` clause.
impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Relation(relation) => relation.fmt(f),
            // The line break ends a comment that the query may end with.
            Self::Query(query) if query.contains("--") => write!(f, "({query}\n) AS query"),
            Self::Query(query) => write!(f, "({query}) AS query"),
        }
    }
}

#[derive(Debug)]
pub(crate) struct Source {
    pub(crate) database: Arc<Database>,
    pub(crate) origin: Origin,
    pub(crate) columns: Vec<Column>,
    /// Whether the database has a collation under which different strings can be equal.
    pub(crate) has_loose_collations: bool,
}

impl Source {
    pub(crate) async fn describe(
        database: Arc<Database>,
        transaction: &mut Transaction,
        origin: Origin,
    ) -> Result<Self> {
        let select = format!("SELECT * FROM {origin}");
        let columns = transaction.describe(&select).await?;
        let mut names = HashSet::new();
        if let Some(repeated) = columns.iter().find(|column| !names.insert(&column.name)) {
            let name = &repeated.name;
            return plan_err!("the query has two columns named '{name}': rename one with AS");
        }
        let loose = "SELECT 1 FROM pg_collation WHERE NOT collisdeterministic LIMIT 1";
        let has_loose_collations = database.server.version >= 120_000 && !transaction.rows(loose).await?.is_empty();
        Ok(Self { database, origin, columns, has_loose_collations })
    }

    pub(crate) fn relation(&self) -> Option<&Relation> {
        match &self.origin {
            Origin::Relation(relation) => Some(relation),
            Origin::Query(_) => None,
        }
    }

    /// `database.schema.table`, or `database.(query)`.
    pub(crate) fn name(&self) -> String {
        let database = self.database.name();
        match &self.origin {
            Origin::Relation(Relation { schema, name }) => format!("{database}.{schema}.{name}"),
            Origin::Query(_) if self.origin.may_hold_secret() => format!("{database}.(***)"),
            Origin::Query(query) => format!("{database}.({query})"),
        }
    }

    pub(crate) fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }

    /// The indexes of the columns that an option names, as it is spelled or else as a list in SQL.
    pub(crate) fn find_columns(&self, option: &str, text: &str) -> Result<Vec<usize>> {
        let position = |name: &str| self.columns.iter().position(|column| column.name == name);
        if let Some(index) = position(text) {
            return Ok(vec![index]);
        }
        let find = |name: &String| match position(name) {
            Some(index) => Ok(index),
            None => {
                let known: Vec<_> = self.columns.iter().map(Column::quoted_name).collect();
                let known = known.join(", ");
                plan_err!("{option} names '{name}', but the columns are {known}")
            }
        };
        parse_names(text, ',').iter().map(find).collect()
    }

    /// Binary values carry no type, so one that changed since planning would be misread.
    pub(crate) async fn check_unchanged(&self, transaction: &mut Transaction) -> Result<()> {
        let select = format!("SELECT * FROM {}", self.origin);
        for now in transaction.describe(&select).await? {
            if (self.column(&now.name)).is_some_and(|then| !then.has_type_of(&now)) {
                return exec_err!(
                    "column {} of {} has changed its type: create the external table again",
                    now.quoted_name(),
                    self.name()
                );
            }
        }
        Ok(())
    }
}
