//! Half-steps on executors.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use cairnflow_kernels::Factors;
use cairnflow_kernels::als::{Basis, Loss};
use cairnflow_runtime::remote::{Site, Task};
use cairnflow_stores::FileRef;
use datafusion::arrow::array::{AsArray, Float32Array, RecordBatch};
use datafusion::arrow::datatypes::Float32Type;
use datafusion::common::Result;
use serde::{Deserialize, Serialize};

use super::files::{BlockFile, FactorFiles, load_blocks};
use super::{RemoteBlocks, Shared};
use crate::als::data::Workspace;
use crate::als::train::held_out::{Fit, stride};
use crate::als::train::ratings::Ratings;
use crate::als::train::settings::Settings;
use crate::als::train::states::FactorPair;
use crate::als::train::step::{rotate, solve_blocks, total_loss};
use crate::als::{SolverChoice, isa, require_isa};

type Problem = (Settings, SolverChoice);

impl RemoteBlocks {
    /// Must be called when the factors are no longer those that the last round left.
    pub(in crate::als::train) async fn forget_factors(&self) {
        let stale = self.last_fixed.lock().take();
        self.crew.site().scratch().discard(stale.into_iter().flat_map(|table| table.parts)).await;
    }

    /// Solves the items and then the users.
    pub(in crate::als::train) async fn alternate(
        &self,
        FactorPair { users, items }: &mut FactorPair,
        ratings: &Ratings,
        problem: Problem,
    ) -> Result<([Loss; 2], Fit)> {
        let (item_loss, _) =
            self.half_step(problem, (users, &ratings.users.sample), (items, &self.by_item), &[]).await?;
        let (user_loss, fit) =
            self.half_step(problem, (items, &ratings.items.sample), (users, &self.by_user), &self.held_out).await?;
        let (read, written) = self.crew.site().take_traffic();
        tracing::info!(read, written, "ran a round on the cluster");
        Ok(([item_loss, user_loss], fit))
    }

    async fn half_step(
        &self,
        (settings, solver): Problem,
        (fixed, fixed_sample): (&mut Arc<Factors>, &[u32]),
        (solved, Shared { blocks, shares }): (&mut Arc<Factors>, &Shared),
        held_out: &[BlockFile],
    ) -> Result<(Loss, Fit)> {
        let (site, objective) = (self.crew.site(), settings.objective(solver));
        let basis = site
            .environment()
            .threads()
            .install(|| rotate(&objective, (Arc::make_mut(fixed), fixed_sample), solved.rows()))?;
        let last_fixed = self.last_fixed.lock().take();
        let start = match last_fixed {
            Some(table) => table,
            None => FactorFiles::write(site, solved.clone()).await?,
        };
        let (basis, fixed) = futures::try_join!(write_basis(site, basis), FactorFiles::write(site, fixed.clone()))?;

        let (isa, stride) = (isa()?.name(), stride(solved.rows(), held_out.iter().map(|block| block.ratings).sum()));
        let task = |share: &Range<usize>| Solve {
            isa: isa.to_owned(),
            problem: (settings, solver),
            basis: basis.clone(),
            fixed: fixed.clone(),
            start: start.clone(),
            blocks: blocks[share.clone()].to_vec(),
            held_out: held_out.get(share.clone()).map(|blocks| (blocks.to_vec(), stride)),
        };
        let answers = self.crew.run(shares.iter().map(task).collect()).await?;

        let (solved, mut losses, mut fit, mut used) = (Arc::make_mut(solved), Vec::new(), Fit::default(), start.parts);
        for (answer, share) in answers.into_iter().zip(shares) {
            let (rows, first) = (answer.rows, blocks[share.start].rows.start);
            rows.read_into(site, 0..rows.rows, |_| true, (solved, first)).await?;
            losses.extend(answer.losses.into_iter().map(|(total, penalty)| Loss { total, penalty }));
            fit.extend(answer.fit);
            used.extend(rows.parts);
        }
        site.scratch().discard(used.into_iter().chain([basis])).await;
        *self.last_fixed.lock() = Some(fixed);
        Ok((total_loss(losses)?, fit))
    }
}

/// Solves a run of blocks.
#[derive(Serialize, Deserialize)]
pub(super) struct Solve {
    isa: String,
    problem: Problem,
    basis: FileRef,
    fixed: FactorFiles,
    /// The whole table that is being solved, as it was.
    start: FactorFiles,
    blocks: Vec<BlockFile>,
    /// The held-out ratings of the same users, and the stride at which users are ranked.
    held_out: Option<(Vec<BlockFile>, usize)>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Solved {
    rows: FactorFiles,
    /// Each block's total and penalty.
    losses: Vec<(f64, f64)>,
    fit: Fit,
}

#[async_trait]
impl Task for Solve {
    const KIND: &'static str = "als.solve";
    type Output = Solved;

    async fn run(self, site: Site) -> Result<Solved> {
        require_isa(&self.isa)?;
        let ((settings, solver), rank) = (self.problem, self.problem.0.num_factors);
        let rows = self.blocks[0].rows.start..self.blocks[self.blocks.len() - 1].rows.end;
        let held = self.fixed.rows + rows.len();
        let _room = site.shelf().reserve(Factors::bytes_for(held, rank), &format!("{held} rows of {rank} factors"))?;

        let (blocks, needed) = load_blocks(&site, &self.blocks).await?;
        let held_out = match &self.held_out {
            Some((files, stride)) => Some((load_blocks(&site, files).await?.0, *stride)),
            None => None,
        };
        // A held-out rating may name any item, and ranking needs them all.
        let is_needed = |part: usize| self.held_out.is_some() || needed.get(part) == Some(&true);
        let (mut fixed, mut solved) = (Factors::zeros(self.fixed.rows, rank), Factors::zeros(rows.len(), rank));
        let (basis, (), ()) = futures::try_join!(
            read_basis(&site, &self.basis, rank),
            self.fixed.read_into(&site, 0..self.fixed.rows, is_needed, (&mut fixed, 0)),
            self.start.read_into(&site, rows, |_| true, (&mut solved, 0)),
        )?;

        let workspace = Workspace::new(site.shelf().clone());
        let solve = move || {
            let losses =
                solve_blocks(settings.objective(solver), (&fixed, &basis), (&mut solved, &blocks), &workspace)?;
            // An overflow is reported from here, since an answer cannot hold an infinite number.
            total_loss(losses.iter().copied())?;
            let fit = match held_out {
                Some((held_out, stride)) => Fit::measure((&solved, &fixed), (&held_out, &blocks), stride, &settings)?,
                None => Fit::default(),
            };
            Ok((solved, losses.into_iter().map(|loss| (loss.total, loss.penalty)).collect(), fit))
        };
        let (solved, losses, fit) = site.environment().compute(solve).await?;
        Ok(Solved { rows: FactorFiles::write(&site, Arc::new(solved)).await?, losses, fit })
    }
}

async fn write_basis(site: &Site, basis: Basis) -> Result<FileRef> {
    let batch = |numbers: &[f32]| {
        Ok(RecordBatch::try_from_iter([("values", Arc::new(Float32Array::from(numbers.to_vec())) as _)])?)
    };
    site.write(move || basis.to_floats().into_iter().map(batch).collect()).await
}

async fn read_basis(site: &Site, file: &FileRef, rank: usize) -> Result<Basis> {
    let batches = site.read(file).await?;
    let numbers = std::array::from_fn(|batch| &batches[batch].column(0).as_primitive::<Float32Type>().values()[..]);
    Ok(Basis::from_floats(rank, numbers))
}
