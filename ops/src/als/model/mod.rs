//! A trained model: Parquet tables and a manifest in the store, and factor tables in memory.

mod info;
mod metadata;
pub(super) mod parquet;
mod side;
mod writer;

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use cairnflow_kernels::topk::Query;
use cairnflow_runtime::{Shelf, Shelved};
use datafusion::arrow::array::AsArray;
use datafusion::arrow::datatypes::UInt32Type;
use datafusion::common::{Result, ScalarValue, internal_datafusion_err};
use tokio::sync::OnceCell;

pub use info::ModelInfo;
pub(super) use metadata::{Metadata, Trained};
pub(super) use side::{Candidates, Side};
pub(super) use writer::{ModelWriter, blocks_in_a_seen_part, factor_batch, part_ranges, seen_batch};

use super::data::UNKNOWN;
use super::isa;

pub(super) const USERS: &str = "users";
pub(super) const ITEMS: &str = "items";
const SEEN: &str = "seen";
const HISTORY: &str = "training_info";

/// A model whose factors are in memory, charged to the session's pool. Cheap to clone.
#[derive(Clone)]
pub struct Model(pub(super) Arc<Loaded>);

pub(super) struct Loaded {
    pub(super) info: ModelInfo,
    pub(super) users: Arc<Side>,
    pub(super) items: Arc<Side>,
    pub(super) shelf: Shelf,
    /// Each part of the table of seen items is read when it is first needed.
    seen: Vec<OnceCell<Shelved>>,
}

/// An item that is recommended.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Recommendation {
    /// Its id, with the type that it had in training.
    pub item: ScalarValue,
    /// The predicted rating or preference.
    pub score: f32,
}

impl ModelInfo {
    /// Reads the factors, checking each file against its checksum.
    pub async fn load(self) -> Result<Model> {
        let shelf = Shelf::new(&format!("model {}", self.manifest().name), &self.runtime);
        self.load_onto(shelf).await
    }

    pub(super) async fn load_onto(self, shelf: Shelf) -> Result<Model> {
        let (users, items) = futures::try_join!(Side::read(&self, USERS, &shelf), Side::read(&self, ITEMS, &shelf))?;
        let seen = self.parts(SEEN).iter().map(|_| OnceCell::new()).collect();
        Ok(Model(Arc::new(Loaded { info: self, users: Arc::new(users), items: Arc::new(items), shelf, seen })))
    }
}

impl Model {
    /// Its description and history.
    pub fn info(&self) -> &ModelInfo {
        &self.0.info
    }

    /// One user's best unseen items, best first, with no query plan in between: the call for a server.
    /// An unknown user gets none. An imported model does not know what was seen, and leaves nothing out.
    pub async fn recommend_for(&self, user: impl Into<ScalarValue>, top_k: usize) -> Result<Vec<Recommendation>> {
        let Loaded { info, users, items, .. } = &*self.0;
        let rows = users.ids.rows_of(&user.into().to_array()?)?;
        if rows[0] == UNKNOWN {
            return Ok(Vec::new());
        }
        let seen = if info.metadata.trained.is_some() { self.seen_by(&rows).await? } else { vec![Vec::new()] };
        let query =
            Query { factors: users.factors.row(rows[0] as usize), offset: users.offset(rows[0]), excluded: &seen[0] };
        let hits = items.all_candidates(self).await?.ranker.top_k(isa()?, &[query], top_k).concat();
        let item = |row: u32| ScalarValue::try_from_array(items.ids.values(), row as usize);
        hits.into_iter().map(|hit| Ok(Recommendation { item: item(hit.row)?, score: hit.score })).collect()
    }

    /// Fails, saying what to do instead, unless the model knows what each user has seen.
    pub(super) fn require_seen(&self) -> Result<&[usize]> {
        Ok(&self.0.info.trained("record of what each user has seen: pass exclude_seen => false")?.seen_parts)
    }

    /// The rows of the items that each of these users has rated. `users` are in rising order.
    pub(super) async fn seen_by(&self, users: &[u32]) -> Result<Vec<Vec<u32>>> {
        let (firsts, mut seen) = (self.require_seen()?, Vec::with_capacity(users.len()));
        while let Some(&user) = users.get(seen.len()) {
            let part = firsts.partition_point(|&first| first <= user as usize) - 1;
            let batch = self.0.seen[part].get_or_try_init(|| self.read_seen(part)).await?.load()?;
            let (first, lists) = (firsts[part], batch.column(0).as_list::<i32>());
            let (offsets, items) = (lists.value_offsets(), lists.values().as_primitive::<UInt32Type>().values());
            let rows =
                users[seen.len()..].iter().map(|&user| user as usize - first).take_while(|&row| row < batch.num_rows());
            seen.extend(rows.map(|row| items[offsets[row] as usize..offsets[row + 1] as usize].to_vec()));
        }
        Ok(seen)
    }

    async fn read_seen(&self, part: usize) -> Result<Shelved> {
        let batches = self.0.info.clone().read(self.0.info.parts(SEEN).swap_remove(part)).await?;
        let batch = batches.first().ok_or_else(|| internal_datafusion_err!("a part of the seen items is empty"))?;
        self.0.shelf.keep(batch.project(&[1])?)
    }
}

/// Models are equal if they are one stored version.
impl PartialEq for Model {
    fn eq(&self, other: &Self) -> bool {
        self.0.info.manifest().id == other.0.info.manifest().id
    }
}

impl Eq for Model {}

impl Hash for Model {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.info.manifest().id.hash(state);
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Model").field(&self.0.info).finish()
    }
}
