//! `ML.SIMILAR_ITEMS` and `ML.SIMILAR_USERS`.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::logical_expr::LogicalPlan;

use super::Ranking;
use super::node::Call;
use super::rank::{Excluded, RankJob, ranking_schema};
use crate::als::Model;
use crate::als::model::Side;

impl Model {
    /// For each item, or each of an input's, the others whose factors have the greatest cosine with
    /// its own: the item, `similar_item`, `score` and `rank`. `exclude_seen` has no meaning here.
    pub fn similar_items(&self, input: Option<LogicalPlan>, ranking: &Ranking) -> Result<LogicalPlan> {
        self.similar(self.0.items.clone(), "similar_item", input, ranking)
    }

    /// As [`similar_items`](Self::similar_items), with `similar_user`.
    pub fn similar_users(&self, input: Option<LogicalPlan>, ranking: &Ranking) -> Result<LogicalPlan> {
        self.similar(self.0.users.clone(), "similar_user", input, ranking)
    }

    fn similar(
        &self,
        side: Arc<Side>,
        column: &str,
        input: Option<LogicalPlan>,
        ranking: &Ranking,
    ) -> Result<LogicalPlan> {
        let inputs = [Some(self.ids_plan(&side, input)?), ranking.candidate_ids(&side)?];
        let (model, top_k, schema) =
            (self.clone(), ranking.top_k, ranking_schema(side.field(), side.field().with_name(column)));
        let description = format!("{column}s, top_k={top_k}");
        let call = Call::new(self, &description, schema.clone(), move |mut inputs: Vec<SendableRecordBatchStream>| {
            let (model, side, schema) = (model.clone(), side.clone(), schema.clone());
            async move {
                let (rows, shelf) = (model.read_rows(&side, inputs.remove(0)).await?, model.0.shelf.clone());
                let directions = Arc::new(model.0.info.environment.compute(move || side.directions(&shelf)).await?);
                let job = RankJob {
                    model,
                    asking: directions.clone(),
                    ranked: directions,
                    excluded: Excluded::Itself,
                    top_k,
                };
                job.into_batches(rows, inputs.pop(), schema).await
            }
        })?;
        call.keyed().on(inputs.into_iter().flatten())
    }
}
