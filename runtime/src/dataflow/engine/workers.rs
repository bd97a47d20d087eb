//! How a loop divides its work among threads, and its data among partitions.

use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};

use datafusion::arrow::array::RecordBatch;
use datafusion::common::Result;
use datafusion::execution::memory_pool::MemoryReservation;
use parking_lot::Mutex;

use crate::{LoopContext, Shelf, Shelved};

/// Fewer rows than this are done sooner than another thread wakes.
const PARALLEL_ROWS: usize = 4096;
/// From here on, work is cut finer than the threads, so that a slow one holds up no other.
const BALANCED_ROWS: usize = 1 << 20;
/// The hash table of a partition with this many rows usually fits in a core's own cache.
const CACHED_ROWS: usize = 1 << 17;
/// A table with no more rows than this is not worth partitioning.
const SMALL_ROWS: usize = 1 << 14;
/// Scattering to more partitions costs more than the cache gives back.
const MOST_PARTITIONS_FOR_CACHE: usize = 256;
const MOST_PARTITIONS: usize = 4096;
/// A partition in use takes a few times its size, and all threads must fit in what hash tables leave.
const PARTITIONS_PER_THREAD_IN_LIMIT: usize = 32;
/// Hash tables stay in memory between uses only while the pool is emptier than this. The rest is for
/// partitions in use, and for the gaps that many short-lived batches leave in the heap.
const FULLEST_POOL: f64 = 0.65;
/// Rows go to disk sooner, since they cost less to read back than a hash table does to rebuild.
const FULLEST_POOL_FOR_ROWS: f64 = 0.45;

pub(crate) struct Workers {
    context: LoopContext,
    threads: usize,
    partition_bytes: usize,
    /// Tables of one loop have `2^bits` partitions, so those with the same key line up. It only grows.
    bits: AtomicU32,
}

impl Workers {
    pub(crate) fn new(context: &LoopContext) -> Self {
        let threads = context.environment().threads().current_num_threads();
        let limit = context.shelf().limit().unwrap_or(usize::MAX);
        let partition_bytes = (limit / (threads * PARTITIONS_PER_THREAD_IN_LIMIT)).clamp(1 << 12, 1 << 28);
        Self { context: context.clone(), threads, partition_bytes, bits: 0.into() }
    }

    pub(crate) fn context(&self) -> &LoopContext {
        &self.context
    }

    pub(crate) fn shelf(&self) -> &Shelf {
        self.context.shelf()
    }

    pub(crate) fn shelve(&self, batch: RecordBatch) -> Result<Shelved> {
        self.shelf().keep_within(batch, FULLEST_POOL_FOR_ROWS)
    }

    /// The most that a partition should hold.
    pub(super) fn partition_bytes(&self) -> usize {
        self.partition_bytes
    }

    pub(super) fn is_small(&self, rows: usize, bytes: usize) -> bool {
        rows <= SMALL_ROWS && bytes <= self.partition_bytes
    }

    pub(crate) fn bits(&self) -> u32 {
        self.bits.load(Relaxed)
    }

    /// Adds partitions if a table of this size needs more, and returns the bits that number them.
    pub(crate) fn bits_for(&self, rows: usize, bytes: usize) -> u32 {
        if !self.is_small(rows, bytes) {
            let for_cache = rows.div_ceil(CACHED_ROWS).min(MOST_PARTITIONS_FOR_CACHE);
            let partitions = bytes.div_ceil(self.partition_bytes).max(for_cache).max(2 * self.threads);
            self.bits.fetch_max(partitions.min(MOST_PARTITIONS).next_power_of_two().ilog2(), Relaxed);
        }
        self.bits()
    }

    /// How many runs of tasks to cut this many rows into.
    pub(super) fn shares(&self, rows: usize) -> usize {
        match rows {
            ..PARALLEL_ROWS => 1,
            BALANCED_ROWS.. if self.threads > 1 => 4 * self.threads,
            _ => self.threads,
        }
    }

    /// Does `count` jobs, of `rows` rows in all. The caller works too, so none waits for a thread to wake.
    pub(crate) fn map<T: Send>(
        &self,
        count: usize,
        rows: usize,
        job: &(dyn Fn(usize) -> Result<T> + Sync),
    ) -> Result<Vec<T>> {
        let threads = self.shares(rows).min(self.threads).min(count);
        if threads <= 1 {
            return (0..count).map(job).collect();
        }
        let results: Vec<_> = (0..count).map(|_| Mutex::new(None)).collect();
        self.share_out(threads, count, &|index| results[index].lock().insert(job(index)).is_ok());
        results.into_iter().filter_map(Mutex::into_inner).collect()
    }

    /// Begins no more jobs once one returns false.
    fn share_out(&self, threads: usize, count: usize, job: &(dyn Fn(usize) -> bool + Sync)) {
        let next = AtomicUsize::new(0);
        let work = || {
            while let Some(index) = Some(next.fetch_add(1, Relaxed)).filter(|&index| index < count) {
                if !job(index) {
                    next.store(count, Relaxed);
                }
            }
        };
        self.context.environment().threads().in_place_scope(|scope| {
            (1..threads).for_each(|_| scope.spawn(|_| work()));
            work();
        });
    }

    /// Raises a reservation to `bytes`, spilling batches to make room. Returns whether it grew.
    pub(crate) fn charge(&self, reservation: &MemoryReservation, bytes: usize, what: &str) -> Result<bool> {
        let more = bytes.saturating_sub(reservation.size());
        if more > 0 {
            self.shelf().grow(reservation, more, what)?;
        }
        Ok(more > 0)
    }

    /// Whether a hash table that is no longer in use should give its memory up.
    pub(crate) fn is_crowded(&self) -> bool {
        let reserved = self.context.task().memory_pool().reserved();
        self.shelf().limit().is_some_and(|limit| reserved as f64 > limit as f64 * FULLEST_POOL)
    }
}
