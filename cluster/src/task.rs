//! The one operator that Cairnflow adds to Ballista's plans.
//!
//! Ballista cuts a stage down to a task's partitions only at the leaves that it knows, and numbers what
//! is left from 0. So the request for each partition is a row of an in-memory table below this operator.

use std::fmt;
use std::sync::{Arc, LazyLock};

use cairnflow::connectors::SharedScan;
use cairnflow::runtime::{external, remote};
use datafusion::arrow::array::{AsArray, LargeBinaryArray, RecordBatch};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, Partitioning, PlanProperties,
};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

/// The one column of requests and of answers.
pub(crate) static MESSAGES: LazyLock<SchemaRef> =
    LazyLock::new(|| Arc::new(Schema::new(vec![Field::new("message", DataType::LargeBinary, false)])));

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Work {
    /// The scheduler turns this into a [`Work::Report`] for each executor that it knows.
    RollCall(Vec<u8>),
    /// Checks the request. The input is the roster.
    Report(Vec<u8>),
    /// Answers each request of the input.
    Answer,
    /// Answers this request, on the input's rows.
    AnswerOn(Vec<u8>),
    /// Reads each part of a Postgres scan.
    Postgres,
    /// Reads each partition of a table of scratch files.
    Scratch,
}

/// Each executor's id and threads.
pub(crate) type Roster = Vec<(String, usize)>;

/// An executor's answer to a roll call.
#[derive(Serialize, Deserialize)]
pub(crate) struct Report {
    pub(crate) executor: String,
    pub(crate) roster: Roster,
    pub(crate) problem: Option<String>,
}

/// The executor that a plan has reached.
#[derive(Debug)]
pub(crate) struct Host {
    pub(crate) id: String,
    /// Its host and port, for messages.
    pub(crate) name: String,
    pub(crate) executor: Arc<remote::Executor>,
}

#[derive(Debug)]
pub(crate) struct TaskExec {
    pub(crate) work: Work,
    input: Arc<dyn ExecutionPlan>,
    host: Option<Arc<Host>>,
    properties: Arc<PlanProperties>,
}

impl TaskExec {
    pub(crate) fn plan(
        work: Work,
        schema: SchemaRef,
        input: Arc<dyn ExecutionPlan>,
        host: Option<Arc<Host>>,
    ) -> Arc<dyn ExecutionPlan> {
        let properties = PlanProperties::new(
            EquivalenceProperties::new(schema),
            Partitioning::UnknownPartitioning(input.output_partitioning().partition_count()),
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        Arc::new(Self { work, input, host, properties: Arc::new(properties) })
    }

    /// A partition for each request.
    pub(crate) fn on_each(work: Work, schema: SchemaRef, requests: &[Vec<u8>]) -> Result<Arc<dyn ExecutionPlan>> {
        let partitions = requests.iter().map(|request| Ok(vec![to_batch(request)?])).collect::<Result<Vec<_>>>()?;
        Ok(Self::plan(work, schema, MemorySourceConfig::try_new_exec(&partitions, MESSAGES.clone(), None)?, None))
    }
}

fn to_batch(message: &[u8]) -> Result<RecordBatch> {
    Ok(RecordBatch::try_new(MESSAGES.clone(), vec![Arc::new(LargeBinaryArray::from_vec(vec![message]))])?)
}

pub(crate) fn messages(batches: SendableRecordBatchStream) -> BoxStream<'static, Result<Vec<u8>>> {
    let of_batch = |batch: RecordBatch| {
        let messages = batch.column(0).as_binary::<i64>().iter().flatten();
        stream::iter(messages.map(|message| Ok(message.to_vec())).collect::<Vec<_>>())
    };
    batches.map_ok(of_batch).try_flatten().boxed()
}

impl Host {
    async fn serve(
        self: Arc<Self>,
        work: Work,
        message: Vec<u8>,
        schema: SchemaRef,
        task: Arc<TaskContext>,
    ) -> Result<BoxStream<'static, Result<RecordBatch>>> {
        let answer = match work {
            Work::Postgres => return Ok(SharedScan::read(&message, schema, task)?.boxed()),
            Work::Scratch => return self.executor.read(&message).await,
            // Ballista would bury an error in layers of quotes, so it travels as an answer.
            Work::Answer => match self.executor.answer(&message).await {
                Ok(answer) => [&[SUCCESS], &answer[..]].concat(),
                Err(error) => [&[FAILURE], self.blame(&error.message()).as_bytes()].concat(),
            },
            Work::Report(request) => {
                let problem = self.executor.check(&request).await.err().map(|error| self.blame(&error.message()));
                let roster = serde_json::from_slice(&message).map_err(external)?;
                serde_json::to_vec(&Report { executor: self.id.clone(), roster, problem }).map_err(external)?
            }
            Work::RollCall(_) | Work::AnswerOn(_) => {
                return Err(internal_datafusion_err!("this work takes no requests"));
            }
        };
        Ok(stream::iter([to_batch(&answer)]).boxed())
    }

    fn blame(&self, problem: &str) -> String {
        format!("executor {}: {problem}", self.name)
    }
}

/// The first byte of what [`Work::Answer`] gives.
pub(crate) const SUCCESS: u8 = 0;
const FAILURE: u8 = 1;

impl ExecutionPlan for TaskExec {
    fn name(&self) -> &str {
        "TaskExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn apply_expressions(
        &self,
        _visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, mut inputs: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Self::plan(self.work.clone(), self.schema(), inputs.swap_remove(0), self.host.clone()))
    }

    fn execute(&self, partition: usize, task: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let host = self.host.clone().ok_or_else(|| internal_datafusion_err!("only an executor can run a task"))?;
        let (input, schema) = (self.input.execute(partition, task.clone())?, self.schema());
        let batches = match self.work.clone() {
            Work::AnswerOn(request) => {
                stream::once(async move { to_batch(&host.executor.answer_on(&request, input).await?) }).boxed()
            }
            work => {
                let serve = move |message| host.clone().serve(work.clone(), message, schema.clone(), task.clone());
                messages(input).and_then(serve).try_flatten().boxed()
            }
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }
}

impl DisplayAs for TaskExec {
    fn fmt_as(&self, _format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let work = match self.work {
            Work::RollCall(_) | Work::Report(_) => "roll call",
            Work::Answer | Work::AnswerOn(_) => "task",
            Work::Postgres => "Postgres scan",
            Work::Scratch => "scratch scan",
        };
        write!(f, "TaskExec: {work}")
    }
}
