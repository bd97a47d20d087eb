//! Shortest paths, by relaxing the edges of each vertex whose distance has just fallen.

use cairnflow_runtime::dataflow::{Key, Loop};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Result, exec_err};
use datafusion::functions_aggregate::expr_fn::min;
use datafusion::logical_expr::LogicalPlanBuilder;
use datafusion::prelude::{DataFrame, Expr, JoinType, cast, col, lit};

use super::Graph;

impl Graph {
    /// The `id` of each vertex that can be reached from `start`, such as `lit(1)`, and its `distance`.
    ///
    /// Distances are `Int64` if the weights are integers, and `Float64` if not. Weights may be negative,
    /// but a negative cycle that can be reached is an error.
    pub fn shortest_paths(&self, start: Expr) -> Result<DataFrame> {
        let (session, _) = self.edges.clone().into_parts();
        self.shortest_paths_from_any(DataFrame::new(session, LogicalPlanBuilder::empty(true).build()?), start)
    }

    /// As [`shortest_paths`](Self::shortest_paths), from the nearest of the vertices `id` of some rows.
    pub fn shortest_paths_from_any(&self, starts: DataFrame, id: Expr) -> Result<DataFrame> {
        let is_whole = self.edges.schema().field(2).data_type().is_integer();
        let length = |value| cast(value, if is_whole { DataType::Int64 } else { DataType::Float64 });
        let starts = self.ids(starts, id)?.select([col("id"), length(lit(0)).alias("distance")])?;

        let mut search = Loop::new("shortest paths");
        let reached = search.keyed_state("reached", starts, Key::new(["id"]).aggregate(min(col("distance"))))?;
        let steps = reached.frontier().join(self.arcs()?, JoinType::Inner, &["id"], &["src"], None)?;
        search.update(&reached, steps.select([col("dst"), col("distance") + length(col("weight"))])?)?;
        search.after_each_round(|round| {
            // Round n finds paths of n edges, and one with an edge for every vertex has a cycle.
            if round.frontier_count("reached")? > 0 && round.rounds() >= round.row_count("reached")? as u64 {
                return exec_err!("there are no shortest paths, because a cycle of negative weight can be reached");
            }
            Ok(())
        });
        search.finish(reached.rows())
    }
}
