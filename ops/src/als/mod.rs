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

/// Lets an executor train these models and recommend from them.
pub fn with_tasks(tasks: cairnflow_runtime::remote::Tasks) -> cairnflow_runtime::remote::Tasks {
    train::with_tasks(tasks).with::<calls::RankUsers>()
}

/// Instruction sets round differently, so with a mixture a result would depend on where each task ran.
fn require_isa(of_the_driver: &str) -> datafusion::common::Result<()> {
    match isa()?.name() {
        own if own == of_the_driver => Ok(()),
        own => datafusion::common::exec_err!(
            "it computes with {own}, and the driver with {of_the_driver}: set CAIRNFLOW_ISA to one that all hosts have"
        ),
    }
}

fn isa() -> datafusion::common::Result<cairnflow_kernels::Isa> {
    cairnflow_kernels::Isa::chosen().map_err(datafusion::common::DataFusionError::Configuration)
}
