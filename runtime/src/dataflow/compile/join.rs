//! Choosing which side of a join is indexed, and for how long.
//!
//! The side whose unmatched rows matter probes the other. An invariant that is probed is indexed once,
//! and a state that is probed by its key is its own index, so such a join costs only what the probing
//! side has. Anything else is indexed in each round.

use std::sync::Arc;

use datafusion::arrow::datatypes::Schema;
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{DFSchema, DFSchemaRef, JoinType, NullEquality, Result};
use datafusion::logical_expr::{self, Expr, Join, LogicalPlan, binary_expr};

use super::expressions::{column_index, used_columns};
use super::{Compiler, WantedIndex, nullable, scanned_columns};
use crate::dataflow::engine::{Aggregation, Condition, JoinKind, Matching, Operator, Pick, Source};
use crate::dataflow::keys::KeyColumns;
use crate::dataflow::plan::Role;

struct Side<'a> {
    plan: &'a LogicalPlan,
    keys: Vec<Expr>,
    /// Where its columns start among those of both sides.
    offset: usize,
}

impl Side<'_> {
    /// A subquery has a value only within a round.
    fn has_lasting_keys(&self) -> bool {
        !self.keys.iter().any(|key| key.exists(|part| Ok(matches!(part, Expr::ScalarSubquery(_)))).unwrap_or(true))
    }
}

/// A join with its sides given their parts.
struct Oriented<'a> {
    join: &'a Join,
    kind: JoinKind,
    probe: Side<'a>,
    build: Side<'a>,
    /// Tests on the columns of both sides.
    filters: Vec<Expr>,
    /// The columns of the join's result that are wanted.
    wanted: &'a [usize],
}

/// The index that a side can keep from round to round, from least to most worth probing.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Lasting {
    None,
    State,
    Invariant,
}

/// A side that only renames, drops and filters a keyed state.
struct StateView {
    state: usize,
    /// The state's column behind each of the side's.
    columns: Vec<usize>,
    /// Each with the columns that it was written against.
    filters: Vec<(Expr, DFSchemaRef, Vec<usize>)>,
}

impl<'a> Compiler<'a> {
    pub(super) fn join(&mut self, join: &Join, wanted: &[usize]) -> Result<Operator> {
        let mut oriented = Oriented::new(join, wanted);
        let Oriented { kind, probe, build, .. } = &oriented;
        // Each key of the varying side finds its rows once, rather than each invariant row its key.
        let by_distinct_keys =
            *kind == JoinKind::Semi && join.filter.is_none() && self.lasting_index(probe) == Lasting::Invariant;
        if by_distinct_keys || (*kind == JoinKind::Inner && self.lasting_index(probe) > self.lasting_index(build)) {
            oriented = oriented.reversed();
        }

        // NOT IN asks whether its side is empty or has a NULL, which a filter would change.
        let by_key = self.state_by_key(&oriented.build);
        if let Some((view, pairs)) = by_key.filter(|(view, _)| !join.null_aware || view.filters.is_empty()) {
            return self.probe_state(oriented, &view, &pairs);
        }
        let (mut probe, mut probe_key) = self.side(&oriented.probe)?;
        if by_distinct_keys {
            (probe, probe_key) = distinct_keys(probe, probe_key);
        }
        let (build, build_key) = self.side(&oriented.build)?;
        let matching = self.matching(&oriented, probe_key.clone(), build_key.columns(), None)?;

        let is_cross = oriented.kind == JoinKind::Inner && join.on.is_empty();
        if let Some(Role::Invariant(input)) =
            self.role(oriented.build.plan).filter(|_| !is_cross && oriented.build.has_lasting_keys())
        {
            self.indexes.push(WantedIndex { input, rows: build, key: build_key });
            return Ok(Operator::Probe { input: Box::new(probe), target: Source::Invariant(input), matching });
        }
        let reverse = match oriented.kind {
            JoinKind::Inner => {
                Some(self.matching(&oriented.reversed(), build_key.clone(), probe_key.columns(), None)?)
            }
            _ => None,
        };
        Ok(Operator::Join {
            probe: probe.into(),
            build: build.into(),
            build_key,
            matching,
            reverse: reverse.map(Box::new),
        })
    }

    fn lasting_index(&self, side: &Side<'_>) -> Lasting {
        match self.role(side.plan) {
            Some(Role::Invariant(_)) if !side.keys.is_empty() && side.has_lasting_keys() => Lasting::Invariant,
            _ if self.state_by_key(side).is_some() => Lasting::State,
            _ => Lasting::None,
        }
    }

    fn side(&mut self, side: &Side<'_>) -> Result<(Operator, KeyColumns)> {
        let operator = self.operator(side.plan)?;
        self.keyed(operator, &side.keys, side.plan.schema())
    }

    /// `pairs` are the equalities that make up the state's key. The others become filters.
    fn probe_state(&mut self, mut oriented: Oriented<'_>, view: &StateView, pairs: &[usize]) -> Result<Operator> {
        let equals = match oriented.join.null_equality {
            NullEquality::NullEqualsNothing => logical_expr::Operator::Eq,
            NullEquality::NullEqualsNull => logical_expr::Operator::IsNotDistinctFrom,
        };
        let others = oriented.join.on.iter().enumerate().filter(|(pair, _)| !pairs.contains(pair));
        oriented.filters.extend(others.map(|(_, (left, right))| binary_expr(left.clone(), equals, right.clone())));
        oriented.probe.keys = pairs.iter().map(|&pair| oriented.probe.keys[pair].clone()).collect();

        let (probe, probe_key) = self.side(&oriented.probe)?;
        let matching = self.matching(&oriented, probe_key, self.key_of(view.state).unwrap_or_default(), Some(view))?;
        Ok(Operator::Probe { input: Box::new(probe), target: Source::State(view.state), matching })
    }

    fn state_by_key(&self, side: &Side<'_>) -> Option<(StateView, Vec<usize>)> {
        let view = self.state_view(side.plan)?;
        let state_column = |key| column_index(key, side.plan.schema()).map(|column| view.columns[column]);
        let pair_on = |&column| side.keys.iter().position(|key| state_column(key) == Some(column));
        let pairs = self.key_of(view.state)?.iter().map(pair_on).collect::<Option<_>>()?;
        Some((view, pairs))
    }

    fn state_view(&self, plan: &LogicalPlan) -> Option<StateView> {
        match (plan, self.role(plan)) {
            (LogicalPlan::TableScan(scan), Some(Role::State(state))) => {
                Some(StateView { state, columns: scanned_columns(scan), filters: Vec::new() })
            }
            (LogicalPlan::SubqueryAlias(alias), _) => self.state_view(&alias.input),
            (LogicalPlan::Projection(projection), _) => {
                let view = self.state_view(&projection.input)?;
                let behind = |expr| column_index(expr, projection.input.schema()).map(|column| view.columns[column]);
                Some(StateView { columns: projection.expr.iter().map(behind).collect::<Option<_>>()?, ..view })
            }
            (LogicalPlan::Filter(filter), _) if !filter.predicate.is_volatile() => {
                let mut view = self.state_view(&filter.input)?;
                view.filters.push((filter.predicate.clone(), filter.input.schema().clone(), view.columns.clone()));
                Some(view)
            }
            _ => None,
        }
    }

    fn matching(
        &mut self,
        oriented: &Oriented<'_>,
        probe_key: KeyColumns,
        build_key: &[usize],
        view: Option<&StateView>,
    ) -> Result<Matching> {
        let Oriented { join, kind, filters, wanted, .. } = oriented;
        let mut picker = Picker { oriented, view, build_columns: Vec::new() };
        let mut conditions = Vec::new();
        for (filter, schema, behind) in view.iter().flat_map(|view| &view.filters) {
            conditions.push(self.condition(filter, schema, &mut |column| picker.build(behind[column]))?);
        }
        for filter in filters {
            let both_sides = join.left.schema().join(join.right.schema())?;
            conditions.push(self.condition(filter, &both_sides, &mut |column| picker.pick(column))?);
        }

        let schema = nullable(wanted.iter().map(|&column| join.schema.field(column)));
        let output = wanted.iter().zip(schema.fields()).map(|(&column, field)| {
            let Some(column) = oriented.among_both_sides(column) else { return Pick::Mark };
            // Equal keys are the same value, floats aside. The prober's is at hand, and keeps its placement.
            let is_exact =
                *kind == JoinKind::Inner && !field.data_type().is_floating() && !field.data_type().is_nested();
            match picker.on_build_side(column).and_then(|column| build_key.iter().position(|&key| key == column)) {
                Some(place) if is_exact => Pick::Probe(probe_key.columns()[place]),
                _ => picker.pick(column),
            }
        });
        let (output, nulls_match) = (output.collect(), join.null_equality == NullEquality::NullEqualsNull);
        Ok(Matching {
            kind: *kind,
            probe_key,
            nulls_match,
            build_columns: picker.build_columns,
            conditions,
            output,
            schema,
        })
    }

    fn condition(
        &mut self,
        filter: &Expr,
        schema: &DFSchema,
        pick: &mut dyn FnMut(usize) -> Pick,
    ) -> Result<Condition> {
        let (columns, narrow) = used_columns(std::slice::from_ref(filter), schema)?;
        let (predicate, schema) = (self.expression(filter, &narrow)?, nullable(narrow.fields()));
        Ok(Condition { predicate, schema, columns: columns.into_iter().map(pick).collect() })
    }

    fn key_of(&self, state: usize) -> Option<&'a [usize]> {
        self.definition.states[state].keying.as_ref().map(|keying| &keying.columns[..])
    }
}

impl<'a> Oriented<'a> {
    fn new(join: &'a Join, wanted: &'a [usize]) -> Self {
        let (left_keys, right_keys) = join.on.iter().cloned().unzip();
        let left = Side { plan: &join.left, keys: left_keys, offset: 0 };
        let right = Side { plan: &join.right, keys: right_keys, offset: join.left.schema().fields().len() };
        let (kind, probe, build) = match join.join_type {
            JoinType::Inner | JoinType::Full => (JoinKind::Inner, left, right),
            JoinType::Left => (JoinKind::Outer, left, right),
            JoinType::Right => (JoinKind::Outer, right, left),
            JoinType::LeftSemi => (JoinKind::Semi, left, right),
            JoinType::RightSemi => (JoinKind::Semi, right, left),
            JoinType::LeftAnti if join.null_aware => (JoinKind::NotIn, left, right),
            JoinType::LeftAnti => (JoinKind::Anti, left, right),
            JoinType::RightAnti => (JoinKind::Anti, right, left),
            JoinType::LeftMark => (JoinKind::Mark, left, right),
            JoinType::RightMark => (JoinKind::Mark, right, left),
        };
        Self { join, kind, probe, build, filters: join.filter.iter().cloned().collect(), wanted }
    }

    /// An inner join with the sides swapped.
    fn reversed(self) -> Self {
        Self { kind: JoinKind::Inner, probe: self.build, build: self.probe, ..self }
    }

    /// Where a column of the join's result is among those of both sides. A mark is not among them.
    fn among_both_sides(&self, column: usize) -> Option<usize> {
        let (left, right) = (self.join.left.schema().fields().len(), self.join.right.schema().fields().len());
        match self.join.join_type {
            JoinType::LeftMark => (column < left).then_some(column),
            JoinType::RightSemi | JoinType::RightAnti | JoinType::RightMark => {
                (column < right).then_some(left + column)
            }
            _ => Some(column),
        }
    }
}

/// Finds where columns come from, and lists those that the indexed side must give.
struct Picker<'a> {
    oriented: &'a Oriented<'a>,
    view: Option<&'a StateView>,
    build_columns: Vec<usize>,
}

impl Picker<'_> {
    /// The indexed column behind one of both sides' columns, unless it is the prober's.
    fn on_build_side(&self, column: usize) -> Option<usize> {
        let build = &self.oriented.build;
        let column = column.checked_sub(build.offset).filter(|&column| column < build.plan.schema().fields().len())?;
        Some(self.view.map_or(column, |view| view.columns[column]))
    }

    fn pick(&mut self, column: usize) -> Pick {
        match self.on_build_side(column) {
            Some(column) => self.build(column),
            None => Pick::Probe(column - self.oriented.probe.offset),
        }
    }

    fn build(&mut self, column: usize) -> Pick {
        Pick::Build(self.build_columns.iter().position(|&listed| listed == column).unwrap_or_else(|| {
            self.build_columns.push(column);
            self.build_columns.len() - 1
        }))
    }
}

fn distinct_keys(input: Operator, key: KeyColumns) -> (Operator, KeyColumns) {
    let fields: Vec<_> = key.columns().iter().map(|&column| input.schema().fields()[column].clone()).collect();
    let (leading, aggregation) = (key.leading(), Aggregation::new(key, Vec::new(), Arc::new(Schema::new(fields))));
    (Operator::Aggregate { input: Box::new(input), aggregation }, leading)
}
