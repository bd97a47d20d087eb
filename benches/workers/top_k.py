"""Everyone's top 10 unseen items.

Usage: top_k.py {time,check} DATA_DIR FACTORS_DIR

`time` prints the seconds that `implicit` takes, with everything already in memory. `check` prints how
many users' rankings in FACTORS_DIR/top.parquet differ from those of scoring every item.
"""

import sys
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import scipy.sparse as sp
from formats import Factors, read_factors, read_matrix
from implicit.cpu.als import AlternatingLeastSquares
from threadpoolctl import threadpool_limits

TOP = 10
# Two orders of summing 32-bit floats may put scores this close either way round.
ROUNDING = 2e-6


def recommend(factors: Factors, seen: sp.csr_matrix, users: np.ndarray, count: int) -> np.ndarray:
    with threadpool_limits(1, "blas"):
        model = AlternatingLeastSquares(factors[0].shape[1])
        model.user_factors, model.item_factors = factors
        chunks = np.array_split(users, len(users) // 5000 + 1)
        return np.vstack([model.recommend(ids, seen[ids], N=min(count, seen.shape[1]))[0] for ids in chunks])


def wrong_rankings(factors: Factors, seen: sp.csr_matrix, file: Path) -> int:
    (users, items), table = factors, pq.read_table(file)
    # One more item than there are, with the lowest score, stands for an empty place.
    ranked = np.full((len(users), TOP), len(items))
    ranked[table["user"].to_numpy(), table["rank"].to_numpy() - 1] = table["item"].to_numpy()
    items, unknown = np.vstack([items, items[:1]]), np.append(seen.getnnz(0) == 0, True)
    known, wrong = np.flatnonzero(seen.getnnz(1) > 0), 0
    for ids in np.array_split(known, len(known) * len(items) // 5_000_000 + 1):
        scores, rows = users[ids] @ items.T, np.arange(len(ids))
        scores[seen[ids].nonzero()], scores[:, unknown] = -np.inf, -np.inf
        given = np.empty((len(ids), TOP + 1), np.float32)
        for place in range(TOP):
            given[:, place], scores[rows, ranked[ids, place]] = scores[rows, ranked[ids, place]], -np.inf
        given[:, TOP] = scores.max(1)
        is_barred = np.isinf(given[:, :TOP]) & (ranked[ids] < len(items) - 1)
        wrong += int(((given[:, :TOP] < given[:, 1:] - ROUNDING) | is_barred).any(1).sum())
    return wrong


def main(task: str, data: str, folder: str) -> None:
    seen = read_matrix(Path(data) / "train.parquet", "implicit")
    factors = read_factors(Path(folder), seen.shape)
    if task == "check":
        print(wrong_rankings(factors, seen, Path(folder) / "top.parquet"))
    else:
        started = time.perf_counter()
        recommend(factors, seen, np.arange(seen.shape[0]), TOP)
        print(time.perf_counter() - started)


if __name__ == "__main__":
    main(*sys.argv[1:])
