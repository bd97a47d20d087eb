//! The users or the items of a loaded model.

use std::sync::Arc;

use cairnflow_kernels::Factors;
use cairnflow_kernels::topk::{Ranker, length};
use cairnflow_runtime::Shelf;
use datafusion::arrow::compute::concat;
use datafusion::arrow::datatypes::Field;
use datafusion::common::Result;
use datafusion::execution::memory_pool::MemoryReservation;
use futures::TryStreamExt;
use tokio::sync::OnceCell;

use super::{Model, ModelInfo, USERS};
use crate::als::data::{FactorRows, Ids};

pub(in crate::als) struct Side {
    /// The name of its id column.
    pub(in crate::als) column: String,
    pub(in crate::als) ids: Arc<Ids>,
    pub(in crate::als) factors: Factors,
    /// The users carry the global intercept, so that a score sums in one order from either side.
    pub(in crate::als) shared_intercept: f32,
    all_candidates: OnceCell<Arc<Candidates>>,
    _charge: MemoryReservation,
}

/// Rows of a side, laid out for ranking.
pub(in crate::als) struct Candidates {
    pub(in crate::als) ranker: Ranker,
    _charge: MemoryReservation,
}

impl Side {
    pub(super) async fn read(info: &ModelInfo, table: &'static str, shelf: &Shelf) -> Result<Self> {
        let metadata = &info.metadata;
        let (column, rows, shared_intercept) = match table {
            USERS => (&metadata.user_col, metadata.users, metadata.global_intercept().unwrap_or(0.0)),
            _ => (&metadata.item_col, metadata.items, 0.0),
        };
        let rank = metadata.num_factors;
        let charge = reserve(rows, rank, shelf)?;
        let (mut factors, mut ids, mut next) = (Factors::zeros(rows, rank), Vec::new(), 0);
        let mut batches = info.batches(table);
        while let Some(batch) = batches.try_next().await? {
            next = FactorRows::new(&batch, rank)?.copy_into(&mut factors, next)?;
            ids.push(batch.column(0).clone());
        }
        let shelf = shelf.clone();
        let index = move || Ids::new(concat(&ids.iter().map(AsRef::as_ref).collect::<Vec<_>>())?, &shelf);
        let ids = Arc::new(info.environment.compute(index).await?);
        Ok(Self {
            column: column.clone(),
            ids,
            factors,
            shared_intercept,
            all_candidates: OnceCell::new(),
            _charge: charge,
        })
    }

    /// A side like this one with other rows, whose factors `make` gives once there is room for them.
    pub(in crate::als) fn with_rows(
        &self,
        ids: Arc<Ids>,
        shelf: &Shelf,
        make: impl FnOnce() -> Factors,
    ) -> Result<Self> {
        let charge = reserve(ids.len(), self.factors.rank(), shelf)?;
        let (column, shared_intercept) = (self.column.clone(), self.shared_intercept);
        Ok(Self { column, ids, factors: make(), shared_intercept, all_candidates: OnceCell::new(), _charge: charge })
    }

    /// The same rows with length 1 and no intercepts, so that a score is a cosine.
    pub(in crate::als) fn directions(&self, shelf: &Shelf) -> Result<Self> {
        let normalize = || {
            let (mut directions, mut unit) = (Factors::zeros(self.factors.rows(), self.factors.rank()), Vec::new());
            for row in 0..self.factors.rows() {
                let length = length(self.factors.row(row)).max(f32::MIN_POSITIVE);
                unit.splice(.., self.factors.row(row).iter().map(|value| value / length));
                directions.rows_mut().set(row, &unit, 0.0);
            }
            directions
        };
        Ok(Self { shared_intercept: 0.0, ..self.with_rows(self.ids.clone(), shelf, normalize)? })
    }

    /// Its id column in a result.
    pub(in crate::als) fn field(&self) -> Field {
        Field::new(&self.column, self.ids.values().data_type().clone(), false)
    }

    /// What a row adds to each of its scores.
    pub(in crate::als) fn offset(&self, row: u32) -> f32 {
        self.shared_intercept + self.factors.intercepts()[row as usize]
    }

    /// Lays out distinct rows for ranking.
    pub(in crate::als) fn candidates(
        &self,
        rows: impl ExactSizeIterator<Item = u32>,
        shelf: &Shelf,
    ) -> Result<Arc<Candidates>> {
        let charge = shelf.reserve(Ranker::bytes_for(rows.len(), self.factors.rank()), "ranking a model's factors")?;
        Ok(Arc::new(Candidates { ranker: Ranker::new(&self.factors, rows, |row| self.offset(row)), _charge: charge }))
    }

    /// All rows, laid out on first use.
    pub(in crate::als) async fn all_candidates(self: &Arc<Self>, model: &Model) -> Result<Arc<Candidates>> {
        let lay_out = || {
            let (side, shelf) = (self.clone(), model.0.shelf.clone());
            model.0.info.environment.compute(move || side.candidates(0..side.ids.len() as u32, &shelf))
        };
        self.all_candidates.get_or_try_init(lay_out).await.cloned()
    }
}

fn reserve(rows: usize, rank: usize, shelf: &Shelf) -> Result<MemoryReservation> {
    shelf.reserve(Factors::bytes_for(rows, rank), &format!("{rows} rows of a model's {rank} factors"))
}
