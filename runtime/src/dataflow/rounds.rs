//! A dataflow loop as a body of the loop operator.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{Result, ScalarValue};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::stream;

use super::AfterRound;
use super::compile::{Compiled, Outputs, WantedIndex, compile};
use super::engine::{Index, Invariant, Relation, Scope, Workers};
use super::plan::{Definition, Plans};
use super::remote::RemoteSteps;
use super::state::State;
use crate::{Input, LoopBody, LoopContext, LoopDescription, NamedRows, Output, Round, Rounds, Tables};

#[derive(Debug)]
pub(super) struct Dataflow {
    pub(super) description: LoopDescription,
    pub(super) definition: Arc<Definition>,
    /// These read only the loop's states and inputs.
    pub(super) plans: Plans,
    /// For each input, whether it can be read in next to no memory.
    pub(super) only_scans: Vec<bool>,
}

#[async_trait(?Send)]
impl LoopBody for Dataflow {
    fn description(&self) -> &LoopDescription {
        &self.description
    }

    async fn prepare(&self, inputs: Vec<Input>, context: &LoopContext) -> Result<Box<dyn Rounds>> {
        if self.description.parameters.is_none() {
            let job = &self.description.job;
            context.notice(&format!("{job}: not checkpointed, because its step runs code that has no version"));
        }
        let compiled = compile(&self.definition, &self.plans, context.session().execution_props())?;
        let remote = RemoteSteps::new(&self.definition, &self.plans, context)?;
        let names = self.description.invariants.iter().cloned();
        let input_columns = names.zip(inputs.iter().map(Input::schema)).collect();

        // Joins and aggregates go first, while the pool is empty.
        let mut inputs: Vec<_> = inputs.into_iter().enumerate().collect();
        inputs.sort_by_key(|&(input, _)| self.only_scans[input]);
        let (workers, mut read) = (Workers::new(context), Vec::new());
        for (position, input) in inputs {
            let table = input.read(context).await?;
            workers.bits_for(table.rows(), table.bytes());
            read.push((position, Invariant::Rows(Relation::of_table(table))));
        }
        read.sort_by_key(|&(position, _)| position);

        let mut invariants: Vec<_> = read.into_iter().map(|(_, rows)| rows).collect();
        for WantedIndex { input, rows, key } in &compiled.indexes {
            let scope = Scope { workers: &workers, invariants: &invariants, states: &[], stages: &[] };
            let rows = rows.flow(scope)?.partition(key, &workers)?;
            // Frees the rows as they were read before the index takes its share of memory.
            invariants[*input] = Invariant::Rows(rows.clone());
            invariants[*input] = Invariant::Indexed(Index::build(rows, key, &workers)?);
        }
        let definition = self.definition.clone();
        Ok(Box::new(Execution { definition, compiled, remote, workers, input_columns, invariants, states: Vec::new() }))
    }
}

struct Execution {
    definition: Arc<Definition>,
    compiled: Compiled,
    remote: Option<RemoteSteps>,
    workers: Workers,
    /// The name and columns of each input.
    input_columns: Vec<(String, SchemaRef)>,
    invariants: Vec<Invariant>,
    states: Vec<State>,
}

impl Execution {
    async fn run(&self, Outputs { program, stages }: &Outputs) -> Result<Vec<Arc<Relation>>> {
        let scope = Scope { workers: &self.workers, invariants: &self.invariants, states: &self.states, stages: &[] };
        let results = program.run(scope).await?;
        Ok(stages.iter().map(|&stage| results[stage].clone()).collect())
    }

    /// The rows of each step, and then those of the stop rule.
    async fn run_round(&mut self) -> Result<Vec<Arc<Relation>>> {
        let Some(mut remote) = self.remote.take_if(|remote| remote.is_worthwhile(&self.states)) else {
            return self.run(&self.compiled.round).await;
        };
        let scope = Scope { workers: &self.workers, invariants: &self.invariants, states: &self.states, stages: &[] };
        let input = |index| self.inputs().swap_remove(index);
        let results = Box::pin(remote.round(&self.definition, &self.compiled.layouts, scope, input)).await;
        self.remote = Some(remote);
        results
    }

    fn is_settled(&self) -> bool {
        self.states.iter().all(State::is_settled)
    }
}

#[async_trait(?Send)]
impl Rounds for Execution {
    async fn start(&mut self) -> Result<()> {
        let first_rows = self.run(&self.compiled.start).await?.into_iter().zip(&self.compiled.layouts);
        let states = first_rows.map(|(rows, layout)| State::start(layout.as_ref(), rows, &self.workers));
        self.states = states.collect::<Result<_>>()?;
        Ok(())
    }

    async fn restore(&mut self, mut tables: Tables) -> Result<()> {
        let states = self.definition.states.iter().zip(&self.compiled.layouts);
        let states =
            states.map(|(state, layout)| State::restore(layout.as_ref(), &state.name, &mut tables, &self.workers));
        self.states = states.collect::<Result<_>>()?;
        Ok(())
    }

    async fn round(&mut self, iteration: u64) -> Result<Round> {
        if self.is_settled() {
            return Ok(Round { converged: true, loss: None });
        }
        let mut results = self.run_round().await?.into_iter();
        for (&state, rows) in self.definition.updates.iter().zip(&mut results) {
            self.states[state].advance(rows, self.definition.rounds.is_none(), &self.workers)?;
        }
        let until = results.next().map(|rows| rows.only_value("a loop's stop rule")).transpose()?;
        if let Some(hook) = &self.definition.hook {
            hook.0(&AfterRound::new(iteration + 1, &self.definition, &self.states))?;
        }
        Ok(Round { converged: self.is_settled() || until == Some(ScalarValue::Boolean(Some(true))), loss: None })
    }

    fn snapshot(&self) -> Vec<NamedRows> {
        self.states.iter().zip(&self.definition.states).flat_map(|(state, it)| state.snapshot(&it.name)).collect()
    }

    fn inputs(&self) -> Vec<NamedRows> {
        let snapshot = |(invariant, (name, schema)): (&Invariant, (String, SchemaRef))| match invariant {
            Invariant::Rows(rows) => rows.snapshot(name),
            Invariant::Indexed(index) => index.snapshot(name, schema),
        };
        self.invariants.iter().zip(self.input_columns.iter().cloned()).map(snapshot).collect()
    }

    async fn finish(self: Box<Self>) -> Result<Output> {
        let result = self.run(&self.compiled.finish).await?.swap_remove(0);
        let rows = RecordBatchStreamAdapter::new(result.schema.clone(), stream::iter(result.batches()));
        Ok(Output { rows: Box::pin(rows), datasets: Vec::new() })
    }
}
