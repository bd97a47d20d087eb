//! Choosing the parts of a plan that run on the cluster.
//!
//! A part goes if it reads files or Postgres, and every operator in it is known to give the same rows
//! after Ballista has cut it into stages. Anything else stays on the driver, where it is always right.

use std::sync::Arc;

use cairnflow::connectors::SharedScan;
use cairnflow::runtime::remote::ScratchExec;
use cairnflow::stores::redact;
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::config::ConfigOptions;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::physical_plan::{CsvSource, FileScanConfig, ParquetSource};
use datafusion::datasource::source::{DataSource, DataSourceExec};
use datafusion::execution::TaskContext;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::recursive_query::RecursiveQueryExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties, Partitioning, displayable};
use datafusion_proto::bytes::{
    physical_plan_from_bytes_with_extension_codec, physical_plan_to_bytes_with_extension_codec,
};

use crate::client::{Client, Settings};
use crate::codec::{Codec, Role};
use crate::remote::{ClusterExec, with_tasks};

/// Hash and nested-loop joins are missing because their partitions share state, which tasks do not.
const OPERATORS: &[&str] = &[
    "AggregateExec",
    "BoundedWindowAggExec",
    "CoalescePartitionsExec",
    "CooperativeExec",
    "CrossJoinExec",
    "FilterExec",
    "GlobalLimitExec",
    "InterleaveExec",
    "LocalLimitExec",
    "ProjectionExec",
    "SortExec",
    "SortExec(TopK)",
    "SortMergeJoinExec",
    "SortPreservingMergeExec",
    "UnionExec",
    "UnnestExec",
    "WindowAggExec",
];
/// The kinds of store that an executor can connect to by itself.
const SCHEMES: &[&str] = &["file", "s3", "s3a", "swebhdfs", "webhdfs"];
/// A table in the driver's memory travels inside the plan, up to this size.
const MOST_INLINE_BYTES: usize = 8 << 20;

/// The last physical optimizer rule.
#[derive(Debug)]
pub(crate) struct Offload {
    pub(crate) client: Arc<Client>,
    /// Decodes plans as an executor would.
    pub(crate) trial: Arc<TaskContext>,
}

impl PhysicalOptimizerRule for Offload {
    fn name(&self) -> &str {
        "offload_to_cluster"
    }

    fn schema_check(&self) -> bool {
        true
    }

    fn optimize(&self, plan: Arc<dyn ExecutionPlan>, options: &ConfigOptions) -> Result<Arc<dyn ExecutionPlan>> {
        let plan = plan.transform_down(|node| {
            // It runs its inputs again in every round.
            if node.is::<RecursiveQueryExec>() {
                return Ok(Transformed::new(node, false, TreeNodeRecursion::Jump));
            }
            let is_wanted = !node.exists(|it| Ok(!is_portable(it)))? && node.exists(|it| Ok(is_shared_source(it)))?;
            if !is_wanted || !self.survives_the_wire(&node) {
                return Ok(Transformed::no(node));
            }
            Ok(Transformed::yes(ClusterExec::plan(node, Settings::for_query(options), self.client.clone())))
        })?;
        Ok(plan.data)
    }
}

impl Offload {
    /// Whether an executor would decode the same plan, with every function and option.
    fn survives_the_wire(&self, plan: &Arc<dyn ExecutionPlan>) -> bool {
        let text = |plan: &dyn ExecutionPlan| displayable(plan).set_show_schema(true).indent(true).to_string();
        let round_trip = || -> Result<_> {
            let codec = Codec::new(Role::Driver);
            let sent = with_tasks(plan.clone(), |scan| vec![Vec::new(); scan.output_partitioning().partition_count()])?;
            let bytes = physical_plan_to_bytes_with_extension_codec(sent.clone(), &codec)?;
            Ok((text(&*sent), text(&*physical_plan_from_bytes_with_extension_codec(&bytes, &self.trial, &codec)?)))
        };
        match round_trip() {
            Ok((sent, received)) if sent == received => return true,
            Ok((sent, received)) => tracing::debug!("this stays on the driver:\n{sent}It would become:\n{received}"),
            Err(error) => tracing::debug!(%error, "{} stays on the driver", plan.name()),
        }
        false
    }
}

fn is_portable(node: &Arc<dyn ExecutionPlan>) -> bool {
    if let Some(repartition) = node.downcast_ref::<RepartitionExec>() {
        // Ballista drops other kinds, and a shuffle keeps no order.
        return matches!(repartition.partitioning(), Partitioning::Hash(..)) && node.output_ordering().is_none();
    }
    let table = source_of(node).and_then(|source| source.downcast_ref::<MemorySourceConfig>());
    let is_small = |table: &MemorySourceConfig| {
        let bytes: usize = table.partitions().iter().flatten().map(|batch| batch.get_array_memory_size()).sum();
        // Ballista forgets a limit when it gives a task its partitions.
        bytes <= MOST_INLINE_BYTES && table.fetch().is_none()
    };
    OPERATORS.contains(&node.name()) || is_shared_source(node) || table.is_some_and(is_small)
}

fn is_shared_source(node: &Arc<dyn ExecutionPlan>) -> bool {
    let files = source_of(node).and_then(|source| source.downcast_ref::<FileScanConfig>());
    node.is::<ScratchExec>() || SharedScan::can_share(&**node) || files.is_some_and(are_portable)
}

fn source_of(node: &Arc<dyn ExecutionPlan>) -> Option<&dyn DataSource> {
    Some(&**node.downcast_ref::<DataSourceExec>()?.data_source())
}

/// The wire leaves out compression, a CSV file's terminator, whether JSON is in lines, and Parquet's keys.
fn are_portable(files: &FileScanConfig) -> bool {
    let (url, format) = (files.object_store_url.as_str(), files.file_source());
    let is_reachable = url.split_once("://").is_some_and(|(scheme, _)| SCHEMES.contains(&scheme)) && redact(url) == url;
    let is_parquet = format
        .downcast_ref::<ParquetSource>()
        .is_some_and(|it| it.table_parquet_options().crypto == Default::default());
    let is_csv = format.downcast_ref::<CsvSource>().is_some_and(|csv| csv.terminator().is_none());
    is_reachable && (is_parquet || is_csv) && !files.file_compression_type.is_compressed()
}
