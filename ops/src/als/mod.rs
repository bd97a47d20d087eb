//! Recommenders by alternating least squares.
//!
//! In the loop operator's terms, the ratings blocked by user and by item are the invariants, the two
//! factor tables are the states, and a round is two half-steps that solve blocks independently.
//! [`Training`] describes a fit, and gives a [`Model`].

mod calls;
mod data;
mod metrics;
mod model;
mod options;
mod spark;
mod train;

pub use calls::{CallPlanner, PushFilterIntoCall, Ranking, models_called_by};
pub use model::{Model, ModelInfo, Recommendation};
pub use options::{AlsOptions, Candidates, FeedbackType, SolverChoice};
pub use spark::{ImportOptions, import_spark};
pub use train::Training;

/// The `model_type` of these models.
pub const MODEL_TYPE: &str = "matrix_factorization";

fn isa() -> datafusion::common::Result<cairnflow_kernels::Isa> {
    cairnflow_kernels::Isa::chosen().map_err(datafusion::common::DataFusionError::Configuration)
}
