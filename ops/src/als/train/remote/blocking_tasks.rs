//! The executors' part in blocking the ratings.

use std::ops::Range;

use async_trait::async_trait;
use cairnflow_kernels::blocking::{Duplicates, Layout};
use cairnflow_runtime::remote::{InputTask, Site, Task, Tasks};
use cairnflow_runtime::{Shelved, Table};
use cairnflow_stores::FileRef;
use datafusion::common::Result;
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::files::{BlockFile, load_blocks, read_column, store_blocks, write_column, write_counts};
use crate::als::AlsOptions;
use crate::als::data::{Blocks, Faults, Ids, StoredBlock, Workspace, deal, find_faults, number_rows};
use crate::als::train::ratings::{self};
use crate::als::train::settings::Scale;

/// The input is stored in files of about this many rows.
const CHUNK_ROWS: usize = 1 << 18;

pub(super) fn with_tasks(tasks: Tasks) -> Tasks {
    tasks.with_input::<Stash>().with::<Deal>().with::<BuildUsers>().with::<BuildItems>().with::<Sum>()
}

/// Stores a partition of the input, which may be read only once, and counts its ids.
#[derive(Serialize, Deserialize)]
pub(super) struct Stash;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Stashed {
    pub(super) faults: Faults,
    pub(super) chunks: Vec<FileRef>,
    /// The distinct users and then items, each with their counts.
    pub(super) ids: Vec<(FileRef, FileRef)>,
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
pub(super) struct Deal {
    pub(super) source: Source,
    pub(super) layout: Vec<Range<usize>>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Source {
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
pub(super) struct Pieces {
    pub(super) rows: Range<usize>,
    pub(super) files: Vec<FileRef>,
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
pub(super) struct BuildUsers {
    pub(super) pieces: Vec<Pieces>,
    pub(super) options: AlsOptions,
    pub(super) items: usize,
}

#[derive(Serialize, Deserialize)]
pub(super) struct BuiltUsers {
    pub(super) seen: Vec<BlockFile>,
    pub(super) trained: Vec<BlockFile>,
    pub(super) held_out: Vec<BlockFile>,
    /// Of the ratings that train: how many each of these users has, and how many of them each item has.
    pub(super) user_counts: FileRef,
    pub(super) item_counts: FileRef,
    /// The bits of [`Scale::origin`]. Bits, since an answer cannot hold an infinite number.
    pub(super) origin: u64,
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
pub(super) struct BuildItems(pub(super) Vec<Pieces>);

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
pub(super) struct Sum {
    pub(super) blocks: Vec<BlockFile>,
    pub(super) origin: u64,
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
