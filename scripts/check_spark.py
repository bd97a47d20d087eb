"""Check models and metrics against a real PySpark: what it saves, what it loads, what it measures.

Usage: check_spark.py CAIRNFLOW [--write-fixture DIR]
Needs Java and `pip install pyspark==4.3.0`.
"""

import argparse
import csv
import json
import random
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.recommendation import ALS, ALSModel
from pyspark.mllib.evaluation import RankingMetrics
from pyspark.sql import DataFrame, SparkSession

Rating = tuple[int, int, float]
COLUMNS = "userId int, movieId int, rating float"
OPTIONS = "model_type = 'matrix_factorization', user_col = 'userId', item_col = 'movieId', num_factors = 6"


def made_up_ratings(users: int, items: int, share: float) -> list[Rating]:
    rng = random.Random(1)
    pairs = [(user, item) for user in range(users) for item in range(items) if rng.random() < share]
    return [(user, item, float(1 + 2 * (user % 3 == item % 3) + rng.randrange(3))) for user, item in pairs]


def write_csv(path: Path, header: list[str], rows: list[Any]) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([header, *rows])


def report(what: str, ours: float, sparks: float) -> None:
    print(f"{what}: {ours:.9g} here, {sparks:.9g} in Spark")
    if abs(ours - sparks) > 1e-5:
        raise SystemExit(f"{what} differs")


class Check:
    def __init__(self, spark: SparkSession, cairnflow: Path, folder: Path) -> None:
        self.spark, self.cairnflow, self.folder = spark, cairnflow.resolve(), folder
        ratings = made_up_ratings(200, 80, 0.3)
        self.train = [rating for place, rating in enumerate(ratings) if place % 5]
        self.test = ratings[::5]
        for name, rows in (("train", self.train), ("test", self.test)):
            write_csv(folder / f"{name}.csv", ["userId", "movieId", "rating"], rows)

    def sql(self, script: str) -> list[dict[str, Any]]:
        command = [str(self.cairnflow), "--quiet", "--format", "json", "--store", "store", "-c", script]
        return [json.loads(line) for line in subprocess.check_output(command, cwd=self.folder).splitlines()]

    def same_predictions(self, what: str, name: str, model: ALSModel) -> DataFrame:
        predicted = model.transform(self.spark.createDataFrame(self.test, COLUMNS))
        sparks = {(row.userId, row.movieId): row.prediction for row in predicted.collect()}
        ours = self.sql(f"SELECT * FROM ML.PREDICT(MODEL {name}, TABLE 'test.csv')")
        gap = max(abs(row["predicted_rating"] - sparks[row["userId"], row["movieId"]]) for row in ours)
        report(f"{what}, greatest gap in {len(ours)} predictions", gap, 0)
        return predicted

    def importing(self) -> None:
        als = ALS(rank=6, maxIter=5, userCol="userId", itemCol="movieId", seed=1, numUserBlocks=3, numItemBlocks=3)
        model = als.fit(self.spark.createDataFrame(self.train, COLUMNS))
        model.save(str(self.folder / "saved"))
        self.sql("IMPORT MODEL imported FROM 'saved' FORMAT SPARK")
        self.same_predictions("import", "imported", model)

    def exporting_and_errors(self) -> None:
        self.sql(f"CREATE MODEL m OPTIONS ({OPTIONS}) AS SELECT * FROM 'train.csv'")
        self.sql("EXPORT MODEL m TO 'exported' FORMAT SPARK")
        predicted = self.same_predictions("export", "m", ALSModel.load(str(self.folder / "exported")))
        [ours] = self.sql("SELECT * FROM ML.EVALUATE(MODEL m, TABLE 'test.csv')")
        evaluator = RegressionEvaluator(labelCol="rating")
        report("rmse", ours["rmse"], evaluator.setMetricName("rmse").evaluate(predicted))
        report("mae", ours["mean_absolute_error"], evaluator.setMetricName("mae").evaluate(predicted))
        report("r2", ours["r2_score"], evaluator.setMetricName("r2").evaluate(predicted))

    def rankings(self) -> None:
        self.sql(f"CREATE MODEL r OPTIONS ({OPTIONS}, feedback_type = 'implicit') AS SELECT * FROM 'train.csv'")
        ranked: dict[int, list[int]] = defaultdict(list)
        wanted: dict[int, list[int]] = defaultdict(list)
        for row in self.sql("SELECT * FROM ML.RECOMMEND(MODEL r, top_k => 5) ORDER BY rank"):
            ranked[row["userId"]].append(row["movieId"])
        for user, item, _ in self.test:
            wanted[user].append(item)
        sparks = RankingMetrics(self.spark.sparkContext.parallelize([(ranked[user], wanted[user]) for user in wanted]))
        [ours] = self.sql("SELECT * FROM ML.EVALUATE(MODEL r, TABLE 'test.csv', top_k => 5)")
        report("precision", ours["precision"], sparks.precisionAt(5))
        report("recall", ours["recall"], sparks.recallAt(5))
        report("mean average precision", ours["mean_average_precision"], sparks.meanAveragePrecisionAt(5))
        report("ndcg", ours["ndcg"], sparks.ndcgAt(5))


def write_fixture(spark: SparkSession, folder: Path) -> None:
    ratings = spark.createDataFrame(made_up_ratings(8, 6, 1.0), COLUMNS)
    als = ALS(rank=3, maxIter=5, userCol="userId", itemCol="movieId", seed=1, numUserBlocks=2, numItemBlocks=2)
    model = als.fit(ratings)
    model.save(str(folder / "model"))
    predicted = model.transform(ratings)
    write_csv(folder / "predictions.csv", predicted.columns, sorted(predicted.collect()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cairnflow", type=Path)
    parser.add_argument("--write-fixture", type=Path)
    args = parser.parse_args()
    builder = SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false")
    builder = builder.config("spark.driver.bindAddress", "127.0.0.1").config("spark.driver.host", "127.0.0.1")
    spark = builder.config("spark.sql.shuffle.partitions", "2").getOrCreate()
    spark.sparkContext.setLogLevel("ERROR")
    if args.write_fixture:
        write_fixture(spark, args.write_fixture)
    with tempfile.TemporaryDirectory() as folder:
        check = Check(spark, args.cairnflow, Path(folder))
        check.importing()
        check.exporting_and_errors()
        check.rankings()


if __name__ == "__main__":
    main()
