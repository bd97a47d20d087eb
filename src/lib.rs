//! Loops that checkpoint and resume, and ALS recommenders on top of them, for DataFusion.
//!
//! A [`Session`] is a `SessionContext` with Cairnflow added. It runs the extended SQL, and the typed
//! API in [`als`] works on its `DataFrame`s.
//!
//! ```
//! use cairnflow::{Session, stores::Store};
//!
//! # #[tokio::main]
//! # async fn main() -> datafusion::error::Result<()> {
//! let session = Session::builder().store(Store::in_memory()).build()?;
//! session
//!     .sql(
//!         "CREATE MODEL shop OPTIONS (model_type = 'matrix_factorization', feedback_type = 'implicit') AS
//!          SELECT * FROM (VALUES ('ann', 'tea'), ('ann', 'milk'), ('bob', 'tea')) AS t(user, item)",
//!     )
//!     .await?;
//!
//! let best = session.model("shop").await?.recommend_for("bob", 1).await?;
//! assert_eq!(best[0].item.to_string(), "milk");
//! # Ok(())
//! # }
//! ```

mod files;
mod models;
mod session;
mod sql;
mod system;

#[cfg(doctest)]
#[doc = include_str!("../docs/loops.md")]
#[doc = include_str!("../docs/rust.md")]
#[doc = include_str!("../docs/stores.md")]
struct Manual;

pub use cairnflow_ops::als;
pub use files::CsvInteger;
pub use models::{CallArguments, ModelFunction, ModelType, NewModel};
pub use session::{Session, SessionBuilder};
pub use sql::{Parameters, split_statements};
pub use {
    cairnflow_connectors as connectors, cairnflow_ops as ops, cairnflow_runtime as runtime, cairnflow_stores as stores,
    datafusion,
};
