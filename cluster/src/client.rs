//! Jobs on the scheduler. Unlike Ballista's own client this keeps its connection and a result's
//! partitions, cancels a job that is no longer wanted, and frees a result's files once it is dropped.

use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ballista_core::client::BallistaClient;
use ballista_core::config::{BALLISTA_SCHEDULER_MAX_PARTITIONS_PER_TASK, BALLISTA_SHUFFLE_COMPRESSION_CODEC};
use ballista_core::serde::protobuf::execute_query_params::Query;
use ballista_core::serde::protobuf::job_status::Status;
use ballista_core::serde::protobuf::scheduler_grpc_client::SchedulerGrpcClient;
use ballista_core::serde::protobuf::{
    CancelJobParams, CleanJobDataParams, ExecuteQueryParams, GetJobStatusParams, KeyValuePair, PartitionLocation,
    execute_query_result,
};
use ballista_core::utils::{GrpcClientConfig, create_grpc_client_endpoint};
use ballista_core::version::insert_version_header;
use cairnflow::stores::RunId;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{DataFusionError, Result, exec_datafusion_err, exec_err, internal_datafusion_err};
use datafusion::config::ConfigOptions;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use datafusion_proto::bytes::physical_plan_to_bytes_with_extension_codec;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::runtime::Handle;
use tokio_util::task::TaskTracker;
use tonic::transport::Channel;

use crate::MOST_MESSAGE_BYTES;
use crate::address::Address;
use crate::codec::{Codec, NO_EXECUTORS, Role};

/// A job is asked after at this fraction of its age, so its end is noticed that much late at most.
const POLL_SHARE: u32 = 32;
const POLL_GAPS: (Duration, Duration) = (Duration::from_millis(2), Duration::from_millis(250));
/// A new job has no status for a moment. One that has none for this long went with a scheduler that restarted.
const UNKNOWN_JOBS_LAST: Duration = Duration::from_secs(20);

#[derive(Debug)]
pub(crate) struct Client {
    pub(crate) address: Address,
    scheduler: SchedulerGrpcClient<Channel>,
    session: String,
    /// The session waits for these before its process ends.
    unsettled: TaskTracker,
}

/// The options of a job.
#[derive(Clone, Debug)]
pub(crate) struct Settings(Vec<KeyValuePair>);

impl Settings {
    /// DataFusion's options alone, since a program's own extensions may hold secrets.
    pub(crate) fn for_query(options: &ConfigOptions) -> Self {
        let entries = options.entries().into_iter().filter(|entry| entry.key.starts_with("datafusion."));
        Self(entries.map(|entry| KeyValuePair { key: entry.key, value: entry.value }).collect())
    }

    /// With the scheduler going round its executors, one partition to a task is one to an executor.
    pub(crate) fn for_tasks() -> Self {
        let settings =
            [(BALLISTA_SCHEDULER_MAX_PARTITIONS_PER_TASK, "1"), (BALLISTA_SHUFFLE_COMPRESSION_CODEC, "none")];
        Self(settings.map(|(key, value)| KeyValuePair { key: key.to_owned(), value: Some(value.to_owned()) }).into())
    }
}

impl Client {
    pub(crate) async fn connect(address: Address, unsettled: TaskTracker) -> Result<Arc<Self>> {
        let config = GrpcClientConfig::default();
        let connect =
            async { create_grpc_client_endpoint(format!("http://{address}"), Some(&config))?.connect().await };
        let channel = connect
            .await
            .map_err(|error| exec_datafusion_err!("cannot reach a scheduler at {address}: {}", root_cause(&error)))?;
        let most = MOST_MESSAGE_BYTES as usize;
        let scheduler =
            SchedulerGrpcClient::new(channel).max_encoding_message_size(most).max_decoding_message_size(most);
        Ok(Arc::new(Self { address, scheduler, session: RunId::generate().to_string(), unsettled }))
    }

    /// Runs a plan to its end. Its rows then wait on the executors.
    pub(crate) async fn run(self: &Arc<Self>, plan: Arc<dyn ExecutionPlan>, settings: Settings) -> Result<Arc<Job>> {
        let _until_cancelled = self.unsettled.token();
        let (schema, partitions) = (plan.schema(), plan.output_partitioning().partition_count());
        let plan = physical_plan_to_bytes_with_extension_codec(plan, &Codec::new(Role::Driver))?;
        let mut request = tonic::Request::new(ExecuteQueryParams {
            query: Some(Query::PhysicalPlan(plan.into())),
            settings: settings.0,
            session_id: self.session.clone(),
            operation_id: RunId::generate().to_string(),
        });
        insert_version_header(request.metadata_mut());

        let response = self.scheduler.clone().execute_query(request).await.map_err(|status| self.lost(&status))?;
        let id = match response.into_inner().result {
            Some(execute_query_result::Result::Success(success)) => success.job_id,
            refusal if format!("{refusal:?}").contains(NO_EXECUTORS) => return exec_err!("{NO_EXECUTORS}"),
            refusal => return exec_err!("the scheduler at {} refused a plan: {refusal:?}", self.address),
        };
        let mut job = Job { client: self.clone(), id, schema, partitions, files: None };
        job.files = Some(self.wait_for(&job.id).await?);
        Ok(Arc::new(job))
    }

    async fn wait_for(&self, job: &str) -> Result<Vec<PartitionLocation>> {
        let (mut scheduler, started) = (self.scheduler.clone(), Instant::now());
        loop {
            tokio::time::sleep((started.elapsed() / POLL_SHARE).clamp(POLL_GAPS.0, POLL_GAPS.1)).await;
            let response = scheduler.get_job_status(GetJobStatusParams { job_id: job.to_owned() }).await;
            match response.map_err(|status| self.lost(&status))?.into_inner().status.and_then(|job| job.status) {
                Some(Status::Successful(job)) => return Ok(job.partition_location),
                Some(Status::Failed(job)) => return exec_err!("on the cluster: {}", unwrapped(&job.error)),
                None if started.elapsed() > UNKNOWN_JOBS_LAST => {
                    return Err(self.lost(&tonic::Status::not_found("it has restarted")));
                }
                Some(Status::Queued(_) | Status::Running(_)) | None => {}
            }
        }
    }

    fn lost(&self, status: &tonic::Status) -> DataFusionError {
        let (address, why) = (&self.address, status.source().map_or(status.message().to_owned(), root_cause));
        exec_datafusion_err!(
            "lost the scheduler at {address} ({why}): the same statement carries on from its last checkpoint"
        )
    }
}

fn root_cause(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| (*error).source()).last().unwrap_or(error).to_string()
}

/// Ballista reports a task's error in its `Debug` form. Where that is one message in wrappers, this is the message.
fn unwrapped(report: &str) -> String {
    let quoted = report.split_once("(\"").and_then(|(_, rest)| Some(rest.rsplit_once("\")")?.0));
    let message = quoted.and_then(|quoted| serde_json::from_str(&format!("\"{quoted}\"")).ok());
    message.unwrap_or_else(|| report.trim().to_owned())
}

/// A job that has been submitted.
#[derive(Debug)]
pub(crate) struct Job {
    client: Arc<Client>,
    id: String,
    schema: SchemaRef,
    partitions: usize,
    /// Where its rows are, once it has succeeded.
    files: Option<Vec<PartitionLocation>>,
}

impl Job {
    /// How many partitions its rows are in. The scheduler decides that for a roll call.
    pub(crate) fn partitions(&self) -> usize {
        self.files.iter().flatten().map(|file| partition_of(file) + 1).fold(self.partitions, usize::max)
    }

    /// One partition's rows. If their executor has died, the stream fails with an `IoError`.
    pub(crate) fn fetch(self: &Arc<Self>, partition: usize) -> SendableRecordBatchStream {
        let files: Vec<_> =
            self.files.iter().flatten().filter(|file| partition_of(file) == partition).cloned().collect();
        let job = self.clone();
        let batches = stream::iter(files).then(fetch_file).try_flatten().map_err(move |error| {
            let message = format!("lost the rows of job {} with their executor: {}", job.id, error.message());
            DataFusionError::IoError(std::io::Error::other(message))
        });
        Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), batches))
    }
}

fn partition_of(file: &PartitionLocation) -> usize {
    file.partition_id.as_ref().map_or(0, |id| id.partition_id as usize)
}

async fn fetch_file(file: PartitionLocation) -> Result<SendableRecordBatchStream> {
    let layout = file.layout();
    let (executor, partition) =
        file.executor_meta.zip(file.partition_id).ok_or_else(|| internal_datafusion_err!("a result has no place"))?;
    let (port, most) = (executor.port as u16, MOST_MESSAGE_BYTES as usize);
    let fetch = async {
        let mut client = BallistaClient::try_new(&executor.host, port, most, false, None, 3, 200, 0, 0).await?;
        client.fetch_partition(&executor.id, &partition.into(), file.file_id, layout, true).await
    };
    fetch.await.map_err(|error| error.into_datafusion())
}

impl Drop for Job {
    fn drop(&mut self) {
        let Ok(runtime) = Handle::try_current() else { return };
        let (mut scheduler, job_id, has_ended) = (self.client.scheduler.clone(), self.id.clone(), self.files.is_some());
        let release = async move {
            let outcome = match has_ended {
                true => {
                    scheduler.clean_job_data(CleanJobDataParams { job_id, remove_stage_ids: vec![] }).await.map(drop)
                }
                false => scheduler.cancel_job(CancelJobParams { job_id }).await.map(drop),
            };
            outcome.unwrap_or_else(|status| tracing::debug!(%status, "a job was not released"));
        };
        self.client.unsettled.spawn_on(release, &runtime);
    }
}
