//! A DataFusion session with Cairnflow added.

mod builder;
mod planner;

use std::sync::Arc;

use cairnflow_ops::als::Model;
use cairnflow_ops::open_manifest;
use cairnflow_runtime::Environment;
use cairnflow_stores::Store;
use datafusion::common::Result;
use datafusion::prelude::{DataFrame, SessionContext};

pub use builder::SessionBuilder;

use crate::models::{MatrixFactorization, ModelTypes};
use crate::{Parameters, sql};

/// Runs Cairnflow's SQL on a `SessionContext`. A clone shares everything.
#[derive(Clone)]
pub struct Session {
    context: SessionContext,
    environment: Arc<Environment>,
    pub(crate) model_types: ModelTypes,
    matrix_factorization: Arc<MatrixFactorization>,
}

impl Session {
    /// Starts with the defaults: the store `.cairnflow`, every core, and a safe share of the memory.
    pub fn builder() -> SessionBuilder {
        SessionBuilder::default()
    }

    /// Plans one statement: DataFusion's SQL, with files as tables, or Cairnflow's.
    ///
    /// As in `SessionContext::sql`, a statement that defines something, such as `CREATE MODEL`, has
    /// been carried out when this returns. A query, `COPY` or `INSERT` runs when its result is read.
    pub async fn sql(&self, statement: &str) -> Result<DataFrame> {
        self.sql_with(statement, &Parameters::default()).await
    }

    /// As [`sql`](Self::sql), with values for the statement's `$name`s.
    pub async fn sql_with(&self, statement: &str, parameters: &Parameters) -> Result<DataFrame> {
        sql::execute(self, statement, parameters).await
    }

    /// The current version of a recommender. Recent models stay loaded while they fit in a quarter of the pool.
    pub async fn model(&self, name: &str) -> Result<Model> {
        let state = self.context.state();
        self.matrix_factorization.load(&state, open_manifest(&state, name).await?).await
    }

    /// The context, for registering tables and building `DataFrame`s.
    pub fn context(&self) -> &SessionContext {
        &self.context
    }

    /// The store, whose own methods list, drop and rename models, show runs, and vacuum.
    pub fn store(&self) -> &Store {
        self.environment.store()
    }

    /// Waits for cancelled loops to record how they ended, and for lineage to leave.
    /// Call it before the process ends.
    pub async fn settle(&self) {
        self.environment.settle().await;
    }

    pub(crate) fn notice(&self, message: &str) {
        self.environment.observer().notice(message);
    }
}

impl std::fmt::Debug for Session {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Session").field("store", self.store()).finish_non_exhaustive()
    }
}
