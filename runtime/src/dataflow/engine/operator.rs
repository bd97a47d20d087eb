//! The operators that a step is compiled to.

use std::sync::Arc;

use datafusion::arrow::compute::filter_record_batch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::cast::as_boolean_array;
use datafusion::common::{Result, internal_err};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::Column;

use super::{Aggregation, Flow, Index, Lookup, Matching, Relation, Workers, batch_of, evaluate};
use crate::dataflow::keys::KeyColumns;
use crate::dataflow::state::State;

/// A table that a step reads, by its position among those of its kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    Invariant(usize),
    State(usize),
    Frontier(usize),
    /// The result of an earlier stage of the same round.
    Stage(usize),
}

/// An input, in the form that its one reader needs.
pub(crate) enum Invariant {
    Rows(Arc<Relation>),
    Indexed(Index),
}

/// Everything that a stage can read.
#[derive(Clone, Copy)]
pub(crate) struct Scope<'a> {
    pub(crate) workers: &'a Workers,
    pub(crate) invariants: &'a [Invariant],
    pub(crate) states: &'a [State],
    pub(crate) stages: &'a [Arc<Relation>],
}

#[derive(Debug)]
pub(crate) enum Operator {
    Scan {
        source: Source,
        columns: Vec<usize>,
        schema: SchemaRef,
    },
    Filter {
        input: Box<Self>,
        predicate: PhysicalExprRef,
    },
    /// Also casts each value to its field's type.
    Project {
        input: Box<Self>,
        exprs: Vec<PhysicalExprRef>,
        schema: SchemaRef,
    },
    Union {
        inputs: Vec<Self>,
        schema: SchemaRef,
    },
    Aggregate {
        input: Box<Self>,
        aggregation: Aggregation,
    },
    /// Joins to what stays indexed from round to round: an invariant, or a state by its key.
    Probe {
        input: Box<Self>,
        target: Source,
        matching: Matching,
    },
    /// Joins to rows that are indexed afresh. With a `reverse`, the smaller side is the one indexed.
    Join {
        probe: Box<Self>,
        build: Box<Self>,
        build_key: KeyColumns,
        matching: Matching,
        reverse: Option<Box<Matching>>,
    },
}

impl Operator {
    pub(crate) fn schema(&self) -> &SchemaRef {
        match self {
            Self::Scan { schema, .. } | Self::Project { schema, .. } | Self::Union { schema, .. } => schema,
            Self::Filter { input, .. } => input.schema(),
            Self::Aggregate { aggregation, .. } => &aggregation.schema,
            Self::Probe { matching, .. } | Self::Join { matching, .. } => &matching.schema,
        }
    }

    /// Runs the operator up to the last point at which rows must meet, and gives the rest as a flow.
    pub(crate) fn flow<'a>(&'a self, scope: Scope<'a>) -> Result<Flow<'a>> {
        let workers = scope.workers;
        match self {
            Self::Scan { source, columns, schema } => scope.scan(*source, columns, schema),
            Self::Filter { input, predicate } => {
                let input = input.flow(scope)?;
                let (schema, placement) = (input.schema.clone(), input.placement.clone());
                Ok(input.map(schema, placement, move |batch| {
                    Ok(filter_record_batch(&batch, as_boolean_array(&evaluate(predicate, &batch)?)?)?)
                }))
            }
            Self::Project { input, exprs, schema } => Ok(project(input.flow(scope)?, exprs, schema)),
            Self::Union { inputs, schema } => {
                Ok(Flow::union(schema.clone(), inputs.iter().map(|input| input.flow(scope)).collect::<Result<_>>()?))
            }
            Self::Aggregate { input, aggregation } => aggregation.apply(input.flow(scope)?, workers),
            Self::Probe { input, target, matching } => {
                matching.join(input.flow(scope)?, scope.lookup(*target)?, workers)
            }
            Self::Join { probe, build, build_key, matching, reverse } => {
                let index = |rows, key| Index::build(rows, key, workers).map(|it| Box::new(it) as Box<dyn Lookup>);
                let (mut probe, build) = (probe.flow(scope)?, build.flow(scope)?.collect(workers)?);
                if let Some(reverse) = reverse.as_ref().filter(|_| !workers.is_small(build.rows(), build.bytes())) {
                    let rows = probe.collect(workers)?;
                    if rows.rows() < build.rows() {
                        return reverse.join(build.flow(), index(rows, &matching.probe_key)?, workers);
                    }
                    probe = rows.flow();
                }
                matching.join(probe, index(build, build_key)?, workers)
            }
        }
    }
}

fn project<'a>(input: Flow<'a>, exprs: &'a [PhysicalExprRef], schema: &'a SchemaRef) -> Flow<'a> {
    let unchanged_at = |old: usize| {
        exprs.iter().zip(schema.fields()).position(|(expr, field)| {
            expr.downcast_ref::<Column>().is_some_and(|column| column.index() == old)
                && field.data_type() == input.schema.field(old).data_type()
        })
    };
    let placement = input.placement.clone().and_then(|placement| placement.moved(unchanged_at));
    input.map(schema.clone(), placement, move |batch| {
        batch_of(schema, exprs.iter().map(|expr| evaluate(expr, &batch)).collect::<Result<_>>()?, batch.num_rows())
    })
}

impl<'a> Scope<'a> {
    fn scan(self, source: Source, columns: &'a [usize], schema: &'a SchemaRef) -> Result<Flow<'a>> {
        let rows = match source {
            Source::Stage(stage) => &self.stages[stage],
            Source::Frontier(state) => self.states[state].frontier(),
            Source::State(state) => match &self.states[state] {
                State::Keyed(state) => return Ok(state.flow(columns, schema)),
                State::Replaced { rows, .. } => rows,
            },
            Source::Invariant(invariant) => match &self.invariants[invariant] {
                Invariant::Rows(rows) => rows,
                Invariant::Indexed(_) => return internal_err!("a step scans an index"),
            },
        };
        Ok(rows.flow().select(columns, schema))
    }

    fn lookup(self, target: Source) -> Result<&'a dyn Lookup> {
        if let Source::Invariant(invariant) = target
            && let Invariant::Indexed(index) = &self.invariants[invariant]
        {
            Ok(index)
        } else if let Source::State(state) = target
            && let State::Keyed(state) = &self.states[state]
        {
            Ok(state)
        } else {
            internal_err!("a step probes {target:?}, which has no index")
        }
    }
}
