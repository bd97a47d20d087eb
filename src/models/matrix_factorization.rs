//! ALS as a type of model: SQL's names for the typed API.

use std::sync::Arc;

use async_trait::async_trait;
use cairnflow_ops::als::{AlsOptions, MODEL_TYPE, Model, ModelInfo, Ranking, Training};
use cairnflow_ops::nearest;
use cairnflow_stores::{IfExists, ModelManifest};
use datafusion::arrow::array::RecordBatch;
use datafusion::common::{Result, plan_datafusion_err, plan_err};
use datafusion::datasource::{MemTable, provider_as_source};
use datafusion::execution::SessionState;
use datafusion::execution::memory_pool::MemoryLimit;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use parking_lot::Mutex;

use super::{CallArguments, ModelFunction, ModelType, NewModel};

/// Models stay loaded between statements while they fit in this share of the memory pool.
const CACHE_SHARE: usize = 4;
const MOST_CACHED: usize = 8;

/// Whether a function has an input, and what else it takes.
#[derive(Clone, Copy)]
enum Function {
    Alone(fn(&Model) -> Result<LogicalPlan>),
    Predict,
    /// Its input is optional, and it may take `exclude_seen`.
    Rank(fn(&Model, Option<LogicalPlan>, &Ranking) -> Result<LogicalPlan>, bool),
    Judge(fn(&Model, LogicalPlan, &Ranking) -> Result<LogicalPlan>),
}

const FUNCTIONS: [(&str, Function); 8] = [
    ("predict", Function::Predict),
    ("recommend", Function::Rank(Model::recommend, true)),
    ("similar_items", Function::Rank(Model::similar_items, false)),
    ("similar_users", Function::Rank(Model::similar_users, false)),
    ("fold_in", Function::Judge(Model::fold_in)),
    ("evaluate", Function::Judge(Model::evaluate)),
    ("user_factors", Function::Alone(Model::user_factors)),
    ("item_factors", Function::Alone(Model::item_factors)),
];
/// These read no factors.
const DESCRIPTIONS: [&str; 2] = ["training_info", "trial_info"];

#[derive(Debug, Default)]
pub(crate) struct MatrixFactorization {
    /// Most recently used last.
    loaded: Mutex<Vec<Model>>,
}

impl MatrixFactorization {
    pub(crate) async fn load(&self, session: &SessionState, manifest: ModelManifest) -> Result<Model> {
        let cached = self.loaded.lock().extract_if(.., |model| model.info().manifest().name == manifest.name).next();
        let model = match cached.filter(|model| model.info().manifest().id == manifest.id) {
            Some(model) => model,
            None => ModelInfo::new(session, manifest)?.load().await?,
        };

        let room = match session.runtime_env().memory_pool.memory_limit() {
            MemoryLimit::Finite(limit) => (limit / CACHE_SHARE) as u64,
            MemoryLimit::Infinite | MemoryLimit::Unknown => u64::MAX,
        };
        let size = |model: &Model| model.info().manifest().size();
        let mut loaded = self.loaded.lock();
        loaded.push(model.clone());
        while loaded.len() > MOST_CACHED || loaded.iter().map(size).sum::<u64>() > room {
            loaded.remove(0);
        }
        Ok(model)
    }
}

#[async_trait]
impl ModelType for MatrixFactorization {
    fn name(&self) -> &str {
        MODEL_TYPE
    }

    async fn train(&self, session: &SessionState, model: NewModel) -> Result<LogicalPlan> {
        // Training has better uses for the memory.
        self.loaded.lock().clear();
        let training = Training::new(model.name, AlsOptions::parse(model.options)?);
        let training = if model.if_exists == IfExists::Replace { training.or_replace() } else { training };
        training.plan(session, model.input).await
    }

    async fn resume(&self, session: &SessionState, recipe: serde_json::Value) -> Result<LogicalPlan> {
        Training::plan_from_recipe(session, recipe).await
    }

    async fn function(&self, session: &SessionState, model: ModelManifest, function: &str) -> Result<ModelFunction> {
        let title = format!("ML.{}", function.to_uppercase());
        if let Some(name) = DESCRIPTIONS.into_iter().find(|name| *name == function) {
            let info = ModelInfo::new(session, model)?;
            let rows = if name == "trial_info" { info.trial_info().await? } else { info.training_info().await? };
            return Ok(Box::new(move |arguments| {
                no_arguments(arguments, &title).and_then(|()| table(name, rows.clone()))
            }));
        }
        let Some((_, function)) = FUNCTIONS.into_iter().find(|(name, _)| *name == function) else {
            let names = [&FUNCTIONS.map(|(name, _)| name)[..], &DESCRIPTIONS].concat();
            let advice = nearest(function, names.iter().copied()).map_or(names.join(", ML."), str::to_owned);
            return plan_err!("there is no function {title}: try ML.{}", advice.to_uppercase());
        };
        let model = self.load(session, model).await?;
        Ok(Box::new(move |arguments| function.plan(&model, arguments, &title)))
    }
}

impl Function {
    fn plan(self, model: &Model, mut arguments: CallArguments, title: &str) -> Result<LogicalPlan> {
        let no_input = || plan_datafusion_err!("{title} needs an input after the model: TABLE name, or (a query)");
        let plan = match self {
            Self::Alone(plan) => plan(model),
            Self::Predict => model.predict(arguments.input.take().ok_or_else(no_input)?),
            Self::Rank(plan, takes_seen) => plan(model, arguments.input.take(), &ranking(&mut arguments, takes_seen)?),
            Self::Judge(plan) => {
                plan(model, arguments.input.take().ok_or_else(no_input)?, &ranking(&mut arguments, true)?)
            }
        };
        no_arguments(arguments, title).and(plan)
    }
}

fn ranking(arguments: &mut CallArguments, takes_seen: bool) -> Result<Ranking> {
    let (defaults, options) = (Ranking::default(), &mut arguments.options);
    Ok(Ranking {
        top_k: options.take("top_k")?.unwrap_or(defaults.top_k),
        exclude_seen: if takes_seen { options.take("exclude_seen")? } else { None }.unwrap_or(defaults.exclude_seen),
        candidates: arguments.candidates.take(),
    })
}

/// Fails if any argument is left over.
fn no_arguments(arguments: CallArguments, title: &str) -> Result<()> {
    match arguments {
        CallArguments { input: Some(_), .. } => plan_err!("{title} takes no input"),
        CallArguments { candidates: Some(_), .. } => plan_err!("{title} takes no candidates"),
        CallArguments { options, .. } => {
            options.finish(&format!("argument of {title}"), &[("k", "top_k"), ("n", "top_k")])
        }
    }
}

fn table(name: &str, rows: RecordBatch) -> Result<LogicalPlan> {
    let table = MemTable::try_new(rows.schema(), vec![vec![rows]])?;
    LogicalPlanBuilder::scan(name, provider_as_source(Arc::new(table)), None)?.build()
}
