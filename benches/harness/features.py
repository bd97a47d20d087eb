"""Each feature through the command, SQL in an open session and the Rust API, and what checkpoints cost."""

import platform
import statistics
from collections.abc import Iterator, Mapping
from pathlib import Path

from .als import ITERATIONS, create_model
from .bench import Bench
from .process import quoted, run
from .results import Case, Side, duration

IMPLICIT = f"feedback_type = 'implicit', num_factors = 64, max_iterations = {ITERATIONS}"
NEVER = 10**9
LONG_RUN = 100
# By the names that benches/api.rs gives them. The sums make each score be computed.
CALLS = {
    "load": "SELECT id FROM ML.ITEM_FACTORS(MODEL m) LIMIT 1",
    "one_user": "SELECT * FROM ML.RECOMMEND(MODEL m) WHERE user = 7",
    "recommend": "SELECT sum(score) FROM ML.RECOMMEND(MODEL m)",
    "predict": "SELECT sum(predicted_rating) FROM ML.PREDICT(MODEL m, {pairs})",
    "evaluate": "SELECT * FROM ML.EVALUATE(MODEL m, {pairs})",
    "fold_in": "SELECT sum(score) FROM ML.FOLD_IN(MODEL m, {pairs})",
    "similar_items": "SELECT sum(score) FROM ML.SIMILAR_ITEMS(MODEL m)",
}


def features(bench: Bench) -> Iterator[Case]:
    yield Case("start-up", [by_command(bench, bench.fresh_folder("store"), "SELECT 1")])
    for name, data in bench.shapes("small", "dense").items():
        for case in (*fits(bench, data), *calls(bench, data)):
            yield Case(f"{name}, {case.name}", case.sides)


def by_command(bench: Bench, store: Path, script: str, variables: Mapping[str, str] | None = None) -> Side:
    side = Side("command")
    for _ in range(bench.turns):
        finished = bench.sql(store, script, variables=variables)
        side.add(finished.seconds, finished.peak_mb)
    return side


def in_session(bench: Bench, store: Path, statement: str) -> Side:
    with bench.shell(store) as shell:
        shell.rows(CALLS["one_user"])
        return Side("SQL", [shell.timed(statement)[0] for _ in range(bench.turns)])


def fits(bench: Bench, data: Path) -> Iterator[Case]:
    """Leaves the model of the plain fit in the store."""
    store, files, train = bench.fresh_folder("store"), bench.fresh_folder("files"), data / "train.parquet"
    pairs, text, names = f"SELECT user, item FROM {quoted(train)}", files / "pairs.csv", files / "names.parquet"
    named = f"SELECT md5('user ' || user) AS user, 'item-' || item AS item FROM {quoted(train)}"
    bench.sql(store, f"COPY ({pairs}) TO {quoted(text)}; COPY ({named}) TO {quoted(names)}")
    statements = {
        "CSV": create_model(IMPLICIT, f"SELECT * FROM {quoted(text)}"),
        "string ids": create_model(IMPLICIT, f"SELECT * FROM {quoted(names)}"),
        "exact": create_model(f"{IMPLICIT}, solver = 'exact'", pairs),
        "nonnegative": create_model(f"{IMPLICIT}, nonnegative = true", pairs),
    }
    for name, statement in statements.items():
        yield Case(f"fit, {name}", [by_command(bench, store, statement)])
    plain = create_model(IMPLICIT, pairs)
    if platform.machine() == "x86_64":
        yield Case("fit, AVX2", [by_command(bench, store, plain, {"CAIRNFLOW_ISA": "avx2"})])

    sides = [by_command(bench, store, plain), in_session(bench, store, plain), Side("Rust")]
    for _ in range(bench.turns):
        finished = run([bench.programs["api"], "fit", store, train, ITERATIONS, 0, 0])
        sides[-1].add(finished.json()["seconds"], finished.peak_mb)
    yield Case("fit", sides)


def calls(bench: Bench, data: Path) -> Iterator[Case]:
    store, test = bench.scratch / "store", data / "test.parquet"
    in_rust = [run([bench.programs["api"], "calls", store, test]).json() for _ in range(bench.turns)]
    for name, call in CALLS.items():
        statement = call.replace("{pairs}", f"(SELECT user, item FROM {quoted(test)})")
        sides = [by_command(bench, store, statement), Side("Rust", [figures[name] for figures in in_rust])]
        if name != "load":
            sides.insert(1, in_session(bench, store, statement))
        if name == "one_user":
            sides[-1].answer = f"99% within {duration(statistics.median(it['one_user_p99'] for it in in_rust))}"
        yield Case(name.replace("_", " "), sides)


def checkpoints(bench: Bench) -> Iterator[Case]:
    name, data = next(iter(bench.shapes("dense").items()))
    ways = {"none": (NEVER, 0), "default": (0, 0), "default, with 50 ms added to each store call": (0, 50)}
    case = Case(f"{name}, {LONG_RUN} iterations", [Side(way) for way in ways])
    for _ in range(bench.turns):
        for side in case.sides:
            fit = ["fit", bench.fresh_folder("store"), data / "train.parquet", LONG_RUN, *ways[side.name]]
            finished = run([bench.programs["api"], *fit])
            side.add(finished.json()["seconds"], finished.peak_mb).answer = f"{finished.json()['checkpoints']} written"
    yield case
