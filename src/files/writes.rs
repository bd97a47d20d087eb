//! A write that fails must leave the old files as they were.
//!
//! DataFusion's writers finish a file before they report an error, so they get stores that hold it back.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{Result, plan_err};
use datafusion::config::ConfigOptions;
use datafusion::datasource::sink::{DataSink, DataSinkExec};
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan};

use super::held::HeldFiles;

/// DataFusion's own, by name, since one of the types is private. Another sink may need to read what it wrote.
const FILE_SINKS: [&str; 4] = ["CsvSink(", "JsonSink(", "ParquetSink(", "ArrowFileSink("];

/// It hides each file sink's type, so it must follow the rules that look at that.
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
            let name = fmt::from_fn(|f| exec.sink().fmt_as(DisplayFormatType::Default, f)).to_string();
            if !FILE_SINKS.iter().any(|sink| name.starts_with(sink)) {
                return Ok(Transformed::no(node));
            }
            if name.starts_with("Csv")
                && let Some(nested) = exec.sink().schema().fields().iter().find(|field| field.data_type().is_nested())
            {
                return plan_err!("CSV cannot hold the nested column '{}': write Parquet or JSON", nested.name());
            }
            let sink = Arc::new(Abandoning(exec.clone()));
            let guarded = DataSinkExec::new(exec.input().clone(), sink, exec.sort_order().clone());
            Ok(Transformed::yes(Arc::new(guarded) as _))
        })
        .data()
    }
}

/// The sink of this operator, whose files appear only once it has succeeded.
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
        let (files, mut runtime) = (HeldFiles::default(), RuntimeEnv::clone(&context.runtime_env()));
        runtime.object_store_registry = files.registry(runtime.object_store_registry);
        let context = TaskContext::default().with_session_config(context.session_config().clone());
        let written = self.0.sink().write_all(rows, &Arc::new(context.with_runtime(Arc::new(runtime)))).await;
        files.settle(written).await
    }
}

impl DisplayAs for Abandoning {
    fn fmt_as(&self, display: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.sink().fmt_as(display, f)
    }
}
