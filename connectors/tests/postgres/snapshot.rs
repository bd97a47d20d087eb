//! All streams of a scan see one moment, whatever else the server is doing.

use std::sync::atomic::{AtomicBool, Ordering};

use datafusion::physical_plan::common::collect;
use datafusion::physical_plan::execute_stream_partitioned;
use futures::TryStreamExt;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::support::{Db, LARGE, count, lines};

#[tokio::test(flavor = "multi_thread")]
async fn the_total_is_right_under_concurrent_transfers() {
    for db in Db::each("transfers").await {
        db.server("CREATE TABLE t AS SELECT n AS id, 100 AS balance FROM generate_series(0, 4999) n").await;
        db.table_as("parts", "t", "partitions 16").await;
        db.server("CREATE VIEW v AS SELECT * FROM t").await;
        db.table_as("keys", "v", "partition_column 'balance', partitions 8").await;
        let (client, is_done) = (db.client().await, AtomicBool::new(false));
        let transfer = async {
            let mut random = StdRng::seed_from_u64(3);
            while !is_done.load(Ordering::Relaxed) {
                let (from, to) = (random.random_range(0..100), random.random_range(0..100));
                let sql = format!(
                    "UPDATE t SET balance = balance - 7 WHERE id % 100 = {from};
                     UPDATE t SET balance = balance + 7 WHERE id % 100 = {to}"
                );
                client.batch_execute(&sql).await.unwrap();
            }
        };
        let read = async {
            for table in ["parts", "keys"].repeat(15) {
                let total = format!("SELECT count(id), sum(id), sum(balance) FROM {table}");
                assert_eq!(db.rows(&total).await, ["5000|12497500|500000"]);
            }
            is_done.store(true, Ordering::Relaxed);
        };
        tokio::join!(transfer, read);
        assert_eq!(db.server("SELECT min(balance) < 100 FROM t").await, ["t"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stream_that_starts_late_and_ends_last_sees_the_first_ones_snapshot() {
    for db in Db::each("late").await {
        db.server(LARGE).await;
        db.context.sql("SET datafusion.execution.target_partitions = 2").await.unwrap();
        db.table("t", "partitions 2").await;
        let frame = db.context.sql("SELECT * FROM t").await.unwrap();
        let [mut early, mut late] = frame.execute_stream_partitioned().await.unwrap().try_into().ok().unwrap();
        let mut rows = early.try_next().await.unwrap().unwrap().num_rows();
        db.server("DELETE FROM t").await;
        rows += late.try_next().await.unwrap().unwrap().num_rows();
        rows += count(early).await.unwrap();
        for sql in ["SELECT count(*) FROM t", "VACUUM t"].repeat(2) {
            db.server(sql).await;
        }
        assert_eq!(rows + count(late).await.unwrap(), 600);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_waiting_truncate_neither_empties_nor_blocks_a_scan() {
    for db in Db::each("queued").await {
        for dbtable in ["t", "v"] {
            let reset = "DROP TABLE IF EXISTS t CASCADE";
            db.server(&format!("{reset}; {LARGE}; CREATE VIEW v AS SELECT * FROM t")).await;
            db.table_as("t", dbtable, "partition_column 'k', partitions 4").await;
            let frame = db.context.sql("SELECT * FROM t").await.unwrap();
            let mut streams = frame.execute_stream_partitioned().await.unwrap();
            let mut rows = streams[0].try_next().await.unwrap().unwrap().num_rows();

            let client = db.client().await;
            let truncate = tokio::spawn(async move { client.batch_execute("TRUNCATE t").await });
            db.until("SELECT count(*) > 0 FROM pg_locks WHERE relation = 't'::regclass AND NOT granted").await;
            for stream in streams.into_iter().rev() {
                rows += count(stream).await.unwrap();
            }
            assert_eq!(rows, 600);
            truncate.await.unwrap().unwrap();
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_scan_that_waits_for_a_reload_sees_the_new_rows() {
    for db in Db::each("reloaded").await {
        db.server("CREATE TABLE t AS SELECT 1 AS k; CREATE VIEW v AS SELECT * FROM t").await;
        for dbtable in ["t", "v"] {
            db.table_as("t", dbtable, "").await;
            let frame = db.context.sql("SELECT * FROM t").await.unwrap();
            let plan = frame.create_physical_plan().await.unwrap();
            let client = db.client().await;
            client.batch_execute("BEGIN; TRUNCATE t; INSERT INTO t VALUES (2)").await.unwrap();
            let mut streams = execute_stream_partitioned(plan, db.context.task_ctx()).unwrap();
            let scan = tokio::spawn(collect(streams.remove(0)));
            db.until("SELECT count(*) > 0 FROM pg_locks WHERE relation = 't'::regclass AND NOT granted").await;
            client.batch_execute("COMMIT").await.unwrap();
            assert_eq!(lines(&scan.await.unwrap().unwrap()), ["2"], "{dbtable}");
        }
    }
}
