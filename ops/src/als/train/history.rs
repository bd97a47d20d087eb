//! The record of each round, which `ML.TRAINING_INFO` shows.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, Float64Array, Int64Array, RecordBatch};
use datafusion::arrow::datatypes::{DataType, Field, Float64Type, Int64Type, Schema, SchemaRef};
use datafusion::common::Result;

#[derive(Clone, Copy, Debug)]
pub(in crate::als) struct RoundInfo {
    pub(in crate::als) trial: usize,
    /// Counts from 0 in each trial.
    pub(in crate::als) iteration: u64,
    pub(in crate::als) loss: f64,
    pub(in crate::als) eval_loss: Option<f64>,
    pub(in crate::als) duration_ms: f64,
}

/// Every round of every trial, in order.
#[derive(Clone, Debug, Default)]
pub(in crate::als) struct History(pub(in crate::als) Vec<RoundInfo>);

impl History {
    pub(in crate::als) fn schema() -> SchemaRef {
        Arc::new(Schema::new(vec![
            Field::new("trial_id", DataType::Int64, false),
            Field::new("iteration", DataType::Int64, false),
            Field::new("loss", DataType::Float64, false),
            Field::new("eval_loss", DataType::Float64, true),
            Field::new("duration_ms", DataType::Float64, false),
        ]))
    }

    pub(in crate::als) fn to_batch(&self) -> Result<RecordBatch> {
        let whole = |field: fn(&RoundInfo) -> i64| -> ArrayRef {
            Arc::new(Int64Array::from_iter_values(self.0.iter().map(field)))
        };
        let real = |field: fn(&RoundInfo) -> Option<f64>| -> ArrayRef {
            Arc::new(Float64Array::from_iter(self.0.iter().map(field)))
        };
        let columns = vec![
            whole(|round| round.trial as i64 + 1),
            whole(|round| round.iteration as i64),
            real(|round| Some(round.loss)),
            real(|round| round.eval_loss),
            real(|round| Some(round.duration_ms)),
        ];
        Ok(RecordBatch::try_new(Self::schema(), columns)?)
    }

    /// Appends rounds that [`to_batch`](Self::to_batch) gave.
    pub(in crate::als) fn extend(&mut self, batch: &RecordBatch) {
        let whole = |column: usize| batch.column(column).as_primitive::<Int64Type>();
        let real = |column: usize| batch.column(column).as_primitive::<Float64Type>();
        self.0.extend(real(3).iter().enumerate().map(|(row, eval_loss)| RoundInfo {
            trial: whole(0).value(row) as usize - 1,
            iteration: whole(1).value(row) as u64,
            loss: real(2).value(row),
            eval_loss,
            duration_ms: real(4).value(row),
        }));
    }

    /// Each trial's rounds.
    pub(in crate::als) fn trials(&self) -> impl Iterator<Item = &[RoundInfo]> {
        self.0.chunk_by(|a, b| a.trial == b.trial)
    }

    /// Of the first `count` trials, the one whose last held-out loss is least. The earliest wins a tie.
    pub(in crate::als) fn best_trial(&self, count: usize) -> usize {
        let endings = self.trials().take(count).filter_map(|rounds| rounds.last());
        let held_out_loss = |round: &RoundInfo| round.eval_loss.unwrap_or(f64::INFINITY);
        endings.min_by(|a, b| held_out_loss(a).total_cmp(&held_out_loss(b))).map_or(0, |round| round.trial)
    }
}
