//! `ML.RECOMMEND`.

use datafusion::common::Result;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::logical_expr::LogicalPlan;

use super::Ranking;
use super::node::Call;
use super::rank::{Excluded, RankJob, ranking_schema};
use crate::als::Model;
use crate::als::data::find_column;

/// Users whose seen items are looked through at once.
const SCANNED_USERS: usize = 1 << 14;

impl Model {
    /// The best items for each user: the user, the item, `score` and `rank`.
    ///
    /// With an input, only its users are answered. An input that has the item column and not the
    /// user column asks the other way round, for the best users for each of its items.
    pub fn recommend(&self, input: Option<LogicalPlan>, ranking: &Ranking) -> Result<LogicalPlan> {
        let (users, items) = (self.0.users.clone(), self.0.items.clone());
        let has = |column: &str| input.as_ref().map_or(Ok(None), |input| find_column(input.schema(), column));
        let is_for_items = has(&users.column)?.is_none() && has(&items.column)?.is_some();
        if is_for_items && input.as_ref().is_some_and(|input| input.schema().fields().len() > 1) {
            self.notice(&format!("the input has no column '{}', so users are ranked for its items", users.column));
        }
        let (asking, ranked) = if is_for_items { (items, users) } else { (users, items) };
        let Ranking { top_k, exclude_seen, .. } = *ranking;
        if exclude_seen {
            self.require_seen()?;
        }

        let inputs = [Some(self.ids_plan(&asking, input)?), ranking.candidate_ids(&ranked)?];
        let (model, schema) = (self.clone(), ranking_schema(asking.field(), ranked.field()));
        let description = format!("recommend, top_k={top_k}, exclude_seen={exclude_seen}");
        let call = Call::new(self, &description, schema.clone(), move |mut inputs: Vec<SendableRecordBatchStream>| {
            let (model, asking, ranked, schema) = (model.clone(), asking.clone(), ranked.clone(), schema.clone());
            async move {
                let rows = model.read_rows(&asking, inputs.remove(0)).await?;
                if let Some(cluster) = model.cluster_for(&rows).filter(|_| !is_for_items && inputs.is_empty()) {
                    return model.recommend_on(cluster, rows, top_k, exclude_seen).await;
                }
                let excluded = match (exclude_seen, is_for_items) {
                    (false, _) => Excluded::Nothing,
                    (true, false) => Excluded::Seen,
                    (true, true) => Excluded::Listed(model.raters_of(&rows).await?),
                };
                RankJob { model, asking, ranked, excluded, top_k }.into_batches(rows, inputs.pop(), schema).await
            }
        })?;
        call.keyed().on(inputs.into_iter().flatten())
    }

    /// By item, the users who have rated it. Items that are not `wanted` get none.
    async fn raters_of(&self, wanted: &[u32]) -> Result<Vec<Vec<u32>>> {
        let (mut raters, mut is_wanted) =
            (vec![Vec::new(); self.0.items.ids.len()], vec![false; self.0.items.ids.len()]);
        wanted.iter().for_each(|&item| is_wanted[item as usize] = true);
        let everyone: Vec<u32> = (0..self.0.users.ids.len() as u32).collect();
        for users in everyone.chunks(SCANNED_USERS) {
            for (&user, items) in users.iter().zip(self.seen_by(users).await?) {
                items
                    .into_iter()
                    .filter(|&item| is_wanted[item as usize])
                    .for_each(|item| raters[item as usize].push(user));
            }
            tokio::task::yield_now().await;
        }
        Ok(raters)
    }
}
