//! Things that go wrong in the middle of a scan.

use futures::TryStreamExt;
use tokio::io::{AsyncReadExt, copy};
use tokio::net::{TcpListener, TcpStream};

use crate::support::{Db, LARGE, assert_has, count};

#[tokio::test(flavor = "multi_thread")]
async fn a_terminated_backend_is_an_error() {
    for db in Db::each("terminated").await {
        db.server(LARGE).await;
        db.table("t", "partitions 2").await;
        let mut stream = db.stream("SELECT * FROM t").await;
        stream.try_next().await.unwrap();
        db.server(&format!("SELECT pg_terminate_backend(pid) {}", db.backends())).await;
        assert_has(&count(stream).await.unwrap_err().to_string(), &["Postgres"]);
        // Idle connections were ended too, and are replaced.
        assert_eq!(db.rows("SELECT count(k) FROM t").await, ["600"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_connection_cut_without_a_word_is_an_error() {
    let Some(db) = Db::postgres("cut").await else { return };
    db.server("CREATE TABLE t AS SELECT n AS k, int4send(n) AS b FROM generate_series(1, 200000) n").await;
    let port: u16 = db.server("SHOW port").await[0].parse().unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let proxy = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let mut server = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
            tokio::spawn(async move {
                let ((mut from_client, mut to_client), (from_server, mut to_server)) = (client.split(), server.split());
                let mut from_server = from_server.take(150_000);
                tokio::select! {
                    _ = copy(&mut from_client, &mut to_server) => {}
                    _ = copy(&mut from_server, &mut to_client) => {}
                }
            });
        }
    });
    db.table("t", &format!("port {proxy}, partitions 2")).await;
    for query in ["SELECT k FROM t", "SELECT k, b FROM t"] {
        assert_has(&db.error(query).await, &["Postgres"]);
    }
}

#[tokio::test]
async fn an_error_in_a_late_row_is_reported() {
    for db in Db::each("late_error").await {
        let query = "query 'SELECT 1 / (20000 - n) AS q FROM generate_series(1, 20000) n -- last'";
        db.rows(&db.create("t", query)).await;
        assert_has(&db.error("SELECT * FROM t").await, &["division by zero"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dropped_query_stops_on_the_server() {
    for db in Db::each("dropped").await {
        db.rows(&db.create("t", "query 'SELECT pg_sleep(3600)::text AS s'")).await;
        let scan = tokio::spawn(count(db.stream("SELECT * FROM t").await));
        let copies = format!("{} AND state = 'active' AND query LIKE 'COPY%'", db.backends());
        db.until(&format!("SELECT count(*) = 1 {copies}")).await;
        scan.abort();
        db.until(&format!("SELECT count(*) = 0 {}", db.backends())).await;
    }
}

#[tokio::test]
async fn a_column_that_changed_type_is_not_misread() {
    for db in Db::each("altered").await {
        db.server("CREATE TABLE t (id int, k int); INSERT INTO t VALUES (1, 1)").await;
        db.table("t", "").await;
        db.server("ALTER TABLE t ALTER k TYPE real").await;
        for sql in ["SELECT k FROM t", "INSERT INTO t VALUES (2, 2)"] {
            assert_has(&db.error(sql).await, &[r#"column "k""#, "changed its type"]);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_role_short_of_connections_reads_with_fewer() {
    let Some(db) = Db::postgres("limited").await else { return };
    db.role("limited_reader", "secret").await;
    db.server(
        "CREATE TABLE t AS SELECT generate_series(1, 50000) AS k;
         GRANT SELECT ON t TO limited_reader; ALTER ROLE limited_reader CONNECTION LIMIT 1",
    )
    .await;
    db.table("t", "user 'limited_reader', password 'secret', partitions 20").await;
    assert_eq!(db.rows("SELECT count(k) FROM t").await, ["50000"]);
}

#[tokio::test]
async fn only_the_users_own_timeout_applies_to_a_transfer() {
    let Some(db) = Db::postgres("timeouts").await else { return };
    db.role("timed_reader", "secret").await;
    db.server("ALTER ROLE timed_reader SET statement_timeout = '1h'").await;
    let options = "user 'timed_reader', password 'secret',
        query 'SELECT current_setting($$statement_timeout$$)'";
    for (more, expected) in [("", "0"), (", options '-c statement_timeout=2h'", "2h")] {
        db.rows(&db.create("t", &format!("{options}{more}"))).await;
        assert_eq!(db.rows("SELECT * FROM t").await, [expected]);
    }
}
