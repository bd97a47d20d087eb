//! A write whose query fails must leave the old file as it was.
//!
//! DataFusion's writers take an error in their input for its end, and finish the file before they report it.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{Result, plan_err};
use datafusion::config::ConfigOptions;
use datafusion::datasource::file_format::csv::CsvSink;
use datafusion::datasource::sink::{DataSink, DataSinkExec};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan};
use futures::{TryStreamExt, future};
use tokio::sync::mpsc;

/// It hides each sink's type, so it must follow the rules that look at that.
#[derive(Debug)]
pub(crate) struct AbandonFailedWrites;

impl PhysicalOptimizerRule for AbandonFailedWrites {
    fn name(&self) -> &str {
        "abandon_failed_writes"
    }

    fn schema_check(&self) -> bool {
        true
    }

    fn optimize(&self, plan: Arc<dyn ExecutionPlan>, _: &ConfigOptions) -> Result<Arc<dyn ExecutionPlan>> {
        plan.transform_up(|node| {
            let Some(exec) = node.downcast_ref::<DataSinkExec>() else { return Ok(Transformed::no(node)) };
            if exec.sink().downcast_ref::<CsvSink>().is_some()
                && let Some(nested) = exec.sink().schema().fields().iter().find(|field| field.data_type().is_nested())
            {
                return plan_err!("CSV cannot hold the nested column '{}': write Parquet or JSON", nested.name());
            }
            let sink = Arc::new(Abandoning(exec.clone()));
            Ok(
                Transformed::yes(
                    Arc::new(DataSinkExec::new(exec.input().clone(), sink, exec.sort_order().clone())) as _
                ),
            )
        })
        .data()
    }
}

/// The sink of this operator, which is dropped unfinished if its input fails.
#[derive(Debug)]
struct Abandoning(DataSinkExec);

#[async_trait]
impl DataSink for Abandoning {
    fn metrics(&self) -> Option<MetricsSet> {
        self.0.sink().metrics()
    }

    fn schema(&self) -> &SchemaRef {
        self.0.sink().schema()
    }

    async fn write_all(&self, rows: SendableRecordBatchStream, context: &Arc<TaskContext>) -> Result<u64> {
        let ((report, mut errors), schema) = (mpsc::unbounded_channel(), rows.schema());
        let stalling = rows.or_else(move |error| {
            report.send(error).ok();
            future::pending()
        });
        tokio::select! {
            written = self.0.sink().write_all(Box::pin(RecordBatchStreamAdapter::new(schema, stalling)), context) => written,
            Some(error) = errors.recv() => Err(error),
        }
    }
}

impl DisplayAs for Abandoning {
    fn fmt_as(&self, display: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.sink().fmt_as(display, f)
    }
}
