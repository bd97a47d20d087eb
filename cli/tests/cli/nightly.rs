//! The examples that use Postgres, on a real one.

use crate::support::{Cli, psql, server};

fn example(name: &str) -> String {
    format!("{}/../examples/{name}", env!("CARGO_MANIFEST_DIR"))
}

#[test]
fn the_nightly_job_promotes_only_a_model_that_passes_its_gate() {
    let Some(url) = server("CAIRNFLOW_TEST_POSTGRES_URL") else { return };
    let psql = |script: &str| psql(&url, script);
    psql(
        "DROP TABLE IF EXISTS ratings, recommendations;
         CREATE TABLE ratings AS SELECT u AS user_id, i AS item_id, 1 + 3 * (u % 3 = i % 3)::int AS rating
           FROM generate_series(1, 90) u, generate_series(1, 60) i WHERE md5(u || '/' || i) < '8';
         CREATE TABLE recommendations (user_id int, item_id int, score real, rank int)",
    );
    let (cli, script, database) = (Cli::new(), example("nightly.sql"), format!("database={url}"));
    let night = |gate: &str| cli.output(&["-f", &script, "-p", &database, "-p", &format!("worst_rmse={gate}")]);
    let names = || cli.succeed(&["--format", "csv", "-c", "SELECT name FROM cairnflow.models"]).0;

    assert!(!night("0.0001").status.success());
    assert_eq!((names().as_str(), psql("SELECT count(*) FROM recommendations").as_str()), ("name\ncandidate\n", "0\n"));
    for expected in ["name\nlive\n", "name\nlive\nprevious\n"] {
        let output = night("0.9");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        assert_eq!(names(), expected);
        assert_eq!(
            psql("SELECT count(*), bool_and(rank > 1 OR user_id % 3 = item_id % 3) FROM recommendations"),
            "900|t\n"
        );
    }
    let sources = cli.rows("SELECT namespace, name FROM cairnflow.lineage WHERE model = 'live' AND kind = 'input'");
    assert!(
        sources[0]["namespace"].as_str().unwrap().starts_with("postgres://") && sources[1]["name"] == "live",
        "{sources:?}"
    );
}
