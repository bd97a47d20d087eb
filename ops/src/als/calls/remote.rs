//! Recommending for many users on a cluster. Each executor loads the model, and ranks a run of them.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use cairnflow_runtime::remote::{Cluster, Crew, Site, Task};
use cairnflow_stores::{FileRef, ModelManifest};
use datafusion::arrow::array::RecordBatch;
use datafusion::common::Result;
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::node::Batches;
use super::rank::{Excluded, RankJob, ranking_schema};
use crate::als::{Model, ModelInfo, isa, require_isa};

/// Fewer users than this, unless they are all, are answered sooner than executors could load the model.
const LEAST_USERS: usize = 10_000;
/// A task gives about this many rows, so that results stream, and a `LIMIT` ends the work early.
const TASK_HITS: usize = 1 << 20;

impl Model {
    /// The session's cluster, if it has one and these users are worth sending there.
    pub(super) fn cluster_for(&self, users: &[u32]) -> Option<Arc<dyn Cluster>> {
        self.0.info.environment.cluster().filter(|_| users.len() >= LEAST_USERS.min(self.0.users.ids.len()))
    }

    /// The rankings of `users`, which rise.
    pub(super) async fn recommend_on(
        self,
        cluster: Arc<dyn Cluster>,
        users: Vec<u32>,
        top_k: usize,
        exclude_seen: bool,
    ) -> Result<Batches> {
        let info = &self.0.info;
        let crew = Arc::new(Crew::gather(cluster, &info.environment, &info.runtime, &self.0.shelf).await?);
        let users_at_once = crew.executors() * (TASK_HITS / top_k.min(self.0.items.ids.len()).max(1)).max(1);
        let (isa, manifest) = (isa()?.name(), info.manifest().clone());

        let waves = (0..users.len()).step_by(users_at_once);
        let rank_wave = move |first: usize| {
            let (crew, wave) = (crew.clone(), &users[first..users.len().min(first + users_at_once)]);
            let task = |share: Range<usize>| {
                let runs = wave[share].chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..run[run.len() - 1] + 1);
                RankUsers { isa: isa.to_owned(), model: manifest.clone(), users: runs.collect(), top_k, exclude_seen }
            };
            let tasks = crew.shares(wave.iter().map(|_| 1)).into_iter().map(task).collect();
            async move {
                let files = crew.run(tasks).await?.into_iter().flatten();
                Result::<_>::Ok(stream::iter(files).then(move |file| take_file(crew.clone(), file)))
            }
        };
        let files = stream::iter(waves).then(rank_wave).try_flatten();
        Ok(files.map_ok(|batches| stream::iter(batches).map(Ok)).try_flatten().boxed())
    }
}

async fn take_file(crew: Arc<Crew>, file: FileRef) -> Result<Vec<RecordBatch>> {
    let batches = crew.site().read(&file).await?;
    crew.site().scratch().discard([file]).await;
    Ok(batches)
}

/// Writes the rankings of some users, if they have any.
#[derive(Serialize, Deserialize)]
pub(in crate::als) struct RankUsers {
    isa: String,
    model: ModelManifest,
    users: Vec<Range<u32>>,
    top_k: usize,
    exclude_seen: bool,
}

#[async_trait]
impl Task for RankUsers {
    const KIND: &'static str = "als.recommend";
    type Output = Option<FileRef>;

    async fn run(self, site: Site) -> Result<Self::Output> {
        require_isa(&self.isa)?;
        let version = self.model.id.to_string();
        let model: Model = match site.recall(&version) {
            Some(model) => model,
            None => {
                let info = ModelInfo::within(site.environment().clone(), site.runtime().clone(), self.model)?;
                info.load_onto(site.shelf().clone()).await?
            }
        };
        site.remember(&version, model.clone());

        let (asking, ranked) = (model.0.users.clone(), model.0.items.clone());
        let excluded = if self.exclude_seen { Excluded::Seen } else { Excluded::Nothing };
        let (users, schema) =
            (self.users.into_iter().flatten().collect(), ranking_schema(asking.field(), ranked.field()));
        let job = RankJob { model, asking, ranked, excluded, top_k: self.top_k };
        let batches: Vec<_> = job.into_batches(users, None, schema).await?.try_collect().await?;
        if batches.is_empty() { Ok(None) } else { site.write(|| Ok(batches)).await.map(Some) }
    }
}
