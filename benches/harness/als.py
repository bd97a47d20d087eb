"""Training and top-k, beside the other ALS libraries."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from .bench import Bench
from .process import quoted, run
from .results import Case, race

ITERATIONS = 10
# The problems that workers/als_peer.py gives the peers.
OPTIONS = {
    "implicit": "feedback_type = 'implicit', wals_alpha = 10, l2_reg = 10",
    "explicit": "fit_intercept = false, reg_param = 0.05",
}
COLUMNS = {"implicit": "user, item", "explicit": "user, item, rating"}
# Those that are usually fastest come first, so that the others are stopped soonest.
# cmfrec is far behind all of these on implicit feedback.
PEERS = {
    ("implicit", "auto"): ["rusket", "irspack", "implicit"],
    ("implicit", "exact"): ["irspack", "rusket", "implicit"],
    ("explicit", "auto"): ["cmfrec"],
}
# A model is as good as the fastest peer's if its held-out measure is within this share, or if its loss is no higher.
TOLERANCE = {"recall@20": 0.02, "RMSE": 0.005}


@dataclass
class Fit:
    data: Path
    feedback: str = "implicit"
    rank: int = 64
    solver: str = "auto"

    def statement(self) -> str:
        options = f"num_factors = {self.rank}, max_iterations = {ITERATIONS}, solver = '{self.solver}'"
        rows = f"SELECT {COLUMNS[self.feedback]} FROM {quoted(self.data / 'train.parquet')}"
        return create_model(f"{options}, {OPTIONS[self.feedback]}", rows)


def create_model(options: str, rows: str) -> str:
    return f"CREATE OR REPLACE MODEL m OPTIONS (model_type = 'matrix_factorization', {options}) AS {rows}"


def training(bench: Bench) -> Iterator[Case]:
    shapes = bench.shapes("dense", "sparse")
    for name, data in shapes.items():
        yield compare(bench, f"{name}, implicit, rank 64", Fit(data))
    name, data = next(iter(shapes.items()))
    if bench.has_ratings(data):
        yield compare(bench, f"{name}, explicit, rank 64", Fit(data, "explicit"))
    for rank in (10, 50, 200):
        yield compare(bench, f"{name}, implicit, rank {rank}", Fit(data, rank=rank))
    yield compare(bench, f"{name}, implicit, rank 64, exact", Fit(data, solver="exact"))


def compare(bench: Bench, name: str, fit: Fit) -> Case:
    factors = bench.fresh_folder("factors")

    def ours(_: float | None) -> tuple[float, int]:
        finished = bench.sql(bench.fresh_folder("store"), fit.statement())
        return finished.seconds, finished.peak_mb

    def theirs(peer: str, limit: float | None) -> tuple[float, int]:
        problem = [fit.feedback, fit.solver, fit.rank, ITERATIONS, fit.data, factors / peer]
        figures = run(bench.worker("peers", "als_peer", peer, *problem), limit).json()
        return figures["seconds"], figures["peak_mb"]

    case = race(name, ours, {peer: partial(theirs, peer) for peer in PEERS[fit.feedback, fit.solver]}, bench.turns)
    export_factors(bench, bench.scratch / "store", factors / case.sides[0].name)
    finished = [side for side in case.sides if side.seconds]
    judged = run(bench.worker("peers", "judge", fit.feedback, fit.data, *(factors / it.name for it in finished))).json()
    measure, quality = judged["measure"], {side.name: it for side, it in zip(finished, judged["values"], strict=True)}
    for side in finished:
        value, _, loss = quality[side.name]
        side.answer = f"{measure} {value:.4f}, loss {loss:.4f}"
    if peer := case.fastest_peer():
        (our_value, _, our_loss), (value, noise, loss) = quality[case.sides[0].name], quality[peer.name]
        lead = value - our_value if measure == "RMSE" else our_value - value
        if not (lead >= -max(TOLERANCE[measure] * value, noise) or our_loss <= loss):
            case.faults.append(f"{case.sides[0].answer} is worse than {peer.name}'s {peer.answer}")
    return case


def export_factors(bench: Bench, store: Path, folder: Path) -> None:
    for side in ("user", "item"):
        target = f"{quoted(folder / f'{side}s.parquet')} OPTIONS (compression 'uncompressed', dictionary_enabled false)"
        bench.sql(store, f"COPY (SELECT * FROM ML.{side}_FACTORS(MODEL m)) TO {target}")


def top_k(bench: Bench) -> Iterator[Case]:
    name, data = next(iter(bench.shapes("dense").items()))
    store, factors = bench.fresh_folder("store"), bench.fresh_folder("factors")
    bench.sql(store, Fit(data).statement())
    export_factors(bench, store, factors)

    def ours(_: float | None) -> tuple[float, int]:
        finished = bench.sql(store, f"COPY (SELECT * FROM ML.RECOMMEND(MODEL m)) TO {quoted(factors / 'top.parquet')}")
        return finished.seconds, finished.peak_mb

    def theirs(limit: float | None) -> tuple[float, int]:
        finished = run(bench.worker("peers", "top_k", "time", data, factors), limit)
        return finished.json(), finished.peak_mb

    case = race(f"{name}, everyone's top 10", ours, {"implicit": theirs}, bench.turns)
    wrong = run(bench.worker("peers", "top_k", "check", data, factors)).json()
    case.sides[0].answer = f"{wrong} rankings differ from brute force"
    case.faults += [case.sides[0].answer] if wrong else []
    yield case
