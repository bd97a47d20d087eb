//! From optimized logical plans, whose only tables are the loop's own, to the engine's operators.

mod expressions;
mod fallback;
mod join;

use std::sync::Arc;

use datafusion::arrow::datatypes::{FieldRef, Schema, SchemaRef};
use datafusion::common::{Result, internal_datafusion_err, plan_err};
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::logical_expr::{Aggregate, LogicalPlan, Projection, TableScan};
use datafusion::physical_expr::aggregate::LoweredAggregateBuilder;

use super::engine::{Aggregation, Aggregator, Operator, Program, Source, Stage};
use super::keys::KeyColumns;
use super::plan::{Definition, LoopTable, Plans, Role};
use super::state::Layout;
use expressions::{columns_of, used_columns};
pub(super) use fallback::takes_any_order;

/// A loop, ready for one execution.
pub(super) struct Compiled {
    /// For each state that is keyed.
    pub(super) layouts: Vec<Option<Arc<Layout>>>,
    pub(super) indexes: Vec<WantedIndex>,
    /// Gives each state's first rows.
    pub(super) start: Outputs,
    /// Gives the rows of each step, and then those of the stop rule.
    pub(super) round: Outputs,
    pub(super) finish: Outputs,
}

/// A program, and the stages whose results are wanted.
pub(super) struct Outputs {
    pub(super) program: Program,
    pub(super) stages: Vec<usize>,
}

/// An input that a join probes.
pub(super) struct WantedIndex {
    pub(super) input: usize,
    /// The input's columns, and then any keys that are computed from them.
    pub(super) rows: Operator,
    pub(super) key: KeyColumns,
}

struct Compiler<'a> {
    definition: &'a Definition,
    props: &'a ExecutionProps,
    layouts: Vec<Option<Arc<Layout>>>,
    indexes: Vec<WantedIndex>,
    program: Program,
    /// For each state, the stage of the program that has its next rows.
    updates: Vec<Option<usize>>,
}

pub(super) fn compile(definition: &Definition, plans: &Plans, props: &ExecutionProps) -> Result<Compiled> {
    let states = &definition.states;
    let layouts = states.iter().map(|state| state.keying.as_ref().map(|it| Layout::new(state, it, props)).transpose());
    let mut compiler = Compiler {
        definition,
        props,
        layouts: layouts.collect::<Result<_>>()?,
        indexes: Vec::new(),
        program: Program::default(),
        updates: vec![None; states.len()],
    };

    let stages = plans.first_rows.iter().enumerate().map(|(state, plan)| compiler.rows_for(state, plan));
    let stages = stages.collect::<Result<_>>()?;
    let start = compiler.end_program(stages);

    let stages = definition.updates.iter().zip(&plans.steps).map(|(&state, plan)| compiler.rows_for(state, plan));
    let mut stages = stages.collect::<Result<Vec<_>>>()?;
    stages.extend(plans.until.as_ref().map(|until| compiler.stage(until)).transpose()?);
    let round = compiler.end_program(stages);

    let result = cast_to(compiler.operator(&plans.result)?, definition.schema.inner());
    let stages = vec![compiler.push(Stage::Rows(result))];
    let finish = compiler.end_program(stages);
    Ok(Compiled { layouts: compiler.layouts, indexes: compiler.indexes, start, round, finish })
}

impl Compiler<'_> {
    fn end_program(&mut self, stages: Vec<usize>) -> Outputs {
        self.updates.fill(None);
        Outputs { program: std::mem::take(&mut self.program), stages }
    }

    fn push(&mut self, stage: Stage) -> usize {
        self.program.stages.push(stage);
        self.program.stages.len() - 1
    }

    fn stage(&mut self, plan: &LogicalPlan) -> Result<usize> {
        let operator = self.operator(plan)?;
        Ok(self.push(Stage::Rows(operator)))
    }

    /// A stage whose rows are bound for a state.
    fn rows_for(&mut self, state: usize, plan: &LogicalPlan) -> Result<usize> {
        let operator = cast_to(self.operator(plan)?, &self.definition.states[state].arriving);
        let stage = self.push(match &self.layouts[state] {
            Some(layout) => Stage::Partitioned(operator, layout.key.clone()),
            None => Stage::Rows(operator),
        });
        Ok(*self.updates[state].insert(stage))
    }

    fn operator(&mut self, plan: &LogicalPlan) -> Result<Operator> {
        let schema = nullable(plan.schema().fields());
        match plan {
            _ if !self.is_native(plan) => self.fragment(plan, schema),
            LogicalPlan::TableScan(scan) => self.scan(plan, scan, schema),
            LogicalPlan::SubqueryAlias(alias) => self.operator(&alias.input),
            LogicalPlan::Projection(projection) => self.projection(projection, schema),
            LogicalPlan::Filter(filter) => Ok(Operator::Filter {
                input: Box::new(self.operator(&filter.input)?),
                predicate: self.expression(&filter.predicate, filter.input.schema())?,
            }),
            LogicalPlan::Union(union) => {
                let inputs = union.inputs.iter().map(|input| Ok(cast_to(self.operator(input)?, &schema)));
                Ok(Operator::Union { inputs: inputs.collect::<Result<_>>()?, schema })
            }
            LogicalPlan::Aggregate(aggregate) => self.aggregate(aggregate, schema),
            LogicalPlan::Join(join) => self.join(join, &(0..schema.fields().len()).collect::<Vec<_>>()),
            other => Err(internal_datafusion_err!("no operator for {}", other.display())),
        }
    }

    /// What the table that `plan` scans is to this loop.
    fn role(&self, plan: &LogicalPlan) -> Option<Role> {
        LoopTable::of(plan).filter(|table| table.owner == self.definition.id).map(|table| table.role)
    }

    fn scan(&self, plan: &LogicalPlan, scan: &TableScan, schema: SchemaRef) -> Result<Operator> {
        let source = self.role(plan).and_then(|role| match role {
            Role::State(state) => Some(Source::State(state)),
            Role::Frontier(state) => Some(Source::Frontier(state)),
            Role::Invariant(input) => Some(Source::Invariant(input)),
            Role::Update(state) => self.updates[state].map(Source::Stage),
        });
        let Some(source) = source else {
            return plan_err!("the {} can be read only by a later step or the stop rule", scan.table_name);
        };
        Ok(Operator::Scan { source, columns: scanned_columns(scan), schema })
    }

    fn projection(&mut self, projection: &Projection, schema: SchemaRef) -> Result<Operator> {
        let (input, input_schema) = match &*projection.input {
            // A join gathers each of its columns, so it is asked only for those that are used.
            plan @ LogicalPlan::Join(join) if self.is_native(plan) => {
                let (columns, narrow) = used_columns(&projection.expr, plan.schema())?;
                (self.join(join, &columns)?, Arc::new(narrow))
            }
            plan => (self.operator(plan)?, plan.schema().clone()),
        };
        let exprs = projection.expr.iter().map(|expr| self.expression(expr, &input_schema)).collect::<Result<_>>()?;
        Ok(Operator::Project { input: Box::new(input), exprs, schema })
    }

    fn aggregate(&mut self, aggregate: &Aggregate, schema: SchemaRef) -> Result<Operator> {
        let (input, input_schema) = (self.operator(&aggregate.input)?, aggregate.input.schema());
        let (input, key) = self.keyed(input, &aggregate.group_expr, input_schema)?;
        let aggregators = aggregate.aggr_expr.iter().map(|expr| {
            let planning = self.subqueries(expr)?;
            Aggregator::new(
                LoweredAggregateBuilder::new(expr, input_schema, input.schema(), self.props, &planning).build()?,
            )
        });
        let aggregation = Aggregation::new(key, aggregators.collect::<Result<_>>()?, schema);
        Ok(Operator::Aggregate { input: Box::new(input), aggregation })
    }
}

fn scanned_columns(scan: &TableScan) -> Vec<usize> {
    scan.projection.clone().unwrap_or_else(|| (0..scan.projected_schema.fields().len()).collect())
}

/// The engine makes no use of a promise that a column has no NULLs, so it asks for none.
pub(super) fn nullable<'a>(fields: impl IntoIterator<Item = &'a FieldRef>) -> SchemaRef {
    Arc::new(Schema::new(
        fields.into_iter().map(|field| field.as_ref().clone().with_nullable(true)).collect::<Vec<_>>(),
    ))
}

/// The same rows, as the fields of `schema`.
fn cast_to(operator: Operator, schema: &SchemaRef) -> Operator {
    let same_types =
        operator.schema().fields().iter().zip(schema.fields()).all(|(a, b)| a.data_type() == b.data_type());
    match operator {
        Operator::Project { input, exprs, .. } if same_types => {
            Operator::Project { input, exprs, schema: schema.clone() }
        }
        other => {
            Operator::Project { exprs: columns_of(other.schema()), input: Box::new(other), schema: schema.clone() }
        }
    }
}
