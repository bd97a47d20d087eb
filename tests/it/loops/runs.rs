//! A SQL loop as a run: when it resumes, how often it runs, and how it is stopped.

use cairnflow::Session;
use cairnflow::stores::{RunRecord, RunStatus};
use datafusion::common::Result;

use super::{builder, lines};
use crate::support::Db;

/// Its aggregates keep partial results that its rows do not show, and its join has an index.
const WALK: &str = "
    WITH RECURSIVE t(k, mean, seen, n) USING KEY (k, avg(mean), array_agg(seen), max(n)) AS (
        SELECT 'a', 1.0, 0, 0
        UNION ALL
        SELECT e.dst, t.mean + e.w, t.n, t.n + 1 FROM t JOIN e ON e.src = t.k WHERE t.n < 20 AND e.dst <> 'z')
    SELECT * FROM t";
const EDGES: &str =
    "CREATE OR REPLACE TABLE e(src VARCHAR, dst VARCHAR, w DOUBLE) AS VALUES ('a', 'b', 1), ('b', 'a', 2)";

/// A session in which `WALK` has failed halfway, and its answer.
async fn interrupted() -> Result<(Session, Vec<String>)> {
    let session = builder().build()?;
    session.sql(EDGES).await?;
    let answer = lines(&session, WALK).await?;
    session.sql("SET cairnflow.checkpoint_interval = 4").await?;
    session.sql("SET cairnflow.max_iterations = 10").await?;
    let error = lines(&session, WALK).await.unwrap_err().to_string();
    assert!(error.contains("loop t has not converged after 10 rounds"), "{error}");
    session.sql("SET cairnflow.max_iterations = 0").await?;
    Ok((session, answer))
}

/// Every attempt, oldest first.
async fn runs(session: &Session) -> Vec<RunRecord> {
    session.settle().await;
    let mut runs = session.store().run_records().await.unwrap();
    runs.sort_by_key(|run| run.started_at);
    runs
}

async fn last_resumed_from(session: &Session) -> Option<u64> {
    runs(session).await.last().unwrap().resumed_from
}

#[tokio::test]
async fn the_same_loop_resumes_whatever_reads_it() -> Result<()> {
    let (session, answer) = interrupted().await?;
    assert_eq!(lines(&session, &format!("{WALK} WHERE n > 0 ORDER BY k")).await?, answer);
    assert_eq!(last_resumed_from(&session).await, Some(8));
    Ok(())
}

#[tokio::test]
async fn any_change_to_the_loop_starts_it_afresh() -> Result<()> {
    let (session, _) = interrupted().await?;
    let changes = [
        ("t.n < 20", "t.n < 21"),
        ("+ e.w", "- e.w"),
        ("avg(mean)", "sum(mean)"),
        ("'a', 1.0", "'a', 2.0"),
        ("'z'", "'b'"),
        ("e.src = t.k", "(e.src IS NOT DISTINCT FROM t.k)"),
    ];
    for (old, new) in changes {
        lines(&session, &WALK.replace(old, new)).await?;
        assert_eq!(last_resumed_from(&session).await, None, "{new}");
    }
    session.sql(&EDGES.replace("'a', 2", "'a', 3")).await?;
    lines(&session, WALK).await?;
    assert_eq!(last_resumed_from(&session).await, None);
    Ok(())
}

#[tokio::test]
async fn resume_run_finishes_on_the_rows_that_the_run_began_with() -> Result<()> {
    let (session, answer) = interrupted().await?;
    let run = runs(&session).await.last().unwrap().run_id;
    session.sql(&EDGES.replace("'a', 2", "'a', 3")).await?;
    assert_eq!(lines(&session, &format!("RESUME RUN '{run}'")).await?, answer);
    assert_eq!(last_resumed_from(&session).await, Some(8));
    Ok(())
}

#[tokio::test]
async fn a_loop_that_is_read_several_times_runs_once() -> Result<()> {
    let session = builder().build()?;
    let twice =
        "WITH RECURSIVE t(k, v) USING KEY (k) AS (SELECT 0, random() UNION SELECT k + 1, random() FROM t WHERE k < 9)
                 SELECT count(*) FROM t a JOIN t b ON a.v = b.v WHERE a.v <= (SELECT max(v) FROM t)";
    assert_eq!(lines(&session, twice).await?, ["10"]);
    assert_eq!(runs(&session).await.len(), 1);
    Ok(())
}

#[tokio::test]
async fn a_loop_that_never_ends_stops_when_its_reader_leaves() {
    let db = Db::new();
    let endless = "WITH RECURSIVE t(k, n) USING KEY (k) AS (SELECT 0, 0 UNION SELECT k, n + 1 FROM t) SELECT * FROM t";
    db.interrupt_after(100, endless).await;
    assert_eq!(runs(&db.session).await[0].status, RunStatus::Cancelled);
}

#[tokio::test]
async fn a_loop_reads_files_and_is_copied_to_one() {
    let script = "
        COPY (SELECT value AS src, value + 1 AS dst FROM range(4)) TO '{dir}/edges.parquet';
        COPY (WITH RECURSIVE t(k) USING KEY (k) AS (SELECT 1 UNION SELECT dst FROM t JOIN '{dir}/edges.parquet' ON src = k)
              SELECT * FROM t) TO '{dir}/reached.csv';
        SELECT sum(k) FROM '{dir}/reached.csv'";
    let db = Db::new();
    assert_eq!(db.value(script).await, 10);
    let inputs = &runs(&db.session).await[0].inputs;
    assert!(inputs.iter().any(|input| input.name.ends_with("edges.parquet")), "{inputs:?}");
}
