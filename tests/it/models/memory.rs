//! Training under a memory limit.

use cairnflow::Session;
use cairnflow::stores::Store;

use crate::support::{Db, create};

/// 600,000 ratings: 7 MB as rows, and three blocks a side.
const RATINGS: &str = "SELECT (n % 3001)::INT AS user, (n * 7 % 1009)::INT AS item, (n % 5 + 1)::REAL AS rating FROM range(600000) AS t(n)";

fn limited(bytes: usize) -> Db {
    Db::with(Session::builder().store(Store::in_memory()).threads(2).memory_limit(bytes))
}

#[tokio::test]
async fn ratings_past_the_limit_spill_and_give_the_same_model() {
    let statement = create("m", "num_factors = 8, max_iterations = 2, checkpoint_interval = 1", RATINGS);
    let (roomy, tight) = (Db::new(), limited(3 << 20));
    let mut spills = Vec::new();
    for db in [&roomy, &tight] {
        let plan = db.run(&format!("EXPLAIN ANALYZE {statement}")).await[0]["plan"].as_str().unwrap().to_owned();
        spills.push(!plan.lines().next().unwrap().contains("spilled_bytes=0.0 B"));
        assert_eq!(db.session.context().runtime_env().memory_pool.reserved(), 0);
    }
    assert_eq!(spills, [false, true]);
    assert!(roomy.factors("m").await == tight.factors("m").await);
    let some = "SELECT * FROM ML.RECOMMEND(MODEL m) WHERE user % 500 = 0";
    assert_eq!(roomy.run(some).await, tight.run(some).await);
}

#[tokio::test]
async fn factors_past_the_limit_are_refused_with_their_size() {
    let statement = create("m", "num_factors = 1024", &format!("{RATINGS} LIMIT 10000"));
    limited(3 << 20)
        .assert_fails(&statement, &["15.7 MB is needed", "3001 users and 1009 items at rank 1024", "limit of 3.0 MB"])
        .await;
}
