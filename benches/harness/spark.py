"""The two jobs that stop Spark unless it is tuned: 100 iterations, and a wide table."""

from collections.abc import Iterator
from pathlib import Path

from . import postgres
from .als import create_model
from .bench import Bench, require
from .process import quoted, run
from .results import OURS, Case, Side

JDBC_VERSION = "42.7.15"
WIDE_TUNINGS = {
    "unbatched": "Spark, with a fetch size of 0",
    "untuned": "Spark",
    "tuned": "Spark, with partitions and a fetch size",
}


def stories(bench: Bench) -> Iterator[Case]:
    require("java", "mvn")
    yield many_iterations(bench)
    yield wide_table(bench)


def in_spark(bench: Bench, name: str, *arguments: object) -> Side:
    figures = run(bench.worker("spark", "spark_story", bench.fresh_folder("spark"), *arguments)).json()
    return Side(name, [figures["seconds"]] if "seconds" in figures else [], answer=figures["answer"], is_peer=True)


def many_iterations(bench: Bench) -> Case:
    data, store = bench.ratings("small"), bench.fresh_folder("store")
    # Spark's own defaults.
    options = "num_factors = 10, reg_param = 0.1, fit_intercept = false, max_iterations = 100"
    finished = bench.sql(store, create_model(options, f"SELECT * FROM {quoted(data / 'train.parquet')}"))
    rmse = bench.sql(store, f"SELECT * FROM ML.EVALUATE(MODEL m, TABLE {quoted(data / 'test.parquet')})").json()["rmse"]
    ours = Side(OURS, answer=f"RMSE {rmse:.4f}").add(finished.seconds, finished.peak_mb)
    untuned = in_spark(bench, "Spark", "iterations", "untuned", data)
    tuned = in_spark(bench, "Spark, with a checkpoint folder", "iterations", "tuned", data)
    case = Case("100 iterations", [ours, untuned, tuned])
    if tuned.seconds and rmse > 1.01 * float(tuned.answer.removeprefix("RMSE")):
        case.faults.append(f"{ours.answer} is worse than Spark's {tuned.answer}")
    return case


def wide_table(bench: Bench) -> Case:
    url = postgres.server(bench)
    table = f"CREATE EXTERNAL TABLE wide STORED AS POSTGRES LOCATION {quoted(url)} OPTIONS (dbtable 'wide')"
    finished = bench.sql(bench.fresh_folder("store"), f"{table}; SELECT sum(octet_length(payload)) AS bytes FROM wide")
    ours = Side(OURS, answer=f"{finished.json()['bytes']:,} bytes").add(finished.seconds, finished.peak_mb)
    driver = jdbc_driver(bench)
    peers = [in_spark(bench, name, "wide", tuning, url, driver) for tuning, name in WIDE_TUNINGS.items()]
    case = Case("the wide table", [ours, *peers])
    case.faults += [f"{it.name} read {it.answer}" for it in case.sides if it.seconds and it.answer != ours.answer]
    return case


def jdbc_driver(bench: Bench) -> Path:
    jar = bench.cache / f"postgresql-{JDBC_VERSION}.jar"
    if not jar.exists():
        artifact = f"-Dartifact=org.postgresql:postgresql:{JDBC_VERSION}"
        run(["mvn", "--quiet", "dependency:copy", artifact, f"-DoutputDirectory={bench.cache}"])
    return jar
