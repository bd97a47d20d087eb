//! Postgres scans on executors.

use std::process::{Command, Stdio};

use serde_json::json;

use super::{Cluster, fingerprint};
use crate::support::{Cli, Running, psql, server};

fn password_in(url: &str) -> &str {
    url.split_once('@').and_then(|(login, _)| login.rsplit(':').next()).unwrap()
}

#[test]
fn executors_read_one_snapshot_with_passwords_of_their_own() {
    let Some(url) = server("CAIRNFLOW_TEST_POSTGRES_URL") else { return };
    let (cli, password) = (Cli::new(), password_in(&url));
    let create = "DROP TABLE IF EXISTS cluster_accounts;
         CREATE TABLE cluster_accounts AS SELECT n AS id, 0 AS balance FROM generate_series(1, 60000) n;
         CREATE INDEX ON cluster_accounts (id); ANALYZE cluster_accounts";
    psql(&url, create);

    let mut cluster = Cluster::without_executors(&cli, &[("CAIRNFLOW_LOG", "debug")]);
    for name in ["first", "second"] {
        cluster.add_executor(&[], &[("PGPASSWORD", password), ("PGAPPNAME", name), ("CAIRNFLOW_LOG", "debug")]);
    }
    let table = |name: &str, options: &str| {
        format!("CREATE EXTERNAL TABLE {name} STORED AS POSTGRES LOCATION '{url}' OPTIONS ({options});")
    };
    // With more partitions than executors, some begin only after others have ended.
    let accounts = table("accounts", "dbtable 'cluster_accounts', partitions '8', max_connections '4'");
    let probed = table(
        "probed",
        "query 'SELECT id, txid_current_snapshot()::text AS snapshot, current_setting(''application_name'') AS reader
                FROM cluster_accounts WHERE id >= 1', partition_column 'id', partitions '4', max_connections '4'",
    );

    // Moves money from one end of the table to the other, for as long as the test runs.
    let transfer = "UPDATE cluster_accounts SET balance = balance + CASE WHEN id < 100 THEN -1 ELSE 1 END
                    WHERE id IN (1, 60000)";
    let script = cli.folder.path().join("transfers.sql");
    std::fs::write(&script, format!("{transfer} \\watch 0.005\n")).unwrap();
    let writer =
        Running(Command::new("psql").args(["-XAtq", &url, "-f"]).arg(script).stdout(Stdio::null()).spawn().unwrap());
    let rows = cluster.rows(&format!(
        "{accounts} {probed}
         SELECT count(id) AS n, count(DISTINCT snapshot) AS snapshots, min(reader) AS a, max(reader) AS b FROM probed;
         SELECT count(DISTINCT id) AS ids, count(id) AS n, sum(balance) AS total, max(balance) > 0 AS moved FROM accounts"
    ));
    drop(writer);
    assert_eq!(rows[0], json!({"n": 60000, "snapshots": 1, "a": "first", "b": "second"}));
    assert_eq!(rows[1], json!({"ids": 60000, "n": 60000, "total": 0, "moved": true}));

    let train = |name: &str| {
        format!(
            "{accounts} CREATE MODEL {name} OPTIONS (model_type = 'matrix_factorization', max_iterations = 1) AS
             SELECT id % 700 AS user, id % 31 AS item, id % 5 AS rating FROM accounts"
        )
    };
    cluster.rows(&train("there"));
    cli.rows(&train("here"));
    assert_eq!(fingerprint(&cli, "there"), fingerprint(&cli, "here"));
    cluster.assert_every_executor("ran als.stash");
    assert!(cluster.executors.iter().chain([&cluster.scheduler]).all(|server| server.count(password) == 0));

    // The driver has the password, so this can fail only if the plan does not.
    let mut strangers = Cluster::without_executors(&cli, &[]);
    strangers.add_executor(&[], &[("PGPASSFILE", "absent")]);
    let error = strangers.error(&format!("{accounts} SELECT sum(balance) FROM accounts"));
    assert!(error.contains("finds its own password") && !error.contains(password), "{error}");
}
