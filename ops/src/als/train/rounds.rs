//! The rounds of ALS. Trials follow one another in the same loop, on the same blocks.

use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use cairnflow_kernels::als::Loss;
use cairnflow_runtime::{LoopContext, NamedRows, Output, Round, Rounds, Tables};
use datafusion::arrow::datatypes::Schema;
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::physical_plan::stream::EmptyRecordBatchStream;

use super::Training;
use super::held_out::{Fit, stride};
use super::history::{History, RoundInfo};
use super::ratings::{LocalBlocks, Placed, Ratings};
use super::settings::Settings;
use super::states::{FactorPair, NAMES};
use super::step::{half_step, imbalance};
use crate::als::ModelInfo;
use crate::als::data::{Blocks, Workspace};
use crate::als::model::{Metadata, ModelWriter, Trained};

pub(super) const RATINGS: &str = "ratings";

pub(super) struct AlsRounds {
    training: Training,
    warm_start: Option<ModelInfo>,
    ratings: Ratings,
    trials: Vec<Settings>,
    context: LoopContext,
    /// The states. Which trial is under way, and how far it has come, follow from the history.
    history: Arc<History>,
    factors: Option<FactorPair>,
    best: Option<FactorPair>,
}

impl AlsRounds {
    pub(super) fn new(
        training: Training,
        warm_start: Option<ModelInfo>,
        ratings: Ratings,
        context: LoopContext,
    ) -> Self {
        let options = &training.options;
        let trials = options.trials().into_iter().map(|trial| Settings::new(options, trial, ratings.scale)).collect();
        Self { training, warm_start, ratings, trials, context, history: Arc::default(), factors: None, best: None }
    }

    /// Solves the items and then the users. Returns the loss of each, and the fit to the held-out ratings.
    fn alternate(
        &self,
        factors: &mut FactorPair,
        blocks: &LocalBlocks,
        settings: &Settings,
    ) -> Result<([Loss; 2], Fit)> {
        let (objective, workspace) =
            (settings.objective(self.training.options.solver), Workspace::of_loop(&self.context));
        let (users, items) = (Arc::make_mut(&mut factors.users), Arc::make_mut(&mut factors.items));
        let LocalBlocks { by_user, by_item, held_out, .. } = blocks;

        let item_loss = half_step(objective, (users, &self.ratings.users.sample), (items, by_item), &workspace)?;
        let user_loss = half_step(objective, (items, &self.ratings.items.sample), (users, by_user), &workspace)?;
        let measure = |held_out: &Blocks| {
            Fit::measure((users, items), (held_out, by_user), stride(users.rows(), held_out.ratings()), settings)
        };
        Ok(([item_loss, user_loss], held_out.as_ref().map(measure).transpose()?.unwrap_or_default()))
    }

    /// The trial and the iteration within it that come next.
    fn position(&self) -> (usize, u64) {
        let options = &self.training.options;
        let has_stalled = match self.history.0[..] {
            [.., before, last] if options.early_stop && last.iteration > 0 => {
                match (before.eval_loss, last.eval_loss) {
                    // An implicit model's held-out loss is 1 less a quality, and progress is relative to that quality.
                    (Some(before), Some(last)) if options.is_implicit() => {
                        before - last <= options.min_rel_progress * (1.0 - before)
                    }
                    (Some(before), Some(last)) => before - last <= options.min_rel_progress * before,
                    _ => before.loss - last.loss <= options.min_rel_progress * before.loss,
                }
            }
            _ => false,
        };
        match self.history.0.last() {
            None => (0, 0),
            Some(last) if has_stalled || last.iteration + 1 == options.max_iterations => (last.trial + 1, 0),
            Some(last) => (last.trial, last.iteration + 1),
        }
    }

    async fn first_factors(&self, settings: &Settings) -> Result<FactorPair> {
        let (name, seed) = (&self.training.name, self.training.options.seed);
        let random = |is_warm| self.context.parallel(|| FactorPair::random(&self.ratings, settings, seed, is_warm));
        let Some(wanted) = &self.training.options.warm_start_from else { return Ok(random(false)) };

        let mut why_cold = "does not exist yet";
        if let Some(model) = &self.warm_start {
            let mut factors = random(true);
            if factors.warm_start(model, &self.ratings, settings).await? > 0 {
                return Ok(factors);
            }
            why_cold = "knows none of these users";
        }
        self.context.notice(&format!("model {name}: starting cold, because model '{wanted}' {why_cold}"));
        Ok(random(false))
    }
}

#[async_trait(?Send)]
impl Rounds for AlsRounds {
    /// Each trial's first round makes its factors.
    async fn start(&mut self) -> Result<()> {
        Ok(())
    }

    async fn restore(&mut self, mut states: Tables) -> Result<()> {
        for batch in states.take(NAMES[0])?.batches() {
            Arc::make_mut(&mut self.history).extend(&batch.load()?);
        }
        let (trial, iteration) = self.position();
        if iteration > 0 {
            self.factors = Some(FactorPair::restore(&mut states, &NAMES[1..], self.trials[trial].num_factors)?);
        }
        if trial > 0 {
            let rank = self.trials[self.history.best_trial(trial)].num_factors;
            self.best = Some(FactorPair::restore(&mut states, &NAMES[3..], rank)?);
        }
        Ok(())
    }

    async fn round(&mut self, _: u64) -> Result<Round> {
        let (trial, iteration) = self.position();
        let settings = self.trials[trial];
        let mut factors = match self.factors.take() {
            Some(factors) => factors,
            None => self.first_factors(&settings).await?,
        };

        let started = Instant::now();
        let ([item_loss, user_loss], fit) = match &self.ratings.blocks {
            Placed::Here(blocks) => self.context.parallel(|| self.alternate(&mut factors, blocks, &settings))?,
            Placed::OnCluster(blocks) => {
                blocks.alternate(&mut factors, &self.ratings, (settings, self.training.options.solver)).await?
            }
        };
        let objective = (user_loss.total + item_loss.penalty).max(0.0) * f64::from(settings.unit).powi(2);
        let (loss, eval_loss) = (objective / self.ratings.trained_count as f64, fit.loss());
        let duration_ms = started.elapsed().as_secs_f64() * 1e3;
        Arc::make_mut(&mut self.history).0.push(RoundInfo { trial, iteration, loss, eval_loss, duration_ms });

        let (next_trial, _) = self.position();
        let ratio =
            imbalance(user_loss, item_loss).filter(|_| next_trial == trial && self.training.options.is_implicit());
        if let Some(ratio) = ratio {
            self.context.parallel(|| factors.rescale(ratio));
        }
        if let Placed::OnCluster(blocks) = &self.ratings.blocks
            && (ratio.is_some() || next_trial != trial)
        {
            blocks.forget_factors().await;
        }
        if next_trial == trial {
            self.factors = Some(factors);
        } else if self.history.best_trial(next_trial) == trial {
            self.best = Some(factors);
        }
        Ok(Round { converged: next_trial == self.trials.len(), loss: Some(loss) })
    }

    fn snapshot(&self) -> Vec<NamedRows> {
        let (history, bytes) = (self.history.clone(), size_of_val(&self.history.0[..]));
        let batches = Box::new(std::iter::once_with(move || history.to_batch()));
        let mut states = vec![NamedRows { name: NAMES[0].to_owned(), schema: History::schema(), bytes, batches }];
        states.extend(self.factors.iter().flat_map(|factors| factors.snapshot(&NAMES[1..])));
        states.extend(self.best.iter().flat_map(|factors| factors.snapshot(&NAMES[3..])));
        states
    }

    fn inputs(&self) -> Vec<NamedRows> {
        self.ratings.rows(RATINGS).into_iter().collect()
    }

    fn can_give_inputs(&self) -> bool {
        matches!(self.ratings.blocks, Placed::Here(_))
    }

    async fn finish(self: Box<Self>) -> Result<Output> {
        let Self { training, ratings, trials, context, history, best, .. } = *self;
        let FactorPair { mut users, mut items } = best.ok_or_else(|| internal_datafusion_err!("no trial has ended"))?;
        let best_trial = history.best_trial(trials.len());
        let settings = trials[best_trial];
        for table in [&mut users, &mut items].into_iter().filter(|_| settings.unit != 1.0) {
            context.parallel(|| Arc::make_mut(table).scale(settings.unit.sqrt(), settings.unit));
        }

        let writer = ModelWriter::new(context.environment(), &training.name)?;
        let seen = async {
            match &ratings.blocks {
                Placed::Here(blocks) => writer.write_seen(&ratings.users.ids, &blocks.seen).await,
                Placed::OnCluster(blocks) => blocks.write_seen(&writer).await,
            }
        };
        let factors = writer.write_factors((&ratings.users.ids, &users), (&ratings.items.ids, &items));
        let (seen_parts, (), ()) = futures::try_join!(seen, factors, writer.write_history(&history))?;
        let (if_exists, run) = (training.if_exists(), context.run_id());
        let iterations = history.trials().nth(best_trial).map_or(0, <[_]>::len);
        let trained =
            Trained { options: training.options, ratings: ratings.count, iterations, trials, best_trial, seen_parts };
        let metadata = Metadata::new(&ratings.schema, (&users, &items), Some(settings), Some(trained));
        let manifest = writer.publish(&metadata, run, if_exists).await?;

        context.notice(&format!("model {}: stored, with {metadata}", training.name));
        Ok(Output {
            rows: Box::pin(EmptyRecordBatchStream::new(Arc::new(Schema::empty()))),
            datasets: vec![manifest.dataset()],
        })
    }
}
