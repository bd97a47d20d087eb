//! When to checkpoint.
//!
//! With no interval set, a checkpoint is written once the run has lasted [`SPACING`] times as long
//! as one takes, so short runs write none and long ones spend under 5% of their time on them.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::JoinHandle;
use tracing::{Instrument, info_span};

use super::{Journal, LoopMetrics};
use crate::{LoopContext, NamedRows, Rounds, Shelf};

const SPACING: u32 = 25;
const SHORTEST_GAP: Duration = Duration::from_secs(1);
/// Stands in for a measurement until there is one.
const ASSUMED_BYTES_PER_SECOND: f64 = 300e6;

pub(super) struct Checkpointer {
    journal: Arc<Journal>,
    interval: Option<NonZeroU64>,
    shelf: Shelf,
    metrics: LoopMetrics,
    started: Instant,
    next_look: Instant,
    has_measured: bool,
    /// Gives the time at which the next checkpoint is due.
    writing: Option<JoinHandle<Instant>>,
}

impl Checkpointer {
    pub(super) fn new(
        journal: Arc<Journal>,
        interval: Option<NonZeroU64>,
        context: &LoopContext,
        metrics: LoopMetrics,
    ) -> Self {
        let (started, shelf) = (Instant::now(), context.shelf().clone());
        Self {
            journal,
            interval,
            shelf,
            metrics,
            started,
            next_look: started + SHORTEST_GAP,
            has_measured: false,
            writing: None,
        }
    }

    /// Begins a checkpoint in the background if one is due.
    pub(super) async fn offer(&mut self, iteration: u64, rounds: &dyn Rounds) {
        let Some(states) = self.states_if_due(iteration, rounds).await else { return };
        let inputs = (!self.journal.has_inputs() && rounds.can_give_inputs()).then(|| rounds.inputs());
        let inputs = inputs.filter(|inputs| self.interval.is_some() || self.has_earned(inputs));

        // The next rounds copy what they change. Without room for that, they wait instead.
        let room_for_copies = self.shelf.reserve_if_spare(total_bytes(&states));
        let must_wait = room_for_copies.is_none();
        let (journal, metrics) = (self.journal.clone(), self.metrics.clone());
        let write = async move {
            let cost = journal.checkpoint(iteration, states, inputs, &metrics).await;
            drop(room_for_copies);
            Instant::now() + SHORTEST_GAP.max(cost * SPACING)
        };
        self.writing = Some(self.journal.spawn(write.instrument(info_span!("checkpoint", iteration))));
        if must_wait {
            self.finish_writing().await;
        }
    }

    async fn states_if_due(&mut self, iteration: u64, rounds: &dyn Rounds) -> Option<Vec<NamedRows>> {
        if let Some(interval) = self.interval {
            if iteration % interval != 0 {
                return None;
            }
            self.finish_writing().await;
            return Some(rounds.snapshot());
        }

        if self.writing.as_ref().is_some_and(|writing| !writing.is_finished()) {
            return None;
        }
        self.finish_writing().await;
        let now = Instant::now();
        if now < self.next_look {
            return None;
        }
        self.next_look = now + SHORTEST_GAP;
        Some(rounds.snapshot()).filter(|states| self.has_measured || self.has_earned(states))
    }

    async fn finish_writing(&mut self) {
        if let Some(writing) = self.writing.take()
            && let Ok(next_due) = writing.await
        {
            (self.next_look, self.has_measured) = (next_due, true);
        }
    }

    /// Whether the run has lasted long enough to pay for writing `tables`.
    fn has_earned(&self, tables: &[NamedRows]) -> bool {
        self.started.elapsed()
            >= Duration::from_secs_f64(total_bytes(tables) as f64 / ASSUMED_BYTES_PER_SECOND) * SPACING
    }
}

fn total_bytes(tables: &[NamedRows]) -> usize {
    tables.iter().map(|table| table.bytes).sum()
}
