//! The `ML.*` calls against the same thing in plain SQL.

use serde_json::{Value, json};

use crate::support::{Db, column, create, floats, stars};

async fn trained(options: &str) -> Db {
    let db = Db::new();
    // Items 100 to 103 are rated alike, so their scores tie.
    db.put("ratings", &[stars(1), (100..104).flat_map(|item| [(0, item, 5.0), (1, item, 5.0)]).collect()].concat());
    db.train(&format!("num_factors = 6, {options}")).await;
    db.run(
        "CREATE TABLE pairs AS SELECT * FROM (SELECT DISTINCT user FROM ratings), (SELECT DISTINCT item FROM ratings)",
    )
    .await;
    db.run("CREATE TABLE unseen AS SELECT user, item FROM pairs EXCEPT SELECT user, item FROM ratings").await;
    db
}

async fn brute_force(db: &Db, pairs: &str, (asking, ranked): (&str, &str), k: usize) -> Vec<Value> {
    let rank = format!("row_number() OVER (PARTITION BY {asking} ORDER BY predicted_rating DESC, {ranked})");
    let scored =
        format!("SELECT user, item, predicted_rating AS score, {rank} AS rank FROM ML.PREDICT(MODEL m, {pairs})");
    db.run(&format!("SELECT * FROM ({scored}) WHERE rank <= {k} ORDER BY {asking}, rank")).await
}

#[tokio::test]
async fn every_form_of_recommend_is_the_brute_force_ranking() {
    for options in ["l2_reg = 1", "feedback_type = 'implicit'"] {
        let (db, for_users) = (trained(options).await, ("user", "item"));
        let cases = [
            ("", "TABLE unseen", for_users, 10),
            (", top_k => 100, exclude_seen => false", "TABLE pairs", for_users, 100),
            (
                ", (SELECT user FROM ratings WHERE user % 7 = 0), top_k => 3",
                "(SELECT * FROM unseen WHERE user % 7 = 0)",
                for_users,
                3,
            ),
            (
                ", candidates => (SELECT item FROM ratings WHERE item > 30)",
                "(SELECT * FROM unseen WHERE item > 30)",
                for_users,
                10,
            ),
            (
                ", (SELECT item FROM ratings WHERE item < 9), top_k => 4",
                "(SELECT * FROM unseen WHERE item < 9)",
                ("item", "user"),
                4,
            ),
        ];
        for (arguments, pairs, sides, k) in cases {
            assert_eq!(
                db.run(&format!("SELECT * FROM ML.RECOMMEND(MODEL m{arguments})")).await,
                brute_force(&db, pairs, sides, k).await,
                "{arguments}"
            );
        }

        let direct = db.session.model("m").await.unwrap().recommend_for(7_i64, 10).await.unwrap();
        let in_sql = db.run("SELECT * FROM ML.RECOMMEND(MODEL m) WHERE user = 7").await;
        assert!(direct.iter().map(|best| best.item.to_string()).eq(in_sql.iter().map(|row| row["item"].to_string())));
    }
}

#[tokio::test]
async fn a_filter_on_the_user_moves_below_the_ranking_and_no_other_does() {
    let db = trained("seed = 0").await;
    let query = "SELECT * FROM ML.RECOMMEND(MODEL m, candidates => TABLE ratings) r WHERE r.user = 7 AND item % 2 = 0";
    for query in [
        query.to_owned(),
        query.replace('*', "item"),
        query.replace('*', "count(*)"),
        format!("{query} ORDER BY score LIMIT 1"),
    ] {
        let plan = db.run(&format!("EXPLAIN {query}")).await[1]["plan"].to_string();
        let (above, below) = plan.split_once("ModelCallExec").unwrap();
        assert!(below.contains("user@0 = 7") && !above.contains("= 7") && above.contains("% 2"), "{plan}");
    }
    assert!(db.run("SELECT * FROM ML.EVALUATE(MODEL m, TABLE ratings) WHERE random() > 2").await.is_empty());
    let sampled = "SELECT * FROM ML.RECOMMEND(MODEL m, candidates => TABLE pairs, top_k => 1) WHERE random() < 0.5";
    assert_eq!(
        db.value(&format!("SELECT count(*) FROM ({sampled} EXCEPT SELECT * FROM ML.RECOMMEND(MODEL m))")).await,
        0
    );
    assert!(
        !db.run(&format!("EXPLAIN {sampled}")).await[1]["plan"]
            .to_string()
            .split_once("ModelCallExec")
            .unwrap()
            .1
            .contains("random")
    );
    assert_eq!(db.value("SELECT count(*) FROM (SELECT * FROM ML.RECOMMEND(MODEL m) LIMIT 15) WHERE user = 1").await, 5);

    let mut expected = db.run("SELECT * FROM ML.RECOMMEND(MODEL m)").await;
    expected.retain(|row| row["user"] == 7 && row["item"].as_i64().unwrap() % 2 == 0);
    assert_eq!(db.run(query).await, expected);
}

#[tokio::test]
async fn unknown_ids_get_the_known_intercepts_or_nothing() {
    let db = trained("seed = 0").await;
    let query = "SELECT * FROM ML.PREDICT(MODEL m, (SELECT * FROM (VALUES (0, 0), (0, 999), (999, 0), (NULL, 5000000000)) AS t(user, item)))";
    let [users, items] = db.factors("m").await;
    let (user, item, mean) = (
        users[0]["intercept"].as_f64().unwrap(),
        items[0]["intercept"].as_f64().unwrap(),
        db.number("SELECT avg(rating) FROM ratings").await,
    );
    let product: f64 =
        floats(&users[0]["features"]).iter().zip(floats(&items[0]["features"])).map(|(a, b)| a * b).sum();
    for (predicted, expected) in column(&db.run(query).await, "predicted_rating").into_iter().zip([
        user + item + product,
        user,
        mean + item,
        mean,
    ]) {
        assert!((predicted - expected).abs() < 1e-5, "{predicted} against {expected}");
    }

    let as_text = "SELECT DISTINCT user FROM ML.RECOMMEND(MODEL m, (SELECT unnest(['7', '007', 'ann']) AS user))";
    assert_eq!(db.run(as_text).await, [json!({"user": 7})]);
    db.assert_noticed("skipped 2 input rows with an unknown user");

    db.train("fit_intercept = false").await;
    assert_eq!(db.run(query).await.iter().filter(|row| row["predicted_rating"].is_null()).count(), 3);
}

#[tokio::test]
async fn folding_in_a_known_users_ratings_gives_their_recommendations() {
    for options in
        ["solver = 'exact'", "solver = 'exact', feedback_type = 'implicit'", "solver = 'exact', fit_intercept = false"]
    {
        let db = trained(options).await;
        let newcomer = "SELECT 'new' AS user, item, rating FROM ratings WHERE user = 9 UNION ALL VALUES ('new', 777, 1.0), ('lost', 777, 1.0)";
        let folded = db.run(&format!("SELECT * FROM ML.FOLD_IN(MODEL m, ({newcomer}), top_k => 30)")).await;
        let known = db.run("SELECT * FROM ML.RECOMMEND(MODEL m, top_k => 30) WHERE user = 9").await;
        assert!(folded.len() == known.len() && folded.iter().all(|row| row["user"] == "new"));
        assert!(
            column(&folded, "score").iter().zip(column(&known, "score")).all(|(a, b)| (a - b).abs() < 1e-3),
            "{options}"
        );
        db.assert_noticed("skipped 2 input rows with an unknown item");
    }
}

#[tokio::test]
async fn similar_rows_are_those_of_the_greatest_cosine() {
    let db = trained("l2_reg = 1").await;
    let [users, items] = db.factors("m").await;
    for (side, rows) in [("user", users), ("item", items)] {
        let dot = |a: &Value, b: &Value| {
            floats(&a["features"]).iter().zip(floats(&b["features"])).map(|(a, b)| a * b).sum::<f64>()
        };
        let own = &rows[3];
        let others = rows.iter().filter(|row| *row != own);
        let mut cosines: Vec<_> =
            others.map(|row| (dot(own, row) / (dot(own, own) * dot(row, row)).sqrt(), &row["id"])).collect();
        cosines.sort_by(|a, b| b.0.total_cmp(&a.0));
        let similar = db.run(&format!("SELECT * FROM ML.SIMILAR_{side}S(MODEL m, top_k => 5) WHERE {side} = 3")).await;
        assert_eq!(similar.len(), 5);
        for (row, (cosine, id)) in similar.iter().zip(cosines) {
            assert!(row[format!("similar_{side}")] == *id && (row["score"].as_f64().unwrap() - cosine).abs() < 1e-5);
        }
    }
}

#[tokio::test]
async fn calls_stand_wherever_a_table_can() {
    let db = trained("seed = 0").await;
    let nested = "WITH few AS (SELECT 1 AS user) SELECT count(*) FROM ML.PREDICT(MODEL m, (SELECT * FROM ml.recommend(model M, table few))) WHERE score = predicted_rating";
    assert_eq!(db.value(nested).await, 10);
    db.run("CREATE VIEW best AS SELECT * FROM ML.RECOMMEND(MODEL m, top_k => 1); COPY best TO '{dir}/best.parquet'")
        .await;
    assert_eq!(
        db.value("SELECT count(*) FROM ML.PREDICT(MODEL m, TABLE '{dir}/best.parquet') JOIN best USING (user, item)")
            .await,
        60
    );
    assert_eq!(db.value("SELECT 'ML.RECOMMEND(MODEL x)' -- ML.PREDICT(MODEL y").await, "ML.RECOMMEND(MODEL x)");

    db.run(&create("distilled", "rating_col = 'score'", "SELECT * FROM ML.RECOMMEND(MODEL m)")).await;
    db.run(&create("smoothed", "rating_col = 'predicted_rating'", "SELECT * FROM ML.PREDICT(MODEL m, TABLE pairs)"))
        .await;
    let sources = "SELECT array_agg(model || ' ' || name) FROM cairnflow.lineage WHERE model <> 'm' AND kind = 'input'";
    assert_eq!(db.value(sources).await, json!(["distilled m", "smoothed m", "smoothed pairs"]));
}

#[tokio::test]
async fn a_wrong_call_says_what_is_wrong() {
    let db = trained("seed = 0").await;
    let cases = [
        ("ML.RECOMEND(MODEL m)", "try ML.RECOMMEND"),
        ("ML.RECOMMEND(MODEL mm)", "did you mean 'm'"),
        ("ML.RECOMMEND(m)", "MODEL name"),
        ("ML.RECOMMEND(MODEL m, topk => 3)", "did you mean 'top_k'"),
        ("ML.RECOMMEND(MODEL m, top_k => 0)", "at least 1"),
        ("ML.RECOMMEND(MODEL m, top_k => -1)", "whole number"),
        ("ML.RECOMMEND(MODEL m, ratings)", "TABLE name"),
        ("ML.RECOMMEND(MODEL m, (SELECT 1 AS who))", "no column 'user'"),
        ("ML.PREDICT(MODEL m)", "needs an input"),
        ("ML.USER_FACTORS(MODEL m, TABLE ratings)", "takes no input"),
        ("ML.RECOMMEND(MODEL", "identifier"),
    ];
    for (call, message) in cases {
        db.assert_fails(&format!("SELECT * FROM {call}"), &[message]).await;
    }
}

#[tokio::test]
async fn a_call_that_was_probably_not_meant_says_so() {
    let db = Db::new();
    db.put("ratings", &stars(1));
    db.train("feedback_type = 'implicit', max_iterations = 2").await;
    db.run("SELECT * FROM ML.RECOMMEND(MODEL m, (SELECT 1 AS user_id, 1 AS item))").await;
    db.assert_noticed("no column 'user', so users are ranked");
    db.run("SELECT * FROM ML.EVALUATE(MODEL m, TABLE ratings)").await;
    db.assert_noticed("exclude_seen => false");
    db.assert_fails("SELECT * FROM ML.RECOMMEND(MODEL m, (SELECT 1 AS users))", &[r#""users" AS "user""#]).await;
    db.assert_fails(&create("m", "seed = 0", "SELECT user, item FROM ratings"), &["feedback_type = 'implicit'"]).await;
}
