//! The numbers that a trial trains with: the user's, or defaults that follow the data's scale.

use cairnflow_kernels::als::{Feedback, Objective, Solver};
use datafusion::common::{Result, exec_err};
use serde::{Deserialize, Serialize};

use crate::als::data::Blocks;
use crate::als::options::TrialOptions;
use crate::als::{AlsOptions, FeedbackType, SolverChoice};

/// Default ridges, flat and for each rating, for explicit ratings whose standard deviation is 1.
const RIDGE_WITH_INTERCEPTS: (f64, f64) = (8.0, 0.03);
const RIDGE_WITHOUT_INTERCEPTS: (f64, f64) = (0.0, 0.14);

/// What the defaults know of the data.
#[derive(Clone, Copy, Debug)]
pub(super) struct Scale {
    mean: f64,
    deviation: f64,
    mean_size: f64,
    /// The share of all pairs that are rated.
    density: f64,
    /// The geometric mean of the ratings for each user and for each item.
    degree: f64,
}

impl Scale {
    pub(super) fn of(blocks: &Blocks, users: usize, items: usize) -> Result<Self> {
        let origin = Self::origin(blocks)?;
        Self::from_sums(origin, Self::sums(blocks, origin)?, blocks.ratings(), users, items)
    }

    /// Ratings are measured from the first of them, so that a large mean does not swamp the variance.
    pub(super) fn origin(blocks: &Blocks) -> Result<f64> {
        blocks.0[0].with(|block| block.values.first().copied().map_or(0.0, f64::from))
    }

    /// Each block's sums of distances from `origin`, of their squares, and of sizes.
    pub(super) fn sums(blocks: &Blocks, origin: f64) -> Result<Vec<[f64; 3]>> {
        let terms =
            |&rating: &f32| [f64::from(rating) - origin, (f64::from(rating) - origin).powi(2), f64::from(rating.abs())];
        blocks.map(|_, block| block.values.iter().map(terms).fold([0.0; 3], add))
    }

    pub(super) fn from_sums(
        origin: f64,
        sums: Vec<[f64; 3]>,
        ratings: usize,
        users: usize,
        items: usize,
    ) -> Result<Self> {
        let (sums, count) = (sums.into_iter().fold([0.0; 3], add), ratings as f64);
        let [offset, square, mean_size] = sums.map(|sum| sum / count);
        if !mean_size.is_finite() {
            return exec_err!("the ratings of one user and item add up to more than 3e38: scale them down");
        }
        let deviation = (square - offset * offset).max(0.0).sqrt();
        let pairs = users as f64 * items as f64;
        Ok(Self { mean: origin + offset, deviation, mean_size, density: count / pairs, degree: count / pairs.sqrt() })
    }

    /// A first user's row: what all share in the first dimension, and the length of the random part.
    /// Without intercepts the factors must carry the mean, which from random rows takes many rounds.
    pub(super) fn first_row(&self, settings: &Settings) -> (f32, f32) {
        match (settings.feedback_type, settings.global_intercept) {
            (FeedbackType::Explicit, None) => {
                (self.mean.abs() as f32 / settings.unit, (self.deviation as f32 / settings.unit).max(0.1))
            }
            _ => (0.0, 1.0),
        }
    }

    /// The default `wals_alpha * abs(r)` of an average rating. Sparser data has more unrated pairs to outweigh.
    fn default_confidence(&self) -> f64 {
        (0.7 / self.density.sqrt()).clamp(2.0, 40.0)
    }

    /// A ridge past about `(1 + confidence) * degree` makes every factor 0, which only tiny data comes near.
    fn default_implicit_ridge(&self, confidence: f64) -> f64 {
        (1.0 + confidence) * (0.2 * self.degree).min(3.0)
    }
}

fn add(sums: [f64; 3], more: [f64; 3]) -> [f64; 3] {
    std::array::from_fn(|i| sums[i] + more[i])
}

/// All that is needed to solve a row, in the ratings' own units.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(in crate::als) struct Settings {
    pub(in crate::als) feedback_type: FeedbackType,
    pub(in crate::als) num_factors: usize,
    pub(in crate::als) l2_reg: f64,
    pub(in crate::als) reg_param: f64,
    pub(in crate::als) wals_alpha: Option<f64>,
    pub(in crate::als) nonnegative: bool,
    /// `None` in a model without intercepts.
    pub(in crate::als) global_intercept: Option<f32>,
    /// Solving works on ratings divided by this, and so on factors divided by its square root.
    pub(in crate::als) unit: f32,
}

impl Settings {
    pub(super) fn new(options: &AlsOptions, trial: TrialOptions, scale: Scale) -> Self {
        let usable = |size: f64| if size > 1e-30 { size } else { 1.0 };
        let wals_alpha = trial.wals_alpha.unwrap_or(scale.default_confidence() / usable(scale.mean_size));
        let (unit, (flat, per_rating), ridge_unit) = match (options.is_implicit(), options.has_intercepts()) {
            (true, _) => (1.0, (scale.default_implicit_ridge(wals_alpha * scale.mean_size), 0.0), 1.0),
            (false, true) => (scale.deviation, RIDGE_WITH_INTERCEPTS, usable(scale.deviation)),
            (false, false) => (scale.deviation.hypot(scale.mean), RIDGE_WITHOUT_INTERCEPTS, scale.deviation),
        };
        let (l2_reg, reg_param) = match (trial.l2_reg, trial.reg_param) {
            (None, None) => (flat * ridge_unit, per_rating * ridge_unit),
            (flat, per_rating) => (flat.unwrap_or(0.0), per_rating.unwrap_or(0.0)),
        };
        Self {
            feedback_type: options.feedback_type,
            num_factors: trial.num_factors,
            l2_reg,
            reg_param,
            wals_alpha: options.is_implicit().then_some(wals_alpha),
            nonnegative: options.nonnegative,
            global_intercept: options.has_intercepts().then_some(scale.mean as f32),
            unit: usable(unit) as f32,
        }
    }

    /// The problem in solving's units.
    pub(in crate::als) fn objective(&self, solver: SolverChoice) -> Objective {
        let explicit = Feedback::Explicit {
            center: self.global_intercept.unwrap_or(0.0),
            scale: self.unit.recip(),
            intercepts: self.global_intercept.is_some(),
        };
        Objective {
            feedback: self.wals_alpha.map_or(explicit, |alpha| Feedback::Implicit { alpha: alpha as f32 }),
            flat_ridge: (self.l2_reg / f64::from(self.unit)) as f32,
            ridge_per_rating: (self.reg_param / f64::from(self.unit)) as f32,
            nonnegative: self.nonnegative,
            solver: if solver == SolverChoice::Exact { Solver::Exact } else { Solver::Fast },
        }
    }
}
