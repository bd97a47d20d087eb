//! `ML.FOLD_IN`: one exact half-step for users whom the model has not seen.

use std::sync::Arc;

use cairnflow_kernels::Factors;
use cairnflow_kernels::als::sample_by_count;
use cairnflow_kernels::blocking::Duplicates;
use cairnflow_runtime::Table;
use datafusion::arrow::datatypes::Field;
use datafusion::common::{Result, plan_datafusion_err};
use datafusion::execution::SendableRecordBatchStream;
use datafusion::logical_expr::LogicalPlan;

use super::Ranking;
use super::node::Call;
use super::rank::{Excluded, RankJob, ranking_schema};
use crate::als::data::Interactions;
use crate::als::train::{Settings, half_step};
use crate::als::{FeedbackType, Model, SolverChoice};

impl Model {
    /// As [`recommend`](Self::recommend), for users known only from the rows of `interactions`, which
    /// are what they have seen. A user none of whose items the model knows gets no rows.
    pub fn fold_in(&self, interactions: LogicalPlan, ranking: &Ranking) -> Result<LogicalPlan> {
        let name = &self.0.info.manifest().name;
        let settings = self.0.info.metadata.settings.ok_or_else(|| {
            plan_datafusion_err!(
                "model '{name}' was imported without the options that it was trained with: import it with \
                 OPTIONS (feedback_type = …, reg_param = …), and wals_alpha for implicit feedback"
            )
        })?;
        let interactions = self.interactions_plan(interactions, settings.feedback_type == FeedbackType::Implicit)?;
        let user = Field::new(&self.0.users.column, interactions.schema().field(0).data_type().clone(), false);
        let inputs = [Some(interactions), ranking.candidate_ids(&self.0.items)?];

        let Ranking { top_k, exclude_seen, .. } = *ranking;
        let (model, schema) = (self.clone(), ranking_schema(user, self.0.items.field()));
        let call = Call::new(
            self,
            &format!("fold_in, top_k={top_k}"),
            schema.clone(),
            move |mut inputs: Vec<SendableRecordBatchStream>| {
                let (model, schema) = (model.clone(), schema.clone());
                async move {
                    let (table, environment) =
                        (Table::collect(inputs.remove(0), &model.0.shelf).await?, model.0.info.environment.clone());
                    let (mut job, rows) =
                        environment.compute(move || model.solve_users(table, settings, top_k)).await?;
                    if !exclude_seen {
                        job.excluded = Excluded::Nothing;
                    }
                    job.into_batches(rows, inputs.pop(), schema).await
                }
            },
        )?;
        call.on(inputs.into_iter().flatten())
    }

    /// Returns the job that ranks items for the new users, and the rows of those who have a known item.
    fn solve_users(self, table: Table, settings: Settings, top_k: usize) -> Result<(RankJob, Vec<u32>)> {
        let (workspace, known) = (self.workspace(), &self.0.items);
        let interactions = Interactions::new(table, &workspace)?;
        let duplicates =
            if settings.feedback_type == FeedbackType::Implicit { Duplicates::Add } else { Duplicates::Keep };
        let (ids, blocks, unknown) = interactions.into_blocks(&known.ids, duplicates, &workspace)?;
        self.report_unknown(unknown, known);

        // Solving rotates the items, so it works on a copy, and that copy is what the users then match.
        let mut items = known.with_rows(known.ids.clone(), &workspace.shelf, || known.factors.clone())?;
        let count = ids.len();
        let mut users =
            self.0.users.with_rows(Arc::new(ids), &workspace.shelf, || Factors::zeros(count, settings.num_factors))?;
        items.factors.scale(settings.unit.sqrt().recip(), settings.unit.recip());
        let sample = sample_by_count(blocks.column_counts(known.ids.len())?.into_iter());
        half_step(
            settings.objective(SolverChoice::Exact),
            (&mut items.factors, &sample),
            (&mut users.factors, &blocks),
            &workspace,
        )?;
        for side in [&mut users, &mut items] {
            side.factors.scale(settings.unit.sqrt(), settings.unit);
        }

        let seen = blocks.map(|_, block| (0..block.rows()).map(|row| block.row(row).0.to_vec()).collect::<Vec<_>>())?;
        let seen: Vec<Vec<u32>> = seen.into_iter().flatten().collect();
        let rows = (0..count as u32).filter(|&row| !seen[row as usize].is_empty()).collect();
        Ok((
            RankJob {
                asking: Arc::new(users),
                ranked: Arc::new(items),
                excluded: Excluded::Listed(seen),
                top_k,
                model: self,
            },
            rows,
        ))
    }
}
