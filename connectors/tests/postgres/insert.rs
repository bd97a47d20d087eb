//! Writes are all or nothing.

use crate::support::{Db, assert_has};

const TOTAL: &str = "SELECT count(*), sum(k) FROM t";

#[tokio::test(flavor = "multi_thread")]
async fn a_failed_write_leaves_the_table_as_it_was() {
    for db in Db::each("atomic").await {
        db.server("CREATE TABLE t (k bigint CHECK (k <> 49999)); INSERT INTO t VALUES (5)").await;
        db.table("t", "").await;
        for verb in ["INTO", "OVERWRITE"] {
            let insert = |value| format!("INSERT {verb} t SELECT {value} FROM range(50000)");
            assert_has(&db.error(&insert("value")).await, &["check constraint"]);
            assert_has(&db.error(&insert("1 / (49999 - value)")).await, &["Divide by zero"]);
            assert_eq!(db.server(TOTAL).await, ["1|5"]);
        }
        assert_eq!(db.rows("INSERT INTO t SELECT * FROM range(40000)").await, ["40000"]);
        assert_eq!(db.server(TOTAL).await, ["40001|799980005"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_can_be_overwritten_from_itself() {
    for db in Db::each("itself").await {
        db.server("CREATE TABLE t AS SELECT generate_series(1, 50000) AS k").await;
        for options in ["partitions 8", "partitions 8, max_connections 1"] {
            db.table("t", options).await;
            db.rows("INSERT OVERWRITE t SELECT k + 1 FROM t").await;
        }
        assert_eq!(db.server(TOTAL).await, ["50000|1250125000"]);
        db.rows("INSERT INTO t SELECT -k FROM t").await;
        assert_eq!(db.server(TOTAL).await, ["100000|0"]);
        db.rows("INSERT OVERWRITE t SELECT k FROM t WHERE k = 0").await;
        assert_eq!(db.server(TOTAL).await, ["0|NULL"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn of_concurrent_overwrites_one_remains() {
    for db in Db::each("racing").await {
        db.server("CREATE TABLE t (k bigint)").await;
        db.table("t", "").await;
        let overwrite = || db.rows("INSERT OVERWRITE t SELECT * FROM range(30000)");
        tokio::join!(overwrite(), overwrite(), overwrite());
        assert_eq!(db.server(TOTAL).await, ["30000|449985000"]);
    }
}

#[tokio::test]
async fn columns_left_out_get_the_servers_defaults() {
    for db in Db::each("defaults").await {
        db.server("CREATE TABLE t (id serial, k int, note text DEFAULT 'none', list int[] DEFAULT '{1}')").await;
        db.table("t", "").await;
        db.rows("INSERT INTO t (k) VALUES (7)").await;
        db.rows("INSERT INTO t (note, k) VALUES (NULL, 8)").await;
        db.rows("INSERT INTO t (k) SELECT max(k) + 1 FROM t").await;
        let rows = db.server("SELECT id > 0, k, note, list FROM t ORDER BY k").await;
        assert_eq!(rows, ["t|7|none|{1}", "t|8|NULL|{1}", "t|9|none|{1}"]);
    }
}

#[tokio::test]
async fn values_that_do_not_fit_are_refused() {
    for db in Db::each("misfits").await {
        db.server("CREATE TABLE t (k int, s varchar(2), bits bit(2), u uuid, i interval)").await;
        db.table("t", "").await;
        for (column, value, cause) in [
            ("s", "'abc'", "too long"),
            ("bits", "'101'", "bit string length"),
            ("u", "'+0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'", r#"not a UUID to column "u""#),
            ("i", "INTERVAL '1 nanosecond'", "finer than a microsecond"),
        ] {
            let error = db.error(&format!("INSERT INTO t ({column}) VALUES ({value})")).await;
            assert_has(&error, &[cause]);
        }
        assert_eq!(db.server(TOTAL).await, ["0|NULL"]);
    }
}

#[tokio::test]
async fn writes_respect_views_policies_and_foreign_keys() {
    let Some(db) = Db::postgres("guarded").await else { return };
    db.role("guarded_writer", "secret").await;
    db.server(
        "CREATE TABLE t (k int PRIMARY KEY); CREATE VIEW v AS SELECT * FROM t;
         CREATE TABLE child (k int REFERENCES t ON DELETE CASCADE);
         GRANT INSERT ON t TO guarded_writer; ALTER TABLE t ENABLE ROW LEVEL SECURITY;
         CREATE POLICY positive ON t WITH CHECK (k > 0)",
    )
    .await;
    db.table("v", "").await;
    db.table("t", "").await;
    db.table_as("guarded", "t", "user 'guarded_writer', password 'secret'").await;
    db.rows(&db.create("q", "query 'SELECT 1 AS k'")).await;
    db.rows("INSERT INTO v VALUES (1)").await;
    db.rows("INSERT INTO guarded VALUES (2)").await;
    assert_has(&db.error("INSERT INTO guarded VALUES (3), (-1)").await, &["row-level security"]);
    assert_has(&db.error("INSERT OVERWRITE t VALUES (3)").await, &["foreign key", "child"]);
    assert_has(&db.error("INSERT OVERWRITE v VALUES (3)").await, &["it is a view"]);
    assert_has(&db.error("INSERT INTO q VALUES (3)").await, &["dbtable"]);
    assert_eq!(db.server(TOTAL).await, ["2|3"]);
}
