"""DuckDB, reading statements from a pipe and printing rows as `cairnflow --format json` does."""

import json
import sys

import duckdb


def main() -> None:
    database, statement = duckdb.connect(), ""
    database.execute("SET enable_progress_bar = false")
    for line in sys.stdin:
        statement += line
        if line.endswith(";\n"):
            result, statement = database.execute(statement), ""
            names = [column[0] for column in result.description]
            for row in result.fetchall():
                print(json.dumps(dict(zip(names, row, strict=True))))
            sys.stdout.flush()


if __name__ == "__main__":
    main()
