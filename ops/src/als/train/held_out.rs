//! The loss on ratings that training left out.

use cairnflow_kernels::Factors;
use cairnflow_kernels::topk::{Query, Ranker, score_pairs};
use datafusion::common::Result;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::settings::Settings;
use crate::als::data::Blocks;
use crate::als::metrics::{Errors, RankingQuality, relevant_items};
use crate::als::{FeedbackType, isa};

const TOP_K: usize = 10;
/// About this many users are ranked, so that measuring stays cheap beside a round.
const RANKED_USERS: usize = 4000;

/// How well the factors fit each of some blocks. One of the lists is empty.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Fit {
    errors: Vec<Errors>,
    qualities: Vec<RankingQuality>,
}

/// One user in this many is ranked.
pub(super) fn stride(users: usize, held_out_ratings: usize) -> usize {
    users.min(held_out_ratings).div_ceil(RANKED_USERS)
}

impl Fit {
    /// `users` has the rows of these blocks alone, which are consecutive.
    pub(super) fn measure(
        (users, items): (&Factors, &Factors),
        (held_out, trained): (&Blocks, &Blocks),
        stride: usize,
        settings: &Settings,
    ) -> Result<Self> {
        Ok(match settings.feedback_type {
            FeedbackType::Explicit => Self { errors: errors(users, items, held_out, settings)?, ..Self::default() },
            FeedbackType::Implicit => {
                Self { qualities: qualities(users, items, held_out, trained, stride)?, ..Self::default() }
            }
        })
    }

    /// Adds the blocks that follow.
    pub(super) fn extend(&mut self, more: Self) {
        self.errors.extend(more.errors);
        self.qualities.extend(more.qualities);
    }

    /// The mean squared error for explicit feedback, and 1 − NDCG@10 for implicit.
    pub(super) fn loss(self) -> Option<f64> {
        let [.., ndcg] = self.qualities.into_iter().sum::<RankingQuality>().means();
        ndcg.map(|ndcg| 1.0 - ndcg).or(self.errors.into_iter().sum::<Errors>().mean_squared_error())
    }
}

fn errors(users: &Factors, items: &Factors, held_out: &Blocks, settings: &Settings) -> Result<Vec<Errors>> {
    let (isa, first_user) = (isa()?, held_out.0[0].rows.start);
    held_out.map(|rows, block| {
        let pairs = rows
            .enumerate()
            .flat_map(|(row, user)| block.row(row).0.iter().map(move |&item| (user - first_user, item as usize)));
        let pairs = pairs.map(|(user, item)| {
            (users.intercepts()[user] + items.intercepts()[item], users.row(user), items.row(item))
        });
        let mut predictions = score_pairs(isa, &pairs.collect::<Vec<_>>());
        predictions
            .iter_mut()
            .for_each(|score| *score = *score * settings.unit + settings.global_intercept.unwrap_or(0.0));
        Errors::of(block.values, &predictions)
    })
}

fn qualities(
    users: &Factors,
    items: &Factors,
    held_out: &Blocks,
    trained: &Blocks,
    stride: usize,
) -> Result<Vec<RankingQuality>> {
    let (isa, ranker) = (isa()?, Ranker::new(items, 0..items.rows() as u32, |_| 0.0));
    let first_user = held_out.0[0].rows.start;
    let qualities = held_out.0.par_iter().zip(&trained.0).map(|(held_out, trained)| {
        let first = held_out.rows.start;
        let sampled = held_out.rows.clone().filter(|user| user % stride == 0);
        let wanted: Vec<_> = held_out.with(|block| {
            sampled
                .map(|user| (user, relevant_items(block.row(user - first))))
                .filter(|(_, items)| !items.is_empty())
                .collect()
        })?;
        trained.with(|block| {
            let query = |(user, _): &(usize, _)| Query {
                factors: users.row(user - first_user),
                offset: 0.0,
                excluded: block.row(user - first).0,
            };
            let rankings = ranker.top_k(isa, &wanted.iter().map(query).collect::<Vec<_>>(), TOP_K);
            rankings.iter().zip(&wanted).map(|(hits, (_, relevant))| RankingQuality::of(hits, relevant, TOP_K)).sum()
        })
    });
    qualities.collect()
}
