//! The factor tables as states of the loop: their first values, and their form in a checkpoint.

use std::sync::Arc;

use cairnflow_kernels::Factors;
use cairnflow_runtime::{NamedRows, Table, Tables};
use datafusion::arrow::datatypes::Schema;
use datafusion::common::Result;
use futures::TryStreamExt;

use super::ratings::Ratings;
use super::settings::Settings;
use crate::als::ModelInfo;
use crate::als::data::{FactorRows, Ids, UNKNOWN, factor_fields, factor_rows_batch};
use crate::als::model::{ITEMS, USERS};

/// The last two are there only while candidates are compared.
pub(super) const NAMES: [&str; 5] = ["history", "users", "items", "best_users", "best_items"];

const BATCH_FLOATS: usize = 1 << 18;
/// In a warm start a new row is short, so that it barely pulls on known ones.
const WARM_LENGTH: f32 = 0.01;

/// Shared with any checkpoint under way, and copied on write.
#[derive(Clone, Debug)]
pub(super) struct FactorPair {
    pub(super) users: Arc<Factors>,
    pub(super) items: Arc<Factors>,
}

impl FactorPair {
    /// Items are solved first, so only the users need be random.
    pub(super) fn random(ratings: &Ratings, settings: &Settings, seed: i64, is_warm: bool) -> Self {
        let (rank, (shared, length)) =
            (settings.num_factors, if is_warm { (0.0, WARM_LENGTH) } else { ratings.scale.first_row(settings) });
        let mut users = Factors::random(ratings.users.ids.len(), rank, seed as u64, length, settings.nonnegative);
        if shared != 0.0 {
            users.add_to_first_factor(shared);
        }
        Self { users: Arc::new(users), items: Arc::new(Factors::zeros(ratings.items.ids.len(), rank)) }
    }

    /// Copies in the factors of the ids that `model` knows, and returns how many users those are.
    pub(super) async fn warm_start(
        &mut self,
        model: &ModelInfo,
        ratings: &Ratings,
        settings: &Settings,
    ) -> Result<usize> {
        overlay(Arc::make_mut(&mut self.items), &ratings.items.ids, model, ITEMS, settings).await?;
        overlay(Arc::make_mut(&mut self.users), &ratings.users.ids, model, USERS, settings).await
    }

    /// Multiplies the users' factors by `ratio`, and divides the items' by it.
    pub(super) fn rescale(&mut self, ratio: f32) {
        Arc::make_mut(&mut self.users).scale(ratio, 1.0);
        Arc::make_mut(&mut self.items).scale(ratio.recip(), 1.0);
    }

    pub(super) fn snapshot(&self, names: &[&str]) -> [NamedRows; 2] {
        [snapshot(self.users.clone(), names[0]), snapshot(self.items.clone(), names[1])]
    }

    pub(super) fn restore(states: &mut Tables, names: &[&str], rank: usize) -> Result<Self> {
        Ok(Self { users: restore(states.take(names[0])?, rank)?, items: restore(states.take(names[1])?, rank)? })
    }
}

async fn overlay(
    table: &mut Factors,
    ids: &Ids,
    model: &ModelInfo,
    side: &'static str,
    settings: &Settings,
) -> Result<usize> {
    let (mut batches, mut matched, mut merged) = (model.batches(side), 0, Vec::new());
    let least = if settings.nonnegative { 0.0 } else { f32::MIN };
    while let Some(batch) = batches.try_next().await? {
        let old = FactorRows::new(&batch, model.num_factors())?;
        for ((factors, intercept), row) in
            old.iter().zip(ids.rows_of(batch.column(0))?).filter(|(_, row)| *row != UNKNOWN)
        {
            // Where the ranks differ, the leading dimensions carry over.
            table.row(row as usize).clone_into(&mut merged);
            merged.iter_mut().zip(factors).for_each(|(new, old)| *new = (old / settings.unit.sqrt()).max(least));
            let intercept = if settings.global_intercept.is_some() { intercept / settings.unit } else { 0.0 };
            table.rows_mut().set(row as usize, &merged, intercept);
            matched += 1;
        }
    }
    Ok(matched)
}

fn snapshot(table: Arc<Factors>, name: &str) -> NamedRows {
    let (schema, rows, step) =
        (Arc::new(Schema::new(factor_fields().to_vec())), table.rows(), BATCH_FLOATS / table.rank());
    let bytes = Factors::bytes_for(rows, table.rank());
    let batch = move |first: usize| factor_rows_batch(&table, first..rows.min(first + step));
    NamedRows { name: name.to_owned(), schema, bytes, batches: Box::new((0..rows).step_by(step).map(batch)) }
}

fn restore(stored: Table, rank: usize) -> Result<Arc<Factors>> {
    let (mut table, mut next) = (Factors::zeros(stored.rows(), rank), 0);
    for batch in stored.into_batches() {
        next = FactorRows::new(&batch.load()?, rank)?.copy_into(&mut table, next)?;
    }
    Ok(Arc::new(table))
}
