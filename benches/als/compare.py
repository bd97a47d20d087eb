"""Time ALS in Cairnflow and in peer libraries, in turn, and judge all of them by one yardstick.

Usage: compare.py CAIRNFLOW DATA_DIR {implicit,explicit} [--peers NAME...] [--rank K] [--runs N]

DATA_DIR comes from make_ratings.py. Cairnflow is timed as a whole process, from Parquet to a stored
model, with checkpoints on. A peer is timed for loading and fitting only. Prints one JSON line a side,
with medians.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

PEER_SCRIPT = Path(__file__).with_name("peer.py")
# The problems that peer.py gives the peers.
OPTIONS = {
    "implicit": "feedback_type = 'implicit', wals_alpha = 10, l2_reg = 10",
    "explicit": "fit_intercept = false, reg_param = 0.05",
}
COLUMNS = {"implicit": "user, item", "explicit": "user, item, rating"}
# These settings work around faults of old OpenBLAS builds, and slow a current one down.
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}


def measure(command: list[str]) -> tuple[float, int, str]:
    """Run a command, and return its seconds, its peak MB and its output."""
    with tempfile.TemporaryFile("w+") as output:
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=output, env=ENVIRONMENT)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        if status != 0:
            raise SystemExit(f"{command[0]} failed")
        output.seek(0)
        return seconds, usage.ru_maxrss // 1024, output.read()


def run_peer_script(*arguments: object) -> dict[str, Any]:
    output = measure([sys.executable, str(PEER_SCRIPT), *map(str, arguments)])[2]
    return json.loads(output.splitlines()[-1])


def extras(result: dict[str, Any]) -> dict[str, float]:
    return {name: result[name] for name in ("recall@20", "rmse", "recommend_s") if name in result}


def run_cairnflow(args: argparse.Namespace) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        command = [str(args.cairnflow), "--quiet", "--store", folder, "-p", f"data={args.data / 'train.parquet'}"]
        options = f"num_factors = {args.rank}, max_iterations = {args.iterations}, solver = '{args.solver}'"
        options = f"model_type = 'matrix_factorization', {options}, {OPTIONS[args.mode]}"
        train = f"CREATE MODEL m OPTIONS ({options}) AS SELECT {COLUMNS[args.mode]} FROM $data"
        seconds, peak_mb, _ = measure([*command, "-c", train])
        figures = {"seconds": seconds, "peak_mb": float(peak_mb)}
        if args.recommend:
            figures["recommend_s"] = measure([*command, "-c", "SELECT sum(score) FROM ML.RECOMMEND(MODEL m)"])[0]
        for side in ("user", "item"):
            export = f"COPY (SELECT * FROM ML.{side}_FACTORS(MODEL m)) TO $out OPTIONS (compression 'uncompressed')"
            measure([*command, "-p", f"out={folder}/{side}s.parquet", "-c", export])
        scored = run_peer_script("score", args.mode, args.data, "--factors", folder)
    return figures | extras(scored)


def run_peer(name: str, args: argparse.Namespace) -> dict[str, float]:
    flags = ["--rank", args.rank, "--iterations", args.iterations, *(["--recommend"] if args.recommend else [])]
    result = run_peer_script(name, args.mode, args.data, *flags)
    return {"seconds": result["load_s"] + result["fit_s"], "peak_mb": result["python_peak_mb"], **extras(result)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cairnflow", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("mode", choices=OPTIONS)
    parser.add_argument("--peers", nargs="*", default=["cmfrec"])
    parser.add_argument("--rank", type=int, default=64)
    parser.add_argument("--iterations", type=int, default=10)
    parser.add_argument("--solver", choices=["auto", "exact"], default="auto")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--recommend", action="store_true", help="also time everyone's top 10, beside `implicit`")
    args = parser.parse_args()

    results: dict[str, list[dict[str, float]]] = {side: [] for side in ["cairnflow", *args.peers]}
    for _ in range(args.runs):
        for side, runs in results.items():
            runs.append(run_cairnflow(args) if side == "cairnflow" else run_peer(side, args))

    ours = statistics.median(run["seconds"] for run in results["cairnflow"])
    for side, runs in results.items():
        medians = {name: round(statistics.median(run[name] for run in runs), 4) for name in runs[0]}
        case = {"side": side, "data": args.data.name, "mode": args.mode, "rank": args.rank}
        print(json.dumps(case | medians | {"times_ours": round(medians["seconds"] / ours, 2)}), flush=True)


if __name__ == "__main__":
    main()
