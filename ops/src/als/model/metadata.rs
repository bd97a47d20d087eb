//! What a model's manifest says about it.

use std::fmt;

use cairnflow_kernels::Factors;
use datafusion::arrow::datatypes::Schema;
use serde::{Deserialize, Serialize};

use crate::als::train::Settings;
use crate::als::{AlsOptions, FeedbackType};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(in crate::als) struct Metadata {
    pub(in crate::als) user_col: String,
    pub(in crate::als) item_col: String,
    pub(in crate::als) rating_col: String,
    pub(in crate::als) users: usize,
    pub(in crate::als) items: usize,
    pub(in crate::als) num_factors: usize,
    /// An imported model has these two only if they were given.
    pub(in crate::als) feedback_type: Option<FeedbackType>,
    pub(in crate::als) settings: Option<Settings>,
    /// `None` in an imported model.
    pub(in crate::als) trained: Option<Trained>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(in crate::als) struct Trained {
    pub(in crate::als) options: AlsOptions,
    pub(in crate::als) ratings: usize,
    /// Those of the trial that was kept.
    pub(in crate::als) iterations: usize,
    pub(in crate::als) trials: Vec<Settings>,
    pub(in crate::als) best_trial: usize,
    /// The first user of each part of the table of seen items.
    pub(in crate::als) seen_parts: Vec<usize>,
}

impl Metadata {
    /// `columns` are the user, item and rating.
    pub(in crate::als) fn new(
        columns: &Schema,
        (users, items): (&Factors, &Factors),
        settings: Option<Settings>,
        trained: Option<Trained>,
    ) -> Self {
        let [user_col, item_col, rating_col] = [0, 1, 2].map(|place| columns.field(place).name().trim().to_owned());
        let feedback_type = settings.map(|settings| settings.feedback_type);
        let (users, items, num_factors) = (users.rows(), items.rows(), users.rank());
        Self { user_col, item_col, rating_col, users, items, num_factors, feedback_type, settings, trained }
    }

    pub(in crate::als) fn global_intercept(&self) -> Option<f32> {
        self.settings?.global_intercept
    }
}

impl fmt::Display for Metadata {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} users, {} items and {} factors", self.users, self.items, self.num_factors)?;
        let Some(trained) = &self.trained else { return Ok(()) };
        write!(f, ", from {} ratings in {} iterations", trained.ratings, trained.iterations)
    }
}
