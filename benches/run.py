#!/usr/bin/env python3
"""Time Cairnflow beside its peers, check that the answers are as good, and write JSON, a table and a chart.

It builds Cairnflow, installs the pinned peers and makes the data itself. See docs/benchmarks.md.
"""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from harness import als, features, growth, loop_answers, loops, postgres, report, spark
from harness.bench import Bench, Unavailable
from harness.process import Failed
from harness.results import Case

SUITES: dict[str, Callable[[Bench], Iterator[Case]]] = {
    "als": als.training,
    "topk": als.top_k,
    "features": features.features,
    "checkpoints": features.checkpoints,
    "loops": loops.speed,
    "loop-answers": loop_answers.agreement,
    "postgres": postgres.reading,
    "spark": spark.stories,
    "growth": growth.growth,
}
ON_OWN_RATINGS = ["als", "topk", "features", "checkpoints"]


def read_arguments() -> argparse.Namespace:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cairnflow" / "benchmarks"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", nargs="?", choices=["quick", "full"], default="quick")
    parser.add_argument("--only", nargs="+", choices=SUITES, metavar="SUITE", help=f"some of: {', '.join(SUITES)}")
    parser.add_argument("--ratings", type=Path, help="your own CSV or Parquet file, in place of generated ratings")
    parser.add_argument("--columns", nargs="+", default=[], metavar="NAME", help="its user, item and any rating")
    parser.add_argument("--seed", type=int, default=2, help="of the generated data (default: %(default)s)")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"), help="default: %(default)s")
    parser.add_argument("--cache", type=Path, default=cache, help="for the peers and the data (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.ratings and not arguments.ratings.is_file():
        parser.error(f"there is no file {arguments.ratings}")
    if arguments.columns and not (arguments.ratings and len(arguments.columns) in (2, 3)):
        parser.error("--columns takes two or three names, and goes with --ratings")
    return arguments


def main() -> int:
    arguments = read_arguments()
    problems = []
    with Bench(arguments.mode, arguments.seed, arguments.cache, arguments.ratings, arguments.columns) as bench:
        results = report.Results(arguments.out, bench.settings())
        for suite in arguments.only or (ON_OWN_RATINGS if arguments.ratings else SUITES):
            print(f"== {suite}", file=sys.stderr)
            cases = []
            try:
                for case in SUITES[suite](bench):
                    print(case.summary(), file=sys.stderr)
                    problems += [f"{suite}, {case.name}: {fault}" for fault in case.faults]
                    cases.append(case)
                    results.save(suite, cases)
            except Unavailable as reason:
                print(f"Skipped, since {reason}", file=sys.stderr)
            except Failed as failure:
                problems.append(f"{suite}: {failure}")
                print(problems[-1], file=sys.stderr)
    print(results.table())
    print(f"The table, the JSON and the chart are in {arguments.out}", *problems, sep="\n", file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    # So that the servers are stopped.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main())
    except Failed as failure:
        sys.exit(str(failure))
    except KeyboardInterrupt:
        sys.exit(130)
