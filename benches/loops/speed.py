"""Time the queries of workload.py in Cairnflow and DuckDB, turn about, and check that the answers agree.

Both engines load the tables into memory before the clock starts, and use every core. Cairnflow
checkpoints as it does by default, to a local folder. Each figure is the median of the repeats.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import duckdb
from engine import Cairnflow, Row
from workload import QUERIES, write_graphs


def timed(run: Callable[[str], list[Row]], sql: str) -> tuple[float, list[Row]]:
    started = time.perf_counter()
    rows = run(sql)
    return time.perf_counter() - started, rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="a release build of cairnflow")
    parser.add_argument("data", type=Path, help="a folder for the generated graphs")
    parser.add_argument("--queries", nargs="+", choices=QUERIES, default=list(QUERIES))
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    write_graphs(args.data, seed=1, scale=1)

    with tempfile.TemporaryDirectory() as store:
        ours, peer = Cairnflow(args.binary, Path(store)), duckdb.connect()
        peer.execute("SET enable_progress_bar = false")
        engines: dict[str, Callable[[str], list[Row]]] = {
            "cairnflow": ours.run,
            "duckdb": lambda sql: peer.execute(sql).fetchall(),
        }
        for run in engines.values():
            for table in ("edges", "roads"):
                run(f"CREATE TABLE {table} AS SELECT * FROM '{args.data / table}.parquet'")

        for query in args.queries:
            runs = [{name: timed(run, QUERIES[query]) for name, run in engines.items()} for _ in range(args.repeats)]
            answers = {tuple(rows) for repeat in runs for _, rows in repeat.values()}
            if len(answers) != 1:
                raise SystemExit(f"{query}: the answers differ: {answers}")
            seconds = {name: statistics.median(repeat[name][0] for repeat in runs) for name in engines}
            figures = seconds | {"ratio": seconds["duckdb"] / seconds["cairnflow"]}
            rounded = {name: round(figure, 2) for name, figure in figures.items()}
            print(json.dumps({"query": query, **rounded, "answer": answers.pop()[0]}), flush=True)
        ours.close()


if __name__ == "__main__":
    main()
