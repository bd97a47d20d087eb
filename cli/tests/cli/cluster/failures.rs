//! Each kind of process, killed in the middle of training.

use std::process::Stdio;

use serde_json::json;

use super::{Cluster, Server, TWO_BLOCKS, fingerprint, ratings, write_table};
use crate::support::{Cli, Running};

const SOLVED: &str = "ran als.solve";

/// One run outlives its driver, then its scheduler, and then an executor.
fn survives_every_kill(cli: &Cli) {
    let mut cluster = Cluster::start(cli);
    let (url, ratings) = (cluster.url.clone(), write_table(cli, "ratings", &ratings(TWO_BLOCKS), "user"));
    let options = "model_type = 'matrix_factorization', num_factors = 4, max_iterations = 16, checkpoint_interval = 1";
    let create = |name: &str| format!("CREATE MODEL {name} OPTIONS ({options}) AS SELECT * FROM '{ratings}'");
    let drive = || {
        let mut command = cli.command(&["--cluster", &url, "-c", &create("there")]);
        Running(command.stderr(Stdio::piped()).spawn().unwrap())
    };
    let finish = |mut driver: Running| {
        let notices = std::io::read_to_string(driver.0.stderr.take().unwrap()).unwrap();
        (driver.0.wait().unwrap().success(), notices)
    };
    let await_rounds = |cluster: &Cluster, rounds: usize| {
        cluster.executors[0].await_count(SOLVED, cluster.executors[0].count(SOLVED) + 2 * rounds);
    };

    let driver = drive();
    // A checkpoint is committed before the next one begins.
    await_rounds(&cluster, 3);
    drop(driver);

    let driver = drive();
    await_rounds(&cluster, 3);
    cluster.scheduler.kill();
    let (succeeded, notices) = finish(driver);
    assert!(!succeeded && notices.contains("resuming run") && notices.contains("lost the scheduler"), "{notices}");
    cluster.scheduler =
        Server::start(cli, &["scheduler", "--port", url.rsplit(':').next().unwrap()], &[("CAIRNFLOW_LOG", "debug")]);
    cluster.scheduler.await_count("listening at", 1);
    // The executors come back by themselves, with their next heartbeat or by joining afresh.
    cluster.scheduler.await_count("push-based registration", 2);

    let (driver, before) = (drive(), cluster.executors[1].count(SOLVED));
    cluster.executors[1].await_count(SOLVED, before + 2);
    // It dies with a task in its hands.
    cluster.executors[1].await_count("Execute task", cluster.executors[1].count("Execute task") + 1);
    cluster.executors[1].kill();
    let (succeeded, notices) = finish(driver);
    assert!(succeeded && notices.contains("resuming run"), "{notices}");

    let runs = cli.rows("SELECT iterations, resumed_from > 1 AS resumed FROM cairnflow.runs");
    assert_eq!(runs, [json!({"iterations": 16, "resumed": true})]);
    cli.rows(&create("here"));
    assert_eq!(fingerprint(cli, "there"), fingerprint(cli, "here"));
}

#[test]
fn on_a_shared_folder() {
    survives_every_kill(&Cli::new());
}

#[test]
fn on_s3() {
    Cli::on_server("CAIRNFLOW_TEST_S3_URL").inspect(survives_every_kill);
}
