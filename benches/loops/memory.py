"""Run a query of workload.py on a larger graph, from Parquet, under a memory limit.

Prints the seconds, the process's peak resident memory and the answer.
"""

import argparse
import json
import multiprocessing
import tempfile
import time
from pathlib import Path

from engine import Cairnflow
from workload import QUERIES, write_graphs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="a release build of cairnflow")
    parser.add_argument("data", type=Path, help="a folder for the generated graph of this scale")
    parser.add_argument("query", choices=["components", "pagerank"])
    parser.add_argument("--scale", type=int, default=10)
    parser.add_argument("--memory-limit", default="1G")
    args = parser.parse_args()
    # A child's peak memory starts at its parent's, so the graph is made elsewhere.
    writer = multiprocessing.Process(target=write_graphs, args=(args.data, 1, args.scale))
    writer.start()
    writer.join()

    with tempfile.TemporaryDirectory() as store:
        engine = Cairnflow(args.binary, Path(store), "--memory-limit", args.memory_limit)
        engine.run(f"CREATE EXTERNAL TABLE edges STORED AS PARQUET LOCATION '{args.data / 'edges.parquet'}'")
        started = time.perf_counter()
        answer = engine.run(QUERIES[args.query])[0]
        seconds = round(time.perf_counter() - started, 1)
        print(json.dumps({"query": args.query, "s": seconds, "peak_mib": engine.close(), "answer": answer}))


if __name__ == "__main__":
    main()
