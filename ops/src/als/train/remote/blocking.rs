//! Blocking the ratings on executors. The driver sees only the ids and how many ratings each has.

use std::ops::Range;
use std::sync::Arc;

use cairnflow_kernels::blocking::Layout;
use cairnflow_runtime::remote::{Crew, Site};
use cairnflow_runtime::{Input, LoopContext, Table};
use cairnflow_stores::FileRef;
use datafusion::arrow::datatypes::Schema;
use datafusion::common::Result;
use futures::TryStreamExt;

use super::blocking_tasks::{BuildItems, BuildUsers, Deal, Pieces, Source, Stash, Stashed, Sum};
use super::files::{read_counts, write_column};
use super::{RemoteBlocks, Shared};
use crate::als::AlsOptions;
use crate::als::data::{Ids, Workspace, refuse_faults};
use crate::als::train::ratings::{self, Placed, Ratings, Side};
use crate::als::train::settings::Scale;

/// As [`Ratings::read`].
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
