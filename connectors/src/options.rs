//! The `OPTIONS` of a table or an attached database.

use std::collections::HashMap;

use datafusion::common::{Result, plan_err};

use crate::connect::{Parameters, is_parameter};

const MAX_COUNT: usize = 100_000;

/// It may hold a password, and so has no `Debug`.
#[derive(Default)]
pub(crate) struct Options {
    pub(crate) dbtable: Option<String>,
    pub(crate) dbschema: Option<String>,
    pub(crate) query: Option<String>,
    pub(crate) partition_column: Option<String>,
    pub(crate) partitions: Option<usize>,
    pub(crate) text_columns: Option<String>,
    pub(crate) max_connections: Option<usize>,
    pub(crate) connection: Parameters,
}

impl Options {
    pub(crate) fn parse(given: &HashMap<String, String>) -> Result<Self> {
        let mut options = Self::default();
        for (name, value) in given {
            let name = name.to_lowercase();
            // DataFusion adds this prefix to every option that has none.
            let name = name.strip_prefix("format.").unwrap_or(&name);
            let text = value.clone();
            let is_repeated = match name {
                "dbtable" => options.dbtable.replace(text).is_some(),
                "dbschema" => options.dbschema.replace(text).is_some(),
                "query" => options.query.replace(text).is_some(),
                "text_columns" => options.text_columns.replace(text).is_some(),
                "partition_column" | "partitioncolumn" => options.partition_column.replace(text).is_some(),
                "partitions" | "numpartitions" => options.partitions.replace(count(name, value)?).is_some(),
                "max_connections" => {
                    let count = count(name, value)?;
                    options.max_connections.replace(count).is_some()
                }
                // Spark needs these. None of them changes which rows it reads.
                "lowerbound" | "upperbound" | "fetchsize" | "driver" => false,
                _ if is_parameter(name) => options.connection.insert(name.into(), text).is_some(),
                _ => {
                    return plan_err!(
                        "unknown Postgres option '{name}': expected dbtable, dbschema, query, \
                         partition_column, partitions, max_connections, text_columns, or a \
                         connection parameter such as user or sslmode"
                    );
                }
            };
            if is_repeated {
                return plan_err!("the Postgres option '{name}' is given under two spellings");
            }
        }
        Ok(options)
    }
}

fn count(name: &str, value: &str) -> Result<usize> {
    match value.parse() {
        Ok(count @ 1..=MAX_COUNT) => Ok(count),
        _ => plan_err!("'{name}' must be a whole number from 1 to {MAX_COUNT}, not '{value}'"),
    }
}
