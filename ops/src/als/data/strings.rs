//! String ids, replaced by numbers as they are read, so that each is hashed once and held once.

use std::hash::BuildHasher;
use std::sync::Arc;

use cairnflow_runtime::{Input, LoopContext, Shelf, Shelved, Table};
use datafusion::arrow::array::{Array, ArrayRef, RecordBatch, StringViewArray, UInt32Array};
use datafusion::arrow::compute::{cast, take};
use datafusion::arrow::datatypes::{DataType, Schema, SchemaRef};
use datafusion::common::Result;
use datafusion::execution::memory_pool::MemoryReservation;
use foldhash::fast::RandomState;
use hashbrown::HashTable;
use parking_lot::RwLock;
use rayon::prelude::*;

use super::Ids;
use super::ids::{UNKNOWN, as_views, check_count};

/// Reads rows of user, item and perhaps rating. Each string id is replaced by its place in rising order.
pub(in crate::als) async fn read_numbered(input: Input, context: &LoopContext) -> Result<(Table, [Strings; 2])> {
    let (schema, shelf) = (input.schema(), context.shelf());
    let is_string = |column: usize| schema.field(column).data_type().is_string();
    if !is_string(0) && !is_string(1) {
        return Ok((input.read(context).await?, Default::default()));
    }

    let dictionary = |column| is_string(column).then(|| Dictionary::new(shelf)).transpose();
    let (dictionaries, numbered) = (Arc::new([dictionary(0)?, dictionary(1)?]), with_numbers(&schema));
    let (shared, shared_schema) = (dictionaries.clone(), numbered.clone());
    let encode = move |batch| replace_ids(&batch, &shared_schema, &shared, Dictionary::encode);
    let table = input.read_as(numbered.clone(), encode, context).await?;

    context.parallel(|| {
        let (mut places, mut strings) = ([None, None], <[Strings; 2]>::default());
        for (column, dictionary) in dictionaries.iter().enumerate() {
            let Some(dictionary) = dictionary else { continue };
            let (sorted, place_of_code) = dictionary.entries.read().sorted();
            strings[column] = Strings(Some(cast(&sorted, schema.field(column).data_type())?));
            places[column] = Some(place_of_code);
        }
        let renumber = |batch: Shelved| {
            context.check_cancelled()?;
            shelf.keep(replace_ids(&batch.load()?, &numbered, &places, |places, codes| Ok(take(places, codes, None)?))?)
        };
        let batches: Vec<_> = table.into_batches().into_par_iter().map(renumber).collect::<Result<_>>()?;
        Ok((Table::from_batches(numbered.clone(), batches), strings))
    })
}

/// What a column's numbers stand for, if it had strings.
#[derive(Default)]
pub(in crate::als) struct Strings(Option<ArrayRef>);

impl Strings {
    /// The ids that the input had, given those that were collected from the numbered table.
    pub(in crate::als) fn restore(self, numbers: Ids, shelf: &Shelf) -> Result<Ids> {
        self.0.map_or(Ok(numbers), |strings| Ids::new(strings, shelf))
    }
}

fn with_numbers(schema: &Schema) -> SchemaRef {
    let mut fields = schema.fields().to_vec();
    for field in fields[..2].iter_mut().filter(|field| field.data_type().is_string()) {
        *field = Arc::new(field.as_ref().clone().with_data_type(DataType::UInt32));
    }
    Arc::new(Schema::new(fields))
}

/// Replaces each id column that has a `Some` among `means`.
fn replace_ids<T>(
    batch: &RecordBatch,
    schema: &SchemaRef,
    means: &[Option<T>; 2],
    replace: impl Fn(&T, &ArrayRef) -> Result<ArrayRef>,
) -> Result<RecordBatch> {
    let mut columns = batch.columns().to_vec();
    for (column, means) in columns.iter_mut().zip(means) {
        if let Some(means) = means {
            *column = replace(means, column)?;
        }
    }
    Ok(RecordBatch::try_new(schema.clone(), columns)?)
}

/// Gives each distinct string a code, in the order in which any thread first meets it.
struct Dictionary {
    entries: RwLock<Entries>,
    hasher: RandomState,
    shelf: Shelf,
    charge: MemoryReservation,
}

#[derive(Default)]
struct Entries {
    table: HashTable<Entry>,
    text: String,
}

struct Entry {
    start: usize,
    length: u32,
    code: u32,
}

impl Entry {
    fn within<'a>(&self, text: &'a str) -> &'a str {
        &text[self.start..][..self.length as usize]
    }

    fn is(&self, id: &str, text: &str) -> bool {
        &text.as_bytes()[self.start..][..self.length as usize] == id.as_bytes()
    }
}

impl Dictionary {
    fn new(shelf: &Shelf) -> Result<Self> {
        let charge = shelf.reserve(0, "the ids")?;
        Ok(Self { entries: RwLock::default(), hasher: RandomState::default(), shelf: shelf.clone(), charge })
    }

    fn encode(&self, ids: &ArrayRef) -> Result<ArrayRef> {
        let ids = as_views(ids)?;
        let hashes: Vec<u64> = ids.iter().map(|id| self.hasher.hash_one(id.unwrap_or_default())).collect();
        let mut codes: Vec<u32> = {
            let Entries { table, text } = &*self.entries.read();
            let code = |(id, &hash): (Option<&str>, _)| match id {
                Some(id) => table.find(hash, |entry| entry.is(id, text)).map_or(UNKNOWN, |entry| entry.code),
                None => 0,
            };
            ids.iter().zip(&hashes).map(code).collect()
        };

        if codes.contains(&UNKNOWN) {
            let Entries { table, text } = &mut *self.entries.write();
            for (row, code) in codes.iter_mut().enumerate().filter(|(_, code)| **code == UNKNOWN) {
                check_count(table.len())?;
                let (id, next) = (ids.value(row), table.len() as u32);
                let rehash = |entry: &Entry| self.hasher.hash_one(entry.within(text));
                let slot = table.entry(hashes[row], |entry| entry.is(id, text), rehash);
                *code = slot.or_insert(Entry { start: text.len(), length: id.len() as u32, code: next }).get().code;
                if *code == next {
                    text.push_str(id);
                }
            }
            let growth = (table.allocation_size() + text.capacity()).saturating_sub(self.charge.size());
            self.shelf.grow(&self.charge, growth, "the ids")?;
        }
        Ok(Arc::new(UInt32Array::new(codes.into(), ids.nulls().cloned())))
    }
}

impl Entries {
    /// The strings in rising order, and each code's place among them.
    fn sorted(&self) -> (StringViewArray, UInt32Array) {
        let mut sorted: Vec<_> = self.table.iter().map(|entry| (entry.within(&self.text), entry.code)).collect();
        sorted.par_sort_unstable();
        let mut places = vec![0; sorted.len()];
        sorted.iter().zip(0..).for_each(|((_, code), place)| places[*code as usize] = place);
        (StringViewArray::from_iter_values(sorted.iter().map(|(id, _)| id)), places.into())
    }
}
