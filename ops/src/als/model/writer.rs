//! Storing a model, a few parts at a time, so that it takes little memory beyond the factors.

use std::ops::Range;
use std::sync::Arc;

use cairnflow_kernels::Factors;
use cairnflow_runtime::{Environment, external};
use cairnflow_stores::{FileRef, IfExists, ModelDraft, ModelManifest, RunId, Scratch};
use datafusion::arrow::array::{ArrayRef, ListArray, RecordBatch, UInt32Array};
use datafusion::arrow::buffer::OffsetBuffer;
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::Result;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::Semaphore;

use super::{HISTORY, ITEMS, Metadata, SEEN, USERS, parquet};
use crate::als::MODEL_TYPE;
use crate::als::data::{Blocks, Ids, StoredBlock, factor_fields, factor_rows};
use crate::als::train::History;

/// A part holds about this many numbers.
const PART_VALUES: usize = 1 << 20;
const MOST_PARTS_IN_FLIGHT: usize = 8;

type MakePart = Box<dyn FnOnce() -> Result<RecordBatch> + Send>;

pub(in crate::als) struct ModelWriter<'a> {
    environment: &'a Environment,
    draft: ModelDraft,
    /// One for each part in flight, of any table.
    turns: Semaphore,
}

/// The rows of each part of a factor table.
pub(in crate::als) fn part_ranges(factors: &Factors) -> impl Iterator<Item = Range<usize>> + use<> {
    let (rows, step) = (factors.rows(), PART_VALUES / factors.rank());
    (0..rows).step_by(step).map(move |first| first..rows.min(first + step))
}

/// `id`, `features` and `intercept`.
pub(in crate::als) fn factor_batch(ids: &Ids, factors: &Factors, rows: Range<usize>) -> Result<RecordBatch> {
    let id = Field::new("id", ids.values().data_type().clone(), false);
    let schema = Arc::new(Schema::new([id].into_iter().chain(factor_fields()).collect::<Vec<_>>()));
    let columns = [ids.values().slice(rows.start, rows.len())].into_iter().chain(factor_rows(factors, rows));
    Ok(RecordBatch::try_new(schema, columns.collect())?)
}

impl<'a> ModelWriter<'a> {
    pub(in crate::als) fn new(environment: &'a Environment, name: &str) -> Result<Self> {
        let turns = Semaphore::new((3 * environment.threads().current_num_threads()).min(MOST_PARTS_IN_FLIGHT));
        Ok(Self { environment, turns, draft: environment.store().models().draft(name).map_err(external)? })
    }

    pub(in crate::als) async fn write_factors(
        &self,
        users: (&Arc<Ids>, &Arc<Factors>),
        items: (&Arc<Ids>, &Arc<Factors>),
    ) -> Result<()> {
        let write = |table, (ids, factors): (&Arc<Ids>, &Arc<Factors>)| {
            let part = |rows| -> MakePart {
                let (ids, factors) = (ids.clone(), factors.clone());
                Box::new(move || factor_batch(&ids, &factors, rows))
            };
            self.write(table, part_ranges(factors).map(part).collect())
        };
        futures::try_join!(write(USERS, users), write(ITEMS, items)).map(drop)
    }

    /// Writes each user's items, as their row numbers. Returns the first user of each part.
    pub(in crate::als) async fn write_seen(&self, users: &Arc<Ids>, seen: &Blocks) -> Result<Vec<usize>> {
        let groups = seen.0.chunks(blocks_in_a_seen_part(seen.0.len(), seen.ratings()));
        let part = |blocks: &[StoredBlock]| -> MakePart {
            let (users, blocks) = (users.clone(), blocks.to_vec());
            Box::new(move || seen_batch(users.values(), &blocks))
        };
        self.write(SEEN, groups.clone().map(part).collect()).await?;
        Ok(groups.map(|blocks| blocks[0].rows.start).collect())
    }

    /// As [`write_seen`](Self::write_seen), for parts that executors have written.
    pub(in crate::als) async fn adopt_seen(&self, scratch: &Scratch, parts: Vec<FileRef>) -> Result<()> {
        let copies = parts.iter().enumerate().map(|(number, file)| self.draft.adopt_part(SEEN, number, scratch, file));
        stream::iter(copies).buffer_unordered(MOST_PARTS_IN_FLIGHT).try_collect().await.map_err(external)
    }

    pub(in crate::als) async fn write_history(&self, history: &Arc<History>) -> Result<()> {
        let history = history.clone();
        self.write(HISTORY, vec![Box::new(move || history.to_batch())]).await
    }

    pub(in crate::als) async fn publish(
        self,
        metadata: &Metadata,
        run: Option<RunId>,
        if_exists: IfExists,
    ) -> Result<ModelManifest> {
        let metadata = serde_json::to_value(metadata).map_err(external)?;
        self.draft.publish(MODEL_TYPE, run, metadata, if_exists).await.map_err(external)
    }

    async fn write(&self, table: &str, parts: Vec<MakePart>) -> Result<()> {
        let mut writes = Vec::new();
        for (number, part) in parts.into_iter().enumerate() {
            writes.push(async move {
                let _turn = self.turns.acquire().await.map_err(external)?;
                let file = self.environment.compute(move || parquet::encode(&part()?)).await?;
                self.draft.write_part(table, number, file).await.map(drop).map_err(external)
            });
        }
        stream::iter(writes).buffer_unordered(MOST_PARTS_IN_FLIGHT).try_collect().await
    }
}

pub(in crate::als) fn blocks_in_a_seen_part(blocks: usize, ratings: usize) -> usize {
    (PART_VALUES * blocks / ratings).max(1)
}

pub(in crate::als) fn seen_batch(users: &ArrayRef, blocks: &[StoredBlock]) -> Result<RecordBatch> {
    let (mut counts, mut items) = (Vec::new(), Vec::with_capacity(blocks.iter().map(|block| block.ratings).sum()));
    for stored in blocks {
        stored.with(|block| {
            for row in 0..block.rows() {
                let before = items.len();
                items.extend(block.row(row).0.chunk_by(|a, b| a == b).map(|same| same[0]));
                counts.push(items.len() - before);
            }
        })?;
    }
    let ids = users.slice(blocks[0].rows.start, counts.len());
    let element = Arc::new(Field::new("element", DataType::UInt32, false));
    let lists: ArrayRef =
        Arc::new(ListArray::new(element, OffsetBuffer::from_lengths(counts), Arc::new(UInt32Array::from(items)), None));
    Ok(RecordBatch::try_from_iter_with_nullable([("id", ids, false), ("item_rows", lists, false)])?)
}
