//! What an algorithm gives the loop operator.

use std::collections::{BTreeMap, HashMap};
use std::fmt::{self, Debug};
use std::num::NonZeroU64;

use async_trait::async_trait;
use cairnflow_stores::Dataset;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{DFSchemaRef, Result, exec_datafusion_err};
use datafusion::execution::SendableRecordBatchStream;

use crate::{Input, LoopContext, Table};

/// An iterative algorithm, as planned.
///
/// The methods of this trait and of [`Rounds`] run on a thread of the loop's own, so they may
/// compute for as long as they need. Parallel work belongs in [`LoopContext::parallel`].
#[async_trait(?Send)]
pub trait LoopBody: Debug + Send + Sync {
    /// The loop's shape.
    fn description(&self) -> &LoopDescription;

    /// Reads every input, and puts it in the form that the step needs.
    /// The inputs come in the order of [`LoopDescription::invariants`].
    async fn prepare(&self, inputs: Vec<Input>, context: &LoopContext) -> Result<Box<dyn Rounds>>;
}

/// An algorithm's states and step, over prepared inputs. Whether a round runs in this process or on
/// a cluster is hidden behind this trait.
#[async_trait(?Send)]
pub trait Rounds {
    /// Sets the states to their first values. Either this or `restore` is called, once.
    async fn start(&mut self) -> Result<()>;

    /// Sets the states to what a [`snapshot`](Self::snapshot) held.
    async fn restore(&mut self, states: Tables) -> Result<()>;

    /// Runs one round. `iteration` counts the rounds before it.
    async fn round(&mut self, iteration: u64) -> Result<Round>;

    /// The states as they are now. This must be cheap: the rows are read on another thread, if at
    /// all, while later rounds run, so share the data and copy it on write.
    fn snapshot(&self) -> Vec<NamedRows>;

    /// Rows that would prepare to the same thing as each input did, under the input's name.
    /// A long run stores them, so that it can be finished after its sources have changed.
    fn inputs(&self) -> Vec<NamedRows>;

    /// False where the inputs are not in this process, and are too large to be brought through it.
    fn can_give_inputs(&self) -> bool {
        true
    }

    /// The loop's result. Checkpoints are kept until it has been delivered.
    async fn finish(self: Box<Self>) -> Result<Output>;
}

/// The shape of a loop, which `EXPLAIN` shows and by which a run is recognised.
#[derive(Clone, Debug)]
pub struct LoopDescription {
    /// Names the job in progress reports and lineage, such as `model movies`.
    pub job: String,
    /// The names of its inputs.
    pub invariants: Vec<String>,
    /// The names of its states.
    pub states: Vec<String>,
    /// Its step, in a line.
    pub step: String,
    /// When it ends.
    pub stop: Stop,
    /// The columns of its result.
    pub schema: DFSchemaRef,
    /// Everything but the inputs' rows that decides the result. A loop that cannot say, because it
    /// runs code with no version, has `None`, and is neither checkpointed nor resumed.
    pub parameters: Option<BTreeMap<String, String>>,
    /// Rounds between checkpoints, in place of the session's setting.
    pub checkpoint_interval: Option<NonZeroU64>,
    /// Kept with the run, for code that builds the loop again without its statement.
    pub recipe: Option<serde_json::Value>,
    /// What it reads besides its inputs, for lineage.
    pub sources: Vec<Dataset>,
}

impl LoopDescription {
    /// A loop with no inputs, states or parameters yet.
    pub fn new(job: impl Into<String>, stop: Stop, schema: DFSchemaRef) -> Self {
        Self {
            job: job.into(),
            invariants: Vec::new(),
            states: Vec::new(),
            step: String::new(),
            stop,
            schema,
            parameters: None,
            checkpoint_interval: None,
            recipe: None,
            sources: Vec::new(),
        }
    }
}

impl fmt::Display for LoopDescription {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { job, step, stop, .. } = self;
        let (invariants, states) = (self.invariants.join(", "), self.states.join(", "));
        write!(f, "{job}, invariants=[{invariants}], states=[{states}], step={step}, stop={stop}")
    }
}

/// When a loop ends. Under either rule it also ends with a round that reports convergence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// After this many rounds.
    After(u64),
    /// At convergence alone, or with an error at `cairnflow.max_iterations`.
    Converged,
}

impl fmt::Display for Stop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::After(rounds) => write!(f, "after {rounds} rounds"),
            Self::Converged => write!(f, "at convergence"),
        }
    }
}

/// What a round reports.
#[derive(Clone, Copy, Debug, Default)]
pub struct Round {
    /// No further round is needed.
    pub converged: bool,
    /// A figure to show with the progress.
    pub loss: Option<f64>,
}

/// A loop's result.
pub struct Output {
    /// Its rows, with the columns of [`LoopDescription::schema`].
    pub rows: SendableRecordBatchStream,
    /// What it stored, for lineage.
    pub datasets: Vec<Dataset>,
}

/// A named table whose rows are produced on demand.
pub struct NamedRows {
    /// The state's or input's name.
    pub name: String,
    /// The columns.
    pub schema: SchemaRef,
    /// About how many bytes the rows take.
    pub bytes: usize,
    /// The rows, in batches of at most a few megabytes.
    pub batches: Box<dyn Iterator<Item = Result<RecordBatch>> + Send>,
}

/// Tables read back from a checkpoint, with their batches as they were written.
#[derive(Debug, Default)]
pub struct Tables(pub(crate) HashMap<String, Table>);

impl Tables {
    /// Takes out the table with this name.
    pub fn take(&mut self, name: &str) -> Result<Table> {
        self.0.remove(name).ok_or_else(|| exec_datafusion_err!("the checkpoint has no table '{name}'"))
    }
}
