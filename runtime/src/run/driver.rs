//! The loop: prepare the inputs, resume or start, run rounds, deliver the result.

use std::sync::{Arc, OnceLock};

use cairnflow_stores::{Dataset, InputSpec, RunSpec, RunStatus};
use datafusion::arrow::array::RecordBatch;
use datafusion::common::{Result, exec_err, internal_datafusion_err};
use datafusion::physical_plan::ExecutionPlan;
use futures::TryStreamExt;
use tokio::sync::mpsc::Sender;
use tracing::{Instrument, debug_span, info_span};

use super::checkpointer::Checkpointer;
use super::resume::{self, Opening};
use super::{Journal, LoopMetrics};
use crate::{Input, LoopBody, LoopContext, LoopOptions, Output, Phase, Progress, Round, Rounds, Statement, Stop};

pub(crate) struct Driver {
    pub(crate) body: Arc<dyn LoopBody>,
    pub(crate) context: LoopContext,
    pub(crate) metrics: LoopMetrics,
}

impl Driver {
    /// Runs the loop to its end, whatever that is, and records it.
    pub(crate) async fn run(
        self,
        plans: Vec<Arc<dyn ExecutionPlan>>,
        sources: Vec<Dataset>,
        results: Sender<Result<RecordBatch>>,
    ) -> Result<()> {
        let span = info_span!("loop", job = self.body.description().job);
        let computed = self.context.cancelled.run_until_cancelled(self.compute(plans, sources)).instrument(span).await;
        self.report(Phase::Done, 0, None);

        let (status, outcome) = match computed {
            Some(Ok(output)) => match self.deliver(output, results).await {
                Ok(datasets) => (RunStatus::Finished, Ok(datasets)),
                failed => (RunStatus::Failed, failed),
            },
            Some(Err(error)) if !self.context.is_cancelled() => (RunStatus::Failed, Err(error)),
            _ => (RunStatus::Cancelled, Ok(Vec::new())),
        };
        if let Some(journal) = self.context.run.get() {
            journal.close(status, &outcome).await;
        }
        outcome.map(drop)
    }

    async fn compute(&self, plans: Vec<Arc<dyn ExecutionPlan>>, sources: Vec<Dataset>) -> Result<Output> {
        self.report(Phase::Preparing, 0, None);
        let (mut rounds, opening) = self.prepare(plans, sources).instrument(info_span!("prepare")).await?;

        let Opening { journal, restored } = opening;
        let journal = self.context.run.get_or_init(|| journal);
        let mut iteration = 0;
        match restored {
            Some((checkpoint, states)) => {
                rounds.restore(states).await?;
                iteration = checkpoint;
                self.metrics.resumed_from.add(checkpoint as usize);
            }
            None => rounds.start().await?,
        }

        self.iterate(rounds.as_mut(), iteration, journal).await?;
        rounds.finish().instrument(info_span!("finish")).await
    }

    async fn iterate(&self, rounds: &mut dyn Rounds, mut iteration: u64, journal: &Arc<Journal>) -> Result<()> {
        let description = self.body.description();
        let options = LoopOptions::of(self.context.session.config_options());
        let interval = description.checkpoint_interval.or(options.checkpoint_interval);
        let mut checkpointer = Checkpointer::new(journal.clone(), interval, &self.context, self.metrics.clone());

        let (first, mut last) = (iteration, Round::default());
        self.report(Phase::Iterating, iteration, None);
        while !last.converged {
            match (description.stop, options.max_iterations) {
                (Stop::After(count), _) if iteration >= count => break,
                (Stop::Converged, Some(limit)) if iteration >= limit.get() => {
                    return exec_err!(
                        "{} has not converged after {limit} rounds, which is cairnflow.max_iterations",
                        description.job
                    );
                }
                _ => self.context.check_cancelled()?,
            }
            if iteration > first && description.parameters.is_some() {
                checkpointer.offer(iteration, rounds).await;
            }

            let timer = self.metrics.round_time.timer();
            last = rounds.round(iteration).instrument(debug_span!("round", iteration)).await?;
            timer.done();

            iteration += 1;
            self.metrics.rounds.add(1);
            journal.advance(iteration);
            self.report(Phase::Iterating, iteration, last.loss);
        }
        self.report(Phase::Finishing, iteration, last.loss);
        Ok(())
    }

    /// Reads the inputs, and finds out from their digests whether this run has been begun before.
    async fn prepare(
        &self,
        plans: Vec<Arc<dyn ExecutionPlan>>,
        sources: Vec<Dataset>,
    ) -> Result<(Box<dyn Rounds>, Opening)> {
        let _timer = self.metrics.prepare_time.timer();
        let (description, context) = (self.body.description(), &self.context);
        let statement = context.session.config().get_extension::<Statement>().unwrap_or_default();

        if let Some((run, inputs)) = resume::stored_inputs(statement.resume, description, context).await? {
            let rounds = self.body.prepare(inputs, context).await?;
            return Ok((rounds, resume::take_over(run.id, run.spec, context).await?));
        }

        let digests: Vec<_> = plans.iter().map(|plan| (plan.schema(), Arc::new(OnceLock::new()))).collect();
        let inputs = plans.into_iter().zip(&digests).map(|(plan, (_, digest))| Input::planned(plan, digest.clone()));
        let rounds = self.body.prepare(inputs.collect(), context).await?;

        let inputs = description.invariants.iter().zip(digests).map(|(name, (schema, digest))| {
            let digest =
                digest.get().ok_or_else(|| internal_datafusion_err!("the loop did not read its input '{name}'"))?;
            Ok(InputSpec { name: name.clone(), rows: digest.rows(), digest: digest.to_text(&schema) })
        });
        let spec = RunSpec {
            job: description.job.clone(),
            parameters: description.parameters.clone().unwrap_or_default(),
            inputs: inputs.collect::<Result<_>>()?,
            statement: statement.sql.clone(),
            recipe: description.recipe.clone(),
            sources,
        };
        let opening = match description.parameters {
            Some(_) => resume::open(spec, context).await?,
            None => Opening::fresh(spec, context),
        };
        Ok((rounds, opening))
    }

    /// A reader that leaves early, as under a `LIMIT`, has had all that it wants.
    async fn deliver(&self, mut output: Output, results: Sender<Result<RecordBatch>>) -> Result<Vec<Dataset>> {
        while let Some(batch) = output.rows.try_next().await? {
            self.metrics.output_rows.add(batch.num_rows());
            if results.send(Ok(batch)).await.is_err() {
                break;
            }
        }
        Ok(output.datasets)
    }

    fn report(&self, phase: Phase, iteration: u64, loss: Option<f64>) {
        let description = self.body.description();
        let iterations = match description.stop {
            Stop::After(count) => Some(count),
            Stop::Converged => None,
        };
        self.context.environment.observer().progress(&Progress {
            job: &description.job,
            phase,
            iteration,
            iterations,
            loss,
        });
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        if let Some(journal) = self.context.run.get() {
            journal.abandon();
        }
    }
}
