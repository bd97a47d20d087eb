//! The types of model that SQL can create and call.

mod matrix_factorization;

use std::fmt::Debug;
use std::sync::Arc;

use async_trait::async_trait;
use cairnflow_ops::Options;
use cairnflow_stores::{IfExists, ModelManifest};
use datafusion::common::{Result, not_impl_err, plan_datafusion_err};
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;

pub(crate) use matrix_factorization::MatrixFactorization;

/// Plans one `ML.*` call on one model.
pub type ModelFunction = Box<dyn Fn(CallArguments) -> Result<LogicalPlan> + Send + Sync>;

/// A value of `model_type`. Add one with [`SessionBuilder::model_type`](crate::SessionBuilder::model_type).
#[async_trait]
pub trait ModelType: Debug + Send + Sync {
    /// The value, in lower case.
    fn name(&self) -> &str;

    /// The plan that trains the model and publishes it in the store.
    async fn train(&self, session: &SessionState, model: NewModel) -> Result<LogicalPlan>;

    /// Gets ready to plan `ML.<function>` on a stored model. `function` is in lower case.
    async fn function(&self, session: &SessionState, model: ModelManifest, function: &str) -> Result<ModelFunction>;

    /// The plan for `RESUME RUN`, from a loop's recipe whose `model_type` is this one's name.
    async fn resume(&self, _session: &SessionState, _recipe: serde_json::Value) -> Result<LogicalPlan> {
        not_impl_err!("RESUME RUN for models of type '{}'", self.name())
    }
}

/// A `CREATE MODEL` statement.
#[derive(Debug)]
#[non_exhaustive]
pub struct NewModel {
    /// The model's name.
    pub name: String,
    /// What to do if the name is taken.
    pub if_exists: IfExists,
    /// Its options, apart from `model_type`.
    pub options: Options,
    /// The query after `AS`.
    pub input: LogicalPlan,
}

/// What an `ML.*` call was given after its model.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct CallArguments {
    /// The unnamed table or query.
    pub input: Option<LogicalPlan>,
    /// The table or query named `candidates`.
    pub candidates: Option<LogicalPlan>,
    /// The named values.
    pub options: Options,
}

#[derive(Clone, Debug)]
pub(crate) struct ModelTypes(Arc<[Arc<dyn ModelType>]>);

impl ModelTypes {
    pub(crate) fn new(types: impl Iterator<Item = Arc<dyn ModelType>>) -> Self {
        Self(types.collect())
    }

    pub(crate) fn get(&self, name: Option<&str>) -> Result<&Arc<dyn ModelType>> {
        self.0.iter().rfind(|known| name.is_some_and(|name| name.eq_ignore_ascii_case(known.name()))).ok_or_else(|| {
            let choices = self.0.iter().map(|known| known.name()).collect::<Vec<_>>().join("' or '");
            match name {
                Some(name) => plan_datafusion_err!("unknown model_type '{name}': use '{choices}'"),
                None => plan_datafusion_err!("CREATE MODEL needs OPTIONS (model_type = '{choices}')"),
            }
        })
    }
}
