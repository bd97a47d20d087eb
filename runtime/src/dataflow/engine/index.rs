//! Rows sorted by key, for joins to look up.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, RecordBatch, UInt32Array};
use datafusion::arrow::compute::{concat_batches, take, take_record_batch};
use datafusion::arrow::datatypes::{SchemaRef, UInt32Type};
use datafusion::common::Result;
use datafusion::execution::memory_pool::MemoryReservation;

use super::{Keeper, Lookup, Matcher, Piece, Relation, Workers, batch_of, slices};
use crate::NamedRows;
use crate::dataflow::keys::{KeyColumns, KeyTable, sort_by_id};

const PARTITION: &str = "a partition of a join's index";
/// Sorting a partition takes two copies of it, and for each row, an id and a place.
const SORTING_BYTES_PER_ROW: usize = 8;

pub(crate) struct Index {
    key: KeyColumns,
    parts: Vec<Part>,
    fan_out: usize,
}

struct Part {
    rows: usize,
    distinct_keys: usize,
    /// Kept apart, so that a join reads back only those that it uses.
    columns: Vec<Piece>,
    directory: Kept,
}

enum Kept {
    Live {
        directory: Arc<Directory>,
        _charge: MemoryReservation,
    },
    /// The distinct keys, and where the rows of each end.
    Parked(Piece),
}

struct Directory {
    keys: KeyTable,
    /// Empty when each key has one row, whose number is the key's id.
    starts: Vec<u32>,
}

struct OpenPart {
    directory: Arc<Directory>,
    columns: Vec<ArrayRef>,
    _charge: Option<MemoryReservation>,
}

impl Index {
    /// A small index has one partition, which rows can probe from wherever they are.
    pub(crate) fn build(rows: Arc<Relation>, key: &KeyColumns, workers: &Workers) -> Result<Self> {
        let count = rows.rows();
        let rows = match key.columns().is_empty() || workers.is_small(count, rows.bytes()) {
            true => rows.placed(key, 0, workers)?,
            false => rows.fit(key, workers)?,
        };
        let parts = workers.map(rows.parts.len(), count, &|part| Part::build(&rows, part, key, workers))?;
        let fan_out = count.div_ceil(parts.iter().map(|part| part.distinct_keys).sum::<usize>().max(1));
        Ok(Self { key: key.clone(), parts, fan_out })
    }

    /// The rows, cut to the leading columns that `schema` has.
    pub(crate) fn snapshot(&self, name: String, schema: SchemaRef) -> NamedRows {
        let width = schema.fields().len();
        let parts: Vec<_> = self.parts.iter().map(|part| (part.rows, part.columns[..width].to_vec())).collect();
        let bytes = parts.iter().flat_map(|(_, columns)| columns).map(Piece::bytes).sum();
        let fields = schema.clone();
        let batches = parts.into_iter().flat_map(move |(rows, columns)| {
            match columns.iter().map(load_column).collect::<Result<_>>().and_then(|it| batch_of(&fields, it, rows)) {
                Ok(batch) => slices(batch).map(Ok).collect(),
                Err(error) => vec![Err(error)],
            }
        });
        NamedRows { name, schema, bytes, batches: Box::new(batches) }
    }
}

impl Part {
    fn build(relation: &Relation, part: usize, key: &KeyColumns, workers: &Workers) -> Result<Self> {
        workers.context().check_cancelled()?;
        let pieces = &relation.parts[part];
        let needed = pieces.iter().map(|piece| 2 * piece.bytes() + SORTING_BYTES_PER_ROW * piece.rows()).sum();
        let sorting = workers.shelf().reserve(needed, PARTITION)?;
        let mut batch = concat_batches(&relation.schema, &pieces.iter().map(Piece::load).collect::<Result<Vec<_>>>()?)?;

        let mut directory = Directory { keys: KeyTable::new(relation.bits()), starts: Vec::new() };
        let ids = directory.keys.insert(&key.read(&batch)?);
        let (rows, distinct_keys) = (ids.len(), directory.keys.len());
        if distinct_keys < rows {
            let order;
            (order, directory.starts) = sort_by_id(&ids, distinct_keys);
            if batch.num_columns() > 0 {
                batch = take_record_batch(&batch, &order)?;
            }
        }
        drop(sorting);

        let mut keeper = Keeper::new(workers, relation.parts.len());
        let charge = workers.shelf().reserve(directory.bytes(), PARTITION)?;
        let directory = match workers.is_crowded() {
            true => Kept::Parked(keeper.keep(directory.to_batch(key)?)?),
            false => Kept::Live { directory: Arc::new(directory), _charge: charge },
        };
        let columns = (0..batch.num_columns()).map(|column| keeper.keep(batch.project(&[column])?));
        Ok(Self { rows, distinct_keys, columns: columns.collect::<Result<_>>()?, directory })
    }
}

impl Directory {
    fn bytes(&self) -> usize {
        self.keys.bytes() + 4 * self.starts.len()
    }

    fn to_batch(&self, key: &KeyColumns) -> Result<RecordBatch> {
        let mut columns = key.arrays(&self.keys, &self.keys.ids())?;
        let ends = self.starts.get(1..).map_or_else(|| (1..=self.keys.len() as u32).collect(), <[u32]>::to_vec);
        columns.push(Arc::new(UInt32Array::from(ends)));
        Ok(RecordBatch::try_from_iter(columns.into_iter().map(|column| ("", column)))?)
    }

    fn from_batch(batch: &RecordBatch, key: &KeyColumns, bits: u32) -> Result<Self> {
        let mut keys = KeyTable::new(bits);
        keys.insert(&key.leading().read(batch)?);
        let ends = batch.column(key.columns().len()).as_primitive::<UInt32Type>().values();
        Ok(Self { keys, starts: [&[0], &ends[..]].concat() })
    }
}

impl Lookup for Index {
    fn bits(&self) -> u32 {
        self.parts.len().ilog2()
    }

    fn fan_out(&self) -> usize {
        self.fan_out
    }

    fn open<'a>(&'a self, part: usize, columns: &'a [usize], workers: &Workers) -> Result<Box<dyn Matcher + 'a>> {
        let part = &self.parts[part];
        let (directory, charge) = match &part.directory {
            Kept::Live { directory, .. } => (directory.clone(), None),
            Kept::Parked(piece) => {
                let directory = Directory::from_batch(&piece.load()?, &self.key, self.bits())?;
                let charge = workers.shelf().reserve(directory.bytes(), PARTITION)?;
                (Arc::new(directory), Some(charge))
            }
        };
        let columns = columns.iter().map(|&column| load_column(&part.columns[column])).collect::<Result<_>>()?;
        Ok(Box::new(OpenPart { directory, columns, _charge: charge }))
    }
}

impl Matcher for OpenPart {
    fn keys(&self) -> &KeyTable {
        &self.directory.keys
    }

    fn starts(&self) -> &[u32] {
        &self.directory.starts
    }

    fn gather(&self, rows: &UInt32Array) -> Result<Vec<ArrayRef>> {
        self.columns.iter().map(|column| Ok(take(column, rows, None)?)).collect()
    }
}

fn load_column(piece: &Piece) -> Result<ArrayRef> {
    Ok(piece.load()?.column(0).clone())
}
