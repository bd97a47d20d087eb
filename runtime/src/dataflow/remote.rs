//! Large rounds on a cluster. A step runs as an ordinary query over copies of the loop's tables in the
//! store, and the driver merges its rows into the state as it does those of its own rounds.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::{Transformed, TreeNodeRecursion};
use datafusion::common::{DataFusionError, Result, internal_err};
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{LogicalPlan, TableScan};
use datafusion::physical_plan::execute_stream;

use super::compile::nullable;
use super::engine::{Operator, Relation, Scope, Source, Workers, conform};
use super::plan::{Definition, LoopTable, Plans, Role, any_node};
use super::state::{Layout, State};
use crate::remote::{Cluster, Crew, ScratchTable};
use crate::{LoopContext, LoopOptions, NamedRows};

/// A step's rows are lost if an executor dies while the driver fetches them.
const ATTEMPTS: usize = 4;

pub(super) struct RemoteSteps {
    cluster: Arc<dyn Cluster>,
    /// Gathered for the first round that needs it.
    crew: Option<Arc<Crew>>,
    steps: Vec<LogicalPlan>,
    /// The loop's tables that the steps read.
    tables: Vec<(Role, SchemaRef)>,
    /// Each is written before the first round that needs it.
    invariants: HashMap<usize, Arc<ScratchTable>>,
    least_rows: u64,
}

impl RemoteSteps {
    /// `None` without a cluster, and where a step or the stop rule needs more than the states and the inputs.
    pub(super) fn new(definition: &Definition, plans: &Plans, context: &LoopContext) -> Result<Option<Self>> {
        let Some(cluster) = context.environment().cluster() else { return Ok(None) };
        let needs_the_driver = |node: &LogicalPlan| match node {
            LogicalPlan::TableScan(_) => LoopTable::of(node)
                .is_none_or(|table| table.owner != definition.id || matches!(table.role, Role::Update(_))),
            other => matches!(other, LogicalPlan::Extension(_) | LogicalPlan::RecursiveQuery(_)),
        };
        if plans.until.is_some() || plans.steps.iter().any(|step| any_node(step, &needs_the_driver)) {
            return Ok(None);
        }

        let mut tables: Vec<(Role, SchemaRef)> = Vec::new();
        for step in &plans.steps {
            step.apply_with_subqueries(|node| {
                let new = LoopTable::of(node).filter(|table| tables.iter().all(|(role, _)| *role != table.role));
                tables.extend(new.map(|table| (table.role, table.schema.clone())));
                Ok(TreeNodeRecursion::Continue)
            })?;
        }
        let least_rows = LoopOptions::of(context.session().config_options()).least_cluster_rows();
        Ok(Some(Self {
            cluster,
            crew: None,
            steps: plans.steps.clone(),
            tables,
            invariants: HashMap::new(),
            least_rows,
        }))
    }

    /// A small round ends on the driver before a job could start.
    pub(super) fn is_worthwhile(&self, states: &[State]) -> bool {
        states.iter().map(|state| state.frontier().rows() as u64).sum::<u64>() >= self.least_rows
    }

    /// The rows of each step, ready for its state. `input` gives the rows of an invariant.
    pub(super) async fn round(
        &mut self,
        definition: &Definition,
        layouts: &[Option<Arc<Layout>>],
        scope: Scope<'_>,
        input: impl Fn(usize) -> NamedRows,
    ) -> Result<Vec<Arc<Relation>>> {
        let crew = match &self.crew {
            Some(crew) => crew.clone(),
            None => Arc::new(Crew::for_loop(self.cluster.clone(), scope.workers.context()).await?),
        };
        self.crew = Some(crew.clone());

        let mut copies = Vec::new();
        for (role, schema) in self.tables.clone() {
            let copy = match role {
                Role::Invariant(index) if self.invariants.contains_key(&index) => self.invariants[&index].clone(),
                Role::Invariant(index) => {
                    let copy = write(&crew, schema, input(index).batches, true).await?;
                    self.invariants.entry(index).or_insert(copy).clone()
                }
                Role::Frontier(state) => write(&crew, schema, scope.states[state].frontier().batches(), false).await?,
                Role::Update(_) => return internal_err!("a step that reads an update stays on the driver"),
                Role::State(state) => {
                    let (source, columns) = (Source::State(state), (0..schema.fields().len()).collect());
                    let scan = Operator::Scan { source, columns, schema: nullable(schema.fields()) };
                    let rows = scan.flow(scope)?.collect(scope.workers)?;
                    write(&crew, schema, rows.batches(), false).await?
                }
            };
            copies.push((role, copy));
        }

        let mut results = Vec::new();
        for (step, &state) in self.steps.iter().zip(&definition.updates) {
            let (query, schema) = (over_copies(step, &copies)?, &definition.states[state].arriving);
            let mut rows = run(&query, schema, scope.workers).await;
            for _ in 1..ATTEMPTS {
                if rows.as_ref().is_err_and(|error| matches!(error.find_root(), DataFusionError::IoError(_))) {
                    rows = run(&query, schema, scope.workers).await;
                }
            }
            results.push(match &layouts[state] {
                Some(layout) => rows?.flow().partition(&layout.key, scope.workers)?,
                None => rows?,
            });
        }
        for (_, copy) in copies.iter().filter(|(role, _)| !matches!(role, Role::Invariant(_))) {
            copy.discard().await;
        }
        let (_, written) = crew.site().take_traffic();
        tracing::info!(written, "ran a round of loop {} on the cluster", definition.name);
        Ok(results)
    }
}

async fn write(
    crew: &Crew,
    schema: SchemaRef,
    batches: impl Iterator<Item = Result<RecordBatch>>,
    is_lasting: bool,
) -> Result<Arc<ScratchTable>> {
    let batches = batches.map(|batch| conform(&batch?, &schema));
    ScratchTable::write(crew, schema.clone(), batches, is_lasting).await.map(Arc::new)
}

fn over_copies(step: &LogicalPlan, copies: &[(Role, Arc<ScratchTable>)]) -> Result<LogicalPlan> {
    let query = step.clone().transform_up_with_subqueries(|node| {
        let copy = LoopTable::of(&node).and_then(|table| copies.iter().find(|(role, _)| *role == table.role));
        Ok(match (node, copy) {
            (LogicalPlan::TableScan(scan), Some((_, copy))) => {
                Transformed::yes(LogicalPlan::TableScan(TableScan { source: provider_as_source(copy.clone()), ..scan }))
            }
            (node, _) => Transformed::no(node),
        })
    })?;
    Ok(query.data)
}

async fn run(query: &LogicalPlan, schema: &SchemaRef, workers: &Workers) -> Result<Arc<Relation>> {
    let (session, task) = (workers.context().session(), workers.context().task());
    let plan = session.query_planner().create_physical_plan(query, &**session).await?;
    Relation::collect(execute_stream(plan, task.clone())?, schema, workers).await
}
