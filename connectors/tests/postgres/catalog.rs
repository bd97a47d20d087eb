//! Attached databases, and the ways to name a table.

use std::collections::HashMap;
use std::sync::Arc;

use cairnflow_connectors::{PostgresCatalog, PostgresTable};

use crate::support::{Db, assert_has};

#[tokio::test]
async fn an_attached_database_can_be_listed_read_and_written() {
    for db in Db::each("attached").await {
        db.server("CREATE TABLE t AS SELECT 1 AS k; CREATE VIEW v AS SELECT k + 1 AS k FROM t").await;
        let catalog = PostgresCatalog::connect(&db.url, &HashMap::new()).await.unwrap();
        db.context.register_catalog("pg", Arc::new(catalog));
        let listing = "SELECT table_name, table_type FROM information_schema.tables
                       WHERE table_schema = 'attached'";
        assert_eq!(db.rows(listing).await, ["t|BASE TABLE", "v|VIEW"]);

        db.server("CREATE TABLE later (k int); ALTER TABLE t ADD more int DEFAULT 5").await;
        db.rows("INSERT INTO pg.attached.later SELECT v.k + more FROM pg.attached.t, pg.attached.v").await;
        assert_eq!(db.server("SELECT * FROM later").await, ["7"]);
        assert_has(&db.error("SELECT * FROM pg.attached.missing").await, &["not found"]);
    }
}

#[tokio::test]
async fn a_table_is_named_as_in_sql_or_in_spark() {
    for db in Db::each("naming").await {
        db.server(r#"CREATE TABLE t AS SELECT 1 AS k; CREATE TABLE "a.B" AS SELECT 2 AS k"#).await;
        for (options, expected) in [
            ("dbtable 'Naming.T'", "1"),
            (r#"dbtable 'naming."a.B"'"#, "2"),
            ("dbtable 'a.B', dbschema 'naming'", "2"),
            ("dbtable 't', options '-c search_path=naming'", "1"),
            ("dbtable '(SELECT k + 2 AS k FROM naming.t) AS s', lowerBound 0, upperBound 9", "3"),
        ] {
            db.rows(&db.create("t", options)).await;
            assert_eq!(db.rows("SELECT k FROM t").await, [expected]);
        }
        let options = HashMap::from([("dbtable".to_owned(), "naming.t".to_owned())]);
        let table = PostgresTable::connect(&db.url, &options).await.unwrap();
        let (address, database) = db.url.rsplit('@').next().unwrap().split_once('/').unwrap();
        let expected = (format!("postgres://{address}"), format!("{database}.naming.t"));
        assert_eq!(table.source(), expected);
    }
}

#[tokio::test]
async fn bad_options_are_errors_that_name_the_cause() {
    let Some(db) = Db::postgres("bad_options").await else { return };
    db.server("CREATE TABLE t (k int, s text); CREATE SEQUENCE counter").await;
    for (options, cause) in [
        ("partitions 2", "exactly one of"),
        ("dbtable 't; DROP TABLE t'", "no table 't; DROP TABLE t'"),
        ("dbtable 'bad_options.t', partitons 2", "unknown Postgres option 'partitons'"),
        ("dbtable 'bad_options.t', partitions 0", "from 1 to"),
        ("dbtable 'bad_options.t', partitions 2, numPartitions 3", "two spellings"),
        ("dbtable 'bad_options.t', partition_column 's'", "integer, numeric, date"),
        ("dbtable 'bad_options.t', partition_column 'z'", r#"the columns are "k", "s""#),
        ("dbtable 'bad_options.t', sslmode 'strict'", "verify-full"),
        ("dbtable 'bad_options.t', sslcrl 'list.pem'", "not supported"),
        ("query 'SELECT 1 AS a, 2 AS a'", "two columns named 'a'"),
        ("query 'SELECT 1) a; DROP TABLE bad_options.t; SELECT * FROM (SELECT 1'", "multiple commands"),
    ] {
        assert_has(&db.error(&db.create("t", options)).await, &[cause]);
    }
    db.rows(&db.create("t", "query 'SELECT nextval($$bad_options.counter$$)'")).await;
    assert_has(&db.error("SELECT * FROM t").await, &["read-only"]);
}
