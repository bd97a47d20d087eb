//! What a hook sees of a loop.

use datafusion::arrow::array::RecordBatch;
use datafusion::common::{Result, exec_err};

use crate::dataflow::plan::Definition;
use crate::dataflow::state::State;

/// A loop's states, after a round has updated them.
pub struct AfterRound<'a> {
    rounds: u64,
    definition: &'a Definition,
    states: &'a [State],
}

impl<'a> AfterRound<'a> {
    pub(in crate::dataflow) fn new(rounds: u64, definition: &'a Definition, states: &'a [State]) -> Self {
        Self { rounds, definition, states }
    }

    /// How many rounds are complete, counting those before a resume.
    pub fn rounds(&self) -> u64 {
        self.rounds
    }

    /// How many rows a state has.
    pub fn row_count(&self, state: &str) -> Result<usize> {
        Ok(self.state(state)?.rows())
    }

    /// How many rows are in a state's frontier.
    pub fn frontier_count(&self, state: &str) -> Result<usize> {
        Ok(self.state(state)?.frontier().rows())
    }

    /// Copies all of a state's rows into memory.
    pub fn collect(&self, state: &str) -> Result<Vec<RecordBatch>> {
        self.state(state)?.collect()
    }

    fn state(&self, name: &str) -> Result<&State> {
        match self.definition.states.iter().position(|state| state.name == name) {
            Some(state) => Ok(&self.states[state]),
            None => exec_err!("loop {} has no state '{name}'", self.definition.name),
        }
    }
}
