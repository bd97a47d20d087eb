//! Memory is bounded by bytes, charged to the pool, and held back by a slow consumer.

use std::sync::Arc;

use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::parquet::file::reader::{FileReader, SerializedFileReader};
use datafusion::prelude::SessionContext;
use futures::TryStreamExt;

use crate::support::{Db, LARGE, assert_has, config, count, session};

fn with_pool(bytes: usize) -> SessionContext {
    let runtime = RuntimeEnvBuilder::new().with_memory_limit(bytes, 1.0).build();
    session(SessionContext::new_with_config_rt(config(), Arc::new(runtime.unwrap())))
}

#[tokio::test(flavor = "multi_thread")]
async fn batches_are_bounded_by_bytes_and_charged_to_the_pool() {
    for mut db in Db::each("bounded").await {
        db.server(LARGE).await;
        for limit in [64 << 20, 1 << 20] {
            db.context = with_pool(limit);
            db.table("t", "partitions 3").await;
            let pool = Arc::clone(&db.context.runtime_env().memory_pool);
            let mut stream = db.stream("SELECT * FROM t").await;
            let (mut rows, mut peak) = (0, 0);
            while let Some(batch) = stream.try_next().await.unwrap() {
                assert!(batch.get_array_memory_size() < limit.min(3 << 19));
                rows += batch.num_rows();
                peak = peak.max(pool.reserved());
            }
            assert_eq!((rows, pool.reserved()), (600, 0));
            assert!(peak > 300_000, "{peak}");
        }
        db.context = with_pool(100_000);
        db.table("t", "").await;
        assert_has(&db.error("SELECT * FROM t").await, &["Resources exhausted"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_consumer_that_pauses_holds_the_server_back() {
    let Some(db) = Db::postgres("paused").await else { return };
    let endless = "query 'SELECT repeat($$x$$, 10000), generate_series(1, 20000)'";
    db.rows(&db.create("t", endless)).await;
    let mut stream = db.stream("SELECT * FROM t").await;
    let first = stream.try_next().await.unwrap().unwrap().num_rows();
    let progress = format!("FROM pg_stat_progress_copy WHERE pid IN (SELECT pid {})", db.backends());
    for _ in 0..20 {
        db.until(&format!("SELECT wait_event = 'ClientWrite' {}", db.backends())).await;
    }
    assert_eq!(db.server(&format!("SELECT tuples_processed < 10000 {progress}")).await, ["t"]);
    assert_eq!(first + count(stream).await.unwrap(), 20000);
}

#[tokio::test(flavor = "multi_thread")]
async fn operators_above_a_wide_scan_keep_their_batches_and_row_groups_small() {
    for db in Db::each("wide_rows").await {
        db.server(
            "CREATE TABLE t (k int, filler text); ALTER TABLE t ALTER filler SET STORAGE EXTERNAL;
             INSERT INTO t SELECT n, repeat('x', 100000) FROM generate_series(1, 400) n;
             CREATE VIEW v AS SELECT * FROM t; ANALYZE t",
        )
        .await;
        db.table("t", "").await;
        db.table("v", "").await;
        for query in ["SELECT * FROM t WHERE k % 1000 > 0", "SELECT * FROM v WHERE k % 1000 > 0"] {
            let batches = db.stream(query).await.map_ok(|batch| batch.num_rows());
            let sizes: Vec<_> = batches.try_collect().await.unwrap();
            assert_eq!(sizes.iter().sum::<usize>(), 400);
            assert!(sizes.iter().all(|&rows| rows <= 50), "{sizes:?}");
        }
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("t.parquet");
        assert_eq!(db.rows(&format!("COPY t TO '{}'", file.display())).await, ["400"]);
        let reader = SerializedFileReader::try_from(file.as_path()).unwrap();
        assert_eq!(reader.num_row_groups(), 2);
    }
}
