//! Building a loop out of logical plans.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::{DFSchema, Result, TableReference, plan_err};
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};

use super::fit::{check_step, coerced, state_columns};
use super::{AfterRound, Key};
use crate::dataflow::plan::{
    DataflowNode, Definition, Hook, LoopId, LoopTable, Plans, Role, StateDefinition, any_node,
};
use crate::dataflow::state::frontier_name;

/// [`Loop`](super::Loop) for code that has logical plans and no session, such as a SQL planner.
/// Each method does what its namesake there does.
#[derive(Debug)]
pub struct LoopBuilder {
    definition: Definition,
    first_rows: Vec<LogicalPlan>,
    steps: Vec<LogicalPlan>,
    until: Option<LogicalPlan>,
}

/// A state of a [`LoopBuilder`].
#[derive(Clone, Copy, Debug)]
pub struct StateId {
    owner: LoopId,
    index: usize,
}

impl LoopBuilder {
    /// A loop with no states yet.
    pub fn new(name: impl Into<String>) -> Self {
        let definition = Definition {
            id: LoopId::new(),
            name: name.into(),
            states: Vec::new(),
            updates: Vec::new(),
            rounds: None,
            version: None,
            hook: None,
            schema: Arc::new(DFSchema::empty()),
        };
        Self { definition, first_rows: Vec::new(), steps: Vec::new(), until: None }
    }

    /// Adds a state, which is updated in place if it has a key, and replaced whole if not.
    pub fn state(&mut self, name: &str, first_rows: LogicalPlan, key: Option<Key>) -> Result<StateId> {
        if self.is_read_by(&first_rows) {
            return plan_err!("the first rows of {name} cannot depend on the loop's states");
        }
        let Definition { id, states, .. } = &mut self.definition;
        let is_taken = |other: &str| other == name || frontier_name(other) == name || other == frontier_name(name);
        if states.iter().any(|state| is_taken(&state.name)) {
            return plan_err!("loop {} already has a state named '{name}'", self.definition.name);
        }
        let arriving = state_columns(name, coerced(&first_rows)?.schema())?;
        let (keying, visible) = key.map(|key| key.resolve(name, &arriving)).transpose()?.unzip();
        let visible = visible.unwrap_or_else(|| arriving.clone());
        states.push(StateDefinition { name: name.to_owned(), arriving, visible, keying });
        self.first_rows.push(first_rows);
        Ok(StateId { owner: *id, index: states.len() - 1 })
    }

    /// All of a state.
    pub fn rows(&self, id: StateId) -> Result<LogicalPlan> {
        let state = self.definition_of(id)?;
        self.scan(Role::State(id.index), state.name.clone(), state, &state.visible)
    }

    /// A state's frontier.
    pub fn frontier(&self, id: StateId) -> Result<LogicalPlan> {
        let state = self.definition_of(id)?;
        self.scan(Role::Frontier(id.index), frontier_name(&state.name), state, state.frontier_schema())
    }

    /// Whether `plan` reads any of the loop's states.
    pub fn is_read_by(&self, plan: &LogicalPlan) -> bool {
        any_node(plan, &|node| LoopTable::of(node).is_some_and(|table| table.owner == self.definition.id))
    }

    /// Gives a state its step, and returns the step's rows.
    pub fn update(&mut self, id: StateId, step: LogicalPlan) -> Result<LogicalPlan> {
        let state = self.definition_of(id)?;
        if self.definition.updates.contains(&id.index) {
            return plan_err!("{} already has a step", state.name);
        }
        check_step(&state.name, &state.arriving, coerced(&step)?.schema())?;
        let rows = self.scan(Role::Update(id.index), format!("update of {}", state.name), state, &state.arriving)?;
        self.definition.updates.push(id.index);
        self.steps.push(step);
        Ok(rows)
    }

    /// Stops after this many rounds.
    pub fn rounds(&mut self, rounds: u64) {
        self.definition.rounds = Some(rounds);
    }

    /// Stops after the round in which `condition` is true.
    pub fn until(&mut self, condition: LogicalPlan) -> Result<()> {
        let types: Vec<_> = coerced(&condition)?.schema().fields().iter().map(|it| it.data_type().clone()).collect();
        if types != [DataType::Boolean] {
            return plan_err!("a loop's stop rule must have one Boolean column, and this has {types:?}");
        }
        self.until = Some(condition);
        Ok(())
    }

    /// Calls `hook` after each round.
    pub fn after_each_round(&mut self, hook: impl Fn(&AfterRound<'_>) -> Result<()> + Send + Sync + 'static) {
        self.definition.hook = Some(Hook(Arc::new(hook)));
    }

    /// Vouches for the user-defined functions in the loop.
    pub fn version(&mut self, version: impl Into<String>) {
        self.definition.version = Some(version.into());
    }

    /// The plan that runs the loop, and then gives the rows of `result`.
    pub fn finish(self, result: LogicalPlan) -> Result<LogicalPlan> {
        let Self { mut definition, first_rows, steps, until } = self;
        let name = &definition.name;
        if definition.states.is_empty() {
            return plan_err!("loop {name} has no state");
        }
        if let Some(state) = (0..definition.states.len()).find(|state| !definition.updates.contains(state)) {
            return plan_err!(
                "{} has no step: a table that never changes need not be a state",
                definition.states[state].name
            );
        }
        let is_update = |table: &LoopTable| table.owner == definition.id && matches!(table.role, Role::Update(_));
        if any_node(&result, &|node| LoopTable::of(node).is_some_and(is_update)) {
            return plan_err!("the result of loop {name} reads a step's rows, which last only a round: read the state");
        }
        let plans = Plans { first_rows, steps, until, result };
        if let Some(column) = plans.iter().flat_map(LogicalPlan::all_out_ref_exprs).next() {
            return plan_err!("loop {name} cannot use a column of the query around it, and uses {column}");
        }

        let result = coerced(&plans.result)?;
        let fields =
            result.schema().iter().map(|(table, it)| (table.cloned(), it.as_ref().clone().with_nullable(true).into()));
        definition.schema = Arc::new(DFSchema::new_with_metadata(fields.collect(), Default::default())?);
        DataflowNode::fenced(definition, plans)
    }

    fn definition_of(&self, id: StateId) -> Result<&StateDefinition> {
        match id.owner == self.definition.id {
            true => Ok(&self.definition.states[id.index]),
            false => plan_err!("loop {} was given a state of another loop", self.definition.name),
        }
    }

    /// DataFusion tells scans apart by name, so each table has its own, under the state's as an alias.
    fn scan(&self, role: Role, name: String, state: &StateDefinition, schema: &SchemaRef) -> Result<LogicalPlan> {
        let table = provider_as_source(Arc::new(LoopTable { owner: self.definition.id, role, schema: schema.clone() }));
        let scan = LogicalPlanBuilder::scan(TableReference::bare(name), table, None)?;
        scan.alias(TableReference::bare(state.name.as_str()))?.build()
    }
}
