//! Deciding where a run starts: at the beginning, or at a checkpoint of an earlier attempt.

use std::sync::Arc;

use cairnflow_stores::{Error, RunId, RunSpec, UnfinishedRun};
use datafusion::common::{DataFusionError, Result, exec_datafusion_err, exec_err};

use super::{Journal, tables};
use crate::{Input, LoopContext, LoopDescription, Tables, external};

pub(super) struct Opening {
    pub(super) journal: Arc<Journal>,
    /// The iteration to carry on from, and the states after it.
    pub(super) restored: Option<(u64, Tables)>,
}

impl Opening {
    pub(super) fn fresh(spec: RunSpec, context: &LoopContext) -> Self {
        Self { journal: Journal::open(spec, None, &context.environment), restored: None }
    }
}

/// Takes over the furthest unfinished run that computes the same thing, or starts a new one.
pub(super) async fn open(spec: RunSpec, context: &LoopContext) -> Result<Opening> {
    let runs = context.environment.store().checkpoints().unfinished().await.unwrap_or_else(|error| {
        context.notice(&format!("{}: starting afresh, because earlier runs cannot be listed: {error}", spec.job));
        Vec::new()
    });
    let has_expired = runs.iter().any(Journal::has_expired);

    let same = runs.iter().filter(|run| spec.difference_from(&run.spec).is_none());
    let opening = match same.max_by_key(|run| run.checkpoints.first().map(|checkpoint| checkpoint.iteration)) {
        Some(run) => take_over(run.id, spec, context).await?,
        None => {
            let earlier = runs.iter().find(|run| run.spec.job == spec.job && !run.checkpoints.is_empty());
            if let Some((run, why)) = earlier.and_then(|run| Some((run.id, spec.difference_from(&run.spec)?))) {
                context.notice(&format!("{}: starting afresh, because {why} since the unfinished run {run}", spec.job));
            }
            Opening::fresh(spec, context)
        }
    };
    if has_expired {
        opening.journal.expire_old_runs_at_close();
    }
    Ok(opening)
}

/// Claims a run, and restores the newest of its checkpoints that is whole.
pub(super) async fn take_over(run: RunId, spec: RunSpec, context: &LoopContext) -> Result<Opening> {
    let checkpoints = context.environment.store().checkpoints();
    let writer = checkpoints.claim(run, &spec).await.map_err(external)?;
    // Listed after the claim, since the last writer may have committed more in the meantime.
    let candidates = checkpoints.find(run).await.map_err(external)?.map(|run| run.checkpoints).unwrap_or_default();

    let mut restored = None;
    for checkpoint in candidates {
        let (job, iteration) = (&spec.job, checkpoint.iteration);
        match tables::read(run, &checkpoint.states, context).await {
            Ok(states) => {
                context.notice(&format!("{job}: resuming run {run} from iteration {iteration}"));
                writer.continue_from(checkpoint);
                restored = Some((iteration, states));
                break;
            }
            Err(DataFusionError::External(error)) if matches!(error.downcast_ref(), Some(Error::Damaged { .. })) => {
                context.notice(&format!("{job}: passing over the checkpoint at iteration {iteration}: {error}"));
            }
            Err(error) => return Err(error),
        }
    }
    let resumed_from = restored.as_ref().map(|(iteration, _)| *iteration);
    Ok(Opening { journal: Journal::open(spec, Some((writer, resumed_from)), &context.environment), restored })
}

/// The inputs that `run` stored, if there is such a request and it is meant for this loop.
pub(super) async fn stored_inputs(
    run: Option<RunId>,
    description: &LoopDescription,
    context: &LoopContext,
) -> Result<Option<(UnfinishedRun, Vec<Input>)>> {
    let Some(id) = run else { return Ok(None) };
    let found = context.environment.store().checkpoints().find(id).await.map_err(external)?;
    // Another loop of the statement may be the one meant, and may have finished the run by now.
    let Some(run) = found.filter(|run| run.spec.job == description.job) else { return Ok(None) };
    if run.spec.recipe.is_none() && description.parameters.as_ref() != Some(&run.spec.parameters) {
        return exec_err!("run {id} cannot be resumed: its statement no longer plans to the same loop");
    }

    let stored = run.checkpoints.iter().find_map(|checkpoint| checkpoint.inputs.as_ref()).ok_or_else(|| {
        exec_datafusion_err!(
            "run {id} was too short to have stored its inputs, or trained on a cluster: run its statement again"
        )
    })?;
    let mut tables = tables::read(id, stored, context).await?;
    let inputs =
        description.invariants.iter().map(|name| tables.take(name).map(Input::stored)).collect::<Result<_>>()?;
    Ok(Some((run, inputs)))
}
