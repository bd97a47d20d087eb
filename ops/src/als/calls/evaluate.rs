//! `ML.EVALUATE`.

use std::sync::Arc;

use cairnflow_kernels::blocking::Duplicates;
use cairnflow_kernels::topk::Hit;
use cairnflow_runtime::Table;
use datafusion::arrow::array::{ArrayRef, Float64Array, Int64Array, RecordBatch};
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::{Result, plan_datafusion_err};
use datafusion::execution::SendableRecordBatchStream;
use datafusion::logical_expr::LogicalPlan;
use futures::{StreamExt, TryStreamExt, stream};

use super::Ranking;
use super::node::Call;
use super::rank::{Excluded, RankJob};
use crate::als::data::{Blocks, Interactions, UNKNOWN};
use crate::als::metrics::{Errors, RankingQuality, relevant_items};
use crate::als::{FeedbackType, Model};

const EXPLICIT_METRICS: &[&str] = &["rmse", "mean_absolute_error", "r2_score"];
const IMPLICIT_METRICS: &[&str] = &["precision", "recall", "mean_average_precision", "ndcg"];

/// The rows of a test set whose user and item are both known.
struct TestSet {
    blocks: Blocks,
    /// The model's row for each row of `blocks`.
    users: Vec<u32>,
    skipped: usize,
}

impl Model {
    /// One row of metrics, then `rows_evaluated` and `rows_skipped`. A metric that the rows do not
    /// define is NULL. `ranking` applies to implicit feedback alone.
    pub fn evaluate(&self, input: LogicalPlan, ranking: &Ranking) -> Result<LogicalPlan> {
        let name = &self.0.info.manifest().name;
        let is_implicit = FeedbackType::Implicit == self.0.info.metadata.feedback_type.ok_or_else(|| {
            plan_datafusion_err!(
                "model '{name}' was imported without its kind of feedback: import it with OPTIONS (feedback_type = …)"
            )
        })?;
        let Ranking { top_k, exclude_seen, .. } = *ranking;
        if is_implicit && exclude_seen {
            self.require_seen()?;
        }
        let inputs = [Some(self.interactions_plan(input, is_implicit)?), ranking.candidate_ids(&self.0.items)?];

        let metrics = if is_implicit { IMPLICIT_METRICS } else { EXPLICIT_METRICS };
        let metrics = metrics.iter().map(|&metric| Field::new(metric, DataType::Float64, true));
        let counts = ["rows_evaluated", "rows_skipped"].map(|count| Field::new(count, DataType::Int64, false));
        let (model, schema) = (self.clone(), Arc::new(Schema::new(metrics.chain(counts).collect::<Vec<_>>())));
        let call = Call::new(self, "evaluate", schema.clone(), move |mut inputs: Vec<SendableRecordBatchStream>| {
            let (model, schema) = (model.clone(), schema.clone());
            async move {
                let (table, environment, reader) = (
                    Table::collect(inputs.remove(0), &model.0.shelf).await?,
                    model.0.info.environment.clone(),
                    model.clone(),
                );
                let test = environment.compute(move || reader.test_set(table)).await?;
                let counts = [test.blocks.ratings(), test.skipped]
                    .map(|count| Arc::new(Int64Array::from(vec![count as i64])) as ArrayRef);
                let metrics = match is_implicit {
                    true => model.ranking_metrics(test, inputs.pop(), top_k, exclude_seen).await?,
                    false => environment.compute(move || model.error_metrics(&test)).await?,
                };
                let metrics = metrics.into_iter().map(|metric| Arc::new(Float64Array::from(vec![metric])) as ArrayRef);
                Ok(stream::iter([Ok(RecordBatch::try_new(schema, metrics.chain(counts).collect())?)]).boxed())
            }
        })?;
        call.on(inputs.into_iter().flatten())
    }

    fn test_set(&self, table: Table) -> Result<TestSet> {
        let workspace = self.workspace();
        let interactions = Interactions::new(table, &workspace)?;
        let rows = interactions.rows();
        let (ids, blocks, _) = interactions.into_blocks(&self.0.items.ids, Duplicates::Keep, &workspace)?;
        let users = self.0.users.ids.rows_of(ids.values())?;
        let blocks = blocks.filter(|user, _, _| users[user] != UNKNOWN, &workspace)?;
        Ok(TestSet { skipped: rows - blocks.ratings(), blocks, users })
    }

    fn error_metrics(&self, test: &TestSet) -> Result<Vec<Option<f64>>> {
        let errors = test.blocks.map(|rows, block| {
            let pairs = rows
                .enumerate()
                .flat_map(|(row, user)| block.row(row).0.iter().map(move |&item| (test.users[user], item)));
            Ok(Errors::of(block.values, &self.scores(pairs)?))
        })?;
        let errors: Errors = errors.into_iter().sum::<Result<_>>()?;
        Ok(vec![errors.mean_squared_error().map(f64::sqrt), errors.mean_absolute_error(), errors.r2_score()])
    }

    async fn ranking_metrics(
        self,
        test: TestSet,
        among: Option<SendableRecordBatchStream>,
        top_k: usize,
        exclude_seen: bool,
    ) -> Result<Vec<Option<f64>>> {
        let gather = move || {
            let wanted = test.blocks.map(|rows, block| {
                rows.enumerate()
                    .map(|(row, user)| (test.users[user], relevant_items(block.row(row))))
                    .collect::<Vec<_>>()
            })?;
            let mut wanted: Vec<_> = wanted.into_iter().flatten().filter(|(_, items)| !items.is_empty()).collect();
            wanted.sort_unstable_by_key(|(user, _)| *user);
            Ok(wanted)
        };
        let wanted = self.0.info.environment.compute(gather).await?;
        let rows = wanted.iter().map(|(user, _)| *user).collect();
        let judge = move |users: &[u32], rankings: Vec<Vec<Hit>>| {
            let wanted = &wanted[wanted.partition_point(|(user, _)| *user < users[0])..];
            Ok(rankings
                .iter()
                .zip(wanted)
                .map(|(hits, (_, relevant))| RankingQuality::of(hits, relevant, top_k))
                .sum::<RankingQuality>())
        };

        let excluded = if exclude_seen { Excluded::Seen } else { Excluded::Nothing };
        let job = RankJob {
            asking: self.0.users.clone(),
            ranked: self.0.items.clone(),
            excluded,
            top_k,
            model: self.clone(),
        };
        let qualities: Vec<RankingQuality> = job.run(rows, among, judge).await?.try_collect().await?;
        let means = qualities.into_iter().sum::<RankingQuality>().means().to_vec();
        if exclude_seen && means.iter().all(|&mean| mean == Some(0.0)) {
            self.notice("nothing was hit. If these rows trained it, they are left out: pass exclude_seen => false");
        }
        Ok(means)
    }
}
