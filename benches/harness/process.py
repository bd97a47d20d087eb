"""Running programs, and measuring them."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

Row = tuple[Any, ...]
END_OF_ROWS = "SELECT true AS end_of_rows"
# The first works around faults of old OpenBLAS builds, and slows a current one. The others would redirect Cairnflow.
UNSET = ("OPENBLAS_", "OPENLINEAGE_", "CAIRNFLOW_STORE", "CAIRNFLOW_LOG")
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith(UNSET)}


class Failed(Exception):
    """A program ended in an error."""


class Stopped(Failed):
    """A program was stopped at its time limit."""


@dataclass
class Finished:
    seconds: float
    peak_mb: int
    output: str

    def json(self) -> Any:
        return json.loads(self.output.splitlines()[-1])


def wait(process: subprocess.Popen[str]) -> int:
    """Waits for the process to end, and returns its peak resident memory in MiB."""
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    return usage.ru_maxrss >> (20 if sys.platform == "darwin" else 10)


def run(command: Sequence[object], limit: float | None = None, variables: Mapping[str, str] | None = None) -> Finished:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+", errors="replace") as errors:
        arguments, environment = [str(part) for part in command], ENVIRONMENT | dict(variables or {})
        started = time.perf_counter()
        process = subprocess.Popen(
            arguments, stdin=subprocess.DEVNULL, stdout=output, stderr=errors, env=environment, text=True
        )
        timer = threading.Timer(limit or threading.TIMEOUT_MAX, process.kill)
        timer.start()
        try:
            peak_mb = wait(process)
        finally:
            timer.cancel()
            process.kill()
        seconds = time.perf_counter() - started
        output.seek(0)
        errors.seek(0)
        if process.returncode == 0:
            return Finished(seconds, peak_mb, output.read())
        if limit and seconds >= limit:
            raise Stopped(f"stopped after {limit:.0f} s")
        raise Failed(f"{os.path.basename(arguments[0])} failed: {errors.read().strip()[-2000:]}")


class Shell:
    """A database that stays open, reads statements from a pipe, and prints each row as a line of JSON."""

    def __init__(self, command: Sequence[object]) -> None:
        arguments, pipe = [str(part) for part in command], subprocess.PIPE
        self.process = subprocess.Popen(arguments, stdin=pipe, stdout=pipe, stderr=pipe, env=ENVIRONMENT, text=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.communicate()

    def rows(self, statement: str) -> list[Row]:
        """A statement that fails ends the process."""
        assert self.process.stdin and self.process.stdout and self.process.stderr
        self.process.stdin.write(f"{statement};\n{END_OF_ROWS};\n")
        self.process.stdin.flush()
        rows: list[Row] = []
        for line in self.process.stdout:
            if "end_of_rows" in (row := json.loads(line)):
                return rows
            rows.append(tuple(row.values()))
        raise Failed(f"{statement}: {self.process.stderr.read().strip()}")

    def timed(self, statement: str) -> tuple[float, list[Row]]:
        started = time.perf_counter()
        rows = self.rows(statement)
        return time.perf_counter() - started, rows


def quoted(text: object) -> str:
    """An SQL string literal."""
    return "'" + str(text).replace("'", "''") + "'"
