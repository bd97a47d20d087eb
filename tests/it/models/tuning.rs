//! Early stopping, candidates and warm starts.

use crate::support::{Db, Rating, column, create, planted, stars};

#[tokio::test]
async fn early_stopping_ends_with_the_first_round_that_gains_too_little() {
    let db = Db::new();
    db.put("ratings", &planted(1, (100, 60), 3, 0.4, 0.1));
    for (options, watched) in [("seed = 0", "loss"), ("data_split_eval_fraction = 0.2", "eval_loss")] {
        db.train(&format!("early_stop = true, min_rel_progress = 0.003, max_iterations = 500, l2_reg = 1, {options}"))
            .await;
        let losses = column(&db.run("SELECT * FROM ML.TRAINING_INFO(MODEL m)").await, watched);
        let gains: Vec<f64> = losses.windows(2).map(|pair| 1.0 - pair[1] / pair[0]).collect();
        assert!(gains.len() > 2 && gains.iter().position(|&gain| gain <= 0.003) == Some(gains.len() - 1), "{gains:?}");
    }
    // What was held out of training has still been seen.
    assert_eq!(
        db.value("SELECT count(*) FROM ML.RECOMMEND(MODEL m, top_k => 99) JOIN ratings USING (user, item)").await,
        0
    );
}

#[tokio::test]
async fn the_trial_that_is_best_on_held_out_data_is_kept() {
    let db = Db::new();
    db.put("ratings", &planted(2, (100, 60), 3, 0.4, 0.1));
    for (feedback, knob) in [("explicit", "l2_reg"), ("implicit", "wals_alpha")] {
        let shared = format!("feedback_type = '{feedback}', max_iterations = 6, data_split_eval_fraction = 0.1");
        db.train(&format!(
            "{shared}, num_factors = HPARAM_CANDIDATES([1, 3, 2]), {knob} = HPARAM_CANDIDATES([50, 0.5])"
        ))
        .await;
        let trials = db.run("SELECT * FROM ML.TRIAL_INFO(MODEL m) ORDER BY eval_loss").await;
        assert!(
            trials.len() == 6 && trials.iter().enumerate().all(|(place, trial)| trial["is_optimal"] == (place == 0))
        );
        assert!(feedback == "implicit" || (trials[0]["num_factors"] == 3 && trials[0]["l2_reg"] == 0.5));

        let alone = format!("{shared}, num_factors = {}, {knob} = {}", trials[0]["num_factors"], trials[0][knob]);
        db.run(&create("alone", &alone, "SELECT * FROM ratings")).await;
        assert!(db.factors("m").await == db.factors("alone").await);
    }
}

#[tokio::test]
async fn a_warm_start_reaches_a_cold_runs_loss_in_a_third_of_the_iterations() {
    let db = Db::new();
    let all = planted(3, (300, 120), 6, 0.2, 0.2);
    // Tonight has a new user, a new item and 1% more rows, and one user has gone.
    let is_new = |place: usize, rating: &Rating| place.is_multiple_of(100) || rating.0 == 0 || rating.1 == 0;
    let last_night: Vec<Rating> =
        all.iter().enumerate().filter(|(place, rating)| !is_new(*place, rating)).map(|(_, rating)| *rating).collect();
    for options in ["num_factors = 8, l2_reg = 2", "num_factors = 8, feedback_type = 'implicit'"] {
        db.run("DROP MODEL IF EXISTS m").await;
        db.put("ratings", &last_night);
        db.train(&format!("{options}, max_iterations = 12, warm_start_from = 'm'")).await;
        db.assert_noticed("starting cold, because model 'm' does not exist yet");

        db.put("ratings", &all.iter().copied().filter(|rating| rating.0 != 1).collect::<Vec<_>>());
        db.run(&create("cold", &format!("{options}, max_iterations = 12"), "SELECT * FROM ratings")).await;
        db.train(&format!("{options}, max_iterations = 4, warm_start_from = 'M'")).await;
        let (warm, cold) =
            ("SELECT min(loss) FROM ML.TRAINING_INFO(MODEL m)", "SELECT min(loss) FROM ML.TRAINING_INFO(MODEL cold)");
        assert!(db.number(warm).await <= db.number(cold).await * 1.002, "{options}");
        assert_eq!(
            db.value("SELECT array_agg(id) FROM ML.USER_FACTORS(MODEL m) WHERE id < 3").await,
            serde_json::json!([0, 2])
        );
    }
}

#[tokio::test]
async fn a_warm_start_may_change_the_rank_or_share_no_user() {
    let db = Db::new();
    db.put("ratings", &stars(4));
    db.train("num_factors = 2, l2_reg = 1").await;
    let narrow = db.number("SELECT rmse FROM ML.EVALUATE(MODEL m, TABLE ratings)").await;
    db.train("num_factors = 20, l2_reg = 1, warm_start_from = 'm'").await;
    assert!(db.number("SELECT rmse FROM ML.EVALUATE(MODEL m, TABLE ratings)").await < 0.7 * narrow);

    db.run(&create("m", "warm_start_from = 'm'", "SELECT 'u' || user AS user, item, rating FROM ratings")).await;
    db.assert_noticed("knows none of these users");
}
