"""Four iterative queries, and the graphs that they run on."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

QUERIES = {
    # Few rounds, large state.
    "components": """
        WITH RECURSIVE cc(v, label) USING KEY (v, min(label)) AS (
            SELECT DISTINCT src, src FROM edges
            UNION
            SELECT e.dst, cc.label FROM cc JOIN edges e ON e.src = cc.v)
        SELECT count(DISTINCT label), sum(label) FROM cc""",
    # Over a thousand rounds, small frontier, large state.
    "paths": """
        WITH RECURSIVE sp(v, cost) USING KEY (v, min(cost)) AS (
            SELECT 0::BIGINT, 0::BIGINT
            UNION
            SELECT r.dst, sp.cost + r.weight FROM sp JOIN roads r ON r.src = sp.v)
        SELECT count(*), sum(cost) FROM sp""",
    # The whole state is replaced in each of twenty rounds.
    "pagerank": """
        WITH RECURSIVE degree AS (SELECT src, count(*) AS n FROM edges GROUP BY src),
        pr(v, share, n, step) USING KEY (v) AS (
            SELECT src, 1.0::DOUBLE / n, n, 0 FROM degree
            UNION ALL
            SELECT s.dst, (0.15 + 0.85 * s.inflow) / d.n, d.n, s.step + 1
            FROM (SELECT e.dst, sum(pr.share) AS inflow, max(pr.step) AS step
                  FROM pr JOIN edges e ON e.src = pr.v WHERE pr.step < 20 GROUP BY e.dst) s
            JOIN degree d ON d.src = s.dst)
        SELECT count(*), round(max(share * n), 4) FROM pr""",
    # Nothing but the cost of a round.
    "counter": """
        WITH RECURSIVE c(k, n) USING KEY (k) AS (
            SELECT 0, 0 UNION ALL SELECT k, n + 1 FROM c WHERE n < 100000)
        SELECT n FROM c""",
}


def both_ways(a: np.ndarray, b: np.ndarray, rng: np.random.Generator) -> pa.Table:
    weight = rng.integers(1, 10, len(a))
    return pa.table({"src": np.r_[a, b], "dst": np.r_[b, a], "weight": np.r_[weight, weight]})


def write_graphs(out: Path, seed: int, scale: int) -> None:
    """Writes `edges`, a skewed graph of 8 million rows times `scale`, and `roads`, a grid, unless they are there."""
    if (out / "roads.parquet").exists():
        return
    rng = np.random.default_rng(seed)
    vertices, links, side = 1_000_000 * scale, 4_000_000 * scale, 700
    names = rng.permutation(vertices)
    a, b = (names[(rng.random(links) ** 3 * vertices).astype(int)] for _ in range(2))
    grid = np.arange(side * side).reshape(side, side)
    near, far = np.r_[grid[:, :-1].ravel(), grid[:-1].ravel()], np.r_[grid[:, 1:].ravel(), grid[1:].ravel()]
    out.mkdir(parents=True, exist_ok=True)
    pq.write_table(both_ways(a, b, rng), out / "edges.parquet")
    pq.write_table(both_ways(near, far, rng), out / "roads.parquet")
