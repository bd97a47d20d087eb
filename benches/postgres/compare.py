"""Streams Postgres tables into Arrow with Cairnflow and with DuckDB, turn about.

    psql URL -f benches/postgres/tables.sql
    cargo build --release --workspace --example postgres_read
    pip install -r benches/postgres/requirements.txt
    python benches/postgres/compare.py URL narrow mixed wide

Each read is a process of its own, timed from the query to its last batch. The report gives the
median time and the largest resident set, which for DuckDB includes Python.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

READER = Path(__file__).parents[2] / "target/release/examples/postgres_read"


@dataclass
class Read:
    rows: int
    seconds: float
    peak_mb: int


def read_with_duckdb(url: str, sql: str) -> None:
    """Does what the Rust reader does, and prints the same."""
    import duckdb
    from duckdb_extensions import import_extension

    import_extension("postgres_scanner")
    db = duckdb.connect()
    quoted = url.replace("'", "''")
    db.execute("LOAD postgres_scanner; SET preserve_insertion_order = false")
    db.execute(f"ATTACH '{quoted}' AS pg (TYPE postgres); USE pg.public")
    started = time.perf_counter()
    rows = sum(len(batch) for batch in db.execute(sql).to_arrow_reader(8192))
    print(json.dumps({"rows": rows, "seconds": time.perf_counter() - started}))


def measure(command: list[str]) -> Read:
    process = subprocess.Popen(command, stdout=subprocess.PIPE)
    assert process.stdout is not None
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"{command[0]} failed")
    return Read(**json.loads(output), peak_mb=usage.ru_maxrss // 1024)


def compare(url: str, table: str, runs: int) -> None:
    sql = 'SELECT * FROM "{}"'.format(table.replace('"', '""'))
    commands = {
        "Cairnflow": [str(READER), url, sql],
        "DuckDB": [sys.executable, __file__, "--duckdb-only", url, sql],
    }
    reads: dict[str, list[Read]] = {name: [] for name in commands}
    for _ in range(runs):
        for name, command in commands.items():
            reads[name].append(measure(command))
    if len({read.rows for side in reads.values() for read in side}) != 1:
        sys.exit(f"the readers disagree on the rows of {table}: {reads}")
    medians = {name: statistics.median(read.seconds for read in side) for name, side in reads.items()}
    for name, side in reads.items():
        times = " ".join(f"{read.seconds:.2f}" for read in side)
        print(f"{table}: {name} {medians[name]:.2f} s ({times}), {max(read.peak_mb for read in side)} MB")
    print(f"{table}: {medians['DuckDB'] / medians['Cairnflow']:.2f} times DuckDB's speed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("tables", nargs="+")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--duckdb-only", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.duckdb_only:
        read_with_duckdb(args.url, args.tables[0])
        return
    for table in args.tables:
        compare(args.url, table, args.runs)


if __name__ == "__main__":
    main()
