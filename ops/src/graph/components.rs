//! Connected components, by passing the least id along the edges.

use cairnflow_runtime::dataflow::{Key, Loop};
use datafusion::common::Result;
use datafusion::functions_aggregate::expr_fn::min;
use datafusion::prelude::{DataFrame, JoinType, col};

use super::Graph;

impl Graph {
    /// Each vertex's `id`, and as its `component` the least id that it is connected to, ignoring direction.
    pub fn connected_components(&self) -> Result<DataFrame> {
        let alone = self.mentions()?.distinct()?.select([col("id"), col("id").alias("component")])?;
        let arcs = self.clone().undirected().arcs()?;

        let mut search = Loop::new("connected components");
        let labels = search.keyed_state("labels", alone, Key::new(["id"]).aggregate(min(col("component"))))?;
        let offers = labels.frontier().join(arcs, JoinType::Inner, &["id"], &["src"], None)?;
        search.update(&labels, offers.select([col("dst"), col("component")])?)?;
        search.finish(labels.rows())
    }
}
