//! The questions that lineage answers.

use serde_json::json;

use crate::support::{Db, create, stars};

#[tokio::test]
async fn lineage_runs_from_files_through_checkpoints_and_resumes_to_the_model() {
    let db = Db::new();
    db.put("ratings", &stars(1));
    db.run(
        "COPY ratings TO '{dir}/a.parquet'; CREATE EXTERNAL TABLE sales STORED AS PARQUET LOCATION '{dir}/a.parquet'",
    )
    .await;
    db.run("CREATE VIEW recent AS SELECT * FROM sales WHERE user > 3").await;
    let statement = create("m", "max_iterations = 8, checkpoint_interval = 2", "SELECT * FROM recent");
    db.interrupt_after(5, &statement).await;
    db.run(&statement).await;
    db.run(&create("other", "seed = 0", "SELECT * FROM ratings")).await;
    db.run("ALTER MODEL m RENAME TO live").await;

    let steps = "SELECT array_agg(concat_ws(' ', attempt, kind, table_name, iteration, parent_iteration)) FROM cairnflow.lineage WHERE model = 'live'";
    let expected = [
        "1 input sales",
        "1 checkpoint 2",
        "1 checkpoint 4 2",
        "2 input sales",
        "2 resume 4",
        "2 checkpoint 6 4",
        "2 output",
    ];
    assert_eq!(db.value(steps).await, json!(expected));

    let made_from_the_file =
        db.run("SELECT DISTINCT model, statement, version FROM cairnflow.lineage WHERE name = '{dir}/a.parquet'").await;
    let size = std::fs::metadata(db.path("a.parquet")).unwrap().len();
    assert!(
        made_from_the_file.len() == 1
            && made_from_the_file[0]["model"] == "live"
            && made_from_the_file[0]["statement"] == statement
    );
    assert!(made_from_the_file[0]["version"].as_str().unwrap().starts_with(&format!("{size} bytes")));
}

#[tokio::test]
async fn a_failed_run_is_recorded_with_its_cause_and_explain_analyze_counts_rounds() {
    let db = Db::new();
    db.put("ratings", &stars(1));
    db.assert_fails(
        &create(
            "m",
            "feedback_type = 'implicit', wals_alpha = 1e30",
            "SELECT user, item, rating * 1e30 AS rating FROM ratings",
        ),
        &["overflowed"],
    )
    .await;
    let run = &db.run("SELECT * FROM cairnflow.runs").await[0];
    assert!(run["status"] == "failed" && run["error"].as_str().unwrap().contains("overflowed"));

    db.run("SET cairnflow.checkpoint_interval = 3").await;
    let plan = db
        .run(&format!("EXPLAIN ANALYZE {}", create("m", "max_iterations = 10", "SELECT * FROM ratings")))
        .await[0]["plan"]
        .to_string();
    // The run may end before its last checkpoint is written.
    assert!(
        plan.contains("rounds=10") && ["checkpoints=2", "checkpoints=3"].iter().any(|it| plan.contains(it)),
        "{plan}"
    );
}
