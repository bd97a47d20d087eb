//! Training, as a body for the loop operator.

mod held_out;
mod history;
mod ratings;
mod remote;
mod rounds;
mod settings;
mod states;
mod step;

use std::sync::Arc;

use async_trait::async_trait;
use cairnflow_runtime::remote::Crew;
use cairnflow_runtime::{
    Environment, Input, LoopBody, LoopContext, LoopDescription, Rounds, Stop, external, loop_plan,
};
use cairnflow_stores::{Error, IfExists, ModelManifest};
use datafusion::common::{DFSchema, Result, internal_err, plan_err};
use datafusion::dataframe::DataFrame;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use serde::{Deserialize, Serialize};

pub(super) use history::History;
pub(super) use remote::with_tasks;
pub(super) use settings::Settings;
pub(super) use step::half_step;

use super::data::{ColumnNames, find_column};
use super::{AlsOptions, MODEL_TYPE, Model, ModelInfo};

/// Raised if the states come to mean something else. Another way to solve can carry on from any factors.
const ALGORITHM_VERSION: u32 = 1;

/// A model to be trained: the typed form of `CREATE MODEL`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Training {
    name: String,
    options: AlsOptions,
    replace: bool,
}

impl Training {
    /// Trains the model `name`, which must not exist yet.
    pub fn new(name: impl Into<String>, options: AlsOptions) -> Self {
        Self { name: name.into(), options, replace: false }
    }

    /// Lets the new model take the place of one with its name, once it is trained and stored.
    pub fn or_replace(self) -> Self {
        Self { replace: true, ..self }
    }

    /// Trains and stores the model. After a crash, the same call carries on from the last checkpoint.
    pub async fn fit(self, ratings: DataFrame) -> Result<Model> {
        let ((session, ratings), name) = (ratings.into_parts(), self.name.clone());
        DataFrame::new(session.clone(), self.plan(&session, ratings).await?).collect().await?;
        ModelInfo::open(&session, &name).await?.load().await
    }

    /// The plan that trains and stores the model when it runs. It returns no rows.
    pub async fn plan(self, session: &SessionState, ratings: LogicalPlan) -> Result<LogicalPlan> {
        let options = &self.options;
        options.validate()?;
        let is_counted =
            options.is_implicit() && options.rating_col.is_none() && find_column(ratings.schema(), "rating")?.is_none();
        let names = ColumnNames {
            user: &options.user_col,
            item: &options.item_col,
            rating: (!is_counted).then(|| options.rating_col.as_deref().unwrap_or("rating")),
        };
        let has_other_columns = ratings.schema().fields().len() > 2;
        let ratings = names.select(ratings)?;
        if is_counted && has_other_columns {
            return plan_err!(
                "the input has no column 'rating': name one with rating_col, or select only the two id columns to count 1 a row"
            );
        }

        let warm_start = match &options.warm_start_from {
            Some(name) => match ModelInfo::find(session, name).await? {
                // `CREATE MODEL Movies` makes `movies`.
                None => ModelInfo::find(session, &name.to_lowercase()).await?,
                found => found,
            },
            None => None,
        };
        self.into_plan(session, ratings, warm_start).await
    }

    /// The plan that finishes a run from its stored inputs, given the recipe that it kept.
    pub async fn plan_from_recipe(session: &SessionState, recipe: serde_json::Value) -> Result<LogicalPlan> {
        let warm_start: Option<ModelManifest> =
            serde_json::from_value(recipe["warm_start"].clone()).map_err(external)?;
        let warm_start = warm_start.map(|manifest| ModelInfo::new(session, manifest)).transpose()?;
        let training: Self = serde_json::from_value(recipe).map_err(external)?;
        training.into_plan(session, LogicalPlanBuilder::empty(false).build()?, warm_start).await
    }

    async fn into_plan(
        self,
        session: &SessionState,
        ratings: LogicalPlan,
        warm_start: Option<ModelInfo>,
    ) -> Result<LogicalPlan> {
        // Known now, this should not be found out after hours of training.
        if Environment::of(session.config())?.store().models().exists(&self.name).await.map_err(external)?
            && !self.replace
        {
            return Err(external(Error::Invalid(format!(
                "model '{}' already exists: use CREATE OR REPLACE MODEL",
                self.name
            ))));
        }

        let options = &self.options;
        let mut recipe = serde_json::to_value(&self).map_err(external)?;
        recipe["model_type"] = MODEL_TYPE.into();
        recipe["warm_start"] = serde_json::to_value(warm_start.as_ref().map(ModelInfo::manifest)).map_err(external)?;
        let given =
            recipe["options"].as_object().into_iter().flatten().filter(|(name, _)| *name != "checkpoint_interval");
        let start = warm_start.as_ref().map(|model| model.manifest().id.to_string()).unwrap_or_default();
        let implied =
            [("the algorithm".to_owned(), ALGORITHM_VERSION.to_string()), ("the warm start".to_owned(), start)];

        let rounds = options.max_iterations.saturating_mul(options.trials().len() as u64);
        let description = LoopDescription {
            invariants: vec![rounds::RATINGS.to_owned()],
            states: states::NAMES[..if options.trials().len() > 1 { 5 } else { 3 }]
                .iter()
                .map(|&name| name.into())
                .collect(),
            step: "solve items, then users".to_owned(),
            parameters: Some(given.map(|(name, value)| (name.clone(), value.to_string())).chain(implied).collect()),
            checkpoint_interval: options.checkpoint_interval,
            sources: warm_start.iter().map(|model| model.manifest().dataset()).collect(),
            recipe: Some(recipe.clone()),
            ..LoopDescription::new(format!("model {}", self.name), Stop::After(rounds), Arc::new(DFSchema::empty()))
        };
        loop_plan(Arc::new(AlsLoop { training: self, warm_start, description }), vec![ratings])
    }

    fn if_exists(&self) -> IfExists {
        if self.replace { IfExists::Replace } else { IfExists::Fail }
    }
}

#[derive(Debug)]
struct AlsLoop {
    training: Training,
    warm_start: Option<ModelInfo>,
    description: LoopDescription,
}

#[async_trait(?Send)]
impl LoopBody for AlsLoop {
    fn description(&self) -> &LoopDescription {
        &self.description
    }

    async fn prepare(&self, mut inputs: Vec<Input>, context: &LoopContext) -> Result<Box<dyn Rounds>> {
        let Some(input) = inputs.pop() else { return internal_err!("ALS has one input") };
        context.environment().store().models().check_writable(&self.training.name).await.map_err(external)?;
        let options = &self.training.options;
        let ratings = match context.environment().cluster() {
            Some(cluster) => remote::block(Crew::for_loop(cluster, context).await?, input, options, context).await?,
            None => ratings::Ratings::read(input, options, context).await?,
        };
        Ok(Box::new(rounds::AlsRounds::new(self.training.clone(), self.warm_start.clone(), ratings, context.clone())))
    }
}
