//! The graph algorithms, in Rust and in SQL, against LDBC Graphalytics' answers and small graphs worked by hand.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use cairnflow::Session;
use cairnflow::ops::graph::{Graph, PageRank};
use datafusion::arrow::array::{Float64Array, Int64Array};
use datafusion::common::Result;
use datafusion::prelude::{DataFrame, col, lit};

use super::{builder, cells, register};
use crate::support::public_data;

const PATHS: &str = "
    WITH RECURSIVE p(id, distance) USING KEY (id, min(distance)) AS (
        SELECT 1, 0.0 UNION SELECT e.dst, p.distance + e.weight FROM p JOIN arcs e ON e.src = p.id)
    SELECT * FROM p";
const COMPONENTS: &str = "
    WITH RECURSIVE links AS (SELECT src, dst FROM arcs UNION ALL SELECT dst, src FROM arcs),
    c(id, label) USING KEY (id, min(label)) AS (
        SELECT id, id FROM vertices UNION SELECT e.dst, c.label FROM c JOIN links e ON e.src = c.id)
    SELECT * FROM c";
const PAGE_RANK: &str = "
    WITH RECURSIVE pr(id, degree, rank, round) USING KEY (id) AS (
        SELECT id, count(src), 1.0 / (SELECT count(*) FROM vertices), 0
        FROM vertices LEFT JOIN arcs ON src = id GROUP BY id
        UNION ALL
        SELECT id, degree,
               (0.15 + 0.85 * (SELECT coalesce(sum(rank), 0) FROM pr WHERE degree = 0)) / (SELECT count(*) FROM vertices)
                   + 0.85 * coalesce(inflow, 0),
               round + 1
        FROM pr LEFT JOIN (SELECT dst, sum(rank / degree) AS inflow FROM pr JOIN arcs ON src = id GROUP BY dst) i
        ON dst = id WHERE round < ROUNDS)
    SELECT id, rank FROM pr";

/// One validation graph, as the tables `vertices` and `arcs`, with its answer.
struct Validation {
    session: Session,
    graph: Graph,
    expected: BTreeMap<i64, f64>,
}

impl Validation {
    /// The directed graph and the undirected one, or neither if the data is not there.
    async fn both(algorithm: &str) -> Result<Vec<Self>> {
        let Some(folder) = public_data("graphalytics").map(|root| root.join(algorithm)) else { return Ok(Vec::new()) };
        Ok(vec![Self::load(folder.join("dir")).await?, Self::load(folder.join("undir")).await?])
    }

    async fn load(stem: PathBuf) -> Result<Self> {
        let read = |suffix: &str| -> Option<Vec<Vec<f64>>> {
            let text = std::fs::read_to_string(format!("{}-{suffix}", stem.display())).ok()?;
            Some(text.lines().map(|line| line.split_whitespace().map(|it| it.parse().unwrap()).collect()).collect())
        };
        // Adjacency lists have each undirected edge both ways, and edge lists have it once.
        let (vertices, edges, has_both_ways): (_, Vec<_>, _) = match read("input") {
            Some(lists) => {
                let edges =
                    lists.iter().flat_map(|list| list[1..].iter().map(|&dst| vec![list[0], dst, 1.0])).collect();
                (lists.concat(), edges, true)
            }
            None => (read("input.v").unwrap().concat(), read("input.e").unwrap(), !stem.ends_with("undir")),
        };
        let ids = |ids: Vec<f64>| Arc::new(ids.into_iter().map(|id| id as i64).collect::<Int64Array>());
        let column = |index: usize| edges.iter().map(|edge| edge[index]).collect::<Vec<_>>();

        let session = builder().build()?;
        let context = session.context();
        register(context, "mentions", vec![("id", ids(vertices))])?;
        let weights = Arc::new(Float64Array::from(column(2)));
        register(context, "edges", vec![("src", ids(column(0))), ("dst", ids(column(1))), ("weight", weights)])?;
        session.sql("CREATE TABLE vertices AS SELECT DISTINCT id FROM mentions").await?;
        let reversed = if has_both_ways { "" } else { "UNION ALL SELECT dst, src, weight FROM edges" };
        session.sql(&format!("CREATE TABLE arcs AS SELECT * FROM edges {reversed}")).await?;

        let graph = Graph::weighted(context.table("edges").await?, col("src"), col("dst"), col("weight"))?;
        let graph = graph.with_vertices(context.table("vertices").await?, col("id"))?;
        // A vertex that cannot be reached is listed with the largest value of its type.
        let reached = read("output").unwrap().into_iter().filter(|row| row[1] < 1e18);
        let expected = reached.map(|row| (row[0] as i64, row[1])).collect();
        Ok(Self { session, graph: if has_both_ways { graph } else { graph.undirected() }, expected })
    }

    async fn check(&self, from_rust: DataFrame, sql: &str, tolerance: f64) -> Result<()> {
        assert_close(from_rust, &self.expected, tolerance).await?;
        assert_close(self.session.sql(sql).await?, &self.expected, tolerance).await
    }
}

async fn assert_close(frame: DataFrame, expected: &BTreeMap<i64, f64>, tolerance: f64) -> Result<()> {
    let rows = cells(frame).await?;
    assert_eq!(rows.len(), expected.len());
    for row in rows {
        let (actual, wanted) = (row[1].parse::<f64>().unwrap(), expected[&row[0].parse().unwrap()]);
        assert!((actual - wanted).abs() <= tolerance * wanted.abs(), "vertex {}: {actual}, not {wanted}", row[0]);
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn graphalytics_page_rank() -> Result<()> {
    for (case, rounds) in Validation::both("pr").await?.iter().zip([14, 26]) {
        let ranks = case.graph.page_rank(PageRank { rounds, ..PageRank::default() })?;
        case.check(ranks, &PAGE_RANK.replace("ROUNDS", &rounds.to_string()), 1e-4).await?;
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn graphalytics_components() -> Result<()> {
    for case in Validation::both("wcc").await? {
        case.check(case.graph.connected_components()?, COMPONENTS, 0.0).await?;
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn graphalytics_hops_and_shortest_paths() -> Result<()> {
    for algorithm in ["bfs", "sssp"] {
        for case in Validation::both(algorithm).await? {
            case.check(case.graph.shortest_paths(lit(1))?, PATHS, 1e-12).await?;
        }
    }
    Ok(())
}

async fn graph_of(edges: &str) -> Result<Graph> {
    let edges = builder().build()?.sql(&format!("SELECT * FROM (VALUES {edges}) e(a, b, w)")).await?;
    Graph::weighted(edges, col("a"), col("b"), col("w"))
}

#[tokio::test]
async fn page_rank_converges_with_a_vertex_that_has_no_edges_out() -> Result<()> {
    // With damping 1/2, r1 = 1/4 + r2/4 and r1 + r2 = 1.
    let settings = PageRank { damping: 0.5, rounds: u64::MAX, tolerance: Some(1e-9) };
    assert_close(graph_of("(1, 2, 1)").await?.page_rank(settings)?, &[(1, 0.4), (2, 0.6)].into(), 1e-8).await
}

#[tokio::test]
async fn components_have_string_ids_and_ignore_direction_and_nulls() -> Result<()> {
    let graph = graph_of("('c', 'b', 1), ('a', 'b', 1), ('y', 'x', 1), ('y', NULL, 1), (NULL, 'a', 1)").await?;
    let rows = cells(graph.connected_components()?.sort_by(vec![col("id")])?).await?;
    assert_eq!(rows, [["a", "a"], ["b", "a"], ["c", "a"], ["x", "x"], ["y", "x"]]);
    Ok(())
}

#[tokio::test]
async fn a_negative_weight_is_followed_and_a_negative_cycle_is_an_error() -> Result<()> {
    let paths = graph_of("(1, 2, 5), (1, 3, 1), (2, 3, -7), (3, 4, 1)").await?.shortest_paths(lit(1))?;
    assert_close(paths, &[(1, 0.0), (2, 5.0), (3, -2.0), (4, -1.0)].into(), 0.0).await?;

    let error = cells(graph_of("(1, 2, 5), (2, 3, -7), (3, 2, 6)").await?.shortest_paths(lit(1))?).await.unwrap_err();
    assert!(error.to_string().contains("a cycle of negative weight"), "{error}");
    Ok(())
}
