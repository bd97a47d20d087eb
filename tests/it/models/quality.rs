//! Training against independent answers.

use std::collections::HashMap;

use cairnflow::Session;
use cairnflow::stores::Store;
use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use serde_json::Value;

use crate::support::{Db, Rating, column, create, floats, planted, public_data, stars};

#[tokio::test]
async fn the_defaults_beat_spark_on_movielens() {
    let Some(folder) = public_data("ml-latest-small") else { return };
    let rows = |test: &str| {
        format!(r#"SELECT * FROM '{}/ratings.csv' WHERE ("userId" + "movieId") % 5 {test} 0"#, folder.display())
    };
    let db = Db::new();
    db.run(&create("m", "user_col = 'userId', item_col = 'movieId'", &rows("<>"))).await;
    let metrics = &db.run(&format!("SELECT * FROM ML.EVALUATE(MODEL m, ({}))", rows("="))).await[0];
    assert_eq!(metrics["rows_evaluated"], 19_246);
    assert!(metrics["rmse"].as_f64().unwrap() <= 0.85, "{metrics}");
}

fn by_id(rows: &[Value]) -> HashMap<i32, Vec<f64>> {
    rows.iter().map(|row| (row["id"].as_i64().unwrap() as i32, floats(&row["features"]))).collect()
}

/// Gauss-Jordan elimination on a positive definite matrix with the right-hand side as its last column.
fn solve(mut rows: Vec<Vec<f64>>) -> Vec<f64> {
    for pivot in 0..rows.len() {
        let lead = rows[pivot].clone();
        for (index, row) in rows.iter_mut().enumerate() {
            let (scale, keep) =
                if index == pivot { (-1.0 / lead[pivot], 0.0) } else { (row[pivot] / lead[pivot], 1.0) };
            row.iter_mut().zip(&lead).for_each(|(value, lead)| *value = keep * *value - scale * lead);
        }
    }
    rows.iter().map(|row| row[rows.len()]).collect()
}

/// A user's factors as Spark defines them, given the items'.
fn spark_user(own: &[Rating], items: &HashMap<i32, Vec<f64>>, reg_param: f64, alpha: Option<f64>) -> Vec<f64> {
    let rank = items.values().next().unwrap().len();
    let mut system = vec![vec![0.0; rank + 1]; rank];
    let mut add = |y: &[f64], weight: f64, target: f64| {
        for (row, &left) in system.iter_mut().zip(y) {
            row.iter_mut().zip(y).for_each(|(sum, right)| *sum += weight * left * right);
            row[rank] += target * left;
        }
    };
    items.values().filter(|_| alpha.is_some()).for_each(|y| add(y, 1.0, 0.0));
    for &(_, item, rating) in own {
        match alpha.map(|alpha| alpha * f64::from(rating.abs())) {
            None => add(&items[&item], 1.0, rating.into()),
            Some(extra) => add(&items[&item], extra, if rating > 0.0 { 1.0 + extra } else { 0.0 }),
        }
    }
    let counted = own.iter().filter(|rating| alpha.is_none() || rating.2 > 0.0).count();
    (0..rank).for_each(|d| system[d][d] += reg_param * counted as f64);
    solve(system)
}

#[tokio::test]
async fn exact_user_factors_solve_sparks_normal_equations() {
    let db = Db::new();
    let ratings: Vec<Rating> = stars(1).into_iter().map(|(user, item, stars)| (user, item, stars - 2.0)).collect();
    db.put("ratings", &ratings);
    for (rank, alpha) in [(1, None), (7, None), (33, None), (1, Some(2.0)), (7, Some(40.0)), (33, Some(2.0))] {
        let feedback = alpha.map_or("fit_intercept = false".to_owned(), |alpha| {
            format!("feedback_type = 'implicit', wals_alpha = {alpha}")
        });
        db.train(&format!("solver = 'exact', reg_param = 0.1, max_iterations = 3, num_factors = {rank}, {feedback}"))
            .await;
        let [users, items] = db.factors("m").await.map(|rows| by_id(&rows));
        for own in ratings.chunk_by(|a, b| a.0 == b.0) {
            for (ours, sparks) in users[&own[0].0].iter().zip(spark_user(own, &items, 0.1, alpha)) {
                assert!((ours - sparks).abs() < 1e-4, "rank {rank}, alpha {alpha:?}: {ours} against {sparks}");
            }
        }
    }
}

#[tokio::test]
async fn planted_matrices_are_recovered_as_well_as_spark_demands() {
    let db = Db::new();
    for (rank, noise, ridge, limit) in [(1, 0.0, 1e-5, 0.001), (2, 0.01, 1e-3, 0.03)] {
        for (seed, solver) in [(1, "auto"), (2, "auto"), (3, "exact")] {
            let mut all = planted(seed, (20, 40), rank, 0.9, noise);
            all.shuffle(&mut StdRng::seed_from_u64(seed));
            let (train, test) = all.split_at(all.len() * 2 / 3);
            db.put("ratings", train);
            db.put("test", test);
            db.train(&format!("num_factors = {rank}, reg_param = {ridge}, fit_intercept = false, solver = '{solver}'"))
                .await;
            let rmse = db.number("SELECT rmse FROM ML.EVALUATE(MODEL m, TABLE test)").await;
            assert!(rmse < limit, "rank {rank}, seed {seed}: {rmse}");
        }
    }
}

#[tokio::test]
async fn the_model_depends_on_neither_threads_nor_row_order() {
    let mut ratings = planted(4, (500, 60), 3, 0.5, 0.3);
    ratings.extend_from_within(..50);
    for options in [
        "seed = 3",
        "feedback_type = 'implicit'",
        "solver = 'exact', data_split_eval_fraction = 0.2",
        "nonnegative = true",
    ] {
        let mut models = Vec::new();
        for threads in [1, 3] {
            let db = Db::with(Session::builder().store(Store::in_memory()).threads(threads));
            ratings.shuffle(&mut StdRng::seed_from_u64(threads as u64));
            db.put("ratings", &ratings);
            db.train(&format!("max_iterations = 3, num_factors = 9, {options}")).await;
            models.push((db.factors("m").await, db.run("SELECT loss, eval_loss FROM ML.TRAINING_INFO(MODEL m)").await));
        }
        assert!(models[0] == models[1], "{options}");
    }
}

#[tokio::test]
async fn the_defaults_follow_the_scale_of_the_ratings() {
    let db = Db::new();
    let cases = [
        ("seed = 0", 1e6, 0.0, 1e6),
        ("seed = 0", 20.0, 100.0, 20.0),
        ("fit_intercept = false", 1e-9, 0.0, 1e-9),
        ("feedback_type = 'implicit'", 1e4, 0.0, 1.0),
    ];
    for (options, times, plus, score_times) in cases {
        let mut scores = Vec::new();
        for (times, plus) in [(1.0, 0.0), (times, plus)] {
            db.put(
                "ratings",
                &stars(5).into_iter().map(|(user, item, stars)| (user, item, stars * times + plus)).collect::<Vec<_>>(),
            );
            db.train(options).await;
            scores.push(column(
                &db.run("SELECT predicted_rating FROM ML.PREDICT(MODEL m, TABLE ratings)").await,
                "predicted_rating",
            ));
        }
        assert!(
            scores[0]
                .iter()
                .zip(&scores[1])
                .all(|(plain, scaled)| (plain - (scaled - f64::from(plus)) / score_times).abs() < 1e-2),
            "{options}"
        );
    }
}

#[tokio::test]
async fn the_reported_loss_is_the_objective() {
    let db = Db::new();
    db.put("ratings", &stars(6));
    db.train("l2_reg = 2.5, fit_intercept = false, num_factors = 5, max_iterations = 4").await;
    let errors =
        db.number("SELECT sum(power(rating - predicted_rating, 2)) FROM ML.PREDICT(MODEL m, TABLE ratings)").await;
    let lengths: f64 =
        db.factors("m").await.concat().iter().flat_map(|row| floats(&row["features"])).map(|x| x * x).sum();
    let reported = db.number("SELECT loss FROM ML.TRAINING_INFO(MODEL m) WHERE iteration = 3").await;
    assert!((reported * stars(6).len() as f64 / (errors + 2.5 * lengths) - 1.0).abs() < 1e-4);
}

#[tokio::test]
async fn a_weak_ridge_ends_evenly_shared_between_users_and_items() {
    let db = Db::new();
    db.put("ratings", &stars(1));
    db.train("feedback_type = 'implicit', num_factors = 4, wals_alpha = 5, l2_reg = 0.5, max_iterations = 5").await;
    let squares = |rows: Vec<Value>| rows.iter().flat_map(|row| floats(&row["features"])).map(|x| x * x).sum::<f64>();
    let [users, items] = db.factors("m").await.map(squares);
    assert!((0.6..1.6).contains(&(users / items)), "{users} against {items}");
}

#[tokio::test]
async fn rank_1024_fits() {
    let db = Db::new();
    db.put("ratings", &stars(7));
    for solver in ["auto", "exact"] {
        db.train(&format!("num_factors = 1024, max_iterations = 2, l2_reg = 0.5, solver = '{solver}'")).await;
        assert_eq!(db.value("SELECT max(cardinality(features)) FROM ML.ITEM_FACTORS(MODEL m)").await, 1024);
        assert!(db.number("SELECT rmse FROM ML.EVALUATE(MODEL m, TABLE ratings)").await < 0.4);
    }
}

#[tokio::test]
async fn nonnegative_factors_fit_and_stay_nonnegative() {
    let db = Db::new();
    db.put("ratings", &stars(8));
    db.train("nonnegative = true, fit_intercept = false, reg_param = 0.02, num_factors = 8").await;
    assert!(db.factors("m").await.concat().iter().flat_map(|row| floats(&row["features"])).all(|x| x >= 0.0));
    assert!(db.number("SELECT rmse FROM ML.EVALUATE(MODEL m, TABLE ratings)").await < 0.45);
}
