//! Keeps the operators above a scan of wide rows in small memory too.
//!
//! DataFusion counts in rows. Filters, repartitions and joins regroup their output into batches of
//! 8,192, and a Parquet row group holds a million. At 22 KB a row that is 180 MB and 23 GB.

use std::fmt;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::config::{ConfigOptions, ParquetOptions};
use datafusion::datasource::file_format::parquet::ParquetSink;
use datafusion::datasource::physical_plan::FileSink;
use datafusion::datasource::sink::DataSinkExec;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PhysicalExpr, PlanProperties};

use crate::scan::PostgresScanExec;

const BATCH_BYTES: u64 = 4 << 20;
const ROW_GROUP_BYTES: u64 = 32 << 20;

#[derive(Debug)]
pub(crate) struct FitWideRows;

impl PhysicalOptimizerRule for FitWideRows {
    fn name(&self) -> &str {
        "fit_wide_postgres_rows"
    }

    fn schema_check(&self) -> bool {
        true
    }

    fn optimize(&self, plan: Arc<dyn ExecutionPlan>, config: &ConfigOptions) -> Result<Arc<dyn ExecutionPlan>> {
        let row_bytes = widest_row(plan.as_ref());
        let rows_in = |bytes: u64| (bytes / row_bytes.max(1)).max(1) as usize;
        let rows = rows_in(BATCH_BYTES);
        if row_bytes == 0 || rows >= config.execution.batch_size.get() || plan.is::<SmallBatchesExec>() {
            return Ok(plan);
        }
        let fitted = plan.transform_up(|node| {
            Ok(if let Some(filter) = node.downcast_ref::<FilterExec>() {
                Transformed::yes(Arc::new(filter.with_batch_size(rows)?) as _)
            } else if let Some(sink) = with_row_groups(node.as_ref(), rows_in(ROW_GROUP_BYTES)) {
                Transformed::yes(Arc::new(sink) as _)
            } else {
                Transformed::no(node)
            })
        })?;
        let input = fitted.data;
        Ok(Arc::new(SmallBatchesExec { input, rows }))
    }
}

/// The bytes in a row of the widest scan, leaving out scans that are small however they are held.
fn widest_row(plan: &dyn ExecutionPlan) -> u64 {
    match plan.downcast_ref::<PostgresScanExec>().map(PostgresScanExec::estimate) {
        Some(estimate) if estimate.bytes() > ROW_GROUP_BYTES => estimate.row_bytes,
        _ => (plan.children().iter()).map(|child| widest_row(child.as_ref())).fold(0, u64::max),
    }
}

/// `None` unless the node writes Parquet, and the user left the size of row groups alone.
fn with_row_groups(node: &dyn ExecutionPlan, rows: usize) -> Option<DataSinkExec> {
    let exec = node.downcast_ref::<DataSinkExec>()?;
    let sink = exec.sink().downcast_ref::<ParquetSink>()?;
    let mut options = sink.parquet_options().clone();
    if options.global.max_row_group_size != ParquetOptions::default().max_row_group_size {
        return None;
    }
    options.global.max_row_group_size = rows;
    let sink = Arc::new(ParquetSink::new(sink.config().clone(), options));
    Some(DataSinkExec::new(Arc::clone(exec.input()), sink, exec.sort_order().clone()))
}

/// Runs its input with a smaller `datafusion.execution.batch_size`.
#[derive(Debug)]
struct SmallBatchesExec {
    input: Arc<dyn ExecutionPlan>,
    rows: usize,
}

impl DisplayAs for SmallBatchesExec {
    fn fmt_as(&self, display: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        if display != DisplayFormatType::TreeRender {
            write!(f, "SmallBatchesExec: ")?;
        }
        write!(f, "batch_size={}", self.rows)
    }
}

impl ExecutionPlan for SmallBatchesExec {
    fn name(&self) -> &str {
        "SmallBatchesExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn maintains_input_order(&self) -> Vec<bool> {
        vec![true]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        let (input, rows) = (children.swap_remove(0), self.rows);
        Ok(Arc::new(Self { input, rows }))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let context = TaskContext::new(
            context.task_id(),
            context.session_id(),
            context.session_config().clone().with_batch_size(self.rows),
            context.scalar_functions().clone(),
            context.higher_order_functions().clone(),
            context.aggregate_functions().clone(),
            context.window_functions().clone(),
            context.runtime_env(),
        );
        self.input.execute(partition, Arc::new(context))
    }
}
