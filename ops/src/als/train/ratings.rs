//! The invariants of training: the ratings, blocked by user and by item.

use std::sync::Arc;

use cairnflow_kernels::als::sample_by_count;
use cairnflow_kernels::blocking::Duplicates;
use cairnflow_kernels::{Factors, mix};
use cairnflow_runtime::{Input, LoopContext, NamedRows, Table};
use datafusion::arrow::array::{Float32Array, RecordBatch};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::{Result, exec_err};
use datafusion::execution::memory_pool::MemoryReservation;

use super::remote::RemoteBlocks;
use super::settings::Scale;
use crate::als::AlsOptions;
use crate::als::data::{Blocks, Ids, Interactions, StoredBlock, Strings, Workspace, read_numbered};

pub(super) struct Ratings {
    /// User, item and rating, as the input named and typed them.
    pub(super) schema: SchemaRef,
    pub(super) users: Side,
    pub(super) items: Side,
    pub(super) blocks: Placed,
    /// How many there are, and how many of those train.
    pub(super) count: usize,
    pub(super) trained_count: usize,
    pub(super) scale: Scale,
    pub(super) _room_for_factors: MemoryReservation,
}

/// The users or the items.
pub(super) struct Side {
    pub(super) ids: Arc<Ids>,
    /// Rows in proportion to their ratings, which stand for all when the other side is solved.
    pub(super) sample: Vec<u32>,
}

/// Where the blocks are, and so where they are solved.
pub(super) enum Placed {
    Here(LocalBlocks),
    OnCluster(Box<RemoteBlocks>),
}

pub(super) struct LocalBlocks {
    /// The ratings that train.
    pub(super) by_user: Blocks,
    pub(super) by_item: Blocks,
    /// Every rating, by user.
    pub(super) seen: Blocks,
    /// Those that training leaves out, in the blocks of `seen`.
    pub(super) held_out: Option<Blocks>,
}

impl Ratings {
    pub(super) async fn read(input: Input, options: &AlsOptions, context: &LoopContext) -> Result<Self> {
        let schema = with_rating(&input.schema());
        let (table, strings) = read_numbered(input, context).await?;
        context.parallel(|| Self::block(schema, (table, strings), options, &Workspace::of_loop(context)))
    }

    fn block(
        schema: SchemaRef,
        (table, [user_strings, item_strings]): (Table, [Strings; 2]),
        options: &AlsOptions,
        workspace: &Workspace,
    ) -> Result<Self> {
        let interactions = Interactions::new(table, workspace)?;
        require_rows(interactions.rows())?;
        let items = interactions.collect_items(workspace)?;
        let room_for_factors = reserve_factors(interactions.users.len(), items.len(), options, workspace)?;

        let (users, seen, _) = interactions.into_blocks(&items, duplicates(options), workspace)?;
        let (by_user, held_out) = split(&seen, options, workspace)?;
        require_held_out(seen.ratings(), by_user.ratings(), options)?;
        let by_item = by_user.transpose(items.len(), workspace)?;
        Ok(Self {
            schema,
            scale: Scale::of(&by_user, users.len(), items.len())?,
            users: Side::new(user_strings.restore(users, &workspace.shelf)?, &by_user.row_counts()?),
            items: Side::new(item_strings.restore(items, &workspace.shelf)?, &by_item.row_counts()?),
            count: seen.ratings(),
            trained_count: by_user.ratings(),
            blocks: Placed::Here(LocalBlocks { by_user, by_item, seen, held_out }),
            _room_for_factors: room_for_factors,
        })
    }

    /// Rows that block to these ratings again, if the blocks are in this process.
    pub(super) fn rows(&self, name: &str) -> Option<NamedRows> {
        let Placed::Here(LocalBlocks { seen, .. }) = &self.blocks else { return None };
        let (schema, users, items) = (self.schema.clone(), self.users.ids.clone(), self.items.ids.clone());
        let id_bytes = |ids: &Ids| ids.values().get_buffer_memory_size() / ids.len();
        let bytes = seen.ratings() * (id_bytes(&users) + id_bytes(&items) + size_of::<f32>());
        let decode = move |stored: StoredBlock| {
            stored.with(|block| {
                let owners = (0..block.rows())
                    .flat_map(|row| std::iter::repeat_n((stored.rows.start + row) as u32, block.row(row).0.len()));
                let ratings = Arc::new(Float32Array::from(block.values.to_vec()));
                let columns = vec![users.at(owners.collect::<Vec<_>>())?, items.at(block.columns.to_vec())?, ratings];
                Ok(RecordBatch::try_new(schema.clone(), columns)?)
            })?
        };
        let batches = Box::new(seen.0.clone().into_iter().map(decode));
        Some(NamedRows { name: name.to_owned(), schema: self.schema.clone(), bytes, batches })
    }
}

impl Side {
    /// `counts` has the ratings that train each row.
    pub(super) fn new(ids: Ids, counts: &[u64]) -> Self {
        Self { ids: Arc::new(ids), sample: sample_by_count(counts.iter().copied()) }
    }
}

/// An input's columns, with a rating where each row counts as 1.
pub(super) fn with_rating(input: &Schema) -> SchemaRef {
    let mut fields = input.fields().to_vec();
    if fields.len() == 2 {
        fields.push(Arc::new(Field::new("rating", DataType::Float32, false)));
    }
    Arc::new(Schema::new(fields))
}

pub(super) fn duplicates(options: &AlsOptions) -> Duplicates {
    if options.is_implicit() { Duplicates::Add } else { Duplicates::Keep }
}

pub(super) fn require_rows(rows: usize) -> Result<()> {
    if rows == 0 { exec_err!("the input has no rows, so there is nothing to train on") } else { Ok(()) }
}

pub(super) fn require_held_out(ratings: usize, trained: usize, options: &AlsOptions) -> Result<()> {
    let fraction = options.eval_fraction();
    if fraction != 0.0 && trained == ratings {
        return exec_err!("data_split_eval_fraction = {fraction} holds out none of the {ratings} ratings: raise it");
    }
    Ok(())
}

pub(super) fn reserve_factors(
    users: usize,
    items: usize,
    options: &AlsOptions,
    workspace: &Workspace,
) -> Result<MemoryReservation> {
    let trials = options.trials();
    let rank = trials.iter().map(|trial| trial.num_factors).max().unwrap_or(1);
    // Tuning holds the best trial's factors beside the current one's.
    let bytes = Factors::bytes_for(users + items, rank).saturating_mul(trials.len().min(2));
    workspace.shelf.reserve(bytes, &format!("the factors of {users} users and {items} items at rank {rank}"))
}

/// Holds pairs out by a hash, so that the choice does not depend on the input's order.
pub(super) fn split(seen: &Blocks, options: &AlsOptions, workspace: &Workspace) -> Result<(Blocks, Option<Blocks>)> {
    let fraction = options.eval_fraction();
    if fraction == 0.0 {
        return Ok((seen.clone(), None));
    }
    let (seed, limit) = (mix(!options.seed as u64), (fraction * u64::MAX as f64) as u64);
    let is_held_out = |user: usize, item: u32, all: &[u32]| {
        let draw = |item: u32| mix(seed ^ ((user as u64) << 32 | u64::from(item)));
        // Each user keeps one item, which is as likely to be any of theirs.
        draw(item) < limit && item != all[(mix(seed ^ !(user as u64)) % all.len() as u64) as usize]
    };
    let held_out = seen.filter(is_held_out, workspace)?;
    Ok((seen.filter(|user, item, all| !is_held_out(user, item, all), workspace)?, Some(held_out)))
}
