//! Probing an index, or a keyed state, with a flow.

use std::ops::Deref;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch, UInt32Array, new_null_array};
use datafusion::arrow::compute::{FilterBuilder, take};
use datafusion::arrow::datatypes::{SchemaRef, UInt32Type};
use datafusion::common::Result;
use datafusion::common::cast::as_boolean_array;
use datafusion::physical_expr::PhysicalExprRef;

use super::flow::Emit;
use super::{BATCH_ROWS, Flow, Placement, Workers, batch_of, evaluate};
use crate::dataflow::keys::{ABSENT, KeyColumns, KeyTable};

/// Rows that can be found by key, in `2^bits` partitions.
pub(crate) trait Lookup: Sync {
    fn bits(&self) -> u32;

    /// About how many rows a key has. It is 0 only if there are none at all.
    fn fan_out(&self) -> usize;

    /// Makes some columns of a partition ready, reading them back if they have spilled.
    fn open<'a>(&'a self, part: usize, columns: &'a [usize], workers: &Workers) -> Result<Box<dyn Matcher + 'a>>;
}

/// An open partition of a [`Lookup`].
pub(crate) trait Matcher {
    fn keys(&self) -> &KeyTable;

    /// Where the rows of each key start, or nothing if each key is the one row with its id.
    fn starts(&self) -> &[u32];

    fn gather(&self, rows: &UInt32Array) -> Result<Vec<ArrayRef>>;
}

/// What becomes of a probing row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum JoinKind {
    Inner,
    Outer,
    Semi,
    Anti,
    /// An anti join on one key and nothing else, in which a NULL might be equal to anything.
    NotIn,
    Mark,
}

/// Where a joined column comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pick {
    Probe(usize),
    /// A position in [`Matching::build_columns`].
    Build(usize),
    /// Whether the probing row has a match.
    Mark,
}

/// A test that a pair of rows with equal keys must pass too.
#[derive(Debug)]
pub(crate) struct Condition {
    pub(crate) predicate: PhysicalExprRef,
    pub(crate) schema: SchemaRef,
    pub(crate) columns: Vec<Pick>,
}

/// A join, seen from the side that probes.
#[derive(Debug)]
pub(crate) struct Matching {
    pub(crate) kind: JoinKind,
    pub(crate) probe_key: KeyColumns,
    pub(crate) nulls_match: bool,
    /// The columns of the other side that are used.
    pub(crate) build_columns: Vec<usize>,
    pub(crate) conditions: Vec<Condition>,
    pub(crate) output: Vec<Pick>,
    pub(crate) schema: SchemaRef,
}

/// Pairs of rows: the numbers of the probing rows, and the columns of their partners.
struct Pairs {
    probe_rows: UInt32Array,
    build: Vec<ArrayRef>,
}

impl Matching {
    pub(super) fn join<'a>(
        &'a self,
        mut probe: Flow<'a>,
        lookup: impl Deref<Target = dyn Lookup + 'a> + Sync + 'a,
        workers: &'a Workers,
    ) -> Result<Flow<'a>> {
        let (bits, fan_out) = (lookup.bits(), lookup.fan_out());
        let nulls_fail = self.kind == JoinKind::NotIn && fan_out > 0;
        if nulls_fail && self.finds_null(&probe.schema, &*lookup, workers)? {
            probe.tasks.clear();
        }
        if probe.bits_by(&self.probe_key) < bits {
            probe = probe.exchange(&self.probe_key, workers.bits(), workers)?.flow();
        }
        let finer_by = Placement::bits_of(&probe.placement) - bits;
        let position = |column| self.output.iter().position(|&pick| pick == Pick::Probe(column));
        let placement = probe.placement.and_then(|placement| placement.moved(position));

        let (mut tasks, produce) = (probe.tasks, probe.produce);
        tasks.iter_mut().for_each(|task| task.rows = task.rows.saturating_mul(fan_out.max(1)));
        Ok(Flow::new(self.schema.clone(), tasks, placement, move |task, emit| {
            let (part, mut matcher) = (if bits == 0 { 0 } else { task.part >> finer_by }, None);
            produce(task, &mut |batch| {
                let matcher = match &matcher {
                    Some(matcher) => matcher,
                    None => &*matcher.insert(lookup.open(part, &self.build_columns, workers)?),
                };
                self.probe(&batch, matcher.as_ref(), nulls_fail, workers, emit)
            })
        }))
    }

    fn finds_null(&self, probing: &SchemaRef, lookup: &dyn Lookup, workers: &Workers) -> Result<bool> {
        let nulls = probing.fields().iter().map(|field| new_null_array(field.data_type(), 1)).collect();
        let key = self.probe_key.read(&batch_of(probing, nulls, 1)?)?;
        let part = if lookup.bits() == 0 { 0 } else { key.partitions(lookup.bits())[0] };
        Ok(lookup.open(part as usize, &[], workers)?.keys().find(&key, true) != [ABSENT])
    }

    /// With `nulls_fail`, a row whose key is NULL counts as matched, and so is dropped.
    fn probe(
        &self,
        batch: &RecordBatch,
        matcher: &dyn Matcher,
        nulls_fail: bool,
        workers: &Workers,
        emit: Emit<'_>,
    ) -> Result<()> {
        let keys = self.probe_key.read(batch)?;
        let ids = matcher.keys().find(&keys, self.nulls_match);
        let emits_pairs = matches!(self.kind, JoinKind::Inner | JoinKind::Outer);
        let mut matched: Vec<bool> = match self.kind {
            JoinKind::Inner => Vec::new(),
            _ if nulls_fail => ids.iter().enumerate().map(|(row, &id)| id != ABSENT || keys.has_null(row)).collect(),
            _ => ids.iter().map(|&id| id != ABSENT && self.conditions.is_empty()).collect(),
        };

        if emits_pairs || !self.conditions.is_empty() {
            for_each_run_of_pairs(&ids, matcher.starts(), &mut |probe_rows, build_rows| {
                workers.context().check_cancelled()?;
                let pairs = Pairs { probe_rows: probe_rows.into(), build: matcher.gather(&build_rows.into())? };
                let Some(pairs) = self.passing(pairs, batch)? else { return Ok(()) };
                if !matched.is_empty() {
                    pairs.probe_rows.values().iter().for_each(|&row| matched[row as usize] = true);
                }
                if emits_pairs { emit(pairs.pick(batch, &self.output, &self.schema)?) } else { Ok(()) }
            })?;
        }

        let wanted = |matched: bool| self.kind == JoinKind::Mark || matched == (self.kind == JoinKind::Semi);
        let rows: Vec<u32> = (0..).zip(&matched).filter(|&(_, &it)| wanted(it)).map(|(row, _)| row).collect();
        if rows.is_empty() { Ok(()) } else { emit(self.alone(batch, rows.into(), &matched)?) }
    }

    /// The pairs that meet every condition, if there are any.
    fn passing(&self, mut pairs: Pairs, batch: &RecordBatch) -> Result<Option<Pairs>> {
        for Condition { predicate, schema, columns } in &self.conditions {
            let passes = evaluate(predicate, &pairs.pick(batch, columns, schema)?)?;
            let filter = FilterBuilder::new(as_boolean_array(&passes)?).optimize().build();
            if filter.count() == 0 {
                return Ok(None);
            }
            pairs.probe_rows = filter.filter(&pairs.probe_rows)?.as_primitive::<UInt32Type>().clone();
            pairs.build = pairs.build.iter().map(|column| filter.filter(column)).collect::<Result<_, _>>()?;
        }
        Ok(Some(pairs))
    }

    /// Probing rows that go out without a partner.
    fn alone(&self, batch: &RecordBatch, rows: UInt32Array, matched: &[bool]) -> Result<RecordBatch> {
        let columns = self.output.iter().zip(self.schema.fields()).map(|(pick, field)| match pick {
            Pick::Probe(column) => Ok(take(batch.column(*column), &rows, None)?),
            Pick::Build(_) => Ok(new_null_array(field.data_type(), rows.len())),
            Pick::Mark => Ok(Arc::new(BooleanArray::from(matched.to_vec())) as ArrayRef),
        });
        batch_of(&self.schema, columns.collect::<Result<_>>()?, rows.len())
    }
}

impl Pairs {
    fn pick(&self, batch: &RecordBatch, picks: &[Pick], schema: &SchemaRef) -> Result<RecordBatch> {
        let columns = picks.iter().map(|pick| match pick {
            Pick::Probe(column) => Ok(take(batch.column(*column), &self.probe_rows, None)?),
            Pick::Build(column) => Ok(self.build[*column].clone()),
            Pick::Mark => Ok(Arc::new(BooleanArray::from(vec![true; self.probe_rows.len()])) as ArrayRef),
        });
        batch_of(schema, columns.collect::<Result<_>>()?, self.probe_rows.len())
    }
}

/// Lists each probing row beside each row of its key, at most a batch at a time.
fn for_each_run_of_pairs(
    ids: &[u32],
    starts: &[u32],
    consume: &mut dyn FnMut(Vec<u32>, Vec<u32>) -> Result<()>,
) -> Result<()> {
    let found = (0_u32..).zip(ids.iter().copied()).filter(|&(_, id)| id != ABSENT);
    if starts.is_empty() {
        let (probe_rows, build_rows): (Vec<_>, Vec<_>) = found.unzip();
        return if probe_rows.is_empty() { Ok(()) } else { consume(probe_rows, build_rows) };
    }

    // Reading all the ranges first lets their cache misses overlap.
    let ranges: Vec<_> = found.map(|(row, id)| (row, starts[id as usize], starts[id as usize + 1])).collect();
    let mut remaining: usize = ranges.iter().map(|&(_, start, end)| (end - start) as usize).sum();
    let (mut probe_rows, mut build_rows) = (Vec::new(), Vec::new());
    for (row, mut start, end) in ranges {
        while start < end {
            if probe_rows.is_empty() {
                probe_rows.reserve_exact(remaining.min(BATCH_ROWS));
                build_rows.reserve_exact(remaining.min(BATCH_ROWS));
            }
            let stop = end.min(start.saturating_add((BATCH_ROWS - build_rows.len()) as u32));
            build_rows.extend(start..stop);
            probe_rows.resize(build_rows.len(), row);
            start = stop;
            if build_rows.len() == remaining.min(BATCH_ROWS) {
                remaining -= build_rows.len();
                consume(std::mem::take(&mut probe_rows), std::mem::take(&mut build_rows))?;
            }
        }
    }
    Ok(())
}
