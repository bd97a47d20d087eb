//! Immutable batches that stay in memory while there is room.

use std::fmt;
use std::sync::{Arc, Weak};

use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch, RecordBatchOptions};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Result, human_readable_size, internal_datafusion_err, resources_err};
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation};
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::physical_plan::metrics::Count;
use parking_lot::Mutex;

use super::ipc;
use super::spill::{Extent, Spiller};

/// Batches stay in memory only while the pool is emptier than this, which leaves room for the
/// operators that feed the loop and for batches in use.
const FULLEST_POOL: f64 = 0.5;

/// Keeps batches in memory or on disk, and makes room for what cannot spill. Cheap to clone.
#[derive(Clone)]
pub struct Shelf(Arc<Shared>);

struct Shared {
    pool: Arc<dyn MemoryPool>,
    /// Holds nothing. Each batch's reservation is split from it.
    account: MemoryReservation,
    in_memory: Mutex<Vec<Weak<Mutex<Place>>>>,
    spiller: Spiller,
    spilled_bytes: Count,
}

/// A batch on a [`Shelf`]. Cheap to clone. Its memory or disk is freed with the last clone.
#[derive(Clone)]
pub struct Shelved {
    place: Arc<Mutex<Place>>,
    rows: usize,
    bytes: usize,
}

enum Place {
    Memory { batch: RecordBatch, charge: MemoryReservation },
    Disk(Extent),
}

impl Shelf {
    /// An empty shelf, which the pool knows as `name`.
    pub fn new(name: &str, runtime: &RuntimeEnv) -> Self {
        Self::metered(name, runtime, Count::new())
    }

    pub(crate) fn metered(name: &str, runtime: &RuntimeEnv, spilled_bytes: Count) -> Self {
        Self(Arc::new(Shared {
            pool: runtime.memory_pool.clone(),
            account: MemoryConsumer::new(name).register(&runtime.memory_pool),
            in_memory: Mutex::default(),
            spiller: Spiller::new(runtime.disk_manager.clone()),
            spilled_bytes,
        }))
    }

    /// The pool's size, if it has one.
    pub fn limit(&self) -> Option<usize> {
        match self.0.pool.memory_limit() {
            MemoryLimit::Finite(limit) => Some(limit),
            MemoryLimit::Infinite | MemoryLimit::Unknown => None,
        }
    }

    /// Keeps a batch.
    pub fn keep(&self, batch: RecordBatch) -> Result<Shelved> {
        self.keep_within(batch, FULLEST_POOL)
    }

    /// Keeps a batch, in memory only if that leaves the pool no fuller than the share `fullest`.
    pub(crate) fn keep_within(&self, batch: RecordBatch, fullest: f64) -> Result<Shelved> {
        let batch = without_unused_text(batch)?;
        let (rows, bytes) = (batch.num_rows(), batch_bytes(&batch));
        let Some(charge) = self.reserve_within(bytes, fullest) else {
            return Ok(Shelved { place: Arc::new(Mutex::new(self.spill(&batch, bytes)?)), rows, bytes });
        };

        let place = Arc::new(Mutex::new(Place::Memory { batch, charge }));
        let mut in_memory = self.0.in_memory.lock();
        if in_memory.len() == in_memory.capacity() {
            in_memory.retain(|place| place.strong_count() > 0);
            let live = in_memory.len();
            in_memory.reserve(live);
        }
        in_memory.push(Arc::downgrade(&place));
        Ok(Shelved { place, rows, bytes })
    }

    /// Reserves memory for something that can do without, if that leaves the pool roomy.
    pub(crate) fn reserve_if_spare(&self, bytes: usize) -> Option<MemoryReservation> {
        self.reserve_within(bytes, FULLEST_POOL)
    }

    fn reserve_within(&self, bytes: usize, fullest: f64) -> Option<MemoryReservation> {
        let is_roomy = |limit: usize| (self.0.pool.reserved() + bytes) as f64 <= limit as f64 * fullest;
        let reservation = self.0.account.new_empty();
        (self.limit().is_none_or(is_roomy) && reservation.try_grow(bytes).is_ok()).then_some(reservation)
    }

    /// Reserves memory for something that cannot spill, moving batches to disk to make room.
    /// The error says that `what` needs more than the limit allows.
    pub fn reserve(&self, bytes: usize, what: &str) -> Result<MemoryReservation> {
        let reservation = self.0.account.new_empty();
        self.grow(&reservation, bytes, what)?;
        Ok(reservation)
    }

    /// Adds to a reservation as [`reserve`](Self::reserve) does.
    pub fn grow(&self, reservation: &MemoryReservation, bytes: usize, what: &str) -> Result<()> {
        let total = reservation.size().saturating_add(bytes);
        let hopeless = self.limit().is_some_and(|limit| total > limit);
        while hopeless || reservation.try_grow(bytes).is_err() {
            if hopeless || !self.evict_one()? {
                let limit = self.limit().map_or(String::new(), |limit| format!(" of {}", human_readable_size(limit)));
                let others = self.0.pool.reserved().saturating_sub(reservation.size());
                let beside = if hopeless {
                    String::new()
                } else {
                    format!(" beside the {} in use", human_readable_size(others))
                };
                let total = human_readable_size(total);
                return resources_err!(
                    "{total} is needed for {what}{beside}, which is past the memory limit{limit}: raise it"
                );
            }
        }
        Ok(())
    }

    /// Moves the newest batch in memory to disk. Returns false if there is none.
    fn evict_one(&self) -> Result<bool> {
        let Some(newest) = self.0.in_memory.lock().pop() else { return Ok(false) };
        if let Some(place) = newest.upgrade() {
            let mut place = place.lock();
            if let Place::Memory { batch, charge } = &*place {
                *place = self.spill(batch, charge.size())?;
            }
        }
        Ok(true)
    }

    fn spill(&self, batch: &RecordBatch, bytes: usize) -> Result<Place> {
        let encoded = ipc::encode(batch.schema_ref(), [Ok(batch.clone())], bytes)?;
        self.0.spilled_bytes.add(encoded.len());
        Ok(Place::Disk(self.0.spiller.write(&encoded)?))
    }
}

impl Shelved {
    /// The batch, read back if it has spilled.
    pub fn load(&self) -> Result<RecordBatch> {
        let extent = match &*self.place.lock() {
            Place::Memory { batch, .. } => return Ok(batch.clone()),
            Place::Disk(extent) => extent.clone(),
        };
        ipc::decode(extent.read()?)?.1.pop().ok_or_else(|| internal_datafusion_err!("a spill file holds no batch"))
    }

    /// How many rows it has.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// About how much memory it takes when loaded.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

/// Counts only the part of each buffer that is in view, since slices of one buffer are common.
pub(crate) fn batch_bytes(batch: &RecordBatch) -> usize {
    let column_bytes = |column: &ArrayRef| match column.data_type() {
        DataType::Utf8View | DataType::BinaryView => column.get_buffer_memory_size(),
        other if other.is_primitive() => other.primitive_width().unwrap_or(0) * column.len(),
        _ => column.to_data().get_slice_memory_size().unwrap_or_else(|_| column.get_buffer_memory_size()),
    };
    batch.columns().iter().map(column_bytes).sum()
}

/// Takes batches until they have `most` bytes or there are no more. Also returns their bytes.
pub(crate) fn take_bytes(
    batches: &mut impl Iterator<Item = Result<RecordBatch>>,
    most: usize,
) -> Result<(Vec<RecordBatch>, usize)> {
    let (mut taken, mut bytes) = (Vec::new(), 0);
    while bytes < most
        && let Some(batch) = batches.next().transpose()?
    {
        bytes += batch_bytes(&batch);
        taken.push(batch);
    }
    Ok((taken, bytes))
}

/// A view column pins, and would write out, every buffer that it was cut from.
pub(crate) fn without_unused_text(batch: RecordBatch) -> Result<RecordBatch> {
    let compact = |column: &ArrayRef| -> ArrayRef {
        match column.data_type() {
            DataType::Utf8View => Arc::new(column.as_string_view().gc()),
            DataType::BinaryView => Arc::new(column.as_binary_view().gc()),
            _ => column.clone(),
        }
    };
    let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    Ok(RecordBatch::try_new_with_options(batch.schema(), batch.columns().iter().map(compact).collect(), &options)?)
}

impl fmt::Debug for Shelf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Shelf").field(&self.0.account.consumer().name()).finish()
    }
}

impl fmt::Debug for Shelved {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Shelved").field("rows", &self.rows).field("bytes", &self.bytes).finish()
    }
}
