"""Measure several sets of factors: their quality on held-out ratings, and the loss that all of them minimise.

Usage: judge.py {implicit,explicit} DATA_DIR FACTORS_DIR...
"""

import json
import sys
from pathlib import Path

import numpy as np
import scipy.sparse as sp
from als_peer import ALPHA, COUNT_RIDGE, FLAT_RIDGE
from formats import Factors, read_factors, read_matrix
from top_k import recommend

# Recall is averaged over a sample of users, as many as make this many scores.
MOST_SCORES = 2_000_000_000
MOST_PAIRS = 1_000_000
# With fewer users than this, another seed alone moves recall by more than the harness's tolerance.
FEW_USERS = 10_000


def rmse(factors: Factors, train: sp.csr_matrix, test: sp.csr_matrix) -> tuple[float, float]:
    (users, items), pairs = factors, test.tocoo()
    known = (train.getnnz(1) > 0)[pairs.row] & (train.getnnz(0) > 0)[pairs.col]
    errors = np.einsum("ij,ij->i", users[pairs.row[known]], items[pairs.col[known]]) - pairs.data[known]
    return float(np.sqrt(np.mean(errors**2))), 0


def recall(factors: Factors, train: sp.csr_matrix, test: sp.csr_matrix) -> tuple[float, float]:
    """Also returns the noise to allow for: three standard errors, if the users are few."""
    candidates = np.flatnonzero((train.getnnz(1) > 0) & (test.getnnz(1) > 0))
    sample = np.random.default_rng(0).permutation(candidates)[: min(30_000, MOST_SCORES // train.shape[1])]
    hits = test[sample[:, None], recommend(factors, train, sample, 20)].sum(1).A1
    shares = hits / test.getnnz(1)[sample]
    return float(shares.mean()), float(3 * shares.std() / len(shares) ** 0.5) if len(shares) < FEW_USERS else 0


def loss(factors: Factors, train: sp.csr_matrix, feedback: str) -> float:
    """The objective for each rating. Its terms for single ratings come from an even sample of them."""
    (users, items), pairs = factors, train.tocoo()
    sample = slice(None, None, train.nnz // MOST_PAIRS + 1)
    x, y = users[pairs.row[sample]], items[pairs.col[sample]]
    scores = np.einsum("ij,ij->i", x, y).astype(float)
    if feedback == "explicit":
        return float(np.mean((scores - pairs.data[sample]) ** 2 + COUNT_RIDGE * ((x * x).sum(1) + (y * y).sum(1))))
    grams = [(table.T @ table).astype(float) for table in factors]
    whole = (grams[0] * grams[1]).sum() + FLAT_RIDGE * (grams[0].trace() + grams[1].trace())
    return float(np.mean((1 + ALPHA) * (1 - scores) ** 2 - scores**2) + whole / train.nnz)


def main(feedback: str, data: str, *folders: str) -> None:
    train = read_matrix(Path(data) / "train.parquet", feedback)
    test = read_matrix(Path(data) / "test.parquet", feedback, train.shape)
    name, measure = ("RMSE", rmse) if feedback == "explicit" else ("recall@20", recall)
    sides = (read_factors(Path(folder), train.shape) for folder in folders)
    values = [(*measure(factors, train, test), loss(factors, train, feedback)) for factors in sides]
    print(json.dumps({"measure": name, "values": values}))


if __name__ == "__main__":
    main(*sys.argv[1:])
