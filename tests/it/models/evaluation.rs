//! `ML.EVALUATE` against the textbook definitions, written in SQL.

use serde_json::{Value, json};

use crate::support::{Db, Rating, stars};

async fn split(options: &str) -> Db {
    let db = Db::new();
    let (test, train): (Vec<Rating>, Vec<Rating>) =
        stars(1).into_iter().partition(|(user, item, _)| (user * 41 + item * item) % 23 < 6);
    db.put("ratings", &train);
    db.put("known", &test);
    db.put("test", &[test, vec![(999, 1, 5.0), (1, 999, 5.0), (998, 998, 5.0)]].concat());
    db.train(options).await;
    db
}

fn assert_close(ours: &Value, expected: &Value) {
    for (metric, expected) in expected.as_object().unwrap() {
        assert!(
            (ours[metric].as_f64().unwrap() - expected.as_f64().unwrap()).abs() < 1e-6,
            "{metric}: {ours} against {expected}"
        );
    }
}

#[tokio::test]
async fn explicit_metrics_are_over_the_rows_with_known_ids() {
    let db = split("l2_reg = 2").await;
    let expected = "SELECT sqrt(avg(e * e)) AS rmse, avg(abs(e)) AS mean_absolute_error, 1 - avg(e * e) / var_pop(rating) AS r2_score,
                           count(*) AS rows_evaluated, 3 AS rows_skipped
                    FROM (SELECT rating, rating::DOUBLE - predicted_rating AS e FROM ML.PREDICT(MODEL m, TABLE known))";
    assert_close(&db.run("SELECT * FROM ML.EVALUATE(MODEL m, TABLE test)").await[0], &db.run(expected).await[0]);

    let nothing_known = db.run("SELECT * FROM ML.EVALUATE(MODEL m, (SELECT * FROM test WHERE user > 900))").await;
    assert_eq!(
        nothing_known,
        [json!({"rmse": null, "mean_absolute_error": null, "r2_score": null, "rows_evaluated": 0, "rows_skipped": 2})]
    );
}

#[tokio::test]
async fn implicit_metrics_judge_the_top_unseen_items() {
    let db = split("feedback_type = 'implicit', num_factors = 4").await;
    let expected = "
        WITH wanted AS (SELECT user, count(*)::DOUBLE AS n FROM known GROUP BY user),
        hits AS (SELECT user, rank::DOUBLE AS rank, row_number() OVER (PARTITION BY user ORDER BY rank) AS so_far
                 FROM ML.RECOMMEND(MODEL m, top_k => 5) JOIN known USING (user, item)),
        found AS (SELECT user, count(*) AS hits, sum(so_far / rank) AS precisions, sum(1 / log2(rank + 1)) AS gain FROM hits GROUP BY user),
        best AS (SELECT user, sum(1 / log2(place + 1.0)) AS best FROM wanted JOIN generate_series(1, 5) t(place) ON place <= n GROUP BY user)
        SELECT sum(hits / 5.0) / count(*) AS precision, sum(hits / n) / count(*) AS recall, sum(gain / best) / count(*) AS ndcg,
               sum(precisions / least(n, 5)) / count(*) AS mean_average_precision, sum(n) AS rows_evaluated, 3 AS rows_skipped
        FROM wanted JOIN best USING (user) LEFT JOIN found USING (user)";
    let expected = &db.run(expected).await[0];
    assert!(expected["recall"].as_f64().unwrap() > 0.05);
    assert_close(&db.run("SELECT * FROM ML.EVALUATE(MODEL m, TABLE test, top_k => 5)").await[0], expected);
    assert_close(
        &db.run("SELECT * FROM ML.EVALUATE(MODEL m, (SELECT user, item FROM test), top_k => 5)").await[0],
        expected,
    );
}
