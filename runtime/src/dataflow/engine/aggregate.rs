//! Grouping, with DataFusion's accumulators.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::datatypes::{FieldRef, Schema, SchemaRef};
use datafusion::common::Result;
use datafusion::common::cast::as_boolean_array;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::logical_expr::{EmitTo, GroupsAccumulator};
use datafusion::physical_expr::aggregate::{AggregateFunctionExpr, LoweredAggregate};
use datafusion::physical_expr::{GroupsAccumulatorAdapter, PhysicalExprRef};

use super::exchange::Scatter;
use super::flow::{Emit, Share};
use super::{Flow, Keeper, Piece, Placement, Relation, Task, Workers, batch_of, evaluate, slices};
use crate::dataflow::keys::{KeyColumns, KeyTable};

const GROUPS: &str = "a partition of an aggregate's groups";

/// One aggregate function, which takes its rows in any order.
#[derive(Debug)]
pub(crate) struct Aggregator {
    function: Arc<AggregateFunctionExpr>,
    arguments: Vec<PhysicalExprRef>,
    filter: Option<PhysicalExprRef>,
    /// The columns of its partial results.
    pub(crate) partial_fields: Vec<FieldRef>,
}

impl Aggregator {
    pub(crate) fn new(LoweredAggregate { aggregate: function, filter, .. }: LoweredAggregate) -> Result<Self> {
        let mut arguments = function.expressions();
        arguments.extend(function.order_bys().iter().map(|order| order.expr.clone()));
        let partial_fields = function.state_fields()?;
        let partial_fields = partial_fields.iter().map(|field| field.as_ref().clone().with_nullable(true).into());
        Ok(Self { partial_fields: partial_fields.collect(), function, arguments, filter })
    }

    /// Every group that a call to the accumulator adds must have a row in that call.
    pub(crate) fn accumulator(&self) -> Result<Box<dyn GroupsAccumulator>> {
        if self.function.groups_accumulator_supported() {
            return self.function.create_groups_accumulator();
        }
        let function = self.function.clone();
        Ok(Box::new(GroupsAccumulatorAdapter::new(move || function.create_accumulator())))
    }

    pub(crate) fn update(
        &self,
        accumulator: &mut dyn GroupsAccumulator,
        batch: &RecordBatch,
        groups: &[usize],
        group_count: usize,
    ) -> Result<()> {
        let arguments = self.arguments.iter().map(|argument| evaluate(argument, batch)).collect::<Result<Vec<_>>>()?;
        let filter = self.filter.as_ref().map(|filter| evaluate(filter, batch)).transpose()?;
        let filter = filter.as_ref().map(|filter| as_boolean_array(filter)).transpose()?;
        accumulator.update_batch(&arguments, groups, filter, group_count)
    }
}

/// Gives the key's columns, and then the aggregates.
#[derive(Debug)]
pub(crate) struct Aggregation {
    key: KeyColumns,
    partial_key: KeyColumns,
    aggregators: Vec<Aggregator>,
    partial_schema: SchemaRef,
    pub(super) schema: SchemaRef,
}

/// What a share of the input comes to.
struct Reduced {
    /// Aggregates of the rows that came while the groups were few.
    partial: Option<Piece>,
    /// The other rows, by partition.
    rows: Vec<Vec<Piece>>,
}

impl Aggregation {
    pub(crate) fn new(key: KeyColumns, aggregators: Vec<Aggregator>, schema: SchemaRef) -> Self {
        let partials = aggregators.iter().flat_map(|aggregator| &aggregator.partial_fields);
        let fields: Vec<_> = schema.fields()[..key.columns().len()].iter().chain(partials).cloned().collect();
        Self { partial_key: key.leading(), key, aggregators, partial_schema: Arc::new(Schema::new(fields)), schema }
    }

    pub(super) fn apply<'a>(&'a self, input: Flow<'a>, workers: &'a Workers) -> Result<Flow<'a>> {
        let bits = workers.bits();
        if bits > 0 && input.bits_by(&self.key) == bits {
            let (placement, produce) = (Placement::by(&self.partial_key, bits), input.produce);
            return Ok(Flow::new(self.schema.clone(), input.tasks, placement, move |task, emit| {
                let mut groups = Groups::new(self, bits, workers)?;
                produce(task, &mut |batch| groups.update(&batch))?;
                groups.finish(emit)
            }));
        }

        let reduced = input.each_share(workers, &|share| self.reduce(share, bits, workers))?;
        let (partials, rows): (Vec<_>, Vec<_>) = reduced.into_iter().map(|it| (it.partial, it.rows)).unzip();
        let partials = Relation::unplaced(self.partial_schema.clone(), partials.into_iter().flatten().collect());
        let rows = Relation::of_shares(input.schema.clone(), Placement::by(&self.key, bits), rows);
        drop(input);
        if self.key.columns().is_empty() && partials.rows() == 0 {
            return Ok(Relation::unplaced(self.schema.clone(), vec![Piece::Loose(self.of_no_rows()?)]).flow());
        }

        let (count, bytes) = (partials.rows() + rows.rows(), partials.bytes() + rows.bytes());
        let is_small = self.key.columns().is_empty() || (rows.rows() == 0 && workers.is_small(count, bytes));
        let bits = if is_small { 0 } else { workers.bits_for(count, bytes) };
        let (partials, rows) =
            (partials.placed(&self.partial_key, bits, workers)?, rows.placed(&self.key, bits, workers)?);
        let sizes = partials.parts.iter().zip(&rows.parts).map(|(a, b)| a.iter().chain(b).map(Piece::rows).sum());
        let (tasks, placement) = (Task::for_parts(sizes), partials.placement.clone());
        Ok(Flow::new(self.schema.clone(), tasks, placement, move |task, emit| {
            let mut groups = Groups::new(self, bits, workers)?;
            partials.parts[task.part].iter().try_for_each(|piece| groups.merge(&piece.load()?))?;
            rows.parts[task.part].iter().try_for_each(|piece| groups.update(&piece.load()?))?;
            groups.finish(emit)
        }))
    }

    /// Aggregates while the groups are few. Past that, sorting the rows into partitions first is faster.
    fn reduce(&self, share: &Share<'_>, bits: u32, workers: &Workers) -> Result<Reduced> {
        let mut groups = Groups::new(self, 0, workers)?;
        let mut scatter = Scatter::new(&self.key, bits, workers, share.count);
        share.run(&mut |_, batch| {
            let are_few = self.key.columns().is_empty() || workers.is_small(groups.keys.len(), groups.charge.size());
            if are_few { groups.update(&batch) } else { scatter.push(batch) }
        })?;
        let partial = groups.emit(&self.partial_schema, |accumulator| accumulator.state(EmitTo::All))?;
        let partial = partial.map(|batch| Keeper::new(workers, share.count).keep(batch)).transpose()?;
        Ok(Reduced { partial, rows: scatter.finish()? })
    }

    fn of_no_rows(&self) -> Result<RecordBatch> {
        let values = self.aggregators.iter().map(|it| it.function.create_accumulator()?.evaluate()?.to_array());
        batch_of(&self.schema, values.collect::<Result<_>>()?, 1)
    }
}

struct Groups<'a> {
    aggregation: &'a Aggregation,
    workers: &'a Workers,
    keys: KeyTable,
    accumulators: Vec<Box<dyn GroupsAccumulator>>,
    charge: MemoryReservation,
}

impl<'a> Groups<'a> {
    fn new(aggregation: &'a Aggregation, bits: u32, workers: &'a Workers) -> Result<Self> {
        let accumulators = aggregation.aggregators.iter().map(Aggregator::accumulator).collect::<Result<_>>()?;
        let charge = workers.shelf().reserve(0, GROUPS)?;
        Ok(Self { aggregation, workers, keys: KeyTable::new(bits), accumulators, charge })
    }

    fn update(&mut self, batch: &RecordBatch) -> Result<()> {
        let groups = self.groups_of(&self.aggregation.key, batch)?;
        for (aggregator, accumulator) in self.aggregation.aggregators.iter().zip(&mut self.accumulators) {
            aggregator.update(accumulator.as_mut(), batch, &groups, self.keys.len())?;
        }
        self.settle_charge()
    }

    fn merge(&mut self, partials: &RecordBatch) -> Result<()> {
        let groups = self.groups_of(&self.aggregation.partial_key, partials)?;
        let mut columns = &partials.columns()[self.aggregation.key.columns().len()..];
        for (aggregator, accumulator) in self.aggregation.aggregators.iter().zip(&mut self.accumulators) {
            let own;
            (own, columns) = columns.split_at(aggregator.partial_fields.len());
            accumulator.merge_batch(own, &groups, self.keys.len())?;
        }
        self.settle_charge()
    }

    fn finish(self, emit: Emit<'_>) -> Result<()> {
        let schema = &self.aggregation.schema;
        let groups = self.emit(schema, |accumulator| Ok(vec![accumulator.evaluate(EmitTo::All)?]))?;
        groups.into_iter().flat_map(slices).try_for_each(emit)
    }

    fn emit(
        mut self,
        schema: &SchemaRef,
        results: fn(&mut dyn GroupsAccumulator) -> Result<Vec<ArrayRef>>,
    ) -> Result<Option<RecordBatch>> {
        if self.keys.len() == 0 {
            return Ok(None);
        }
        let mut columns = self.aggregation.key.arrays(&self.keys, &self.keys.ids())?;
        for accumulator in &mut self.accumulators {
            columns.extend(results(accumulator.as_mut())?);
        }
        batch_of(schema, columns, self.keys.len()).map(Some)
    }

    fn groups_of(&mut self, key: &KeyColumns, batch: &RecordBatch) -> Result<Vec<usize>> {
        Ok(self.keys.insert(&key.read(batch)?).iter().map(|&id| id as usize).collect())
    }

    fn settle_charge(&self) -> Result<()> {
        let bytes = self.keys.bytes() + self.accumulators.iter().map(|accumulator| accumulator.size()).sum::<usize>();
        self.workers.charge(&self.charge, bytes, GROUPS).map(drop)
    }
}
