//! A state that is updated by key.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch, UInt32Array};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{Result, internal_err};
use datafusion::execution::memory_pool::MemoryReservation;
use parking_lot::Mutex;

use super::layout::Layout;
use super::shard::{Merge, Shard};
use crate::dataflow::engine::{
    BATCH_ROWS, Flow, Keeper, Lookup, Matcher, Piece, Placement, Relation, Task, Workers, batch_of, slices,
};
use crate::dataflow::keys::KeyTable;
use crate::{NamedRows, Shelved};

const PARTITION: &str = "a partition of a loop's state";

type Batches = Box<dyn Iterator<Item = Result<RecordBatch>> + Send>;

pub(crate) struct KeyedState {
    layout: Arc<Layout>,
    parts: Vec<Mutex<Part>>,
    pub(super) frontier: Arc<Relation>,
}

struct Part {
    contents: Contents,
    charge: MemoryReservation,
}

/// A snapshot shares these, and a round copies a shared shard before it writes.
#[derive(Clone)]
enum Contents {
    Live(Arc<Shard>),
    /// The stored rows of a shard for which there was no room.
    Parked(Shelved),
}

impl KeyedState {
    /// A state that holds `stored`, which are rows from a [`snapshot`](Self::snapshot) or none.
    pub(super) fn new(
        layout: &Arc<Layout>,
        stored: Option<Arc<Relation>>,
        frontier: Arc<Relation>,
        workers: &Workers,
    ) -> Result<Self> {
        let stored = stored.unwrap_or_else(|| Relation::unplaced(layout.stored.clone(), Vec::new()));
        let parts = load_parts(layout, stored.fit(&layout.key, workers)?.as_ref(), workers)?;
        Ok(Self { layout: layout.clone(), parts, frontier })
    }

    pub(super) fn rows(&self) -> usize {
        self.parts.iter().map(|part| part.lock().contents.rows()).sum()
    }

    fn bytes(&self) -> usize {
        self.parts.iter().map(|part| part.lock().contents.bytes()).sum()
    }

    /// Folds rows in, and sets the frontier. Only the partitions that get rows are touched.
    pub(super) fn merge(&mut self, arriving: Arc<Relation>, workers: &Workers) -> Result<()> {
        let bits = workers.bits_for(self.rows(), self.bytes());
        if bits > self.bits() {
            self.split(bits, workers)?;
        }
        let layout = &*self.layout;
        let arriving = arriving.placed(&layout.key, bits, workers)?;
        let busy: Vec<_> = (0..self.parts.len()).filter(|&part| !arriving.parts[part].is_empty()).collect();
        let changed = workers.map(busy.len(), arriving.rows(), &|job| {
            let changed = self.parts[busy[job]].lock().merge(layout, &arriving.parts[busy[job]], bits, workers)?;
            changed.map(|batch| Keeper::new(workers, busy.len()).keep(batch)).transpose()
        })?;

        self.frontier = if layout.forwards_every_row {
            arriving
        } else {
            let mut parts = vec![Vec::new(); self.parts.len()];
            busy.into_iter().zip(changed).for_each(|(part, changed)| parts[part].extend(changed));
            Arc::new(Relation { schema: layout.visible.clone(), parts, placement: arriving.placement.clone() })
        };
        Ok(())
    }

    fn split(&mut self, bits: u32, workers: &Workers) -> Result<()> {
        let columns: Vec<_> = (0..self.layout.stored.fields().len()).collect();
        let stored = self.flow(&columns, &self.layout.stored).exchange(&self.layout.key, bits, workers)?;
        self.parts.clear();
        self.parts = load_parts(&self.layout, &stored, workers)?;
        Ok(())
    }

    /// Scans some stored columns, as the fields of `schema`.
    pub(crate) fn flow<'a>(&'a self, columns: &'a [usize], schema: &'a SchemaRef) -> Flow<'a> {
        let tasks = Task::for_parts(self.parts.iter().map(|part| part.lock().contents.rows()));
        let placement = Placement::by(&self.layout.key, self.bits());
        let placement = placement.and_then(|it| it.moved(|old| columns.iter().position(|&column| column == old)));
        Flow::new(schema.clone(), tasks, placement, move |task, emit| {
            let contents = self.parts[task.part].lock().contents.clone();
            contents.batches(self.layout.clone(), columns.to_vec(), schema.clone()).try_for_each(|batch| emit(batch?))
        })
    }

    /// The stored rows as they are now.
    pub(super) fn snapshot(&self, name: String) -> NamedRows {
        let schema = self.layout.stored.clone();
        NamedRows { name, bytes: self.bytes(), batches: self.leading_columns(schema.clone()), schema }
    }

    pub(super) fn visible_rows(&self) -> Batches {
        self.leading_columns(self.layout.visible.clone())
    }

    fn leading_columns(&self, schema: SchemaRef) -> Batches {
        let (layout, columns) = (self.layout.clone(), (0..schema.fields().len()).collect::<Vec<_>>());
        let parts: Vec<_> = self.parts.iter().map(|part| part.lock().contents.clone()).collect();
        Box::new(parts.into_iter().flat_map(move |part| part.batches(layout.clone(), columns.clone(), schema.clone())))
    }
}

fn load_parts(layout: &Layout, stored: &Relation, workers: &Workers) -> Result<Vec<Mutex<Part>>> {
    workers.map(stored.parts.len(), stored.rows(), &|part| {
        let mut shard = Shard::new(layout, stored.bits());
        stored.parts[part].iter().try_for_each(|piece| shard.load(layout, &piece.load()?))?;
        let charge = workers.shelf().reserve(shard.bytes(), PARTITION)?;
        let mut part = Part { contents: Contents::Live(Arc::new(shard)), charge };
        part.park_if_crowded(layout, workers)?;
        Ok(Mutex::new(part))
    })
}

impl Part {
    fn merge(&mut self, layout: &Layout, rows: &[Piece], bits: u32, workers: &Workers) -> Result<Option<RecordBatch>> {
        workers.context().check_cancelled()?;
        self.contents = Contents::Live(self.contents.shard(layout, bits)?);
        let Contents::Live(shard) = &mut self.contents else { return internal_err!("a shard is still parked") };

        let (mut merge, mut has_grown) = (Merge::begin(Arc::make_mut(shard), layout)?, false);
        for piece in rows {
            merge.add(&piece.load()?)?;
            has_grown |= workers.charge(&self.charge, merge.bytes(), PARTITION)?;
        }
        let changed = merge.finish()?;
        has_grown |= workers.charge(&self.charge, shard.bytes(), PARTITION)?;
        if has_grown {
            self.park_if_crowded(layout, workers)?;
        }
        Ok(changed)
    }

    fn park_if_crowded(&mut self, layout: &Layout, workers: &Workers) -> Result<()> {
        if let Contents::Live(shard) = &self.contents
            && workers.is_crowded()
        {
            let (columns, ids) = ((0..layout.stored.fields().len()).collect::<Vec<_>>(), shard.keys.ids());
            let stored = batch_of(&layout.stored, shard.gather(layout, &columns, &ids)?, ids.len())?;
            self.contents = Contents::Parked(workers.shelve(stored)?);
            self.charge.free();
        }
        Ok(())
    }
}

impl Contents {
    fn rows(&self) -> usize {
        match self {
            Self::Live(shard) => shard.keys.len(),
            Self::Parked(stored) => stored.rows(),
        }
    }

    fn bytes(&self) -> usize {
        match self {
            Self::Live(shard) => shard.bytes(),
            Self::Parked(stored) => stored.bytes(),
        }
    }

    fn shard(&self, layout: &Layout, bits: u32) -> Result<Arc<Shard>> {
        match self {
            Self::Live(shard) => Ok(shard.clone()),
            Self::Parked(stored) => {
                let mut shard = Shard::new(layout, bits);
                shard.load(layout, &stored.load()?)?;
                Ok(Arc::new(shard))
            }
        }
    }

    fn batches(self, layout: Arc<Layout>, columns: Vec<usize>, schema: SchemaRef) -> Batches {
        let rows = self.rows();
        match self {
            Self::Live(shard) => Box::new((0..rows).step_by(BATCH_ROWS).map(move |start| {
                let ids: Vec<_> = (start as u32..rows.min(start + BATCH_ROWS) as u32).collect();
                batch_of(&schema, shard.gather(&layout, &columns, &ids)?, ids.len())
            })),
            Self::Parked(stored) => {
                let select = |all: RecordBatch| batch_of(&schema, all.project(&columns)?.columns().to_vec(), rows);
                match stored.load().and_then(select) {
                    Ok(batch) => Box::new(slices(batch).map(Ok)),
                    Err(error) => Box::new(std::iter::once(Err(error))),
                }
            }
        }
    }
}

struct OpenShard<'a> {
    shard: Arc<Shard>,
    layout: &'a Layout,
    columns: &'a [usize],
    _charge: Option<MemoryReservation>,
}

impl Lookup for KeyedState {
    fn bits(&self) -> u32 {
        self.parts.len().ilog2()
    }

    fn fan_out(&self) -> usize {
        self.parts.iter().any(|part| part.lock().contents.rows() > 0).into()
    }

    fn open<'a>(&'a self, part: usize, columns: &'a [usize], workers: &Workers) -> Result<Box<dyn Matcher + 'a>> {
        let contents = self.parts[part].lock().contents.clone();
        let shard = contents.shard(&self.layout, self.bits())?;
        let charge = matches!(contents, Contents::Parked(_)).then(|| workers.shelf().reserve(shard.bytes(), PARTITION));
        Ok(Box::new(OpenShard { shard, layout: &self.layout, columns, _charge: charge.transpose()? }))
    }
}

impl Matcher for OpenShard<'_> {
    fn keys(&self) -> &KeyTable {
        &self.shard.keys
    }

    fn starts(&self) -> &[u32] {
        &[]
    }

    fn gather(&self, rows: &UInt32Array) -> Result<Vec<ArrayRef>> {
        self.shard.gather(self.layout, self.columns, rows.values())
    }
}
