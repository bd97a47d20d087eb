//! The loss on ratings that training left out.

use cairnflow_kernels::topk::{Query, Ranker, score_pairs};
use datafusion::common::Result;
use rayon::prelude::*;

use super::ratings::Ratings;
use super::settings::Settings;
use super::states::FactorPair;
use crate::als::data::Blocks;
use crate::als::metrics::{Errors, RankingQuality, relevant_items};
use crate::als::{FeedbackType, isa};

const TOP_K: usize = 10;
/// About this many users are ranked, so that measuring stays cheap beside a round.
const RANKED_USERS: usize = 4000;

/// The mean squared error for explicit feedback, and 1 − NDCG@10 for implicit.
pub(super) fn loss(factors: &FactorPair, ratings: &Ratings, settings: &Settings) -> Result<Option<f64>> {
    match (&ratings.held_out, settings.feedback_type) {
        (None, _) => Ok(None),
        (Some(held_out), FeedbackType::Explicit) => squared_error(factors, held_out, settings),
        (Some(held_out), FeedbackType::Implicit) => {
            Ok(ndcg(factors, held_out, &ratings.users.blocks)?.map(|ndcg| 1.0 - ndcg))
        }
    }
}

fn squared_error(
    FactorPair { users, items }: &FactorPair,
    held_out: &Blocks,
    settings: &Settings,
) -> Result<Option<f64>> {
    let isa = isa()?;
    let errors = held_out.map(|rows, block| {
        let pairs =
            rows.enumerate().flat_map(|(row, user)| block.row(row).0.iter().map(move |&item| (user, item as usize)));
        let pairs = pairs.map(|(user, item)| {
            (users.intercepts()[user] + items.intercepts()[item], users.row(user), items.row(item))
        });
        let mut predictions = score_pairs(isa, &pairs.collect::<Vec<_>>());
        predictions
            .iter_mut()
            .for_each(|score| *score = *score * settings.unit + settings.global_intercept.unwrap_or(0.0));
        Errors::of(block.values, &predictions)
    })?;
    Ok(errors.into_iter().sum::<Errors>().mean_squared_error())
}

fn ndcg(FactorPair { users, items }: &FactorPair, held_out: &Blocks, trained: &Blocks) -> Result<Option<f64>> {
    let (isa, ranker) = (isa()?, Ranker::new(items, 0..items.rows() as u32, |_| 0.0));
    let stride = users.rows().min(held_out.ratings()).div_ceil(RANKED_USERS);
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
                factors: users.row(*user),
                offset: 0.0,
                excluded: block.row(user - first).0,
            };
            let rankings = ranker.top_k(isa, &wanted.iter().map(query).collect::<Vec<_>>(), TOP_K);
            rankings.iter().zip(&wanted).map(|(hits, (_, relevant))| RankingQuality::of(hits, relevant, TOP_K)).sum()
        })
    });
    let [.., ndcg] = qualities.collect::<Result<Vec<RankingQuality>>>()?.into_iter().sum::<RankingQuality>().means();
    Ok(ndcg)
}
