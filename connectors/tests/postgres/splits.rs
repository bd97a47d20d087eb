//! The planner's choices on real tables, and what EXPLAIN says about them.

use datafusion::physical_plan::{collect, displayable};

use crate::support::{Db, assert_has, lines};

const SUM: &str = "SELECT count(k), sum(k) FROM t";

#[tokio::test(flavor = "multi_thread")]
async fn postgres_splits_a_large_table_by_pages_or_else_by_an_indexed_key() {
    let Some(db) = Db::postgres("large").await else { return };
    db.server(
        "CREATE TABLE t (k int PRIMARY KEY, other int, filler text);
         INSERT INTO t SELECT n, n % 7, repeat('x', 1000) FROM generate_series(1, 10000) n;
         CREATE VIEW v AS SELECT * FROM t; ANALYZE t",
    )
    .await;
    db.role("column_reader", "secret").await;
    db.server("GRANT SELECT (k, filler) ON t TO column_reader").await;
    let expected = ["10000|50005000"];
    for (dbtable, options, choice) in [
        ("t", "", "split=page ranges, reason=each range reads only its own pages"),
        ("t", "user 'column_reader', password 'secret'", r#"split=key ranges on "k""#),
        ("v", "", "split=one stream, reason=a view"),
    ] {
        db.table_as("t", dbtable, options).await;
        assert_eq!(db.rows(SUM).await, expected);
        assert_has(&db.rows(&format!("EXPLAIN {SUM}")).await.join(""), &[choice, "sql=COPY (SELECT"]);
    }

    db.table("t", "").await;
    let (rows, plan) = db.rows_and_plan("SELECT other FROM t WHERE k = 9").await;
    assert_eq!(rows, ["2"]);
    assert_has(&plan, &["reason=an index serves the filter"]);
}

#[tokio::test]
async fn rows_added_after_planning_are_read_and_a_plan_can_run_again() {
    for db in Db::each("growing").await {
        db.server("CREATE TABLE t AS SELECT generate_series(1, 1000) AS k").await;
        db.table("t", "partitions 3").await;
        let frame = db.context.sql("SELECT k FROM t").await.unwrap();
        let plan = frame.create_physical_plan().await.unwrap();
        for expected in [2000, 4000] {
            db.server("INSERT INTO t SELECT * FROM t").await;
            let batches = collect(plan.clone(), db.context.task_ctx()).await.unwrap();
            assert_eq!(lines(&batches).len(), expected);
        }
        let recursive = "WITH RECURSIVE r AS (
            SELECT 1 AS n UNION SELECT CAST(k + 1 AS BIGINT) FROM r JOIN t ON k = n WHERE k < 4)
            SELECT * FROM r";
        assert_eq!(db.rows(recursive).await, ["1", "2", "3", "4"]);
    }
}

#[tokio::test]
async fn partitioned_tables_keep_the_grants_and_policies_of_their_parent() {
    let Some(db) = Db::postgres("partitioned").await else { return };
    db.role("parent_reader", "secret").await;
    db.server(
        "CREATE TABLE t (k int) PARTITION BY RANGE (k);
         CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (1000);
         CREATE TABLE high PARTITION OF t DEFAULT;
         INSERT INTO t SELECT generate_series(1, 10000);
         GRANT SELECT ON t TO parent_reader; ALTER TABLE t ENABLE ROW LEVEL SECURITY;
         CREATE POLICY even ON t USING (k % 2 = 0)",
    )
    .await;
    db.table("t", "user 'parent_reader', password 'secret', partitions 5").await;
    let (rows, plan) = db.rows_and_plan(SUM).await;
    assert_eq!(rows, ["5000|25005000"]);
    assert_has(&plan, &["split=page ranges"]);

    db.server("REVOKE SELECT ON t FROM parent_reader; GRANT SELECT (k) ON t TO parent_reader").await;
    let (rows, plan) = db.rows_and_plan(SUM).await;
    assert_eq!(rows, ["5000|25005000"]);
    assert_has(&plan, &["split=key ranges"]);
}

#[tokio::test]
async fn greenplum_splits_by_segment_whatever_the_storage() {
    let Some(db) = Db::greenplum("segments").await else { return };
    for (definition, choice) in [
        ("DISTRIBUTED BY (k)", "segments"),
        ("WITH (appendonly = true, orientation = column) DISTRIBUTED RANDOMLY", "segments"),
        ("PARTITION BY RANGE (k) (START (0) END (2000) EVERY (300))", "segments"),
        ("DISTRIBUTED REPLICATED", "one stream"),
    ] {
        db.server(&format!(
            "DROP TABLE IF EXISTS t; CREATE TABLE t (k int) {definition};
             INSERT INTO t SELECT generate_series(1, 1000)"
        ))
        .await;
        db.table("t", "").await;
        let (rows, plan) = db.rows_and_plan(SUM).await;
        assert_eq!(rows, ["1000|500500"]);
        assert_has(&plan, &[&format!("split={choice}")]);
        assert_eq!(db.rows("SELECT k FROM t WHERE k IN (5, 6)").await, ["5", "6"]);
        assert_eq!(db.rows("SELECT k FROM t WHERE k = 5").await, ["5"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_thousand_ranges_share_a_few_connections_and_filters_prune_them() {
    for db in Db::each("thousand").await {
        db.server(
            "CREATE TABLE keys AS SELECT generate_series(1, 3000) AS k; CREATE INDEX ON keys (k);
             ANALYZE keys",
        )
        .await;
        let query = "query 'SELECT k, (SELECT pg_backend_pid()) AS pid FROM thousand.keys;'";
        let options = format!("{query}, partition_column 'k', partitions 1000, max_connections 3");
        db.rows(&db.create("t", &options)).await;
        let pieces = async |filter| db.pieces(&format!("SELECT k FROM t WHERE {filter}")).await.len();
        assert_eq!(pieces("true").await, 1001);
        assert_eq!(pieces("k = 17").await, 1);
        assert_eq!(pieces("k IS NULL").await, 1);
        assert_eq!(pieces("k BETWEEN 301 AND 600 OR k > 2998").await, 101);
        let query = "SELECT count(k), sum(k), count(DISTINCT pid) <= 3 FROM t";
        assert_eq!(db.rows(query).await, ["3000|4501500|true"]);
    }
}

#[tokio::test]
async fn estimates_put_the_smaller_table_on_the_build_side() {
    for db in Db::each("estimates").await {
        db.server(
            "CREATE TABLE big AS SELECT generate_series(1, 20000) AS k; ANALYZE big;
             CREATE TABLE tiny AS SELECT generate_series(1, 10) AS k; ANALYZE tiny",
        )
        .await;
        db.table("big", "").await;
        db.table("tiny", "").await;
        let frame = db.context.sql("SELECT * FROM big JOIN tiny USING (k)").await.unwrap();
        let plan = frame.create_physical_plan().await.unwrap();
        let plan = displayable(plan.as_ref()).set_show_statistics(true).indent(false).to_string();
        assert!(plan.find("estimates.tiny").unwrap() < plan.find("estimates.big").unwrap());
        assert_has(&plan, &["Rows=Inexact(20000), Bytes=Inexact(80000)"]);
    }
}
