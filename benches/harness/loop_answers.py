"""Generated keyed recursions, on which Cairnflow and DuckDB must agree.

Every loop ends, and has one right answer: a column that takes the last value gets one row a key.
"""

import random
from collections import Counter
from collections.abc import Iterator

from .bench import Bench
from .loops import duckdb
from .results import OURS, Case, Side

# A key's columns, and how to make each from a vertex.
KEYS = [
    {"k": "{}"},
    {"k": "CAST({} AS INTEGER)"},
    {"k": "CAST({} AS DOUBLE)"},
    {"k": "'vertex number ' || CAST({} AS VARCHAR)"},
    {"k": "{} % 3", "j": "{} - {} % 3"},
    {"k": "CAST({} % 2 AS VARCHAR)", "j": "{}"},
]
FOLDS = [None, "min(v)", "max(v)", "sum(v)", "count(v)", "bit_xor(v)", "count(*) AS v", "max(v % 7) AS v"]
# Each has the frontier `t` and the edges `e`. {on} joins them, and {same} joins the target to `r`.
SOURCES = [
    ("t JOIN e ON {on}", "t.v + e.w"),
    ("e JOIN t ON {on}", "t.v * e.w % 101"),
    ("t, e WHERE {on} AND e.w > 2", "t.v - e.w"),
    ("t LEFT JOIN e ON {on}", "coalesce(e.w, t.v)"),
    ("t LEFT JOIN e ON {on} AND t.v % 2 = e.w % 2", "t.v + 1"),
    ("t RIGHT JOIN e ON {on}", "t.v + e.w"),
    ("t FULL JOIN e ON {on}", "coalesce(t.v, e.w)"),
    ("t JOIN e ON {null_safe}", "t.v + e.w"),
    ("t JOIN e ON t.v % 9 > e.w + 4", "e.w"),
    ("t JOIN e ON {on} JOIN recurring.t r ON {same}", "(t.v + r.v) % 1000"),
    ("t JOIN e ON {on} LEFT JOIN recurring.t r ON {same} WHERE r.v IS NULL OR t.v + e.w < r.v", "t.v + e.w"),
    ("t JOIN e ON {on} LEFT JOIN recurring.t r ON {same} AND r.v % 2 = 0", "coalesce(r.v, e.w)"),
    ("t JOIN e ON {on} JOIN recurring.t r ON r.v = t.v", "r.n + e.w"),
    ("t JOIN e ON {on} WHERE NOT EXISTS (SELECT 1 FROM recurring.t r WHERE {same})", "t.v + e.w"),
    ("t JOIN e ON {on} WHERE NOT EXISTS (SELECT 1 FROM recurring.t r WHERE {same} AND r.v = t.v)", "t.v"),
    ("t JOIN e ON {on} WHERE e.w > 6 OR EXISTS (SELECT 1 FROM recurring.t r WHERE {same})", "t.v + e.w"),
    ("t JOIN e ON {on} WHERE e.w NOT IN (SELECT v FROM recurring.t)", "t.v + e.w"),
    ("t JOIN e ON {on} WHERE {target} NOT IN (SELECT k FROM recurring.t)", "t.v + e.w"),
    ("t JOIN e ON {on} WHERE e.w IN (SELECT v % 9 FROM t)", "t.v + e.w"),
    ("t JOIN e ON {on}", "t.v + (SELECT count(*) FROM recurring.t) - (SELECT max(w) FROM e)"),
    ("t JOIN e ON {on}", "e.w + (SELECT count(*) FROM recurring.t r WHERE r.v = t.v)"),
    ("t JOIN e ON {on}", "rank() OVER (PARTITION BY e.w ORDER BY t.v NULLS LAST)"),
    ("t JOIN e ON {on}, (SELECT v FROM recurring.t ORDER BY v NULLS LAST LIMIT 2) b", "b.v + e.w"),
    ("t JOIN e ON {on}, (SELECT sum(v) % 13 AS s FROM t WHERE v > 20) b", "b.s"),
    ("t JOIN (SELECT * FROM e WHERE w < 4 UNION ALL SELECT * FROM e WHERE w > 5) e ON {on}", "t.v + e.w"),
]


def table(rng: random.Random) -> str:
    vertices = rng.randint(2, 14)

    def value(bound: int) -> str:
        return "NULL" if rng.random() < 0.06 else str(rng.randrange(bound))

    rows = ", ".join(f"({value(vertices)}, {value(vertices)}, {value(9)})" for _ in range(rng.randint(1, 24)))
    columns = ", ".join(f"CAST({name} AS BIGINT) AS {name}" for name in ("src", "dst", "w"))
    return f"CREATE OR REPLACE TABLE e AS SELECT {columns} FROM (VALUES {rows}) AS x(src, dst, w)"


def loop(rng: random.Random) -> str:
    key, fold, (source, value) = rng.choice(KEYS), rng.choice(FOLDS), rng.choice(SOURCES)

    def of(vertex: str) -> list[str]:
        return [form.replace("{}", vertex) for form in key.values()]

    def equal(alias: str, vertex: str, operator: str = "=") -> str:
        return " AND ".join(f"({alias}.{name} {operator} ({part}))" for name, part in zip(key, of(vertex), strict=True))

    def term(vertex: str, value: str, depth: str, source: str) -> str:
        parts = ", ".join(f"{part} AS {name}" for name, part in zip(key, of(vertex), strict=True))
        rows = f"(SELECT {parts}, CAST({value} AS BIGINT) AS v, CAST({depth} AS BIGINT) AS n FROM {source}) s"
        names, bound = ", ".join(key), f"WHERE n <= {rng.randint(1, 3)}"
        if fold is None or rng.random() < 0.25:
            reduced = rng.choice(["min(v)", "sum(v)", "count(DISTINCT v)", "max(v) FILTER (WHERE v > 3)"])
            return f"SELECT {names}, CAST({reduced} AS BIGINT), max(n) FROM {rows} {bound} GROUP BY {names}"
        return f"SELECT {rng.choice(['', '', 'DISTINCT '])}* FROM {rows} {bound}"

    joins = {"on": equal("t", "e.src"), "null_safe": equal("t", "e.src", "IS NOT DISTINCT FROM")}
    source = source.format(**joins, same=equal("r", "e.dst"), target=f"({of('e.dst')[0]})")
    anchor = term("src", "w", "0", f"e WHERE dst % 3 <> {rng.randint(0, 3)}")
    step = term("e.dst", value, "t.n + 1", source)
    using = ", ".join([*key, *([fold] if fold else []), "max(n)"])
    body = f"{anchor} {rng.choice(['UNION', 'UNION ALL'])} {step}"
    return f"WITH RECURSIVE t({', '.join(key)}, v, n) USING KEY ({using}) AS ({body}) SELECT * FROM t"


def agreement(bench: Bench) -> Iterator[Case]:
    count, faults = int(600 * bench.scale), []
    with bench.shell(bench.fresh_folder("store")) as ours, duckdb(bench) as peer:
        for number in range(count):
            rng = random.Random(f"{bench.seed} {number}")
            setup, query = table(rng), loop(rng)
            for shell in (ours, peer):
                shell.rows(setup)
            actual, expected = Counter(ours.rows(query)), Counter(peer.rows(query))
            if actual != expected:
                faults.append(f"{setup}; {query}; gives {actual}, and in DuckDB {expected}")
    yield Case(f"{count} loops", [Side(OURS, answer=f"{len(faults)} differ from DuckDB")], faults)
