//! The invariants of training: the ratings, blocked by user and by item.

use std::sync::Arc;

use cairnflow_kernels::als::sample_by_count;
use cairnflow_kernels::blocking::Duplicates;
use cairnflow_kernels::{Factors, mix};
use cairnflow_runtime::{NamedRows, Table};
use datafusion::arrow::array::{Float32Array, RecordBatch};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::{Result, exec_err};
use datafusion::execution::memory_pool::MemoryReservation;

use super::settings::Scale;
use crate::als::AlsOptions;
use crate::als::data::{Blocks, Ids, Interactions, StoredBlock, Workspace};

pub(super) struct Ratings {
    /// User, item and rating, as the input named and typed them.
    pub(super) schema: SchemaRef,
    pub(super) users: Side,
    pub(super) items: Side,
    /// Every rating, by user.
    pub(super) seen: Blocks,
    /// Those that training leaves out, in the blocks of `seen`.
    pub(super) held_out: Option<Blocks>,
    pub(super) scale: Scale,
    _room_for_factors: MemoryReservation,
}

/// The users or the items, with the ratings that train them.
pub(super) struct Side {
    pub(super) ids: Arc<Ids>,
    pub(super) blocks: Blocks,
    /// Rows in proportion to their ratings, which stand for all when the other side is solved.
    pub(super) sample: Vec<u32>,
}

impl Ratings {
    pub(super) fn block(table: Table, options: &AlsOptions, workspace: &Workspace) -> Result<Self> {
        let mut fields = table.schema().fields().to_vec();
        if fields.len() == 2 {
            fields.push(Arc::new(Field::new("rating", DataType::Float32, false)));
        }
        let interactions = Interactions::new(table, workspace)?;
        if interactions.rows() == 0 {
            return exec_err!("the input has no rows, so there is nothing to train on");
        }
        let items = interactions.collect_items(workspace)?;
        let room_for_factors = reserve_factors(interactions.users.len(), items.len(), options, workspace)?;

        let duplicates = if options.is_implicit() { Duplicates::Add } else { Duplicates::Keep };
        let (users, seen, _) = interactions.into_blocks(&items, duplicates, workspace)?;
        let (by_user, held_out) = split(&seen, options, workspace)?;
        let by_item = by_user.transpose(items.len(), workspace)?;
        Ok(Self {
            schema: Arc::new(Schema::new(fields)),
            scale: Scale::of(&by_user, users.len(), items.len())?,
            users: Side::new(users, by_user)?,
            items: Side::new(items, by_item)?,
            seen,
            held_out,
            _room_for_factors: room_for_factors,
        })
    }

    /// Rows that block to these ratings again.
    pub(super) fn rows(&self, name: &str) -> NamedRows {
        let (schema, users, items) = (self.schema.clone(), self.users.ids.clone(), self.items.ids.clone());
        let id_bytes = |ids: &Ids| ids.values().get_buffer_memory_size() / ids.len();
        let bytes = self.seen.ratings() * (id_bytes(&users) + id_bytes(&items) + size_of::<f32>());
        let decode = move |stored: StoredBlock| {
            stored.with(|block| {
                let owners = (0..block.rows())
                    .flat_map(|row| std::iter::repeat_n((stored.rows.start + row) as u32, block.row(row).0.len()));
                let ratings = Arc::new(Float32Array::from(block.values.to_vec()));
                let columns = vec![users.at(owners.collect::<Vec<_>>())?, items.at(block.columns.to_vec())?, ratings];
                Ok(RecordBatch::try_new(schema.clone(), columns)?)
            })?
        };
        let batches = Box::new(self.seen.0.clone().into_iter().map(decode));
        NamedRows { name: name.to_owned(), schema: self.schema.clone(), bytes, batches }
    }
}

impl Side {
    fn new(ids: Ids, blocks: Blocks) -> Result<Self> {
        Ok(Self { ids: Arc::new(ids), sample: sample_by_count(blocks.row_counts()?.iter().copied()), blocks })
    }
}

fn reserve_factors(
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
fn split(seen: &Blocks, options: &AlsOptions, workspace: &Workspace) -> Result<(Blocks, Option<Blocks>)> {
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
    if held_out.ratings() == 0 {
        return exec_err!(
            "data_split_eval_fraction = {fraction} holds out none of the {} ratings: raise it",
            seen.ratings()
        );
    }
    Ok((seen.filter(|user, item, all| !is_held_out(user, item, all), workspace)?, Some(held_out)))
}
