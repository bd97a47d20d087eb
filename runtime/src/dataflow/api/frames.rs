//! Building a loop out of DataFrames.

use datafusion::common::Result;
use datafusion::dataframe::DataFrame;

use super::{AfterRound, Key, LoopBuilder, StateId};

/// A loop over DataFrames. Declare its states, give each a step, and finish it with a query over them.
///
/// A step is an ordinary DataFrame that is built once, from the states' [`Variable`]s and any other
/// tables. Whatever part of it reads no state is computed once, before the first round. All steps see
/// the states as the round began. With no other stop rule, the loop ends at a fixed point: when every
/// keyed state's frontier is empty, and every other state has been given the rows that it had.
///
/// ```no_run
/// # use cairnflow_runtime::dataflow::{Key, Loop};
/// # use datafusion::{error::Result, functions_aggregate::expr_fn::min, prelude::*};
/// /// The fewest hops to each vertex from `start`, whose columns are `vertex` and `hops`.
/// fn hops(start: DataFrame, edges: DataFrame) -> Result<DataFrame> {
///     let mut search = Loop::new("hops");
///     let reached = search.keyed_state("reached", start, Key::new(["vertex"]).aggregate(min(col("hops"))))?;
///     let next = reached.frontier().join(edges, JoinType::Inner, &["vertex"], &["src"], None)?;
///     search.update(&reached, next.select(vec![col("dst"), col("hops") + lit(1)])?)?;
///     search.finish(reached.rows())
/// }
/// ```
#[derive(Debug)]
pub struct Loop(LoopBuilder);

/// A state of a [`Loop`]. Its DataFrames have the state's name as their alias, and work only inside the loop.
#[derive(Clone, Debug)]
pub struct Variable {
    id: StateId,
    rows: DataFrame,
    frontier: DataFrame,
}

impl Variable {
    /// The whole state: in a step, as the round began, and in the result, as the loop ended.
    pub fn rows(&self) -> DataFrame {
        self.rows.clone()
    }

    /// What the last round brought to a keyed state, as its [`Key`] says. For any other, all of it.
    pub fn frontier(&self) -> DataFrame {
        self.frontier.clone()
    }
}

impl Loop {
    /// A loop with no states yet. Its name shows in progress reports and lineage.
    pub fn new(name: impl Into<String>) -> Self {
        Self(LoopBuilder::new(name))
    }

    /// Adds a state that each round replaces whole.
    pub fn state(&mut self, name: &str, first_rows: DataFrame) -> Result<Variable> {
        self.variable(name, first_rows, None)
    }

    /// Adds a state with one row for each key, which each round updates in place.
    pub fn keyed_state(&mut self, name: &str, first_rows: DataFrame, key: Key) -> Result<Variable> {
        self.variable(name, first_rows, Some(key))
    }

    /// Gives a state its step, whose columns are matched with the state's by position.
    /// Returns the step's rows, for later steps and the stop rule to read without computing them again.
    pub fn update(&mut self, state: &Variable, step: DataFrame) -> Result<DataFrame> {
        let (session, step) = step.into_parts();
        Ok(DataFrame::new(session, self.0.update(state.id, step)?))
    }

    /// Stops after this many rounds. States that are replaced whole are then not compared for a fixed point.
    pub fn rounds(&mut self, rounds: u64) {
        self.0.rounds(rounds);
    }

    /// Stops after the round in which `condition`, of one Boolean column and at most one row, is true.
    /// It sees what the steps see, and the rows that [`update`](Self::update) returned.
    pub fn until(&mut self, condition: DataFrame) -> Result<()> {
        self.0.until(condition.into_unoptimized_plan())
    }

    /// Calls `hook` after each round, on the loop's thread. An error from it fails the loop.
    /// A resumed loop calls it again for the rounds since the checkpoint.
    pub fn after_each_round(&mut self, hook: impl Fn(&AfterRound<'_>) -> Result<()> + Send + Sync + 'static) {
        self.0.after_each_round(hook);
    }

    /// Vouches for the user-defined functions in the steps. A loop that has any is checkpointed only
    /// with a version, and resumes only under the same one, so change it whenever they change.
    pub fn version(&mut self, version: impl Into<String>) {
        self.0.version(version);
    }

    /// The DataFrame that runs the loop and gives the rows of `result`, a query over the final states.
    /// Nothing runs until it is executed. Its rows have no order, so sort it and not `result`.
    pub fn finish(self, result: DataFrame) -> Result<DataFrame> {
        let (session, result) = result.into_parts();
        Ok(DataFrame::new(session, self.0.finish(result)?))
    }

    fn variable(&mut self, name: &str, first_rows: DataFrame, key: Option<Key>) -> Result<Variable> {
        let (session, first_rows) = first_rows.into_parts();
        let id = self.0.state(name, first_rows, key)?;
        let rows = DataFrame::new(session.clone(), self.0.rows(id)?);
        Ok(Variable { id, rows, frontier: DataFrame::new(session, self.0.frontier(id)?) })
    }
}
