//! PageRank, as LDBC Graphalytics defines it.

use cairnflow_runtime::dataflow::Loop;
use datafusion::common::{Result, plan_err};
use datafusion::functions::expr_fn::{abs, coalesce};
use datafusion::functions_aggregate::expr_fn::{avg, sum};
use datafusion::prelude::{DataFrame, JoinType, col, lit, when};

use super::Graph;

/// The settings of [`Graph::page_rank`].
#[derive(Clone, Copy, Debug)]
pub struct PageRank {
    /// The chance of following an edge rather than jumping to any vertex. The default is 0.85.
    pub damping: f64,
    /// The most rounds to run. The default is 20.
    pub rounds: u64,
    /// Stops sooner, once a round changes the ranks by less than this in all. The default is none.
    pub tolerance: Option<f64>,
}

impl Default for PageRank {
    fn default() -> Self {
        Self { damping: 0.85, rounds: 20, tolerance: None }
    }
}

impl Graph {
    /// Each vertex's `id` and `rank`. The ranks sum to 1: a vertex with no edges out shares its own among all.
    pub fn page_rank(&self, PageRank { damping, rounds, tolerance }: PageRank) -> Result<DataFrame> {
        if !(0.0..=1.0).contains(&damping) {
            return plan_err!("PageRank's damping is a chance, from 0 to 1, and cannot be {damping}");
        }
        let mut walk = Loop::new("PageRank");
        // Ranks average 1 until the end, so no step needs the number of vertices.
        let ranks = walk.state("ranks", self.out_degrees()?.with_column("rank", lit(1.0))?)?;

        let shares = ranks.rows().select([col("id").alias("giver"), (col("rank") / col("degree")).alias("share")])?;
        let inflow = shares.join(self.arcs()?, JoinType::Inner, &["giver"], &["src"], None)?;
        let inflow = inflow.aggregate(vec![col("dst")], vec![sum(col("share")).alias("inflow")])?;
        let stranded = when(col("degree").eq(lit(0.0)), col("rank")).otherwise(lit(0.0))?;
        let stranded = ranks.rows().aggregate(vec![], vec![avg(stranded).alias("stranded")])?;

        let next = ranks.rows().join(inflow, JoinType::Left, &["id"], &["dst"], None)?;
        let rank = lit(1.0 - damping) + lit(damping) * (coalesce(vec![col("inflow"), lit(0.0)]) + col("stranded"));
        let next = next.join_on(stranded, JoinType::Inner, [lit(true)])?.select([col("id"), col("degree"), rank])?;
        let next = walk.update(&ranks, next)?;

        walk.rounds(rounds);
        if let Some(tolerance) = tolerance {
            let both = ranks.rows().join(next.alias("next")?, JoinType::Inner, &["id"], &["id"], None)?;
            let change =
                both.aggregate(vec![], vec![avg(abs(col("next.rank") - col("ranks.rank"))).alias("change")])?;
            walk.until(change.select([col("change").lt(lit(tolerance))])?)?;
        }
        let total = ranks.rows().aggregate(vec![], vec![sum(col("rank")).alias("total")])?;
        let scaled = ranks.rows().join_on(total, JoinType::Inner, [lit(true)])?;
        walk.finish(scaled.select([col("id").alias("id"), (col("rank") / col("total")).alias("rank")])?)
    }

    /// Each vertex's `id`, and as a float, the `degree` of edges that leave it.
    fn out_degrees(&self) -> Result<DataFrame> {
        let leaving = self.arcs()?.select([col("src").alias("id"), lit(1.0).alias("edges")])?;
        let all = leaving.union(self.mentions()?.with_column("edges", lit(0.0))?)?;
        all.aggregate(vec![col("id")], vec![sum(col("edges")).alias("degree")])
    }
}
