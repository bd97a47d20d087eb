//! Half a round of ALS.

use cairnflow_kernels::Factors;
use cairnflow_kernels::als::{Basis, HalfStep, Loss, Objective};
use datafusion::common::{DataFusionError, Result, exec_datafusion_err};
use rayon::prelude::*;

use crate::als::data::{Blocks, StoredBlock, Workspace, block_of};
use crate::als::isa;

/// Solves every row of `solved` from its ratings in `blocks`, with `fixed` held still.
/// Both tables may end up in a new basis, which changes no prediction.
pub(in crate::als) fn half_step(
    objective: Objective,
    (fixed, fixed_sample): (&mut Factors, &[u32]),
    (solved, blocks): (&mut Factors, &Blocks),
    workspace: &Workspace,
) -> Result<Loss> {
    let basis = rotate(&objective, (fixed, fixed_sample), solved.rows())?;
    total_loss(solve_blocks(objective, (fixed, &basis), (solved, blocks), workspace)?)
}

pub(super) fn rotate(objective: &Objective, fixed: (&mut Factors, &[u32]), solved_rows: usize) -> Result<Basis> {
    Basis::rotate(isa()?, objective, fixed, solved_rows).ok_or_else(overflow)
}

/// Solves consecutive blocks, whose rows are those of `solved`, and returns the loss of each.
pub(super) fn solve_blocks(
    objective: Objective,
    (fixed, basis): (&Factors, &Basis),
    (solved, blocks): (&mut Factors, &Blocks),
    workspace: &Workspace,
) -> Result<Vec<Loss>> {
    let step =
        HalfStep { isa: isa()?, objective, fixed, basis, is_cancelled: &|| workspace.check_cancelled().is_err() };
    let (mut rows, mut losses) = (solved.rows_mut(), Vec::new());
    for wave in blocks.waves(&workspace.shelf) {
        let loaded = wave.par_iter().map(StoredBlock::batch).collect::<Result<Vec<_>>>()?;
        let views = loaded.iter().map(block_of).map(|block| (block, rows.take_front(block.rows())));
        losses.extend(step.solve(views.collect()));
        workspace.check_cancelled()?;
    }
    Ok(losses)
}

/// Sums in the blocks' order, so that the total does not depend on who solved them.
pub(super) fn total_loss(losses: impl IntoIterator<Item = Loss>) -> Result<Loss> {
    let loss: Loss = losses.into_iter().sum();
    if (loss.total + loss.penalty).is_finite() { Ok(loss) } else { Err(overflow()) }
}

/// What to multiply the users by, and divide the items by, for the least ridge, if that is far from 1.
/// It changes no prediction. Left to the half-steps, a weak ridge takes dozens of rounds to do the same.
pub(super) fn imbalance(users: Loss, items: Loss) -> Option<f32> {
    let ratio = (items.penalty / users.penalty).sqrt().sqrt() as f32;
    (ratio.is_normal() && !(0.9..1.1).contains(&ratio)).then_some(ratio)
}

fn overflow() -> DataFusionError {
    exec_datafusion_err!(
        "the factors overflowed 32-bit floats: bring wals_alpha, the ridge and the ratings nearer to each other in size"
    )
}
