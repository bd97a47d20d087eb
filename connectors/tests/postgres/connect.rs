//! URLs, the environment, TLS, and keeping passwords out of sight.

use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::{env, process};

use cairnflow_connectors::{PostgresTable, redact};
use datafusion::common::Result;
use datafusion::prelude::SessionContext;

use crate::support::{Db, assert_has, lines, required};

/// The user, and whether the connection is encrypted.
async fn who(url: &str) -> Result<String> {
    let query = "SELECT current_user, ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()";
    let options = HashMap::from([("query".to_owned(), query.to_owned())]);
    let table = PostgresTable::connect(url, &options).await?;
    let frame = SessionContext::new().read_table(std::sync::Arc::new(table))?;
    Ok(lines(&frame.collect().await?).join(""))
}

async fn assert_outcome(url: &str, expected: Result<&str, &str>) {
    match (who(url).await, expected) {
        (Ok(who), Ok(expected)) => assert_eq!(who, expected, "{url}"),
        (Err(error), Err(cause)) => assert_has(&error.to_string(), &[cause]),
        (outcome, _) => panic!("{url}: {outcome:?}"),
    }
}

/// The server, the folder of its socket and certificates, and its port.
async fn server(schema: &'static str) -> Option<(Db, String, String)> {
    let home = required("CAIRNFLOW_TEST_POSTGRES_HOME")?;
    let db = Db::postgres(schema).await?;
    let port = db.server("SHOW port").await.remove(0);
    Some((db, home, port))
}

#[tokio::test]
async fn every_sslmode_does_what_libpq_does() {
    let Some((db, home, port)) = server("sslmodes").await else { return };
    for role in ["either", "tls_only", "plain_only", "certified"] {
        db.role(role, "secret").await;
    }
    let (ca, stranger) = (format!("&sslrootcert={home}/ca.crt"), format!("&sslrootcert={home}/stranger.crt"));
    let client = format!("&sslcert={home}/certified.crt&sslkey={home}/certified.key");
    // The certificate is for `localhost`, and not for 127.0.0.1.
    let named = format!("{ca}&host=localhost&hostaddr=127.0.0.1");
    for (user, mode, more, expected) in [
        ("either", "", "", Ok(true)),
        ("either", "disable", "", Ok(false)),
        ("tls_only", "disable", "", Err("pg_hba.conf")),
        ("either", "allow", "", Ok(false)),
        ("tls_only", "allow", "", Ok(true)),
        ("plain_only", "prefer", "", Ok(false)),
        ("plain_only", "require", "", Err("pg_hba.conf")),
        ("either", "require", "&channel_binding=require", Ok(true)),
        ("either", "require", &stranger, Err("UnknownIssuer")),
        ("either", "verify-ca", &ca, Ok(true)),
        ("either", "verify-ca", &stranger, Err("UnknownIssuer")),
        ("either", "verify-full", &named, Ok(true)),
        ("either", "verify-full", &ca, Err("not valid for name")),
        ("either", "verify-full", "&sslrootcert=system", Err("UnknownIssuer")),
        ("either", "verify-full", "&sslrootcert=missing.crt", Err("missing.crt")),
        ("certified", "require", &client, Ok(true)),
        ("certified", "require", "", Err("client certificate")),
    ] {
        let url = format!("postgresql://{user}:secret@127.0.0.1:{port}/postgres?sslmode={mode}{more}");
        let expected = expected.map(|is_encrypted| format!("{user}|{is_encrypted}"));
        assert_outcome(&url, expected.as_deref().map_err(|cause| *cause)).await;
    }
}

#[tokio::test]
async fn connection_strings_take_every_spelling() {
    let Some((db, home, port)) = server("spellings").await else { return };
    db.role("speller", "p@ss/w: 'd").await;
    let (password, socket) = ("p%40ss%2Fw:%20'd", home.replace('/', "%2F"));
    // A folder without a socket stands for a server that is down.
    let down = format!("{socket}%2Fdata");
    for (url, expected) in [
        (format!("postgres://speller:{password}@127.0.0.1:{port}/postgres"), "speller|true"),
        (format!("postgresql://speller:{password}@{socket}:{port}/postgres"), "speller|false"),
        (format!("postgresql://speller:{password}@{down}:{port},127.0.0.1:{port}/postgres"), "speller|true"),
        (format!("postgresql:///postgres?host={home}&port={port}&user=speller&password={password}"), "speller|false"),
        (
            format!(
                "jdbc:postgresql://127.0.0.1:{port}/postgres?user=speller&password={password}&ApplicationName=a&currentSchema=b"
            ),
            "speller|true",
        ),
        (format!(r"host=127.0.0.1 port = {port} dbname=postgres user=speller password='p@ss/w: \'d'"), "speller|true"),
    ] {
        assert_outcome(&url, Ok(expected)).await;
    }
}

/// Variables cannot be set safely in a process with threads, so each case runs this test anew.
#[tokio::test]
async fn variables_and_files_fill_in_what_the_url_omits() {
    if let Ok(url) = env::var("CHILD_URL") {
        return println!("outcome: {:?}", who(&url).await);
    }
    let Some((db, _, port)) = server("environment").await else { return };
    db.role("dweller", r"a:b\c").await;
    let home = tempfile::tempdir().unwrap();
    let passwords = format!("# note\n*:1:*:*:wrong\n127.0.0.1:{port}:*:dweller:a\\:b\\\\c\n*:*:*:*:wrong\n");
    let service = format!("[other]\nuser=x\n[shop]\nuser=dweller\nport={port}\nsslmode=disable\n");
    for (name, text, mode) in
        [(".pgpass", &passwords, 0o600), ("public", &passwords, 0o644), (".pg_service.conf", &service, 0o644)]
    {
        fs::write(home.path().join(name), text).unwrap();
        fs::set_permissions(home.path().join(name), Permissions::from_mode(mode)).unwrap();
    }
    let (user, public) = (("PGUSER", "dweller"), ("PGPASSFILE", "public"));
    for (url, variables, expected) in [
        ("postgresql://", &[user][..], "dweller|true"),
        ("postgresql://", &[user, ("PGSSLMODE", "disable")], "dweller|false"),
        ("postgresql://", &[user, public], "password missing"),
        ("postgresql://", &[user, public, ("PGPASSWORD", r"a:b\c")], "dweller|true"),
        ("postgresql://", &[user, ("PGPASSWORD", "wrong")], "authentication failed"),
        ("postgresql://dweller@", &[("PGUSER", "x")], "dweller|true"),
        ("service=shop", &[("PGUSER", "x")], "dweller|false"),
        ("service=absent", &[], "no Postgres service 'absent'"),
    ] {
        let output = process::Command::new(env::current_exe().unwrap())
            .args(["--nocapture", "variables_and_files_fill_in"])
            .current_dir(home.path())
            .env_clear()
            .env("HOME", home.path())
            .envs([("PGHOST", "127.0.0.1"), ("PGPORT", &port), ("PGDATABASE", "postgres"), ("CHILD_URL", url)])
            .envs(variables.iter().copied())
            .output();
        assert_has(&String::from_utf8_lossy(&output.unwrap().stdout), &[expected]);
    }
}

#[tokio::test]
async fn no_password_shows_in_plans_errors_or_system_tables() {
    let Some((mut db, _, port)) = server("secrets").await else { return };
    db.role("keeper", "hunter2").await;
    db.server("CREATE TABLE t (k int); GRANT SELECT ON t TO keeper").await;
    db.url = format!("postgresql://keeper:hunter2@127.0.0.1:{port}/postgres");
    db.table("t", "").await;
    let frame = db.context.sql("INSERT INTO t SELECT * FROM t").await.unwrap();
    let mut seen = vec![
        format!("{:?}", db.context.table_provider("t").await.unwrap()),
        format!("{:?}", frame.create_physical_plan().await.unwrap()),
        db.error("INSERT INTO t VALUES (1)").await,
    ];
    for sql in [
        "EXPLAIN VERBOSE INSERT INTO t SELECT * FROM t",
        "EXPLAIN FORMAT TREE SELECT * FROM t",
        "EXPLAIN ANALYZE SELECT * FROM t",
        "SHOW CREATE TABLE t",
        "SELECT * FROM information_schema.views",
    ] {
        seen.extend(db.rows(sql).await);
    }
    for link in ["host=other password=hunter2", "postgresql://keeper:hunter2@other"] {
        let options = format!("query 'SELECT length(''{link}'') AS n'");
        db.rows(&format!(
            "CREATE OR REPLACE EXTERNAL TABLE q STORED AS POSTGRES LOCATION '{}' OPTIONS ({options})",
            db.url
        ))
        .await;
        seen.push(format!("{:?}", db.context.table("q").await.unwrap().create_physical_plan().await.unwrap()));
        seen.extend(db.rows("EXPLAIN VERBOSE SELECT * FROM q").await);
    }
    for url in [
        "postgresql://keeper:wrong-hunter2@127.0.0.1:PORT/postgres",
        "postgresql://keeper:hunter2@127.0.0.1:PORT/absent",
        "postgresql://keeper:hunter2/x@127.0.0.1:PORT/postgres",
        "postgresql://127.0.0.1:PORT/hunter2@127.0.0.1/postgres",
        "postgresql://127.0.0.1:PORT?password=x@hunter2",
        "postgresql://127.0.0.1:PORT/postgres?password=x&hunter2",
        "postgresql://127.0.0.1:PORT/postgres?pasword=hunter2",
        "postgresql:/keeper:hunter2@127.0.0.1:PORT",
        "mysql://keeper:hunter2@127.0.0.1:PORT",
        "host=127.0.0.1 port=PORT password='hunter2",
        "host=127.0.0.1 port=PORT password=x hunter2",
    ] {
        seen.push(redact(url));
        seen.push(format!("{:?}", who(&url.replace("PORT", &port)).await.unwrap_err()));
    }
    for text in seen {
        assert!(!text.contains("hunter2"), "{text}");
    }
}

#[test]
fn redact_masks_only_the_secret() {
    for (url, expected) in [
        ("postgresql://me:a@b:c@db:5/shop?sslmode=require", "postgresql://me:***@db:5/shop?sslmode=require"),
        ("jdbc:postgresql://db/shop?Password=x&user=me", "jdbc:postgresql://db/shop?Password=***&user=me"),
        (r"host=db password='a \' b' user=me", "host=db password=*** user=me"),
        ("postgresql://me:a/b@db/shop", "postgresql://***"),
        ("postgresql://me@[::1]:5/shop", "postgresql://me@[::1]:5/shop"),
    ] {
        assert_eq!(redact(url), expected);
    }
}

proptest::proptest! {
    #![proptest_config(proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..proptest::test_runner::Config::with_cases(2000)
    })]

    #[test]
    fn redact_hides_a_password_with_any_unescaped_characters(
        before in "[@/?:#%\\[\\], é1]{0,4}",
        after in "[@/?:#%\\[\\], é1=&]{0,4}",
    ) {
        let redacted = redact(&format!("postgresql://me:{before}SECRET{after}@db/shop"));
        proptest::prop_assert!(!redacted.contains("SECRET"), "{redacted}");
    }
}
