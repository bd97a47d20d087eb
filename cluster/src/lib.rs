//! Cairnflow on an Apache Ballista cluster.
//!
//! A [`Scheduler`] and some [`Executor`]s are Ballista's own, with Cairnflow's operators and stores.
//! [`connect`] makes a session their driver, and nothing else in a program changes:
//!
//! ```no_run
//! use cairnflow::{Session, stores::Store};
//!
//! # async fn train() -> Result<(), Box<dyn std::error::Error>> {
//! let session = Session::builder().store(Store::open("s3://bucket/models")?).build()?;
//! cairnflow_cluster::connect(&session, "df://scheduler:50050").await?;
//! session
//!     .sql("CREATE MODEL m OPTIONS (model_type = 'matrix_factorization') AS SELECT * FROM 's3://bucket/ratings/'")
//!     .await?;
//! # Ok(())
//! # }
//! ```
//!
//! The driver plans each statement, and `offload` marks the parts that executors can run. Those, and
//! the tasks of loops, reach Ballista as physical plans.

mod address;
mod client;
mod codec;
mod driver;
mod executor;
mod logs;
mod offload;
mod remote;
mod scheduler;
mod task;

pub use driver::connect;
pub use executor::Executor;
pub use logs::forward_logs;
pub use scheduler::Scheduler;

/// A plan lists its files, so that of a large job is well past gRPC's usual limit.
const MOST_MESSAGE_BYTES: u32 = 512 << 20;
