"""Four iterative queries, beside DuckDB. Both engines have the tables in memory before the clock starts."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from .bench import Bench
from .process import Row, Shell, quoted, run
from .results import Case, race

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


def graphs(bench: Bench, times: int = 1) -> Path:
    """A folder with edges.parquet and roads.parquet."""
    size = [bench.seed, bench.scale * times]
    return bench.data(f"graphs-{times}", lambda folder: run(bench.worker("loops", "make_graphs", folder, *size)))


def duckdb(bench: Bench) -> Shell:
    return Shell(bench.worker("loops", "duckdb_shell"))


def speed(bench: Bench) -> Iterator[Case]:
    data = graphs(bench)
    with bench.shell(bench.fresh_folder("store")) as ours, duckdb(bench) as peer:
        for shell in (ours, peer):
            for table in ("edges", "roads"):
                shell.rows(f"CREATE TABLE {table} AS SELECT * FROM {quoted(data / f'{table}.parquet')}")
        for name in QUERIES:
            yield compare(name, ours, peer, bench.turns)


def compare(name: str, ours: Shell, peer: Shell, turns: int) -> Case:
    answers: set[Row] = set()

    def query(shell: Shell, _: float | None) -> tuple[float, None]:
        seconds, rows = shell.timed(QUERIES[name])
        answers.update(rows)
        return seconds, None

    case = race(name, partial(query, ours), {"DuckDB 2.0": partial(query, peer)}, turns)
    case.faults += [f"the answers differ: {answers}"] if len(answers) != 1 else []
    return case
