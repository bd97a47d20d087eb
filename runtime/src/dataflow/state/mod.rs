//! A loop's states between rounds.

mod cells;
mod keyed;
mod layout;
mod shard;

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::Result;

use super::engine::{Relation, Workers};
use crate::{Digest, NamedRows, Tables};
use keyed::KeyedState;
pub(super) use layout::Layout;

pub(super) enum State {
    Keyed(KeyedState),
    Replaced {
        rows: Arc<Relation>,
        /// Whether the last round gave the same rows again.
        is_settled: bool,
        digest: Option<Digest>,
    },
}

impl State {
    /// A state with its first rows. It is keyed if it has a layout.
    pub(super) fn start(layout: Option<&Arc<Layout>>, rows: Arc<Relation>, workers: &Workers) -> Result<Self> {
        let Some(layout) = layout else { return Ok(Self::replaced(rows)) };
        let mut state = KeyedState::new(layout, None, rows.clone(), workers)?;
        state.merge(rows, workers)?;
        Ok(Self::Keyed(state))
    }

    /// The state that a [`snapshot`](Self::snapshot) held, in however many partitions suit this process.
    pub(super) fn restore(
        layout: Option<&Arc<Layout>>,
        name: &str,
        tables: &mut Tables,
        workers: &Workers,
    ) -> Result<Self> {
        let rows = Relation::of_table(tables.take(name)?);
        let Some(layout) = layout else { return Ok(Self::replaced(rows)) };
        let frontier = Relation::of_table(tables.take(&frontier_name(name))?);
        KeyedState::new(layout, Some(rows), frontier, workers).map(Self::Keyed)
    }

    fn replaced(rows: Arc<Relation>) -> Self {
        Self::Replaced { rows, is_settled: false, digest: None }
    }

    /// Takes in a step's rows. A replaced state compares them with its own only if asked to.
    pub(super) fn advance(&mut self, next: Arc<Relation>, compare: bool, workers: &Workers) -> Result<()> {
        match self {
            Self::Keyed(state) => return state.merge(next, workers),
            Self::Replaced { rows, digest, .. } if compare => {
                let (old, new) = (digest.map_or_else(|| digest_of(rows, workers), Ok)?, digest_of(&next, workers)?);
                *self = Self::Replaced { rows: next, is_settled: old == new, digest: Some(new) };
            }
            Self::Replaced { .. } => *self = Self::replaced(next),
        }
        Ok(())
    }

    pub(super) fn is_settled(&self) -> bool {
        match self {
            Self::Keyed(state) => state.frontier.pieces().next().is_none(),
            Self::Replaced { is_settled, .. } => *is_settled,
        }
    }

    /// All of a replaced state is its frontier.
    pub(super) fn frontier(&self) -> &Arc<Relation> {
        match self {
            Self::Keyed(state) => &state.frontier,
            Self::Replaced { rows, .. } => rows,
        }
    }

    pub(super) fn rows(&self) -> usize {
        match self {
            Self::Keyed(state) => state.rows(),
            Self::Replaced { rows, .. } => rows.rows(),
        }
    }

    pub(super) fn collect(&self) -> Result<Vec<RecordBatch>> {
        match self {
            Self::Keyed(state) => state.visible_rows().collect(),
            Self::Replaced { rows, .. } => rows.batches().collect(),
        }
    }

    pub(super) fn snapshot(&self, name: &str) -> Vec<NamedRows> {
        match self {
            Self::Keyed(state) => vec![state.snapshot(name.to_owned()), state.frontier.snapshot(frontier_name(name))],
            Self::Replaced { rows, .. } => vec![rows.snapshot(name.to_owned())],
        }
    }
}

/// The name of a state's frontier, in plans and checkpoints.
pub(super) fn frontier_name(state: &str) -> String {
    format!("frontier of {state}")
}

fn digest_of(rows: &Relation, workers: &Workers) -> Result<Digest> {
    let pieces: Vec<_> = rows.pieces().collect();
    let digests = workers.map(pieces.len(), rows.rows(), &|piece| {
        let mut digest = Digest::default();
        digest.add(&pieces[piece].load()?)?;
        Ok(digest)
    })?;
    let mut total = Digest::default();
    digests.into_iter().for_each(|digest| total.merge(digest));
    Ok(total)
}
