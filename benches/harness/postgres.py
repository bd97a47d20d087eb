"""Streaming Postgres tables into Arrow, from a throwaway server."""

from collections.abc import Iterator
from functools import partial

from .bench import BENCHES, ROOT, Bench, Unavailable, require
from .process import Failed, run
from .results import Case, Side, race

ROWS = {"narrow": 20_000_000, "mixed": 5_000_000, "wide": 195_000}
PEERS = {"DuckDB 1.5": "duckdb", "ADBC": "adbc"}


def rows_in(bench: Bench, table: str) -> int:
    return int(ROWS[table] * bench.scale)


def server(bench: Bench) -> str:
    """The URL of a server that has the tables, which is started on first use."""
    if not bench.postgres_url:
        require("psql")
        script, folder = ROOT / "scripts" / "servers" / "postgres.sh", bench.fresh_folder("postgres")
        try:
            settings = dict(line.split("=", 1) for line in run([script, "start", folder]).output.splitlines())
        except Failed as failure:
            raise Unavailable(failure) from failure
        bench.callback(run, [script, "stop", folder])
        url = settings["CAIRNFLOW_TEST_POSTGRES_URL"] + "?sslmode=disable"
        sizes = [f"--set={table}_rows={rows_in(bench, table)}" for table in ROWS]
        run(["psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", *sizes, "--file", BENCHES / "tables.sql", url])
        bench.postgres_url = url
    return bench.postgres_url


def reading(bench: Bench) -> Iterator[Case]:
    for table in ROWS:
        yield compare(bench, server(bench), table)


def compare(bench: Bench, url: str, table: str) -> Case:
    counts = {rows_in(bench, table)}

    def read(command: list[object], limit: float | None) -> tuple[float, int]:
        finished = run(command, limit)
        counts.add(finished.json()["rows"])
        return finished.json()["seconds"], finished.peak_mb

    def worker(reader: str) -> list[object]:
        return bench.worker("peers", "postgres_peer", reader, url, table)

    ours = partial(read, [bench.programs["postgres_read"], url, f"SELECT * FROM {table}"])
    case = race(table, ours, {name: partial(read, worker(reader)) for name, reader in PEERS.items()}, bench.turns)
    case.sides.append(Side("COPY, thrown away", [read(worker("copy"), None)[0] for _ in range(bench.turns)]))
    case.faults += [f"the readers counted {sorted(counts)} rows"] if len(counts) > 1 else []
    return case
