//! Real processes, killed and interrupted.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::Cli;

const RATINGS: &str =
    "COPY (SELECT n % 701 AS user, n * 13 % 307 AS item, n % 5 + 1 AS rating FROM range(30000) AS t(n)) TO";
const MODEL: &str = "SELECT * FROM ML.USER_FACTORS(MODEL m); SELECT * FROM ML.RECOMMEND(MODEL m, top_k => 2)";

/// Long enough that a test sees a checkpoint well before the end.
fn train(file: &str, interval: &str) -> String {
    let options =
        format!("model_type = 'matrix_factorization', solver = 'exact', l2_reg = 1, max_iterations = 600{interval}");
    format!("CREATE MODEL m OPTIONS ({options}) AS SELECT * FROM '{file}'")
}

fn unbroken() -> &'static [Value] {
    static MODEL_ROWS: std::sync::OnceLock<Vec<Value>> = std::sync::OnceLock::new();
    MODEL_ROWS.get_or_init(|| {
        let cli = Cli::new();
        cli.rows(&format!("{RATINGS} 'r.parquet'; {}", train("r.parquet", "")));
        cli.rows(MODEL)
    })
}

fn survives_being_killed(cli: &Cli) {
    // The ratings are on the store's server too.
    let file = format!("{}/tables/r.parquet", cli.store());
    cli.rows(&format!("{RATINGS} '{file}'"));
    let (statement, mut reached) = (train(&file, ", checkpoint_interval = 20"), 0);
    for threads in ["1", "3"] {
        let mut running = cli.spawn(&["--threads", threads, "-c", &statement]);
        reached = cli.await_checkpoint(reached, &mut running);
    }
    assert!(cli.rows("SHOW MODELS").is_empty());

    let notices = cli.succeed(&["--threads", "2", "-c", &statement]).1;
    assert!(notices.contains("resuming run"), "{notices}");
    let runs =
        cli.rows(&format!("SELECT status, iterations, resumed_from >= {reached} AS resumed FROM cairnflow.runs"));
    assert_eq!(runs, [json!({"status": "finished", "iterations": 600, "resumed": true})]);
    assert!(cli.rows(MODEL) == unbroken());
    assert!(cli.rows("SELECT * FROM cairnflow.checkpoints").is_empty());
}

#[test]
fn kill_9_on_local_disk() {
    survives_being_killed(&Cli::new());
}

#[test]
fn kill_9_on_s3() {
    Cli::on_server("CAIRNFLOW_TEST_S3_URL").inspect(survives_being_killed);
}

#[test]
fn kill_9_on_hdfs() {
    Cli::on_server("CAIRNFLOW_TEST_HDFS_URL").inspect(survives_being_killed);
}

#[test]
fn ctrl_c_keeps_a_checkpoint_that_nobody_configured_and_resume_run_needs_no_source() {
    let cli = Cli::new();
    cli.rows(&format!("{RATINGS} 'r.parquet'"));
    let endless = train("r.parquet", "").replace("600", "1000000000");
    let mut running = cli.spawn(&["-c", &endless]);
    let mut reached = cli.await_checkpoint(0, &mut running);
    let run = cli.rows("SELECT run_id FROM cairnflow.runs WHERE status = 'running'").remove(0);

    std::fs::remove_file(cli.folder.path().join("r.parquet")).unwrap();
    for _ in 0..2 {
        assert!(Command::new("kill").args(["-INT", &running.0.id().to_string()]).status().unwrap().success());
        assert_eq!(running.0.wait().unwrap().code(), Some(130));
        assert_eq!(cli.rows("SELECT status FROM cairnflow.runs"), [json!({"status": "cancelled"})]);
        reached =
            reached.max(cli.rows("SELECT max(iteration) AS i FROM cairnflow.checkpoints")[0]["i"].as_u64().unwrap());
        running = cli.spawn(&["-c", &format!("RESUME RUN '{}'", run["run_id"].as_str().unwrap())]);
        cli.await_checkpoint(reached, &mut running);
    }
}
