//! Cairnflow's operator and functions on the wire, beside Ballista's own.

use std::fmt;
use std::sync::{Arc, LazyLock};

use ballista_core::registry::BallistaFunctionRegistry;
use ballista_core::serde::BallistaPhysicalExtensionCodec;
use ballista_scheduler::cluster::ClusterState;
use cairnflow::CsvInteger;
use cairnflow::runtime::{external, ipc};
use datafusion::common::{Result, exec_err, internal_datafusion_err, not_impl_err};
use datafusion::execution::TaskContext;
use datafusion::logical_expr::{AggregateUDF, HigherOrderUDF, ScalarUDF, WindowUDF};
use datafusion::physical_plan::ExecutionPlan;
use datafusion_proto::physical_plan::{PhysicalExtensionCodec, PhysicalProtoConverterExtension};
use futures::FutureExt;

use crate::task::{Host, MESSAGES, Roster, TaskExec, Work};

/// No protobuf message starts with a zero byte, so none of Ballista's nodes starts with this.
const MARK: &[u8] = b"\0cairnflow";
pub(crate) const NO_EXECUTORS: &str = "the cluster has no executors";

/// The functions that every executor has.
pub(crate) static BUILT_IN: LazyLock<BallistaFunctionRegistry> = LazyLock::new(Default::default);

/// The process that a codec serves.
pub(crate) enum Role {
    Driver,
    Scheduler(Arc<dyn ClusterState>),
    Executor(Arc<Host>),
}

pub(crate) struct Codec {
    role: Role,
    ballista: BallistaPhysicalExtensionCodec,
}

impl Codec {
    pub(crate) fn new(role: Role) -> Self {
        Self { role, ballista: Default::default() }
    }
}

/// Only the scheduler knows its executors, and its API does not list them.
fn call_the_roll(request: Vec<u8>, cluster: &dyn ClusterState) -> Result<Arc<dyn ExecutionPlan>> {
    // The state is in memory, so this never waits.
    let executors = cluster.registered_executor_metadata().now_or_never().unwrap_or_default();
    let roster: Roster = executors.into_iter().map(|it| (it.id, it.specification.vcores as usize)).collect();
    if roster.is_empty() {
        return exec_err!("{NO_EXECUTORS}");
    }
    let copies = vec![serde_json::to_vec(&roster).map_err(external)?; roster.len()];
    TaskExec::on_each(Work::Report(request), MESSAGES.clone(), &copies)
}

/// A function travels by name, so one of the program's own must not be taken for a built-in of that name.
fn require_built_in<T: PartialEq>(function: &T, built_in: Option<&Arc<T>>, name: &str) -> Result<()> {
    match built_in {
        Some(built_in) if **built_in == *function => Ok(()),
        _ => not_impl_err!("executors do not have this function {name}"),
    }
}

impl PhysicalExtensionCodec for Codec {
    fn try_decode(
        &self,
        bytes: &[u8],
        inputs: &[Arc<dyn ExecutionPlan>],
        context: &TaskContext,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let Some(bytes) = bytes.strip_prefix(MARK) else {
            return self.ballista.try_decode(bytes, inputs, context, converter);
        };
        let (work, schema): (Work, Vec<u8>) = serde_json::from_slice(bytes).map_err(external)?;
        let input = inputs.first().cloned().ok_or_else(|| internal_datafusion_err!("a task has no input"))?;
        let schema = ipc::decode(schema.into())?.0;
        match (&self.role, work) {
            (Role::Scheduler(cluster), Work::RollCall(request)) => call_the_roll(request, &**cluster),
            (Role::Executor(host), work) => Ok(TaskExec::plan(work, schema, input, Some(host.clone()))),
            (_, work) => Ok(TaskExec::plan(work, schema, input, None)),
        }
    }

    fn try_encode(
        &self,
        node: Arc<dyn ExecutionPlan>,
        bytes: &mut Vec<u8>,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        let Some(task) = node.downcast_ref::<TaskExec>() else {
            return self.ballista.try_encode(node, bytes, converter);
        };
        bytes.extend(MARK);
        serde_json::to_writer(bytes, &(&task.work, &ipc::encode(&task.schema(), [], 0)?[..])).map_err(external)
    }

    fn try_decode_udf(&self, name: &str, bytes: &[u8]) -> Result<Arc<ScalarUDF>> {
        if name != CsvInteger::NAME {
            return not_impl_err!("there is no function {name}");
        }
        Ok(Arc::new(CsvInteger::new(serde_json::from_slice(bytes).map_err(external)?).into()))
    }

    fn try_encode_udf(&self, function: &ScalarUDF, bytes: &mut Vec<u8>) -> Result<()> {
        match function.inner().downcast_ref::<CsvInteger>() {
            Some(function) => serde_json::to_writer(bytes, function.column()).map_err(external),
            None => require_built_in(function, BUILT_IN.scalar_functions.get(function.name()), function.name()),
        }
    }

    fn try_encode_udaf(&self, function: &AggregateUDF, _bytes: &mut Vec<u8>) -> Result<()> {
        require_built_in(function, BUILT_IN.aggregate_functions.get(function.name()), function.name())
    }

    fn try_encode_udwf(&self, function: &WindowUDF, _bytes: &mut Vec<u8>) -> Result<()> {
        require_built_in(function, BUILT_IN.window_functions.get(function.name()), function.name())
    }

    fn try_encode_higher_order_function(&self, function: &HigherOrderUDF, _bytes: &mut Vec<u8>) -> Result<()> {
        require_built_in(function, BUILT_IN.higher_order_functions.get(function.name()), function.name())
    }
}

impl fmt::Debug for Codec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Codec")
    }
}
