"""Time and memory at ten times the usual size, and past the memory limit."""

from collections.abc import Iterator
from pathlib import Path
from statistics import median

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

    for query in ("pagerank", "components"):
        usual, grown_graph = on_graph(bench, query, 1), on_graph(bench, query, TIMES)
        case = grown(bench, query, usual, grown_graph)
        case.sides.append(measure(bench, bench.fresh_folder("store"), grown_graph, f"times {TIMES}, within 1G", "1G"))
        yield case


def on_graph(bench: Bench, query: str, times: int) -> str:
    edges = quoted(loops.graphs(bench, times) / "edges.parquet")
    return f"CREATE EXTERNAL TABLE edges STORED AS PARQUET LOCATION {edges}; {loops.QUERIES[query]}"


def measure(bench: Bench, store: Path, script: str, name: str, memory_limit: str | None = None) -> Side:
    finished = bench.sql(store, script, *(["--memory-limit", memory_limit] if memory_limit else []))
    return Side(name).add(finished.seconds, finished.peak_mb)


def grown(bench: Bench, name: str, usual: str, large: str) -> Case:
    before, after = Side("usual size"), Side(f"times {TIMES}")
    for _ in range(bench.turns):
        for side, script in ((before, usual), (after, large)):
            finished = bench.sql(bench.fresh_folder("store"), script)
            side.add(finished.seconds, finished.peak_mb)
    seconds, memory = median(after.seconds) / median(before.seconds), median(after.peak_mb) / median(before.peak_mb)
    after.answer = f"{seconds:.1f} times the time, {memory:.1f} times the memory"
    return Case(name, [before, after])
