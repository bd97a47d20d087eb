"""The files that the ALS workers share.

A data folder has train.parquet and test.parquet, with ids from 0 in `user` and `item`, and a `rating`.
A factors folder has users.parquet and items.parquet, with `id` and `features`.
"""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.sparse as sp

Factors = tuple[np.ndarray, np.ndarray]
SIDES = ("users.parquet", "items.parquet")


def write_split(shuffled: pa.Table, folder: Path) -> None:
    held_out = len(shuffled) // 20
    folder.mkdir(parents=True, exist_ok=True)
    pq.write_table(shuffled.slice(held_out), folder / "train.parquet")
    pq.write_table(shuffled.slice(0, held_out), folder / "test.parquet")


def read_matrix(file: Path, feedback: str, shape: tuple[int, int] | None = None) -> sp.csr_matrix:
    """With implicit feedback every row counts as 1. Pairs outside `shape` are left out."""
    table = pq.read_table(file, columns=["user", "item", *(["rating"] if feedback == "explicit" else [])])
    values = table["rating"].to_numpy() if feedback == "explicit" else np.ones(len(table), np.float32)
    matrix = sp.csr_matrix((values, (table["user"].to_numpy(), table["item"].to_numpy())))
    matrix.resize(shape or matrix.shape)
    return matrix


def write_factors(factors: Factors, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for name, rows in zip(SIDES, factors, strict=True):
        features = pa.FixedSizeListArray.from_arrays(np.asarray(rows, np.float32).ravel(), rows.shape[1])
        table = pa.table({"id": np.arange(len(rows)), "features": features})
        pq.write_table(table, folder / name, compression="none", use_dictionary=False)


def read_factors(folder: Path, shape: tuple[int, int]) -> Factors:
    def by_id(name: str, rows: int) -> np.ndarray:
        table = pq.read_table(folder / name)
        values = table["features"].combine_chunks().flatten().to_numpy().reshape(len(table), -1)
        dense = np.zeros((rows, values.shape[1]), np.float32)
        dense[table["id"].to_numpy()] = values
        return dense

    return by_id(SIDES[0], shape[0]), by_id(SIDES[1], shape[1])
