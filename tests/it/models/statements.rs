//! Creating, listing, renaming and dropping models, and what scripts need around that.

use cairnflow::stores::Store;
use cairnflow::{Parameters, split_statements};
use serde_json::json;

use crate::support::{Db, create, stars};

const CREATE: &str =
    "MODEL m OPTIONS (model_type = 'matrix_factorization', max_iterations = 1) AS SELECT * FROM ratings";

fn with_ratings(db: Db) -> Db {
    db.put("ratings", &stars(1));
    db
}

#[tokio::test]
async fn a_model_gives_way_only_to_one_that_was_asked_to_and_succeeded() {
    let db = with_ratings(Db::new());
    db.train("seed = 1").await;
    let first = db.factors("m").await;
    db.assert_fails(&format!("CREATE {CREATE}"), &["already exists", "OR REPLACE"]).await;
    db.run(&format!("CREATE {}", CREATE.replace("MODEL m", "MODEL IF NOT EXISTS m"))).await;
    db.assert_fails(&create("m", "seed = 2", "SELECT nullif(user, 3) AS user, item, rating FROM ratings"), &["NULL"])
        .await;
    db.interrupt_after(2, &create("m", "seed = 2", "SELECT * FROM ratings")).await;
    assert!(db.factors("m").await == first);

    db.train("seed = 2").await;
    assert!(db.factors("m").await != first);
    db.run("DROP MODEL m; DROP MODEL IF EXISTS m").await;
    db.assert_fails("DROP MODEL m", &["does not exist"]).await;
    db.assert_fails("SELECT * FROM ML.RECOMMEND(MODEL m)", &["does not exist"]).await;
    assert!(db.run("SHOW MODELS").await.is_empty());
}

#[tokio::test]
async fn a_wrong_option_is_named_with_the_nearest_right_one() {
    let db = with_ratings(Db::new());
    let cases = [
        ("num_factor = 3", "did you mean 'num_factors'"),
        ("maxIter = 3", "did you mean 'max_iterations'"),
        ("rank = 3", "did you mean 'num_factors'"),
        ("num_factors = 0", "from 1 to 4096"),
        ("num_factors = 2.5", "whole number"),
        ("max_iterations = 0", "at least 1"),
        ("l2_reg = -1", "from 0"),
        ("l2_reg = 'NaN'", "from 0"),
        ("seed = 1, SEED = 2", "given twice"),
        ("solver = 'cg'", "'auto' or 'exact'"),
        ("wals_alpha = 3", "feedback_type = 'implicit'"),
        ("seed = HPARAM_CANDIDATES([1, 2])", "not HPARAM_CANDIDATES"),
        ("l2_reg = 1 + 1", "takes a literal"),
        ("user_col = 'usr'", "did you mean 'user'"),
        ("user_col = 'item'", "different columns"),
        ("data_split_eval_fraction = 1", "below 1"),
    ];
    for (options, message) in cases {
        db.assert_fails(&create("m", options, "SELECT * FROM ratings"), &[message]).await;
    }
    db.assert_fails("CREATE MODEL m AS SELECT * FROM ratings", &["model_type = 'matrix_factorization'"]).await;
    db.assert_fails("CREATE MODEL m OPTIONS (model_type = 'kmeans') AS SELECT 1", &["unknown model_type"]).await;
    db.assert_fails("SET cairnflow.checkpoint_intervall = 1", &["cairnflow.checkpoint_interval"]).await;
}

#[tokio::test]
async fn a_model_is_promoted_and_rolled_back_by_name() {
    let db = with_ratings(Db::new());
    for (name, seed) in [("live", "seed = 1"), ("candidate", "seed = 2")] {
        db.run(&create(name, seed, "SELECT * FROM ratings")).await;
    }
    let (old, new) = (db.factors("live").await, db.factors("candidate").await);
    db.assert_fails("ALTER MODEL candidate RENAME TO live", &["'live' already exists"]).await;
    db.run("CREATE OR REPLACE MODEL previous COPY live; ALTER MODEL candidate RENAME TO live OR REPLACE").await;
    assert!(db.factors("live").await == new);
    db.run("ALTER MODEL IF EXISTS candidate RENAME TO x; ALTER MODEL previous RENAME TO live OR REPLACE").await;
    assert!(db.factors("live").await == old);
    assert_eq!(db.value("SELECT array_agg(name) FROM cairnflow.models").await, json!(["live"]));
}

#[tokio::test]
async fn a_model_is_plain_parquet_inside_the_store_whatever_its_name() {
    let outer = tempfile::tempdir().unwrap();
    let db = with_ratings(Db::on(Store::open(outer.path().join("store").to_str().unwrap()).unwrap()));
    db.run(&create(r#""../../Up""#, "max_iterations = 1", "SELECT * FROM ratings")).await;
    assert_eq!(std::fs::read_dir(outer.path()).unwrap().count(), 1);

    let model = &db.run("SELECT * FROM cairnflow.models").await[0];
    assert_eq!(model["name"], "../../Up");
    let items = format!("{}/items-00000.parquet", model["location"].as_str().unwrap());
    assert_eq!(db.run(&format!("SELECT * FROM '{items}'")).await, db.factors(r#""../../Up""#).await[1]);
}

#[tokio::test]
async fn a_store_that_cannot_be_written_is_found_out_before_training() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("models"), "a file in the folder's place").unwrap();
    let db = with_ratings(Db::on(Store::open(folder.path().to_str().unwrap()).unwrap()));
    db.on_round(|_| panic!("training began"));
    db.assert_fails(&create("m", "seed = 0", "SELECT * FROM ratings"), &["the store refused"]).await;
}

#[tokio::test]
async fn assert_passes_only_what_is_true() {
    let db = Db::new();
    db.run("ASSERT (SELECT CAST(1 AS INT)) < 2; ASSERT true AS 'fine'").await;
    db.assert_fails("ASSERT 1 > 2 AS 'too low'", &["assertion failed: too low"]).await;
    db.assert_fails("ASSERT (SELECT 1 WHERE false) = 1", &["assertion failed", "WHERE false"]).await;
    db.assert_fails("ASSERT 1", &["true or false"]).await;
}

#[tokio::test]
async fn a_parameter_is_one_literal() {
    let db = with_ratings(Db::new());
    let hostile = "x'; DROP MODEL m; --";
    let parameters =
        Parameters::from_iter([("text", hostile), ("zip", "007"), ("rank", "3"), ("low", "-1.5"), ("seed", "-7")]);
    let train =
        create("m", "num_factors = $rank, seed = $seed", "SELECT $text AS user, $zip AS item, 1-$low AS rating");
    db.session.sql_with(&train, &parameters).await.unwrap();
    let rows = db.run("SELECT user, item, score FROM ML.RECOMMEND(MODEL m, exclude_seen => false)").await;
    assert_eq!(rows, [json!({"user": hostile, "item": "007", "score": 2.5})]);

    // The statement is recorded with its values, and runs as it stands.
    db.run(db.value("SELECT statement FROM cairnflow.runs").await.as_str().unwrap()).await;
    assert_eq!(db.run("SELECT user, item, score FROM ML.RECOMMEND(MODEL m, exclude_seen => false)").await, rows);
    db.assert_fails(&train, &["$rank has no value"]).await;

    assert!(db.session.sql_with("SELECT 10 $low", &parameters).await.is_err());
    let cast = db.session.sql_with("SELECT 1 WHERE $seed::VARCHAR = '-7'", &parameters).await.unwrap();
    assert_eq!(cast.count().await.unwrap(), 1);
}

#[test]
fn a_script_is_split_at_semicolons_outside_strings_and_comments() {
    let script = "-- é;\r\nSELECT ';é''' /* ; */;; SELECT $$;$$\n; SELECT 'open;";
    assert_eq!(split_statements(script), (vec!["SELECT ';é''' /* ; */", "SELECT $$;$$\n"], "SELECT 'open;"));
    assert_eq!(split_statements("SELECT 1; -- the end\n"), (vec!["SELECT 1"], ""));
}

#[tokio::test]
async fn no_secret_reaches_an_error_or_the_lineage() {
    let (db, url) = (with_ratings(Db::new()), "'postgresql://reader:hunter2@127.0.0.1:1/shop'");
    db.run(&create("m", "seed = 0", &format!("SELECT *, {url} AS origin FROM ratings"))).await;
    let recorded =
        json!([db.run("SELECT * FROM cairnflow.lineage").await, db.run("SELECT * FROM cairnflow.runs").await])
            .to_string();
    assert!(recorded.contains("127.0.0.1:1/shop") && !recorded.contains("hunter2"));
    let unquoted = db.try_run("ATTACH 'x' AS y OPTIONS (password = hunter-two)").await.unwrap_err();
    assert!(!unquoted.to_string().contains("hunter"), "{unquoted}");
    let misplaced = [
        "ATTACH x 'password=hunter2'",
        "CREATE EXTERNAL TABLE t STORED AS POSTGRES LOCATION 'x' OPTIONS (user 'b' 'hunter2')",
    ];
    let with_url =
        [format!("CREATE EXTERNAL TABLE t {url}"), format!("ATTACH {url} AS shop"), format!("DROP MODEL m {url}")];
    for statement in with_url.into_iter().chain(misplaced.map(str::to_owned)) {
        assert!(!db.try_run(&statement).await.unwrap_err().to_string().contains("hunter2"));
    }
}
