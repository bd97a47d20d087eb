//! Blocking the ratings on executors. The driver sees only the ids and how many ratings each has.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use cairnflow_kernels::blocking::{Duplicates, Layout};
use cairnflow_runtime::remote::{Crew, InputTask, Site, Task, Tasks};
use cairnflow_runtime::{Input, LoopContext, Shelved, Table};
use cairnflow_stores::FileRef;
use datafusion::arrow::datatypes::Schema;
use datafusion::common::Result;
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::files::{BlockFile, load_blocks, read_column, read_counts, store_blocks, write_column, write_counts};
use super::{RemoteBlocks, Shared};
use crate::als::AlsOptions;
use crate::als::data::{Blocks, Faults, Ids, StoredBlock, Workspace, deal, find_faults, number_rows, refuse_faults};
use crate::als::train::ratings::{self, Placed, Ratings, Side};
use crate::als::train::settings::Scale;

/// The input is stored in files of about this many rows.
const CHUNK_ROWS: usize = 1 << 18;

pub(super) fn with_tasks(tasks: Tasks) -> Tasks {
    tasks.with_input::<Stash>().with::<Deal>().with::<BuildUsers>().with::<BuildItems>().with::<Sum>()
}

/// As [`Ratings::block`].
pub(in crate::als::train) async fn block(
    crew: Crew,
    input: Input,
    options: &AlsOptions,
    context: &LoopContext,
) -> Result<Ratings> {
    let (site, schema) = (crew.site(), input.schema());
    let stashes = crew.read(input, Stash, context).await?;
    refuse_faults(&stashes.iter().map(|stash| stash.faults).collect::<Vec<_>>(), &schema)?;
    let chunks: Vec<FileRef> = stashes.iter().flat_map(|stash| stash.chunks.clone()).collect();
    ratings::require_rows(chunks.len())?;
    let (users, user_counts) = merge_ids(site, &stashes, 0, &schema, context).await?;
    let (items, _) = merge_ids(site, &stashes, 1, &schema, context).await?;
    let room_for_factors = ratings::reserve_factors(users.len(), items.len(), options, &Workspace::of_loop(context))?;

    let user_ids = write_column(site, users.values().clone()).await?;
    let ids = [user_ids.clone(), write_column(site, items.values().clone()).await?];
    let rows = |share: Range<usize>| Source::Rows { chunks: chunks[share].to_vec(), ids: ids.clone() };
    let sources = crew.shares(chunks.iter().map(|chunk| chunk.size)).into_iter().map(rows).collect();
    let (pieces, shares) = deal_on(&crew, sources, &user_counts).await?;
    site.scratch().discard(chunks).await;
    let build = |pieces| BuildUsers { pieces, options: options.clone(), items: items.len() };
    let built = crew.run(pieces.iter().cloned().map(build).collect()).await?;
    discard(site, pieces).await;

    let origin = f64::from_bits(built[0].origin);
    let (mut user_counts, mut item_counts) = (Vec::new(), vec![0; items.len()]);
    let (mut seen, mut trained, mut held_out) = (Vec::new(), Vec::new(), Vec::new());
    for share in built {
        user_counts.extend(read_counts(site, &share.user_counts).await?);
        item_counts.iter_mut().zip(read_counts(site, &share.item_counts).await?).for_each(|(all, more)| *all += more);
        seen.extend(share.seen);
        trained.extend(share.trained);
        held_out.extend(share.held_out);
    }
    let (by_user, count) = (Shared { blocks: trained, shares }, seen.iter().map(|block| block.ratings).sum());
    let trained_count = user_counts.iter().sum::<u64>() as usize;
    ratings::require_held_out(count, trained_count, options)?;

    let runs = || by_user.shares.iter().map(|share| by_user.blocks[share.clone()].to_vec());
    let sums = crew.run(runs().map(|blocks| Sum { blocks, origin: origin.to_bits() }).collect()).await?;
    let sums = sums.into_iter().flatten().map(|sums| sums.map(f64::from_bits)).collect();
    let scale = Scale::from_sums(origin, sums, trained_count, users.len(), items.len())?;

    let (pieces, shares) = deal_on(&crew, runs().map(Source::Transposed).collect(), &item_counts).await?;
    let by_item = Shared { blocks: crew.run(pieces.iter().cloned().map(BuildItems).collect()).await?.concat(), shares };
    discard(site, pieces).await;
    let (read, written) = site.take_traffic();
    tracing::info!(read, written, "blocked the ratings on the cluster");

    let blocks = RemoteBlocks { crew, user_ids, by_user, by_item, seen, held_out, last_fixed: Default::default() };
    Ok(Ratings {
        schema: ratings::with_rating(&schema),
        users: Side::new(users, &user_counts),
        items: Side::new(items, &item_counts),
        blocks: Placed::OnCluster(Box::new(blocks)),
        count,
        trained_count,
        scale,
        _room_for_factors: room_for_factors,
    })
}

/// The distinct ids in one column of all partitions, and how many rows each has.
async fn merge_ids(
    site: &Site,
    stashes: &[Stashed],
    column: usize,
    schema: &Schema,
    context: &LoopContext,
) -> Result<(Ids, Vec<u64>)> {
    let files: Vec<_> = stashes.iter().filter_map(|stash| stash.ids.get(column)).collect();
    let mut table = Table::new(Arc::new(schema.project(&[column])?));
    let mut batches = site.read_each(files.iter().map(|(ids, _)| ids.clone()).collect());
    while let Some(batch) = batches.try_next().await? {
        table.push(site.shelf(), batch)?;
    }
    let (ids, _) = context.parallel(|| Ids::collect(&table, 0, &Workspace::of_loop(context)))?;

    let mut counts = vec![0; ids.len()];
    for (batch, (_, file)) in table.batches().iter().zip(files) {
        let rows = ids.rows_of(batch.load()?.column(0))?;
        rows.into_iter().zip(read_counts(site, file).await?).for_each(|(row, count)| counts[row as usize] += count);
    }
    Ok((ids, counts))
}

/// Deals ratings into the blocks that `counts` gives. Returns each executor's pieces, and its run of blocks.
async fn deal_on(crew: &Crew, sources: Vec<Source>, counts: &[u64]) -> Result<(Vec<Vec<Pieces>>, Vec<Range<usize>>)> {
    let layout = Layout::new(counts).blocks().to_vec();
    let dealt = crew.run(sources.into_iter().map(|source| Deal { source, layout: layout.clone() }).collect()).await?;
    let shares = crew.shares(layout.iter().map(|rows| counts[rows.clone()].iter().sum()));
    let pieces = |block: usize| Pieces {
        rows: layout[block].clone(),
        files: dealt.iter().filter_map(|files| files[block].clone()).collect(),
    };
    Ok((shares.iter().map(|share| share.clone().map(pieces).collect()).collect(), shares))
}

async fn discard(site: &Site, pieces: Vec<Vec<Pieces>>) {
    site.scratch().discard(pieces.into_iter().flatten().flat_map(|pieces| pieces.files)).await;
}

/// Stores a partition of the input, which may be read only once, and counts its ids.
#[derive(Serialize, Deserialize)]
struct Stash;

#[derive(Default, Serialize, Deserialize)]
struct Stashed {
    faults: Faults,
    chunks: Vec<FileRef>,
    /// The distinct users and then items, each with their counts.
    ids: Vec<(FileRef, FileRef)>,
}

#[async_trait]
impl InputTask for Stash {
    const KIND: &'static str = "als.stash";
    type Output = Stashed;

    async fn run(self, site: Site, rows: Table) -> Result<Stashed> {
        let (environment, workspace) = (site.environment(), Workspace::new(site.shelf().clone()));
        let checking = workspace.clone();
        let (table, faults) = environment.compute(move || find_faults(rows, &checking)).await?;
        let faults: Faults = std::array::from_fn(|kind| faults.iter().map(|faults| faults[kind]).sum());
        let mut stashed = Stashed { faults, ..Stashed::default() };
        if table.rows() == 0 || faults != Faults::default() {
            return Ok(stashed);
        }

        for column in 0..2 {
            let (table, workspace) = (table.clone(), workspace.clone());
            let (ids, counts) = environment.compute(move || Ids::collect(&table, column, &workspace)).await?;
            stashed.ids.push((write_column(&site, ids.values().clone()).await?, write_counts(&site, counts).await?));
        }
        let batches_in_a_chunk = (CHUNK_ROWS * table.batches().len() / table.rows()).max(1);
        let chunks = table.into_batches().chunks(batches_in_a_chunk).map(<[_]>::to_vec).collect();
        stashed.chunks =
            site.write_each(chunks, |chunk: Vec<Shelved>| chunk.iter().map(Shelved::load).collect()).await?;
        Ok(stashed)
    }
}

/// Writes a file for each block of a layout in which the source has ratings.
#[derive(Serialize, Deserialize)]
struct Deal {
    source: Source,
    layout: Vec<Range<usize>>,
}

#[derive(Serialize, Deserialize)]
enum Source {
    /// Stored input, and all the users and items.
    Rows { chunks: Vec<FileRef>, ids: [FileRef; 2] },
    /// Blocks by user, to be dealt by item.
    Transposed(Vec<BlockFile>),
}

#[async_trait]
impl Task for Deal {
    const KIND: &'static str = "als.deal";
    type Output = Vec<Option<FileRef>>;

    async fn run(self, site: Site) -> Result<Self::Output> {
        let (layout, workspace) = (Layout::of_blocks(self.layout), Workspace::new(site.shelf().clone()));
        let mut dealt = match self.source {
            Source::Rows { chunks, ids: [users, items] } => {
                let (users, items) = (read_column(&site, &users).await?, read_column(&site, &items).await?);
                let (mut batches, mut sources) = (site.read_each(chunks), Vec::new());
                while let Some(batch) = batches.try_next().await? {
                    sources.push((batch.num_rows(), site.shelf().keep(batch)?));
                }
                let work = move || {
                    let (users, items) = (Ids::new(users, &workspace.shelf)?, Ids::new(items, &workspace.shelf)?);
                    let expand = |batch: Shelved, triples: &mut _| {
                        number_rows(&batch.load()?, &users, &items, triples).map(drop)
                    };
                    deal(&layout, sources, expand, &workspace)
                };
                site.environment().compute(work).await?
            }
            Source::Transposed(files) => {
                let (blocks, _) = load_blocks(&site, &files).await?;
                let work = move || {
                    let sources = blocks.0.iter().map(|block| (block.ratings, block)).collect();
                    deal(&layout, sources, StoredBlock::transpose_into, &workspace)
                };
                site.environment().compute(work).await?
            }
        };

        dealt.iter_mut().for_each(|pieces| pieces.retain(|piece| piece.rows() > 0));
        let has_ratings: Vec<bool> = dealt.iter().map(|pieces| !pieces.is_empty()).collect();
        dealt.retain(|pieces| !pieces.is_empty());
        let files = site.write_each(dealt, |pieces: Vec<Shelved>| pieces.iter().map(Shelved::load).collect()).await?;
        let mut files = files.into_iter();
        Ok(has_ratings.into_iter().map(|has_ratings| if has_ratings { files.next() } else { None }).collect())
    }
}

/// All that was dealt for one block.
#[derive(Clone, Serialize, Deserialize)]
struct Pieces {
    rows: Range<usize>,
    files: Vec<FileRef>,
}

async fn build(site: &Site, pieces: Vec<Pieces>, duplicates: Duplicates) -> Result<Blocks> {
    let (site, in_flight) = (site.clone(), site.environment().threads().current_num_threads() + 1);
    let build = move |Pieces { rows, files }| {
        let site = site.clone();
        async move {
            let room = site.shelf().reserve(files.iter().map(|file| file.size as usize).sum(), "a block of ratings")?;
            let (pieces, shelf): (Vec<_>, _) = (site.read_each(files).try_collect().await?, site.shelf().clone());
            let block = site.environment().compute(move || StoredBlock::build(rows, &pieces, duplicates, &shelf)).await;
            drop(room);
            block
        }
    };
    stream::iter(pieces).map(build).buffered(in_flight).boxed().try_collect().await.map(Blocks)
}

#[derive(Serialize, Deserialize)]
struct BuildUsers {
    pieces: Vec<Pieces>,
    options: AlsOptions,
    items: usize,
}

#[derive(Serialize, Deserialize)]
struct BuiltUsers {
    seen: Vec<BlockFile>,
    trained: Vec<BlockFile>,
    held_out: Vec<BlockFile>,
    /// Of the ratings that train: how many each of these users has, and how many of them each item has.
    user_counts: FileRef,
    item_counts: FileRef,
    /// The bits of [`Scale::origin`]. Bits, since an answer cannot hold an infinite number.
    origin: u64,
}

#[async_trait]
impl Task for BuildUsers {
    const KIND: &'static str = "als.build_users";
    type Output = BuiltUsers;

    async fn run(self, site: Site) -> Result<BuiltUsers> {
        let Self { pieces, options, items } = self;
        let seen = build(&site, pieces, ratings::duplicates(&options)).await?;
        let (all, workspace) = (seen.clone(), Workspace::new(site.shelf().clone()));
        let split = move || {
            let (trained, held_out) = ratings::split(&all, &options, &workspace)?;
            Ok((trained.row_counts()?, trained.column_counts(items)?, Scale::origin(&trained)?, trained, held_out))
        };
        let (user_counts, item_counts, origin, trained, held_out) = site.environment().compute(split).await?;

        let seen = store_blocks(&site, seen).await?;
        let (trained, held_out) = match held_out {
            Some(held_out) => (store_blocks(&site, trained).await?, store_blocks(&site, held_out).await?),
            None => (seen.clone(), Vec::new()),
        };
        let (user_counts, item_counts) =
            (write_counts(&site, user_counts).await?, write_counts(&site, item_counts).await?);
        Ok(BuiltUsers { seen, trained, held_out, user_counts, item_counts, origin: origin.to_bits() })
    }
}

#[derive(Serialize, Deserialize)]
struct BuildItems(Vec<Pieces>);

#[async_trait]
impl Task for BuildItems {
    const KIND: &'static str = "als.build_items";
    type Output = Vec<BlockFile>;

    async fn run(self, site: Site) -> Result<Self::Output> {
        store_blocks(&site, build(&site, self.0, Duplicates::Keep).await?).await
    }
}

/// [`Scale::sums`], with every number as its bits.
#[derive(Serialize, Deserialize)]
struct Sum {
    blocks: Vec<BlockFile>,
    origin: u64,
}

#[async_trait]
impl Task for Sum {
    const KIND: &'static str = "als.sum";
    type Output = Vec<[u64; 3]>;

    async fn run(self, site: Site) -> Result<Self::Output> {
        let ((blocks, _), origin) = (load_blocks(&site, &self.blocks).await?, f64::from_bits(self.origin));
        let sums = site.environment().compute(move || Scale::sums(&blocks, origin)).await?;
        Ok(sums.into_iter().map(|sums| sums.map(f64::to_bits)).collect())
    }
}
