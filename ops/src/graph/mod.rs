//! Graph algorithms, written with [`Loop`](cairnflow_runtime::dataflow::Loop) as any program's could be.
//!
//! Each gives a DataFrame that runs when it is executed, checkpoints as it goes, and resumes after a crash.

mod components;
mod page_rank;
mod paths;

use datafusion::common::{Result, plan_err};
use datafusion::logical_expr::ExprSchemable;
use datafusion::logical_expr::binary::type_union_resolution;
use datafusion::prelude::{DataFrame, Expr, col, lit};

pub use page_rank::PageRank;

/// A directed graph. Vertex ids may be of any type that can be compared.
///
/// Its vertices are the ends of its edges, and any more that it is given. An edge with a NULL end or
/// weight is left out, and so is a NULL vertex. Repeated edges all count.
#[derive(Clone, Debug)]
pub struct Graph {
    /// `src`, `dst` and `weight`.
    edges: DataFrame,
    /// `id`, of the type of the edges' ends.
    more_vertices: Option<DataFrame>,
    is_undirected: bool,
}

impl Graph {
    /// A graph with an edge of weight 1 from `source` to `target` for each row.
    pub fn new(edges: DataFrame, source: Expr, target: Expr) -> Result<Self> {
        Self::weighted(edges, source, target, lit(1_i64))
    }

    /// A graph with an edge from `source` to `target` for each row. Only shortest paths use the weights.
    pub fn weighted(edges: DataFrame, source: Expr, target: Expr, weight: Expr) -> Result<Self> {
        let schema = edges.schema();
        let (ends, weight_type) = ([source.get_type(schema)?, target.get_type(schema)?], weight.get_type(schema)?);
        let Some(id_type) = type_union_resolution(&ends) else {
            return plan_err!("an edge's source is {} and its target is {}: they need one type", ends[0], ends[1]);
        };
        if !weight_type.is_numeric() {
            return plan_err!("an edge's weight must be a number, and is {weight_type}");
        }
        let (source, target) = (source.cast_to(&id_type, schema)?, target.cast_to(&id_type, schema)?);
        let edges = edges.select([source.alias("src"), target.alias("dst"), weight.alias("weight")])?;
        let is_whole = col("src").is_not_null().and(col("dst").is_not_null()).and(col("weight").is_not_null());
        Ok(Self { edges: edges.filter(is_whole)?, more_vertices: None, is_undirected: false })
    }

    /// Adds the vertex `id` for each row, whether or not it has edges.
    pub fn with_vertices(self, vertices: DataFrame, id: Expr) -> Result<Self> {
        let vertices = self.ids(vertices, id)?;
        let more_vertices = match self.more_vertices {
            Some(earlier) => earlier.union(vertices)?,
            None => vertices,
        };
        Ok(Self { more_vertices: Some(more_vertices), ..self })
    }

    /// Lets each edge be followed both ways.
    pub fn undirected(self) -> Self {
        Self { is_undirected: true, ..self }
    }

    /// A column `id`, of the graph's type for ids.
    fn ids(&self, rows: DataFrame, id: Expr) -> Result<DataFrame> {
        let id = id.cast_to(self.edges.schema().field(0).data_type(), rows.schema())?;
        rows.select([id.alias("id")])?.filter(col("id").is_not_null())
    }

    /// Each way that an edge can be followed.
    fn arcs(&self) -> Result<DataFrame> {
        if !self.is_undirected {
            return Ok(self.edges.clone());
        }
        let reversed = self.edges.clone().select([col("dst").alias("src"), col("src").alias("dst"), col("weight")])?;
        self.edges.clone().union(reversed)
    }

    /// A column `id` with each vertex at least once.
    fn mentions(&self) -> Result<DataFrame> {
        let end = |name| self.edges.clone().select([col(name).alias("id")]);
        self.more_vertices.iter().cloned().try_fold(end("src")?.union(end("dst")?)?, DataFrame::union)
    }
}
