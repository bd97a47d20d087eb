//! A SQL loop in a process that is killed.

use serde_json::{Value, json};

use crate::support::Cli;

/// Long enough that a test sees a checkpoint well before the end.
const LAPS: i64 = 150;
const RING: i64 = 100;

/// Walks round a ring, adding to each vertex the weight of the edge by which it is reached.
fn walk() -> String {
    format!(
        "SET cairnflow.checkpoint_interval = 500;
         WITH RECURSIVE t(v, total, step) USING KEY (v, sum(total)) AS (
             SELECT 0, 0, 0
             UNION ALL
             SELECT dst, weight, step + 1 FROM t JOIN 'ring.parquet' ON src = v WHERE step < {LAPS} * {RING})
         SELECT sum(total) AS total, max(step) AS steps FROM t"
    )
}

fn write_ring(cli: &Cli, weight: i64) {
    cli.rows(&format!(
        "COPY (SELECT n AS src, (n + 1) % {RING} AS dst, {weight} * n AS weight FROM range({RING}) t(n)) TO 'ring.parquet'"
    ));
}

/// A folder in which the walk has been killed, and the iteration of a checkpoint that it left.
fn killed() -> (Cli, u64) {
    let cli = Cli::new();
    write_ring(&cli, 1);
    let reached = cli.await_checkpoint(0, &mut cli.spawn(&["--threads", "1", "-c", &walk()]));
    (cli, reached)
}

/// Runs the walk to its end, checks its answer, and returns its notices and where it resumed.
fn finish(cli: &Cli, weight: i64) -> (String, Option<u64>) {
    let (answer, notices) = cli.succeed(&["--threads", "2", "--format", "json", "-c", &walk()]);
    let total = LAPS * weight * RING * (RING - 1) / 2;
    assert_eq!(serde_json::from_str::<Value>(&answer).unwrap(), json!({"total": total, "steps": LAPS * RING}));
    let finished = cli.rows("SELECT resumed_from FROM cairnflow.runs WHERE status = 'finished'");
    (notices, finished[0]["resumed_from"].as_u64())
}

#[test]
fn a_killed_loop_resumes_with_the_same_answer() {
    let (cli, reached) = killed();
    let (notices, resumed_from) = finish(&cli, 1);
    assert!(resumed_from >= Some(reached) && notices.contains("resuming run"), "{notices}");
}

#[test]
fn a_killed_loop_whose_file_has_changed_starts_afresh() {
    let (cli, _) = killed();
    write_ring(&cli, 2);
    let (notices, resumed_from) = finish(&cli, 2);
    assert!(resumed_from.is_none() && notices.contains("starting afresh"), "{notices}");
}
