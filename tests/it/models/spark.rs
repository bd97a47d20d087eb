//! Models in Spark's format. `scripts/check_spark.py` checks the same against a real PySpark.

use serde_json::json;

use crate::support::{Db, column, create, stars};

/// Saved by PySpark 4.3.0 from made-up ratings, with its own predictions beside it.
const SAVED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/spark");

#[tokio::test]
async fn a_model_saved_by_spark_predicts_what_spark_did() {
    let db = Db::new();
    db.run(&format!("IMPORT MODEL m FROM '{SAVED}/model' FORMAT SPARK")).await;
    let gaps = format!(
        "SELECT count(*) AS n, max(abs(prediction - predicted_rating)) < 1e-5 AS ok FROM ML.PREDICT(MODEL m, TABLE '{SAVED}/predictions.csv')"
    );
    assert_eq!(db.run(&gaps).await, [json!({"n": 48, "ok": true})]);

    db.assert_fails("SELECT * FROM ML.RECOMMEND(MODEL m)", &["imported", "exclude_seen => false"]).await;
    db.assert_fails("SELECT * FROM ML.TRAINING_INFO(MODEL m)", &["imported"]).await;
    let ratings = format!("TABLE '{SAVED}/predictions.csv'");
    db.assert_fails(&format!("SELECT * FROM ML.EVALUATE(MODEL m, {ratings})"), &["OPTIONS (feedback_type"]).await;
    db.assert_fails(&format!("SELECT * FROM ML.FOLD_IN(MODEL m, {ratings})"), &["reg_param"]).await;

    // Spark solves the users last, so folding in their ratings gives its own factors again.
    db.run(&format!("IMPORT OR REPLACE MODEL m FROM '{SAVED}/model' FORMAT SPARK OPTIONS (feedback_type = 'explicit', reg_param = 0.1)")).await;
    let folded = db.run(&format!("SELECT * FROM ML.FOLD_IN(MODEL m, {ratings}, exclude_seen => false)")).await;
    let sparks = db.run("SELECT * FROM ML.RECOMMEND(MODEL m, exclude_seen => false)").await;
    assert!(
        folded.len() == sparks.len()
            && column(&folded, "score").iter().zip(column(&sparks, "score")).all(|(a, b)| (a - b).abs() < 1e-4)
    );
}

#[tokio::test]
async fn an_export_holds_the_intercepts_as_two_more_factors() {
    let db = Db::new();
    db.put("ratings", &stars(1));
    db.train("num_factors = 4").await;
    db.run("EXPORT MODEL m TO '{dir}/out [1]' FORMAT SPARK; IMPORT MODEL back FROM '{dir}/out [1]' FORMAT SPARK").await;
    assert_eq!(db.value("SELECT max(cardinality(features)) FROM ML.USER_FACTORS(MODEL back)").await, 6);
    let both =
        "ML.PREDICT(MODEL back, (SELECT user, item, predicted_rating AS ours FROM ML.PREDICT(MODEL m, TABLE ratings)))";
    assert!(db.number(&format!("SELECT max(abs(ours - predicted_rating)) FROM {both}")).await < 1e-5);

    db.assert_fails("EXPORT MODEL m TO '{dir}/out [1]' FORMAT SPARK", &["not empty"]).await;
    db.assert_fails("IMPORT MODEL back FROM '{dir}/out [1]' FORMAT SPARK", &["already exists"]).await;
    db.assert_fails("IMPORT MODEL other FROM '{dir}' FORMAT SPARK", &["not a saved Spark ALSModel"]).await;
}

#[tokio::test]
async fn ids_that_spark_cannot_hold_are_refused() {
    let db = Db::new();
    for (id, why) in [("'ann'", "strings"), ("5000000000", "larger")] {
        db.run(&create("m", "seed = 0", &format!("SELECT 1 AS user, {id} AS item, 1 AS rating"))).await;
        db.assert_fails("EXPORT MODEL m TO '{dir}/out' FORMAT SPARK", &["'item'", why, "dense_rank()"]).await;
        assert!(!db.path("out").exists());
    }
}
