//! Postgres and Greenplum tables for DataFusion.
//!
//! A scan splits its table by itself, reads every part from one snapshot, and streams the rows
//! into Arrow in constant memory. [`register`] adds the SQL syntax to a session:
//!
//! ```sql
//! CREATE EXTERNAL TABLE ratings STORED AS POSTGRES
//! LOCATION 'postgresql://reader@db/shop' OPTIONS (dbtable 'ratings');
//! ```
//!
//! [`PostgresTable`] is one table for programs that register their own, and [`PostgresCatalog`]
//! is a whole database.

mod catalog;
mod connect;
mod insert;
mod options;
mod scan;
mod source;
mod sql;
mod table;
mod types;
mod wide_rows;

use std::sync::Arc;

use datafusion::execution::{SessionState, SessionStateBuilder};

pub use catalog::PostgresCatalog;
pub use connect::redact;
pub use scan::SharedScan;
pub use table::PostgresTable;

/// Teaches a new session `STORED AS POSTGRES` and `STORED AS GREENPLUM`, and to size its batches and
/// Parquet row groups by bytes when it reads wide rows from them.
pub fn register(state: &mut SessionState) {
    *state = SessionStateBuilder::new_from_existing(state.clone())
        .with_session_id(state.session_id().to_owned())
        .with_physical_optimizer_rule(Arc::new(wide_rows::FitWideRows))
        .build();
    for name in ["POSTGRES", "GREENPLUM"] {
        let factories = state.table_factories_mut();
        factories.insert(name.to_owned(), Arc::new(table::Factory));
    }
}
