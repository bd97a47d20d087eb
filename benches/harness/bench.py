"""The programs and the data that the suites run on."""

import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from .process import Failed, Finished, Shell, run

BENCHES = Path(__file__).resolve().parents[1]
ROOT = BENCHES.parent
# The share of each shape's users, items and ratings that the quick mode has.
QUICK_SCALE = 0.1


class Unavailable(Exception):
    """This machine lacks a program that a suite needs."""


def require(*programs: str) -> None:
    for program in programs:
        if not shutil.which(program):
            raise Unavailable(f"{program} is not installed")


class Bench(ExitStack):
    """Leaving it stops the servers and removes the scratch files."""

    def __init__(self, mode: str, seed: int, cache: Path, own_ratings: Path | None, own_columns: list[str]) -> None:
        super().__init__()
        self.mode, self.seed, self.cache = mode, seed, cache.resolve()
        self.own_ratings, self.own_columns = own_ratings, own_columns
        self.is_full = mode == "full"
        self.turns, self.scale = (3, 1.0) if self.is_full else (1, QUICK_SCALE)
        self.cache.mkdir(parents=True, exist_ok=True)
        # Beside the data, since the temporary folder may be in memory.
        self.scratch = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="scratch-", dir=self.cache)))
        self.postgres_url = ""
        self.programs = build()

    def settings(self) -> dict[str, str]:
        ratings = " ".join([self.own_ratings.name, *self.own_columns]) if self.own_ratings else "generated"
        machine = f"{os.cpu_count()} cores of {processor()}"
        return {"mode": self.mode, "seed": str(self.seed), "ratings": ratings, "machine": machine}

    def fresh_folder(self, name: str) -> Path:
        shutil.rmtree(self.scratch / name, ignore_errors=True)
        (self.scratch / name).mkdir()
        return self.scratch / name

    def command(self, store: Path, *options: object) -> list[object]:
        return [self.programs["cairnflow"], "--quiet", "--format", "json", "--store", store, *options]

    def sql(self, store: Path, script: str, *options: object, variables: Mapping[str, str] | None = None) -> Finished:
        """Runs the script in a process of its own."""
        return run(self.command(store, *options, "-c", script), variables=variables)

    def shell(self, store: Path) -> Shell:
        return Shell(self.command(store))

    def worker(self, requirements: str, script: str, *arguments: object) -> list[object]:
        """The command that runs a worker with the pinned packages."""
        pins = BENCHES / "requirements" / f"{requirements}.txt"
        folder = self.cache / f"{requirements}-{hashlib.sha256(pins.read_bytes()).hexdigest()[:8]}"
        if not (folder / "installed").exists():
            print(f"Installing {pins.relative_to(ROOT)}", file=sys.stderr)
            run([sys.executable, "-m", "venv", "--clear", folder])
            run([folder / "bin" / "python", "-m", "pip", "install", "--quiet", "--requirement", pins])
            (folder / "installed").touch()
        return [folder / "bin" / "python", BENCHES / "workers" / f"{script}.py", *arguments]

    def data(self, name: str, make: Callable[[Path], object]) -> Path:
        """A folder of generated files, which is kept for later runs once it is whole."""
        folder = self.cache / "data" / f"{name}-{self.mode}-{self.seed}"
        if not folder.exists():
            make(self.fresh_folder("making"))
            folder.parent.mkdir(exist_ok=True)
            (self.scratch / "making").rename(folder)
        return folder

    def ratings(self, shape: str) -> Path:
        """A folder with train.parquet and test.parquet. A user's own file stands in for every shape."""
        if self.own_ratings:
            return self.split_own_ratings
        options = ["--seed", self.seed, "--scale", self.scale]
        return self.data(shape, lambda folder: run(self.worker("peers", "make_ratings", shape, folder, *options)))

    def shapes(self, *shapes: str) -> dict[str, Path]:
        if self.own_ratings:
            return {self.own_ratings.name: self.split_own_ratings}
        return {shape: self.ratings(shape) for shape in shapes}

    @cached_property
    def split_own_ratings(self) -> Path:
        folder = self.fresh_folder("own")
        run(self.worker("peers", "split_ratings", folder, self.seed, self.own_ratings, *self.own_columns))
        return folder

    def has_ratings(self, data: Path) -> bool:
        """Whether the pairs have a rating each."""
        return not (data / "unrated").exists()


def build() -> dict[str, Path]:
    """Builds the release programs with the workspace's one set of features, and returns them by name."""
    if not shutil.which("cargo"):
        raise Failed("cargo is not installed")
    targets = ["--bins", "--example", "postgres_read", "--bench", "api"]
    command = ["cargo", "build", "--locked", "--release", "--workspace", "--all-features", *targets]
    built = subprocess.run(
        [*command, "--message-format=json-render-diagnostics"], cwd=ROOT, stdout=subprocess.PIPE, check=False
    )
    if built.returncode != 0:
        raise Failed("the build failed")
    messages = map(json.loads, built.stdout.splitlines())
    return {it["target"]["name"]: Path(it["executable"]) for it in messages if it.get("executable")}


def processor() -> str:
    facts = Path("/proc/cpuinfo")
    lines = facts.read_text().splitlines() if facts.exists() else []
    return next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())
