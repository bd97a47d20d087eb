"""Stream one Postgres table into Arrow, and print the rows and the seconds from the query to its last batch.

Usage: postgres_peer.py {duckdb,adbc,copy} URL TABLE

`copy` is psql's binary COPY of one page range for each core, thrown away undecoded: the server's own work.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable

# Reads the whole table, and returns its rows.
Read = Callable[[], int]


def duckdb(url: str, table: str) -> Read:
    import duckdb
    from duckdb_extensions import import_extension

    import_extension("postgres_scanner")
    database, literal = duckdb.connect(), url.replace("'", "''")
    database.execute("LOAD postgres_scanner; SET preserve_insertion_order = false; SET enable_progress_bar = false")
    database.execute(f"ATTACH '{literal}' AS pg (TYPE postgres)")
    return lambda: sum(len(batch) for batch in database.execute(f"FROM pg.{table}").to_arrow_reader(8192))


def adbc(url: str, table: str) -> Read:
    import adbc_driver_postgresql.dbapi

    cursor = adbc_driver_postgresql.dbapi.connect(url, autocommit=True).cursor()

    def read() -> int:
        cursor.execute(f"SELECT * FROM {table}")
        return sum(len(batch) for batch in cursor.fetch_record_batch())

    return read


def copy(url: str, table: str) -> Read:
    psql, cores = ["psql", "-XAt", url, "-c"], os.cpu_count() or 1
    step = int(subprocess.check_output([*psql, f"SELECT pg_relation_size('{table}') / 8192"])) // cores + 1

    def start(part: int) -> subprocess.Popen[bytes]:
        pages = f"ctid >= '({part * step},0)' AND ctid < '({(part + 1) * step},0)'"
        statement = f"\\copy (SELECT * FROM {table} WHERE {pages}) TO '{os.devnull}' (FORMAT binary)"
        return subprocess.Popen([*psql, statement], stdout=subprocess.PIPE)

    return lambda: sum(int(it.communicate()[0].removeprefix(b"COPY")) for it in list(map(start, range(cores))))


def main(reader: str, url: str, table: str) -> None:
    read = {prepare.__name__: prepare for prepare in (duckdb, adbc, copy)}[reader](url, table)
    started = time.perf_counter()
    rows = read()
    print(json.dumps({"rows": rows, "seconds": time.perf_counter() - started}))


if __name__ == "__main__":
    main(*sys.argv[1:])
