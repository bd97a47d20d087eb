//! Files by name.

use serde_json::json;

use crate::support::Db;

#[tokio::test(flavor = "multi_thread")]
async fn a_file_reads_back_by_its_name_and_outlives_a_copy_that_fails() {
    let db = Db::new();
    for name in ["a.parquet", "a.csv", "a.tsv", "a.json", "a.jsonl", "a.arrow", "a.csv.gz", "a.tsv.zst", "a.ndjson.xz"]
    {
        db.run(&format!("COPY (SELECT 1 AS a, 'x,y' AS b) TO '{{dir}}/{name}'")).await;
        for good_rows in [0, 20_000] {
            let failing = format!("SELECT 1 / ({good_rows} - n) AS a FROM range(30000) t(n)");
            db.assert_fails(&format!("COPY ({failing}) TO '{{dir}}/{name}'"), &["Divide by zero"]).await;
            assert_eq!(
                db.run(&format!("SELECT * FROM '{{dir}}/{name}'")).await,
                [json!({"a": 1, "b": "x,y"})],
                "{name}"
            );
        }
    }
    db.assert_fails("COPY (SELECT [1.0] AS features) TO '{dir}/a.csv'", &["'features'", "Parquet"]).await;
    assert_eq!(std::fs::read_to_string(db.path("a.csv")).unwrap(), "a,b\n1,\"x,y\"\n");

    db.assert_fails("COPY (SELECT map([1], [2]) AS m) TO '{dir}/a.json'", &["keys"]).await;
    assert_eq!(db.run("SELECT a FROM '{dir}/a.json'").await, [json!({"a": 1})]);

    db.run("COPY (SELECT 1 AS a, 2 AS b, 3 AS k) TO '{dir}/parts.tsv' STORED AS CSV PARTITIONED BY (k)").await;
    assert_eq!(db.run("SELECT a, b FROM '{dir}/parts.tsv/'").await, [json!({"a": 1, "b": 2})]);
    db.run("COPY (SELECT 1 AS a, 2 AS b) TO '{dir}/b.tsv' OPTIONS (delimiter ';')").await;
    assert_eq!(std::fs::read_to_string(db.path("b.tsv")).unwrap(), "a;b\n1;2\n");
}

#[tokio::test]
async fn a_file_name_without_quotes_is_told_to_have_them() {
    Db::new().assert_fails("SELECT * FROM ratings.csv", &["ratings.csv' not found", "single quotes"]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_copy_that_fails_after_it_has_uploaded_parts_leaves_nothing_behind() {
    let db = Db::new();
    let copy = |bad_row: i64| {
        let rows = format!("SELECT repeat('x', 500) AS text, 1 / ({bad_row} - n) AS a FROM range(60000) t(n)");
        format!("COPY ({rows}) TO '{{dir}}/out/large.csv'")
    };
    db.run("SET datafusion.execution.target_partitions = 1").await;
    db.run(&copy(-1)).await;
    db.assert_fails(&copy(59_999), &["Divide by zero"]).await;
    assert_eq!(db.run("SELECT count(*) AS n FROM '{dir}/out/large.csv'").await, [json!({"n": 60000})]);
    assert_eq!(std::fs::read_dir(db.path("out")).unwrap().count(), 1);
}
