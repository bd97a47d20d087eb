//! What a user can say about a model.

use std::num::NonZeroU64;

use datafusion::common::{Result, plan_err};
use serde::{Deserialize, Serialize};

use crate::{FromOption, Options};

pub(super) const MOST_FACTORS: usize = 4096;
const MOST_TRIALS: usize = 1000;
/// The share held out to compare candidates, unless the user gives one.
const TUNING_EVAL_FRACTION: f64 = 0.1;

/// What Spark and `implicit` call our options.
pub(super) const SYNONYMS: &[(&str, &str)] = &[
    ("rank", "num_factors"),
    ("factors", "num_factors"),
    ("maxiter", "max_iterations"),
    ("iterations", "max_iterations"),
    ("regularization", "l2_reg"),
    ("lambda", "l2_reg"),
    ("alpha", "wals_alpha"),
    ("implicitprefs", "feedback_type"),
];

/// The options of `CREATE MODEL`, under the same names; `docs/models.md` has the details.
/// Write the ones that you want and `..Default::default()`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct AlsOptions {
    /// What the ratings mean.
    pub feedback_type: FeedbackType,
    /// The column of user ids.
    pub user_col: String,
    /// The column of item ids.
    pub item_col: String,
    /// The column of ratings. The default is `rating`, which implicit data with two columns may lack.
    pub rating_col: Option<String>,
    /// The rank.
    pub num_factors: usize,
    /// The most rounds, for each trial.
    pub max_iterations: u64,
    /// Decides the first factors and the held-out rows.
    pub seed: i64,
    /// Every row's ridge. With neither ridge given, both are picked from the data.
    pub l2_reg: Option<f64>,
    /// More ridge for each of a row's ratings, as in Spark.
    pub reg_param: Option<f64>,
    /// Implicit confidence is `1 + wals_alpha * abs(rating)`. By default it is picked from the data.
    pub wals_alpha: Option<f64>,
    /// Global, user and item intercepts. By default explicit models have them.
    pub fit_intercept: Option<bool>,
    /// Keeps factors at 0 or above.
    pub nonnegative: bool,
    /// How each row is solved.
    pub solver: SolverChoice,
    /// Stops once a round improves the loss, or the held-out loss, by less than `min_rel_progress`.
    pub early_stop: bool,
    /// See `early_stop`.
    pub min_rel_progress: f64,
    /// The share of ratings that is held out of training, to measure `eval_loss`.
    pub data_split_eval_fraction: Option<f64>,
    /// Rounds between checkpoints. By default they are spaced by time.
    pub checkpoint_interval: Option<NonZeroU64>,
    /// A model whose factors training starts from.
    pub warm_start_from: Option<String>,
    /// Values to try in place of the single ones above.
    pub candidates: Candidates,
}

/// Every combination of these is trained, and the best on held-out data is kept.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Candidates {
    /// Ranks.
    pub num_factors: Vec<usize>,
    /// Flat ridges.
    pub l2_reg: Vec<f64>,
    /// Ridges for each rating.
    pub reg_param: Vec<f64>,
    /// Confidence slopes.
    pub wals_alpha: Vec<f64>,
}

/// What the ratings mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FeedbackType {
    /// Scores to be predicted, such as stars.
    Explicit,
    /// Strengths of interest, such as clicks or minutes watched.
    Implicit,
}

/// How each row is solved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SolverChoice {
    /// The fastest way of equal quality.
    Auto,
    /// The normal equations, to the precision of `f32`.
    Exact,
}

/// One combination of candidates, before defaults are picked from the data.
#[derive(Clone, Copy, Debug)]
pub(super) struct TrialOptions {
    pub(super) num_factors: usize,
    pub(super) l2_reg: Option<f64>,
    pub(super) reg_param: Option<f64>,
    pub(super) wals_alpha: Option<f64>,
}

impl Default for AlsOptions {
    fn default() -> Self {
        Self {
            feedback_type: FeedbackType::Explicit,
            user_col: "user".to_owned(),
            item_col: "item".to_owned(),
            rating_col: None,
            num_factors: 32,
            max_iterations: 20,
            seed: 0,
            l2_reg: None,
            reg_param: None,
            wals_alpha: None,
            fit_intercept: None,
            nonnegative: false,
            solver: SolverChoice::Auto,
            early_stop: false,
            min_rel_progress: 0.01,
            data_split_eval_fraction: None,
            checkpoint_interval: None,
            warm_start_from: None,
            candidates: Candidates::default(),
        }
    }
}

impl AlsOptions {
    /// Reads the `OPTIONS` of `CREATE MODEL`.
    pub fn parse(mut given: Options) -> Result<Self> {
        let defaults = Self::default();
        let (num_factors, num_factors_candidates) = given.take_candidates("num_factors")?;
        let (l2_reg, l2_reg_candidates) = given.take_candidates("l2_reg")?;
        let (reg_param, reg_param_candidates) = given.take_candidates("reg_param")?;
        let (wals_alpha, wals_alpha_candidates) = given.take_candidates("wals_alpha")?;
        let min_rel_progress = given.take("min_rel_progress")?;
        let options = Self {
            feedback_type: given.take("feedback_type")?.unwrap_or(defaults.feedback_type),
            user_col: given.take("user_col")?.unwrap_or(defaults.user_col),
            item_col: given.take("item_col")?.unwrap_or(defaults.item_col),
            rating_col: given.take("rating_col")?,
            num_factors: num_factors.unwrap_or(defaults.num_factors),
            max_iterations: given.take("max_iterations")?.unwrap_or(defaults.max_iterations),
            seed: given.take("seed")?.unwrap_or(defaults.seed),
            l2_reg,
            reg_param,
            wals_alpha,
            fit_intercept: given.take("fit_intercept")?,
            nonnegative: given.take("nonnegative")?.unwrap_or(defaults.nonnegative),
            solver: given.take("solver")?.unwrap_or(defaults.solver),
            // Whoever gives a threshold wants it to apply.
            early_stop: given.take("early_stop")?.unwrap_or(min_rel_progress.is_some()),
            min_rel_progress: min_rel_progress.unwrap_or(defaults.min_rel_progress),
            data_split_eval_fraction: given.take("data_split_eval_fraction")?,
            checkpoint_interval: given.take("checkpoint_interval")?,
            warm_start_from: given.take("warm_start_from")?,
            candidates: Candidates {
                num_factors: num_factors_candidates,
                l2_reg: l2_reg_candidates,
                reg_param: reg_param_candidates,
                wals_alpha: wals_alpha_candidates,
            },
        };
        given.finish("option", SYNONYMS)?;
        Ok(options)
    }

    pub(super) fn validate(&self) -> Result<()> {
        let Candidates { num_factors, l2_reg, reg_param, wals_alpha } = &self.candidates;
        let trials = [num_factors.len(), l2_reg.len(), reg_param.len(), wals_alpha.len()];
        if trials.into_iter().fold(1_usize, |product, count| product.saturating_mul(count.max(1))) > MOST_TRIALS {
            return plan_err!("the candidates make more than {MOST_TRIALS} trials");
        }
        for trial in self.trials() {
            if !(1..=MOST_FACTORS).contains(&trial.num_factors) {
                return plan_err!("num_factors must be from 1 to {MOST_FACTORS}, not {}", trial.num_factors);
            }
            check_amount("l2_reg", trial.l2_reg)?;
            check_amount("reg_param", trial.reg_param)?;
            check_amount("wals_alpha", trial.wals_alpha)?;
            if trial.wals_alpha.is_some() && !self.is_implicit() {
                return plan_err!("wals_alpha applies only with feedback_type = 'implicit'");
            }
        }
        check_amount("min_rel_progress", Some(self.min_rel_progress))?;
        if self.max_iterations == 0 {
            return plan_err!("max_iterations must be at least 1");
        }
        if self.fit_intercept == Some(true) && self.is_implicit() {
            return plan_err!("fit_intercept applies only with feedback_type = 'explicit'");
        }
        match self.eval_fraction() {
            fraction if !(0.0..1.0).contains(&fraction) => {
                plan_err!("data_split_eval_fraction must be at least 0 and below 1, not {fraction}")
            }
            0.0 if self.trials().len() > 1 => {
                plan_err!("candidates are compared on held-out data, so data_split_eval_fraction cannot be 0")
            }
            _ => Ok(()),
        }
    }

    pub(super) fn is_implicit(&self) -> bool {
        self.feedback_type == FeedbackType::Implicit
    }

    pub(super) fn has_intercepts(&self) -> bool {
        self.fit_intercept.unwrap_or(!self.is_implicit())
    }

    pub(super) fn eval_fraction(&self) -> f64 {
        self.data_split_eval_fraction.unwrap_or(if self.trials().len() > 1 { TUNING_EVAL_FRACTION } else { 0.0 })
    }

    pub(super) fn trials(&self) -> Vec<TrialOptions> {
        let values = |candidates: &[f64], single: Option<f64>| match candidates {
            [] => vec![single],
            _ => candidates.iter().copied().map(Some).collect(),
        };
        let ranks = Some(&self.candidates.num_factors[..]).filter(|ranks| !ranks.is_empty());
        let mut trials = Vec::new();
        for &num_factors in ranks.unwrap_or(&[self.num_factors]) {
            for l2_reg in values(&self.candidates.l2_reg, self.l2_reg) {
                for reg_param in values(&self.candidates.reg_param, self.reg_param) {
                    let alphas = values(&self.candidates.wals_alpha, self.wals_alpha).into_iter();
                    trials.extend(alphas.map(|wals_alpha| TrialOptions { num_factors, l2_reg, reg_param, wals_alpha }));
                }
            }
        }
        trials
    }
}

pub(super) fn check_amount(name: &str, amount: Option<f64>) -> Result<()> {
    match amount {
        Some(amount) if !(0.0..=1e30).contains(&amount) => plan_err!("{name} must be from 0 to 1e30, not {amount}"),
        _ => Ok(()),
    }
}

impl FromOption for FeedbackType {
    const EXPECTED: &'static str = "'explicit' or 'implicit'";

    fn parse(text: &str) -> Option<Self> {
        serde_json::from_value(text.to_lowercase().into()).ok()
    }
}

impl FromOption for SolverChoice {
    const EXPECTED: &'static str = "'auto' or 'exact'";

    fn parse(text: &str) -> Option<Self> {
        serde_json::from_value(text.to_lowercase().into()).ok()
    }
}
