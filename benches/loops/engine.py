"""The `cairnflow` command as a database that stays open between statements."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

Row = tuple[Any, ...]
END = {"end_of_rows": True}


class EngineError(Exception):
    """A statement failed, which ends the process."""


class Cairnflow:
    """One process, fed through a pipe."""

    def __init__(self, binary: Path, store: Path, *options: str) -> None:
        command = [str(binary), "--store", str(store), "--format", "json", "--quiet", *options]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True)

    def run(self, sql: str) -> list[Row]:
        """The rows of one statement."""
        assert self.process.stdin and self.process.stdout and self.process.stderr
        self.process.stdin.write(f"{sql};\nSELECT true AS end_of_rows;\n")
        self.process.stdin.flush()
        rows: list[Row] = []
        for line in self.process.stdout:
            if (row := json.loads(line)) == END:
                return rows
            rows.append(tuple(row.values()))
        raise EngineError(self.process.stderr.read().strip())

    def close(self) -> int:
        """Ends the process, and returns its peak resident memory in MiB."""
        assert self.process.stdin
        self.process.stdin.close()
        return os.wait4(self.process.pid, 0)[2].ru_maxrss // 1024
