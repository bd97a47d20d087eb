//! Blocks, factors and columns as scratch files.

use std::ops::Range;
use std::sync::Arc;

use cairnflow_kernels::Factors;
use cairnflow_runtime::remote::Site;
use cairnflow_stores::FileRef;
use datafusion::arrow::array::{ArrayRef, AsArray, RecordBatch, UInt64Array};
use datafusion::arrow::datatypes::UInt64Type;
use datafusion::common::{Result, internal_datafusion_err};
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use crate::als::data::{Blocks, FactorRows, StoredBlock, factor_rows_batch};

/// Factors are written, and fetched or not, in parts of this many rows.
const PART_ROWS: usize = 1 << 14;
const BLOCKS_IN_FLIGHT: usize = 4;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct BlockFile {
    pub(super) rows: Range<usize>,
    pub(super) ratings: usize,
    file: FileRef,
}

/// A block in an executor's cache.
#[derive(Clone)]
struct Cached {
    block: StoredBlock,
    /// The parts of the other side's factors that its ratings name.
    parts: Arc<[u32]>,
}

impl Cached {
    async fn new(site: &Site, block: StoredBlock) -> Result<Self> {
        let find_parts = move || {
            let parts = block.with(|ratings| {
                let mut is_named = vec![false; ratings.columns.iter().max().map_or(0, |&most| part_of(most) + 1)];
                ratings.columns.iter().for_each(|&column| is_named[part_of(column)] = true);
                (0..).zip(is_named).filter(|(_, is_named)| *is_named).map(|(part, _)| part).collect()
            })?;
            Ok(Self { block, parts })
        };
        site.environment().compute(find_parts).await
    }
}

fn part_of(row: u32) -> usize {
    row as usize / PART_ROWS
}

/// Writes blocks, and keeps them in the cache.
pub(super) async fn store_blocks(site: &Site, blocks: Blocks) -> Result<Vec<BlockFile>> {
    let files = site.write_each(blocks.0.clone(), |block| Ok(vec![block.batch()?])).await?;
    let mut stored = Vec::new();
    for (block, file) in blocks.0.into_iter().zip(files) {
        site.remember(&file.name, Cached::new(site, block.clone()).await?);
        stored.push(BlockFile { rows: block.rows, ratings: block.ratings, file });
    }
    Ok(stored)
}

/// Blocks from the cache or else the store, and which parts of the other side's factors they need.
pub(super) async fn load_blocks(site: &Site, files: &[BlockFile]) -> Result<(Blocks, Vec<bool>)> {
    let loads: Vec<_> = files.iter().map(|file| load_block(site.clone(), file.clone())).collect();
    let (mut loads, mut blocks, mut needed) = (stream::iter(loads).buffered(BLOCKS_IN_FLIGHT).boxed(), vec![], vec![]);
    while let Some(Cached { block, parts }) = loads.try_next().await? {
        needed.resize(needed.len().max(parts.last().map_or(0, |&last| last as usize + 1)), false);
        parts.iter().for_each(|&part| needed[part as usize] = true);
        blocks.push(block);
    }
    Ok((Blocks(blocks), needed))
}

async fn load_block(site: Site, BlockFile { rows, file, .. }: BlockFile) -> Result<Cached> {
    if let Some(cached) = site.recall(&file.name) {
        return Ok(cached);
    }
    let block = StoredBlock::of_batch(rows, read_batch(&site, &file).await?, site.shelf())?;
    let cached = Cached::new(&site, block).await?;
    site.remember(&file.name, cached.clone());
    Ok(cached)
}

/// A table of factors in the store.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct FactorFiles {
    pub(super) rows: usize,
    rank: usize,
    pub(super) parts: Vec<FileRef>,
}

impl FactorFiles {
    pub(super) async fn write(site: &Site, table: Arc<Factors>) -> Result<Self> {
        let (rows, rank) = (table.rows(), table.rank());
        let part = move |first: usize| Ok(vec![factor_rows_batch(&table, first..rows.min(first + PART_ROWS))?]);
        Ok(Self { rows, rank, parts: site.write_each((0..rows).step_by(PART_ROWS).collect(), part).await? })
    }

    /// Copies `rows` into `table`, from its row `first` on. Parts that are not `wanted` are not fetched.
    pub(super) async fn read_into(
        &self,
        site: &Site,
        rows: Range<usize>,
        wanted: impl Fn(usize) -> bool,
        (table, first): (&mut Factors, usize),
    ) -> Result<()> {
        let parts: Vec<usize> =
            (rows.start / PART_ROWS..rows.end.div_ceil(PART_ROWS)).filter(|&it| wanted(it)).collect();
        let mut batches = site.read_each(parts.iter().map(|&part| self.parts[part].clone()).collect());
        for part in parts {
            let batch = batches.try_next().await?.ok_or_else(|| internal_datafusion_err!("a part has no factors"))?;
            let (start, end) = (rows.start.max(part * PART_ROWS), rows.end.min((part + 1) * PART_ROWS));
            let batch = batch.slice(start - part * PART_ROWS, end - start);
            FactorRows::new(&batch, self.rank)?.copy_into(table, first + start - rows.start)?;
        }
        Ok(())
    }
}

pub(super) async fn read_batch(site: &Site, file: &FileRef) -> Result<RecordBatch> {
    site.read(file).await?.pop().ok_or_else(|| internal_datafusion_err!("a scratch file has no batch"))
}

pub(super) async fn write_column(site: &Site, column: ArrayRef) -> Result<FileRef> {
    site.write(|| Ok(vec![RecordBatch::try_from_iter([("values", column)])?])).await
}

pub(super) async fn read_column(site: &Site, file: &FileRef) -> Result<ArrayRef> {
    Ok(read_batch(site, file).await?.column(0).clone())
}

pub(super) async fn write_counts(site: &Site, counts: Vec<u64>) -> Result<FileRef> {
    write_column(site, Arc::new(UInt64Array::from(counts))).await
}

pub(super) async fn read_counts(site: &Site, file: &FileRef) -> Result<Vec<u64>> {
    Ok(read_column(site, file).await?.as_primitive::<UInt64Type>().values().to_vec())
}
