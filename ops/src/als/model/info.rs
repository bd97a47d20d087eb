//! A stored model, before its factors are read.

use std::fmt;
use std::sync::Arc;

use cairnflow_runtime::{Environment, external};
use cairnflow_stores::{FileRef, ModelManifest};
use datafusion::arrow::array::{ArrayRef, BooleanArray, Float64Array, Int64Array, RecordBatch};
use datafusion::common::{Result, plan_datafusion_err, plan_err};
use datafusion::execution::SessionState;
use datafusion::execution::runtime_env::RuntimeEnv;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};

use super::{HISTORY, Metadata, Trained, parquet};
use crate::als::train::History;
use crate::als::{AlsOptions, MODEL_TYPE};

const PARTS_IN_FLIGHT: usize = 4;

/// One version of a model: its description, and the way to its files. Cheap to clone.
#[derive(Clone)]
pub struct ModelInfo {
    manifest: Arc<ModelManifest>,
    pub(in crate::als) metadata: Arc<Metadata>,
    pub(in crate::als) environment: Arc<Environment>,
    pub(in crate::als) runtime: Arc<RuntimeEnv>,
}

impl ModelInfo {
    /// The current version of the model `name`.
    pub async fn open(session: &SessionState, name: &str) -> Result<Self> {
        Self::new(session, crate::open_manifest(session, name).await?)
    }

    pub(in crate::als) async fn find(session: &SessionState, name: &str) -> Result<Option<Self>> {
        let manifest = Environment::of(session.config())?.store().models().get(name).await.map_err(external)?;
        manifest.map(|manifest| Self::new(session, manifest)).transpose()
    }

    /// The version that `manifest` describes.
    pub fn new(session: &SessionState, manifest: ModelManifest) -> Result<Self> {
        Self::within(Environment::of(session.config())?, session.runtime_env().clone(), manifest)
    }

    pub(in crate::als) fn within(
        environment: Arc<Environment>,
        runtime: Arc<RuntimeEnv>,
        manifest: ModelManifest,
    ) -> Result<Self> {
        if manifest.model_type != MODEL_TYPE {
            return plan_err!("model '{}' is of type '{}', not '{MODEL_TYPE}'", manifest.name, manifest.model_type);
        }
        let metadata = Arc::new(serde_json::from_value(manifest.metadata.clone()).map_err(external)?);
        Ok(Self { manifest: Arc::new(manifest), metadata, environment, runtime })
    }

    /// Its name, version and files.
    pub fn manifest(&self) -> &ModelManifest {
        &self.manifest
    }

    /// Its rank.
    pub fn num_factors(&self) -> usize {
        self.metadata.num_factors
    }

    /// The options that it was trained with. An imported model has none.
    pub fn options(&self) -> Option<&AlsOptions> {
        self.metadata.trained.as_ref().map(|trained| &trained.options)
    }

    /// `ML.TRAINING_INFO`: a row for each iteration of the trial that was kept.
    pub async fn training_info(&self) -> Result<RecordBatch> {
        let (history, best_trial) = (self.history().await?, self.trained("training history")?.best_trial);
        let rounds = history.trials().nth(best_trial).unwrap_or_default();
        Ok(History(rounds.to_vec()).to_batch()?.project(&[1, 2, 3, 4])?)
    }

    /// `ML.TRIAL_INFO`: a row for each combination of candidates.
    pub async fn trial_info(&self) -> Result<RecordBatch> {
        let (history, Trained { trials, best_trial, .. }) = (self.history().await?, self.trained("trials")?);
        let endings: Vec<_> = history.trials().filter_map(|rounds| rounds.last()).collect();
        let whole = |value: &dyn Fn(usize) -> usize| -> ArrayRef {
            Arc::new(Int64Array::from_iter_values((0..endings.len()).map(|trial| value(trial) as i64)))
        };
        let real = |value: &dyn Fn(usize) -> Option<f64>| -> ArrayRef {
            Arc::new(Float64Array::from_iter((0..endings.len()).map(value)))
        };
        let is_optimal = BooleanArray::from_iter((0..endings.len()).map(|trial| Some(trial == *best_trial)));
        Ok(RecordBatch::try_from_iter([
            ("trial_id", whole(&|trial| trial + 1)),
            ("num_factors", whole(&|trial| trials[trial].num_factors)),
            ("l2_reg", real(&|trial| Some(trials[trial].l2_reg))),
            ("reg_param", real(&|trial| Some(trials[trial].reg_param))),
            ("wals_alpha", real(&|trial| trials[trial].wals_alpha)),
            ("iterations", whole(&|trial| endings[trial].iteration as usize + 1)),
            ("loss", real(&|trial| Some(endings[trial].loss))),
            ("eval_loss", real(&|trial| endings[trial].eval_loss)),
            ("is_optimal", Arc::new(is_optimal)),
        ])?)
    }

    pub(in crate::als) fn trained(&self, wanted: &str) -> Result<&Trained> {
        let name = &self.manifest.name;
        self.metadata
            .trained
            .as_ref()
            .ok_or_else(|| plan_datafusion_err!("model '{name}' was imported, so it has no {wanted}"))
    }

    /// The files of one of its tables, in order.
    pub(in crate::als) fn parts(&self, table: &str) -> Vec<FileRef> {
        let number = |file: &FileRef| {
            file.name.strip_prefix(table)?.strip_prefix('-')?.strip_suffix(".parquet")?.parse::<usize>().ok()
        };
        let mut parts: Vec<_> = self.manifest.files.iter().filter(|file| number(file).is_some()).cloned().collect();
        parts.sort_by_key(number);
        parts
    }

    pub(in crate::als) async fn read(self, part: FileRef) -> Result<Vec<RecordBatch>> {
        let file = self.environment.store().models().read(&self.manifest, &part).await.map_err(external)?;
        self.environment.compute(|| parquet::decode(file)).await
    }

    /// The rows of one of its tables, in order.
    pub(in crate::als) fn batches(&self, table: &str) -> BoxStream<'static, Result<RecordBatch>> {
        let reads: Vec<_> = self.parts(table).into_iter().map(|part| self.clone().read(part)).collect();
        let parts = stream::iter(reads).buffered(PARTS_IN_FLIGHT);
        parts.map_ok(|batches| stream::iter(batches).map(Ok)).try_flatten().boxed()
    }

    async fn history(&self) -> Result<History> {
        let (mut batches, mut history) = (self.batches(HISTORY), History::default());
        while let Some(batch) = batches.try_next().await? {
            history.extend(&batch);
        }
        Ok(history)
    }
}

impl fmt::Debug for ModelInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ModelInfo").field("name", &self.manifest.name).field("id", &self.manifest.id).finish()
    }
}
