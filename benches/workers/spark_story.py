"""Run one job in local Spark with its default memory, and print its answer and seconds, or what stopped it.

Usage: spark_story.py SCRATCH_DIR iterations {untuned,tuned} DATA_DIR
       spark_story.py SCRATCH_DIR wide {unbatched,untuned,tuned} URL JDBC_JAR

`unbatched` has a fetch size of 0, which was the default until SPARK-56251. The time to start Spark is not counted.
"""

import json
import os
import re
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

from py4j.protocol import Py4JError
from pyspark.errors import PySparkException
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.recommendation import ALS
from pyspark.sql import SparkSession


def iterations(spark: SparkSession, scratch: Path, tuning: str, data: str) -> tuple[float, str]:
    if tuning == "tuned":
        spark.sparkContext.setCheckpointDir(str(scratch / "checkpoints"))
    started = time.perf_counter()
    model = ALS(maxIter=100, coldStartStrategy="drop", seed=1).fit(spark.read.parquet(f"{data}/train.parquet"))
    seconds = time.perf_counter() - started
    rmse = RegressionEvaluator(labelCol="rating").evaluate(model.transform(spark.read.parquet(f"{data}/test.parquet")))
    return seconds, f"RMSE {rmse:.4f}"


def wide(spark: SparkSession, tuning: str, url: str) -> tuple[float, str]:
    server = urlsplit(url)
    reader = spark.read.format("jdbc").options(
        url=f"jdbc:postgresql://{server.hostname}:{server.port}{server.path}?{server.query}",
        user=server.username, password=server.password, dbtable="wide", driver="org.postgresql.Driver",
    )  # fmt: skip
    if tuning == "unbatched":
        reader = reader.options(fetchsize=0)
    elif tuning == "tuned":
        reader = reader.options(
            partitionColumn="id", lowerBound=0, upperBound=30_000_000, numPartitions=16, fetchsize=500
        )
    started = time.perf_counter()
    size = reader.load().selectExpr("sum(octet_length(payload))").first()[0]
    return time.perf_counter() - started, f"{size:,} bytes"


def main(folder: str, story: str, tuning: str, source: str, jar: str = "") -> None:
    scratch = Path(folder)
    os.chdir(scratch)
    # A JVM that runs out of memory may say so only in its log.
    log, errors = scratch / "log", os.dup(sys.stderr.fileno())
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), sys.stderr.fileno())
    loopback = {"spark.driver.bindAddress": "127.0.0.1", "spark.driver.host": "127.0.0.1", "spark.ui.enabled": "false"}
    settings = loopback | {"spark.local.dir": str(scratch), "spark.jars": jar}
    try:
        spark = SparkSession.builder.master("local[*]").config(map=settings).getOrCreate()
    finally:
        os.dup2(errors, sys.stderr.fileno())
    try:
        seconds, answer = wide(spark, tuning, source) if story == "wide" else iterations(spark, scratch, tuning, source)
        print(json.dumps({"seconds": seconds, "answer": answer}))
    except (Py4JError, PySparkException, ConnectionError) as error:
        cause = re.search(r"StackOverflowError|OutOfMemoryError|Ran out of memory", log.read_text() + str(error))
        print(json.dumps({"answer": f"fails: {cause[0] if cause else str(error).splitlines()[0]}"}))


if __name__ == "__main__":
    main(*sys.argv[1:])
