//! A part of a plan that runs on the cluster, as the driver sees it.

use std::fmt;
use std::sync::Arc;

use cairnflow::connectors::SharedScan;
use cairnflow::runtime::remote::ScratchExec;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DataFusionError, Result, internal_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties};
use futures::{TryStreamExt, stream};
use tokio::sync::OnceCell;

use crate::client::{Client, Job, Settings};
use crate::task::{TaskExec, Work};

/// A leaf with the partitions of its plan. The first of them to be read starts the job for all.
#[derive(Debug)]
pub(crate) struct ClusterExec {
    pub(crate) plan: Arc<dyn ExecutionPlan>,
    pub(crate) settings: Settings,
    client: Arc<Client>,
    job: Arc<OnceCell<Result<Arc<Job>, Arc<DataFusionError>>>>,
}

impl ClusterExec {
    pub(crate) fn plan(
        plan: Arc<dyn ExecutionPlan>,
        settings: Settings,
        client: Arc<Client>,
    ) -> Arc<dyn ExecutionPlan> {
        Arc::new(Self { plan, settings, client, job: Arc::default() })
    }
}

/// Runs a plan, and holds the snapshot of each of its Postgres scans until no task can need it again.
pub(crate) async fn run(client: &Arc<Client>, plan: Arc<dyn ExecutionPlan>, settings: Settings) -> Result<Arc<Job>> {
    let mut scans = Vec::new();
    plan.apply(|node| {
        scans.extend(SharedScan::can_share(&**node).then(|| node.clone()));
        Ok(TreeNodeRecursion::Continue)
    })?;
    let mut snapshots = Vec::new();
    for scan in scans {
        snapshots.push(SharedScan::open(&*scan).await?);
    }

    let mut parts = snapshots.iter().map(|snapshot| snapshot.parts().to_vec()).collect::<Vec<_>>().into_iter();
    let job = client.run(with_tasks(plan, |_| parts.next().unwrap_or_default())?, settings).await?;
    for snapshot in snapshots {
        snapshot.close().await?;
    }
    Ok(job)
}

/// Replaces Cairnflow's own scans with tasks. `parts` gives those of each Postgres scan, from left to right.
pub(crate) fn with_tasks(
    plan: Arc<dyn ExecutionPlan>,
    mut parts: impl FnMut(&Arc<dyn ExecutionPlan>) -> Vec<Vec<u8>>,
) -> Result<Arc<dyn ExecutionPlan>> {
    let plan = plan.transform_up(|node| match node.downcast_ref::<ScratchExec>() {
        Some(scan) => TaskExec::on_each(Work::Scratch, node.schema(), &scan.requests()?).map(Transformed::yes),
        None if SharedScan::can_share(&*node) => {
            TaskExec::on_each(Work::Postgres, node.schema(), &parts(&node)).map(Transformed::yes)
        }
        None => Ok(Transformed::no(node)),
    })?;
    Ok(plan.data)
}

impl ExecutionPlan for ClusterExec {
    fn name(&self) -> &str {
        "ClusterExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.plan.properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        Vec::new()
    }

    fn apply_expressions(
        &self,
        _visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, _inputs: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(self)
    }

    fn reset_state(self: Arc<Self>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Self::plan(self.plan.clone(), self.settings.clone(), self.client.clone()))
    }

    fn execute(&self, partition: usize, _task: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let (plan, settings, client, job) =
            (self.plan.clone(), self.settings.clone(), self.client.clone(), self.job.clone());
        let batches = stream::once(async move {
            let planned = plan.output_partitioning().partition_count();
            let start = || async { run(&client, plan, settings).await.map_err(Arc::new) };
            let job = job.get_or_init(start).await.clone().map_err(DataFusionError::Shared)?;
            if job.partitions() != planned {
                return internal_err!("a job has {} partitions, and its plan {planned}", job.partitions());
            }
            Ok(job.fetch(partition))
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches.try_flatten())))
    }
}

impl DisplayAs for ClusterExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        match format {
            DisplayFormatType::TreeRender => write!(f, "plan={}", outline(&*self.plan)),
            _ => write!(f, "ClusterExec: scheduler={}, plan={}", self.client.address, outline(&*self.plan)),
        }
    }
}

/// A plan's operators in one line, with the inputs of each in brackets.
fn outline(plan: &dyn ExecutionPlan) -> String {
    let inputs: Vec<_> = plan.children().into_iter().map(|input| outline(&**input)).collect();
    if inputs.is_empty() { plan.name().to_owned() } else { format!("{}({})", plan.name(), inputs.join(", ")) }
}
