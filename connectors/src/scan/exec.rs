//! The scan as a DataFusion operator, with one partition for each stream.

use std::fmt;
use std::sync::Arc;

use datafusion::common::stats::Precision;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, Statistics, internal_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType, SchedulingType};
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet, MetricBuilder, MetricsSet};
use datafusion::physical_plan::stream::{RecordBatchReceiverStream, RecordBatchStreamAdapter};
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties, StatisticsArgs,
};
use futures::{StreamExt, stream};
use parking_lot::Mutex;

use super::copy::copy_sql;
use super::facts::Estimate;
use super::planner::{Format, Scan};
use super::split::Split;
use super::stream::{Execution, Stream};

#[derive(Debug)]
pub(crate) struct PostgresScanExec {
    scan: Arc<Scan>,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
    /// Executions that some partition has yet to join, oldest first, and which ones have joined.
    open: Mutex<Vec<(Arc<Execution>, Vec<bool>)>>,
}

impl PostgresScanExec {
    pub(crate) fn new(scan: impl Into<Arc<Scan>>) -> Self {
        let scan = scan.into();
        let properties = PlanProperties::new(
            EquivalenceProperties::new(Arc::clone(&scan.schema)),
            Partitioning::UnknownPartitioning(scan.streams),
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        Self {
            scan,
            properties: Arc::new(properties.with_scheduling_type(SchedulingType::Cooperative)),
            metrics: ExecutionPlanMetricsSet::new(),
            open: Mutex::default(),
        }
    }

    pub(super) fn scan(&self) -> &Scan {
        &self.scan
    }

    pub(crate) fn estimate(&self) -> &Estimate {
        &self.scan.estimate
    }

    /// A plan can be executed many times. The nth call for each partition joins the nth execution.
    fn join_execution(&self, partition: usize) -> Arc<Execution> {
        let mut open = self.open.lock();
        let waiting = open.iter().position(|(_, joined)| !joined[partition]);
        let index = waiting.unwrap_or_else(|| {
            open.push((Arc::default(), vec![false; self.scan.streams]));
            open.len() - 1
        });
        open[index].1[partition] = true;
        let execution = Arc::clone(&open[index].0);
        open.retain(|(_, joined)| joined.contains(&false));
        execution
    }
}

impl DisplayAs for PostgresScanExec {
    fn fmt_as(&self, display: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let scan = &self.scan;
        let source = &scan.request.source;
        let split = match scan.split {
            Split::Whole => "one stream".to_owned(),
            Split::Pages { .. } => "page ranges".to_owned(),
            Split::Segments(_) => "segments".to_owned(),
            Split::Keys { column, .. } => {
                format!("key ranges on {}", source.columns[column].quoted_name())
            }
        };
        let wire = match scan.pieces.first().map(|piece| &piece.format) {
            Some(Format::Packed(..)) => "packed",
            Some(Format::Count) => "count",
            Some(Format::Rows) | None => "rows",
        };
        let mut items = vec![
            format!("source={}/{}", source.database.namespace(), source.name()),
            format!("split={split}"),
            format!("reason={}", scan.reason),
            format!("pieces={}", scan.pieces.len()),
            format!("streams={}", scan.streams),
            format!("wire={wire}"),
        ];
        let shown = match display {
            _ if source.origin.may_hold_secret() => 0,
            DisplayFormatType::Verbose => scan.pieces.len(),
            _ => 1,
        };
        let pieces = scan.pieces.iter().take(shown);
        items.extend(pieces.map(|piece| format!("sql={}", copy_sql(&piece.sql))));
        match display {
            DisplayFormatType::TreeRender => write!(f, "{}", items.join("\n")),
            _ => write!(f, "PostgresScanExec: {}", items.join(", ")),
        }
    }
}

impl ExecutionPlan for PostgresScanExec {
    fn name(&self) -> &str {
        "PostgresScanExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        Vec::new()
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, _: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(self)
    }

    fn reset_state(self: Arc<Self>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self::new(Arc::clone(&self.scan))))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        if partition >= self.scan.streams {
            return internal_err!("PostgresScanExec has no partition {partition}");
        }
        let mut builder = RecordBatchReceiverStream::builder(self.schema(), 1);
        let reader = Stream {
            scan: Arc::clone(&self.scan),
            execution: self.join_execution(partition),
            context,
            output: builder.tx(),
            pieces_read: MetricBuilder::new(&self.metrics).counter("pieces_read", partition),
        };
        // Connect at the first poll, not while the other side of a join is still being built.
        let start = async move {
            builder.spawn(reader.run());
            builder.build()
        };
        let metrics = BaselineMetrics::new(&self.metrics, partition);
        let mut batches = stream::once(start).flatten().boxed();
        let batches = stream::poll_fn(move |cx| metrics.record_poll(batches.poll_next_unpin(cx)));
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn statistics_from_inputs(&self, _: &[Arc<Statistics>], args: &StatisticsArgs) -> Result<Arc<Statistics>> {
        let shares = args.partition().map_or(1, |_| self.scan.streams);
        let share = |total: u64| Precision::Inexact(total as usize / shares);
        let statistics = Statistics::new_unknown(&self.scan.schema)
            .with_num_rows(share(self.scan.estimate.rows))
            .with_total_byte_size(share(self.scan.estimate.bytes()));
        Ok(Arc::new(statistics))
    }
}
