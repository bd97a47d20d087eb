"""Train one peer library, store its factors, and print the seconds and peak memory of loading and fitting.

Usage: als_peer.py PEER {implicit,explicit} {auto,exact} RANK ITERATIONS DATA_DIR FACTORS_DIR

Implicit: every row counts as 1, with confidence 1 + ALPHA and a flat ridge.
Explicit, in cmfrec alone: no intercepts, and a ridge for each of a row's ratings.
`auto` is each library's conjugate gradients, and `exact` its Cholesky solver.
"""

import importlib
import json
import os
import resource
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import scipy.sparse as sp
from formats import Factors, read_matrix, write_factors
from threadpoolctl import threadpool_limits

ALPHA, FLAT_RIDGE, COUNT_RIDGE = 10.0, 10.0, 0.05
THREADS = os.cpu_count()


class Problem(NamedTuple):
    ratings: sp.csr_matrix
    is_exact: bool
    rank: int
    iterations: int


def implicit(library: Any, problem: Problem) -> Factors:
    threadpool_limits(1, "blas")
    model = library.cpu.als.AlternatingLeastSquares(
        problem.rank, FLAT_RIDGE, 1 + ALPHA, use_cg=not problem.is_exact, iterations=problem.iterations, random_state=1
    )
    model.fit(problem.ratings, show_progress=False)
    return model.user_factors, model.item_factors


def irspack(library: Any, problem: Problem) -> Factors:
    problem.ratings.data *= ALPHA
    model = library.IALSRecommender(
        problem.ratings, problem.rank, alpha0=1, reg=FLAT_RIDGE, nu=0, loss_type="ORIGINAL",
        solver_type="CHOLESKY" if problem.is_exact else "CG", n_threads=THREADS, train_epochs=problem.iterations,
    ).learn()  # fmt: skip
    return model.get_user_embedding(), model.get_item_embedding()


def rusket(library: Any, problem: Problem) -> Factors:
    model = library.ALS(
        problem.rank, FLAT_RIDGE, ALPHA, problem.iterations, cg_iters=3, use_cholesky=problem.is_exact, use_cuda=False
    )
    model.fit(problem.ratings)
    return model.user_factors, model.item_factors


def cmfrec(library: Any, problem: Problem) -> Factors:
    model = library.CMF(
        k=problem.rank, lambda_=COUNT_RIDGE, scale_lam=True, user_bias=False, item_bias=False, center=False,
        niter=problem.iterations, use_cg=not problem.is_exact, finalize_chol=False, use_float=True, nthreads=THREADS,
        verbose=False, precompute_for_predictions=False,
    )  # fmt: skip
    model.fit(problem.ratings.tocoo(copy=False))
    return model.A_, model.B_


def main(peer: str, feedback: str, solver: str, rank: str, iterations: str, data: str, folder: str) -> None:
    fit = {fit.__name__: fit for fit in (implicit, irspack, rusket, cmfrec)}[peer]
    library = importlib.import_module(peer)
    started = time.perf_counter()
    ratings = read_matrix(Path(data) / "train.parquet", feedback)
    factors = fit(library, Problem(ratings, solver == "exact", int(rank), int(iterations)))
    seconds, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if not Path(folder).exists():
        write_factors(factors, Path(folder))
    # The new line ends a peer's progress bar.
    print("\n" + json.dumps({"seconds": seconds, "peak_mb": peak >> (20 if sys.platform == "darwin" else 10)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
