//! Half a round of ALS.

use cairnflow_kernels::Factors;
use cairnflow_kernels::als::{Basis, HalfStep, Loss, Objective};
use datafusion::common::{DataFusionError, Result, exec_datafusion_err};
use rayon::prelude::*;

use crate::als::data::{Blocks, Workspace};
use crate::als::isa;

/// Solves every row of `solved` from its ratings in `blocks`, with `fixed` held still.
/// Both tables end up in a new basis, which changes no prediction.
pub(in crate::als) fn half_step(
    objective: Objective,
    (fixed, fixed_sample): (&mut Factors, &[u32]),
    (solved, blocks): (&mut Factors, &Blocks),
    workspace: &Workspace,
) -> Result<Loss> {
    let isa = isa()?;
    let basis = Basis::rotate(isa, &objective, fixed, fixed_sample).ok_or_else(overflow)?;
    let step =
        HalfStep { isa, objective, fixed, basis: &basis, is_cancelled: &|| workspace.check_cancelled().is_err() };

    let mut rows = solved.rows_mut();
    let tasks: Vec<_> = blocks.0.iter().map(|block| (block, rows.take_front(block.rows.len()))).collect();
    let losses = tasks.into_par_iter().with_max_len(1).map(|(block, rows)| {
        workspace.check_cancelled()?;
        block.with(|ratings| step.solve(ratings, rows))
    });
    let loss: Loss = losses.collect::<Result<Vec<_>>>()?.into_iter().sum();

    workspace.check_cancelled()?;
    if (loss.total + loss.penalty).is_finite() { Ok(loss) } else { Err(overflow()) }
}

fn overflow() -> DataFusionError {
    exec_datafusion_err!(
        "the factors overflowed 32-bit floats: bring wals_alpha, the ridge and the ratings nearer to each other in size"
    )
}
