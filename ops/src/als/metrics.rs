//! How well factors fit ratings that they were not trained on.

use std::iter::Sum;

use cairnflow_kernels::topk::Hit;
use serde::{Deserialize, Serialize};

/// Sums over predictions of ratings.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Errors {
    pub(super) count: f64,
    squared: f64,
    absolute: f64,
    mean: f64,
    /// The ratings' squared distances from `mean`.
    spread: f64,
}

impl Errors {
    pub(super) fn of(ratings: &[f32], predictions: &[f32]) -> Self {
        let pairs =
            ratings.iter().zip(predictions).map(|(&rating, &prediction)| (f64::from(rating), f64::from(prediction)));
        let single = |(rating, prediction): (f64, f64)| Self {
            count: 1.0,
            squared: (rating - prediction).powi(2),
            absolute: (rating - prediction).abs(),
            mean: rating,
            spread: 0.0,
        };
        pairs.map(single).sum()
    }

    pub(super) fn mean_squared_error(&self) -> Option<f64> {
        ratio(self.squared, self.count)
    }

    pub(super) fn mean_absolute_error(&self) -> Option<f64> {
        ratio(self.absolute, self.count)
    }

    pub(super) fn r2_score(&self) -> Option<f64> {
        ratio(self.spread - self.squared, self.spread)
    }
}

impl Sum for Errors {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.filter(|part| part.count > 0.0).fold(Self::default(), |a, b| {
            let (count, gap) = (a.count + b.count, b.mean - a.mean);
            Self {
                count,
                squared: a.squared + b.squared,
                absolute: a.absolute + b.absolute,
                mean: a.mean + gap * b.count / count,
                spread: a.spread + b.spread + gap * gap * a.count * b.count / count,
            }
        })
    }
}

/// Sums over users' rankings, as Spark's `RankingMetrics` defines them at a cut-off.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct RankingQuality {
    users: f64,
    sums: [f64; 4],
}

impl RankingQuality {
    /// One user's top `k`, against a set of relevant items that is sorted and not empty.
    pub(super) fn of(hits: &[Hit], relevant: &[u32], k: usize) -> Self {
        let discount = |place: usize| 1.0 / (place as f64 + 2.0).log2();
        let (mut found, mut precisions, mut gain) = (0.0, 0.0, 0.0);
        for (place, _) in hits.iter().enumerate().filter(|(_, hit)| relevant.binary_search(&hit.row).is_ok()) {
            found += 1.0;
            precisions += found / (place + 1) as f64;
            gain += discount(place);
        }
        let reachable = relevant.len().min(k);
        let best_gain: f64 = (0..reachable).map(discount).sum();
        Self {
            users: 1.0,
            sums: [found / k as f64, found / relevant.len() as f64, precisions / reachable as f64, gain / best_gain],
        }
    }

    /// Precision, recall, mean average precision and NDCG.
    pub(super) fn means(&self) -> [Option<f64>; 4] {
        self.sums.map(|sum| ratio(sum, self.users))
    }
}

impl Sum for RankingQuality {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |a, b| Self {
            users: a.users + b.users,
            sums: std::array::from_fn(|i| a.sums[i] + b.sums[i]),
        })
    }
}

/// The distinct items of a row whose ratings add up to more than 0.
pub(super) fn relevant_items((items, ratings): (&[u32], &[f32])) -> Vec<u32> {
    let mut ratings = ratings.iter();
    let liked = items.chunk_by(|a, b| a == b).filter(|same| ratings.by_ref().take(same.len()).sum::<f32>() > 0.0);
    liked.map(|same| same[0]).collect()
}

fn ratio(part: f64, whole: f64) -> Option<f64> {
    (whole > 0.0).then(|| part / whole)
}
