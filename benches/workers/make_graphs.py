"""Write `edges`, a skewed graph of 8 million rows times SCALE, and `roads`, a grid of up to 700 by 700.

Usage: make_graphs.py OUT_DIR SEED SCALE
"""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def both_ways(a: np.ndarray, b: np.ndarray, rng: np.random.Generator) -> pa.Table:
    weight = rng.integers(1, 10, len(a))
    return pa.table({"src": np.r_[a, b], "dst": np.r_[b, a], "weight": np.r_[weight, weight]})


def write_graphs(out: Path, seed: int, scale: float) -> None:
    rng = np.random.default_rng(seed)
    vertices, links, side = int(1_000_000 * scale), int(4_000_000 * scale), int(700 * min(scale, 1) ** 0.5)
    names = rng.permutation(vertices)
    a, b = (names[(rng.random(links) ** 3 * vertices).astype(int)] for _ in range(2))
    grid = np.arange(side * side).reshape(side, side)
    near, far = np.r_[grid[:, :-1].ravel(), grid[:-1].ravel()], np.r_[grid[:, 1:].ravel(), grid[1:].ravel()]
    pq.write_table(both_ways(a, b, rng), out / "edges.parquet")
    pq.write_table(both_ways(near, far, rng), out / "roads.parquet")


if __name__ == "__main__":
    write_graphs(Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
