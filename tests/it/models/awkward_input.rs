//! The inputs that hurt the users of other ALS libraries.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use datafusion::arrow::datatypes::DataType;
use datafusion::logical_expr::{ColumnarValue, Volatility, create_udf};
use serde_json::json;

use crate::support::{Db, Rating, column, create, floats, stars};

const MODES: [&str; 4] =
    ["seed = 0", "solver = 'exact'", "feedback_type = 'implicit'", "feedback_type = 'implicit', solver = 'exact'"];

#[tokio::test]
async fn degenerate_problems_give_finite_factors() {
    let db = Db::new();
    let identity: Vec<Rating> = (0..10).map(|id| (id, id, 1.0)).collect();
    let one_hostile_user = [stars(1), vec![(999, 1, -3.0), (999, 2, -1.0)]].concat();
    for ratings in [identity, one_hostile_user, vec![(1, 1, 0.0)], vec![(1, 1, 3e37), (2, 1, -3e37), (2, 2, 1e-37)]] {
        db.put("ratings", &ratings);
        for (mode, ridge) in MODES
            .into_iter()
            .flat_map(|mode| ["l2_reg = 0", "reg_param = 0.1", "nonnegative = true"].map(|ridge| (mode, ridge)))
        {
            db.train(&format!("num_factors = 15, max_iterations = 8, {mode}, {ridge}")).await;
            assert!(db.factors("m").await.concat().iter().all(|row| floats(&row["features"]).len() == 15));
        }
    }
}

#[tokio::test]
async fn the_loss_never_rises_in_hundreds_of_iterations() {
    let db = Db::new();
    db.put("ratings", &stars(2)[..200]);
    for mode in MODES {
        db.train(&format!("num_factors = 4, max_iterations = 400, {mode}")).await;
        let losses = column(&db.run("SELECT loss FROM ML.TRAINING_INFO(MODEL m) ORDER BY iteration").await, "loss");
        assert_eq!(losses.len(), 400);
        assert!(losses.windows(2).all(|pair| pair[1] <= pair[0] * (1.0 + 1e-5)), "{mode}");
    }
}

#[tokio::test]
async fn ids_come_back_exactly_with_their_type_and_name() {
    let db = Db::new();
    let cases = [
        ("Int64", "(-9223372036854775807), (9007199254740992), (9007199254740993), (9223372036854775807)"),
        ("UInt64", "(0), (18446744073709551614), (18446744073709551615)"),
        ("Int8", "(-128), (0), (127)"),
        ("Utf8", "(''), (' 7'), ('007'), ('7'), ('a rather long id, with ''quotes'''), ('ünï')"),
        ("LargeUtf8", "('a'), ('b')"),
        ("Utf8View", "('a'), ('an id longer than twelve bytes')"),
    ];
    for (data_type, values) in cases {
        db.run(&format!(
            "CREATE OR REPLACE TABLE ids AS SELECT arrow_cast(column1, '{data_type}') AS id FROM (VALUES {values})"
        ))
        .await;
        let pairs = r#"SELECT a.id AS "Who", b.id AS "What Thing" FROM ids a, ids b WHERE a.id <> b.id"#;
        db.run(&create(
            "m",
            "feedback_type = 'implicit', user_col = 'Who', item_col = 'What Thing', max_iterations = 1",
            pairs,
        ))
        .await;
        let unseen =
            r#"SELECT "Who" AS a, "What Thing" AS b, arrow_typeof("Who") AS t FROM ML.RECOMMEND(MODEL m) ORDER BY 1"#;
        assert_eq!(
            db.run(unseen).await,
            db.run(&format!("SELECT id AS a, id AS b, '{data_type}' AS t FROM ids ORDER BY id")).await
        );
    }
    db.assert_fails(
        &create("m", "seed = 0", "SELECT 1.5 AS user, 1 AS item, 1 AS rating"),
        &["'user'", "Float64", "CAST"],
    )
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn string_ids_train_as_integers_in_the_same_order_do() {
    let db = Db::new();
    db.run(
        "SET datafusion.execution.batch_size = 100; SET datafusion.execution.target_partitions = 4;
         CREATE TABLE ratings AS SELECT n * 7919 % 1009 AS user, n * n % 211 AS item, n % 5 AS rating FROM range(5000) t(n)",
    )
    .await;
    let features = async |query: &str| {
        db.run(&create("m", "num_factors = 3, max_iterations = 2", query)).await;
        db.factors("m").await.concat().into_iter().map(|row| row["features"].clone()).collect::<Vec<_>>()
    };
    let expected = features("SELECT * FROM ratings").await;
    // The first user is the empty string, and the others are too long to lie within a view.
    let user = "CASE WHEN user = 0 THEN '' ELSE 'é, a long name ' || lpad(user::VARCHAR, 4, '0') END";
    for item in ["item", "arrow_cast(lpad(item::VARCHAR, 3, '0'), 'LargeUtf8')"] {
        assert_eq!(features(&format!("SELECT {user} AS user, {item} AS item, rating FROM ratings")).await, expected);
    }
    let with_nulls = format!("SELECT nullif({user}, '') AS user, item, rating FROM ratings");
    db.assert_fails(&create("m", "seed = 0", &with_nulls), &["'user' has a NULL id in 5 rows"]).await;
}

#[tokio::test]
async fn a_repeated_pair_is_two_observations_or_one_sum() {
    let db = Db::new();
    let mut models = Vec::new();
    for extra in [vec![(0, 99, 1.0), (0, 99, 3.0)], vec![(0, 99, 4.0)]] {
        db.put("ratings", &[stars(3), extra].concat());
        db.train("feedback_type = 'implicit', max_iterations = 2").await;
        models.push(db.factors("m").await);
    }
    assert!(models[0] == models[1]);

    db.put("ratings", &[(0, 0, 1.0), (0, 0, 1.0), (0, 0, 4.0)]);
    db.train("l2_reg = 0, num_factors = 1, fit_intercept = false").await;
    assert!((db.number("SELECT score FROM ML.RECOMMEND(MODEL m, exclude_seen => false)").await - 2.0).abs() < 1e-4);
}

#[tokio::test]
async fn missing_values_are_errors_with_the_column_the_count_and_the_fix() {
    let db = Db::new();
    let train = |rows: &str| {
        create(
            "m",
            "seed = 0",
            &format!("SELECT * FROM (VALUES (1, 1, 4.0), (NULL, NULL, NULL), {rows}) AS t(user, item, rating)"),
        )
    };
    db.assert_fails(&train("(NULL, 1, 2.0), (NULL, 2, 2.0)"), &["'user'", "in 2 rows", r#"WHERE "user" IS NOT NULL"#])
        .await;
    db.assert_fails(&train("(1, NULL, 2.0)"), &["'item'", "in 1 row"]).await;
    db.assert_fails(&train("(1, 2, NULL)"), &["'rating'", "NULL", "in 1 row", "WHERE"]).await;
    db.assert_fails(
        &train("(1, 2, 'NaN'::DOUBLE), (1, 3, '-inf'::DOUBLE), (1, 4, 1e300)"),
        &["'rating'", "NaN or infinite", "in 3 rows"],
    )
    .await;
    db.assert_fails(&create("m", "seed = 0", "SELECT 1 AS user, 1 AS item, 1 AS rating WHERE false"), &["no rows"])
        .await;
    assert!(db.run("SHOW MODELS").await.is_empty());

    db.run(&train("(2, 2, 1.0)")).await;
    db.assert_noticed("from 2 ratings");
}

#[tokio::test]
async fn the_source_is_read_once() {
    let (db, reads) = (Db::new(), Arc::new(AtomicUsize::new(0)));
    let counter = reads.clone();
    let count = move |values: &[ColumnarValue]| {
        counter.fetch_add(values[0].to_array(1)?.len(), Ordering::Relaxed);
        Ok(values[0].clone())
    };
    db.session.context().register_udf(create_udf(
        "counted",
        vec![DataType::Int32],
        DataType::Int32,
        Volatility::Volatile,
        Arc::new(count),
    ));
    db.put("ratings", &stars(4));
    let options = "checkpoint_interval = 1, max_iterations = 3, num_factors = HPARAM_CANDIDATES([2, 3])";
    db.run(&create("m", options, "SELECT counted(user) AS user, item, rating + random() AS rating FROM ratings")).await;
    assert_eq!(reads.load(Ordering::Relaxed), stars(4).len());
}

#[tokio::test]
async fn a_ranking_is_never_padded() {
    let db = Db::new();
    db.put("ratings", &[(1, 1, 5.0), (1, 2, 3.0), (1, 3, 1.0), (2, 1, 4.0)]);
    db.train("seed = 0").await;
    let rows = db.run("SELECT user, item FROM ML.RECOMMEND(MODEL m, top_k => 9223372036854775807) ORDER BY item").await;
    assert_eq!(rows, [json!({"user": 2, "item": 2}), json!({"user": 2, "item": 3})]);
}

#[tokio::test]
async fn implicit_data_counts_rows_only_when_that_is_all_it_can_mean() {
    let db = Db::new();
    db.put("ratings", &stars(5));
    db.run(&create("ones", "feedback_type = 'implicit'", "SELECT user, item, 1 AS rating FROM ratings")).await;
    db.run(&create("pairs", "feedback_type = 'implicit'", "SELECT item, user FROM ratings")).await;
    assert!(db.factors("ones").await == db.factors("pairs").await);
    db.assert_fails(
        &create("m", "feedback_type = 'implicit'", "SELECT user, item, rating AS plays FROM ratings"),
        &["rating_col"],
    )
    .await;
}
