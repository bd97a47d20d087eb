"""Time and memory at ten times the usual size, and past the memory limit."""

from collections.abc import Iterator
from pathlib import Path

from . import loops
from .als import Fit, create_model
from .bench import Bench
from .process import quoted
from .results import Case, Side

TIMES = 10
FINGERPRINT = "SELECT sum(features[1]::DECIMAL(20, 9)) FROM ML.ITEM_FACTORS(MODEL m)"


def growth(bench: Bench) -> Iterator[Case]:
    name, data = next(iter(bench.shapes("dense").items()))
    large = bench.fresh_folder("large")
    copies = f"SELECT (user * {TIMES} + n)::INT AS user, item, rating FROM range({TIMES}) t(n), {quoted(data / 'train.parquet')}"
    bench.sql(large, f"COPY ({copies}) TO {quoted(large / 'train.parquet')}")
    yield grown(bench, f"{name}, implicit, rank 64", Fit(data).statement(), Fit(large).statement())

    statement = create_model("max_iterations = 10", f"SELECT * FROM {quoted(large / 'train.parquet')}")
    case, models = Case(f"{name} times {TIMES}, default options", []), set()
    for limit in (None, "600M" if bench.is_full else "100M"):
        store = bench.fresh_folder("store")
        case.sides.append(measure(bench, store, statement, f"within {limit}" if limit else "in memory", limit))
        models.add(bench.sql(store, FINGERPRINT).output)
    case.faults += ["the memory limit changed the model"] if len(models) > 1 else []
    yield case

    def on_graph(times: int) -> str:
        edges = quoted(loops.graphs(bench, times) / "edges.parquet")
        return f"CREATE EXTERNAL TABLE edges STORED AS PARQUET LOCATION {edges}; {loops.QUERIES['components']}"

    case = grown(bench, "components", on_graph(1), on_graph(TIMES))
    case.sides.append(measure(bench, bench.fresh_folder("store"), on_graph(TIMES), f"times {TIMES}, within 1G", "1G"))
    yield case


def measure(bench: Bench, store: Path, script: str, name: str, memory_limit: str | None = None) -> Side:
    finished = bench.sql(store, script, *(["--memory-limit", memory_limit] if memory_limit else []))
    return Side(name).add(finished.seconds, finished.peak_mb)


def grown(bench: Bench, name: str, usual: str, large: str) -> Case:
    before = measure(bench, bench.fresh_folder("store"), usual, "usual size")
    after = measure(bench, bench.fresh_folder("store"), large, f"times {TIMES}")
    seconds, memory = after.seconds[0] / before.seconds[0], after.peak_mb[0] / before.peak_mb[0]
    after.answer = f"{seconds:.1f} times the time, {memory:.1f} times the memory"
    return Case(name, [before, after])
