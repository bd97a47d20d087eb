"""Make a data folder from a user's own CSV or Parquet file. A pair that comes twice keeps its last row.

Usage: split_ratings.py OUT_DIR SEED FILE [USER ITEM [RATING]]

Without names, the columns are the file's first three.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from formats import write_split

FEWEST_PAIRS = 100


def read(file: Path, columns: list[str]) -> pd.DataFrame:
    if file.suffix == ".parquet":
        frame = pd.read_parquet(file)
    else:
        separator = "\t" if ".tsv" in file.suffixes else ","
        frame = pd.read_csv(file, sep=separator, dtype=str, keep_default_na=False, na_values=[""], index_col=False)
    columns = columns or list(frame.columns[:3])
    if len(columns) < 2 or any(name not in frame for name in columns):
        raise ValueError(f"it needs a user and an item column, named by --columns, and has {list(frame.columns)}")
    frame = frame[columns].dropna(how="all")
    for name in columns:
        if missing := frame[name].isna().sum():
            raise ValueError(f"column '{name}' is empty in {missing} rows")
    return frame.set_axis(["user", "item", "rating"][: len(columns)], axis=1)


def split(frame: pd.DataFrame, seed: int, folder: Path) -> None:
    frame = frame.drop_duplicates(["user", "item"], keep="last").sample(frac=1, random_state=seed)
    if len(frame) < FEWEST_PAIRS:
        raise ValueError(f"it has {len(frame)} pairs, and a benchmark needs at least {FEWEST_PAIRS}")
    if "rating" not in frame:
        frame["rating"] = 1
        (folder / "unrated").touch()
    ratings = pd.to_numeric(frame["rating"], errors="coerce").to_numpy(np.float32)
    if not np.isfinite(ratings).all():
        raise ValueError("its third column is not all numbers: name the right ones with --columns")
    ids = {name: pd.factorize(frame[name])[0].astype(np.int32) for name in ("user", "item")}
    write_split(pa.table({**ids, "rating": ratings}), folder)


if __name__ == "__main__":
    try:
        split(read(Path(sys.argv[3]), sys.argv[4:]), int(sys.argv[2]), Path(sys.argv[1]))
    except (ValueError, OSError) as error:
        sys.exit(f"{sys.argv[3]}: {error}")
