//! What `EXPLAIN ANALYZE` shows of a loop.

use datafusion::physical_plan::metrics::{Count, ExecutionPlanMetricsSet, MetricBuilder, Time};

#[derive(Clone, Debug)]
pub(crate) struct LoopMetrics {
    pub(super) output_rows: Count,
    pub(super) prepare_time: Time,
    pub(super) round_time: Time,
    pub(super) rounds: Count,
    pub(super) resumed_from: Count,
    pub(super) checkpoints: Count,
    pub(super) checkpoint_bytes: Count,
    pub(super) checkpoint_time: Time,
}

impl LoopMetrics {
    pub(crate) fn new(metrics: &ExecutionPlanMetricsSet) -> Self {
        let metric = || MetricBuilder::new(metrics);
        Self {
            output_rows: metric().output_rows(0),
            prepare_time: metric().subset_time("prepare_time", 0),
            round_time: metric().elapsed_compute(0),
            rounds: metric().counter("rounds", 0),
            resumed_from: metric().counter("resumed_from", 0),
            checkpoints: metric().counter("checkpoints", 0),
            checkpoint_bytes: metric().counter("checkpoint_bytes", 0),
            checkpoint_time: metric().subset_time("checkpoint_time", 0),
        }
    }
}
