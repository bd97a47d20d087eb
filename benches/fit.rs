//! A whole fit and the calls on its model, through the Rust API and SQL: `cargo bench --bench fit`.
#![allow(missing_docs)]

use cairnflow::Session;
use cairnflow::stores::Store;
use criterion::{Criterion, criterion_group, criterion_main};

/// A million ratings from 20,000 users, mostly of the first of 27,000 items.
const RATINGS: &str = "CREATE TABLE ratings AS
    SELECT (n % 20000)::INT AS user, (power(n * 7919 % 1000003 / 1000003.0, 3) * 27000)::INT AS item, (n % 9 % 5 + 1)::REAL AS rating
    FROM range(1000000) AS t(n)";

fn fit(criterion: &mut Criterion) {
    let (runtime, folder) = (tokio::runtime::Runtime::new().unwrap(), tempfile::tempdir().unwrap());
    let session = Session::builder().store(Store::open(folder.path().to_str().unwrap()).unwrap()).build().unwrap();
    let run = |sql: &str| runtime.block_on(async { session.sql(sql).await?.collect().await }).unwrap();
    run(RATINGS);

    let train = |feedback: &str| {
        let options = format!(
            "model_type = 'matrix_factorization', feedback_type = '{feedback}', num_factors = 64, max_iterations = 10"
        );
        format!("DROP MODEL IF EXISTS m; CREATE MODEL m OPTIONS ({options}) AS SELECT * FROM ratings")
    };
    let scripts = [
        ("fit/explicit", train("explicit")),
        ("fit/implicit", train("implicit")),
        ("sql/recommend all", "SELECT * FROM ML.RECOMMEND(MODEL m)".to_owned()),
        ("sql/recommend one", "SELECT * FROM ML.RECOMMEND(MODEL m) WHERE user = 7".to_owned()),
        ("sql/predict", "SELECT * FROM ML.PREDICT(MODEL m, TABLE ratings)".to_owned()),
    ];
    for (name, script) in &scripts {
        criterion
            .bench_function(name, |bench| bench.iter(|| script.split(';').for_each(|statement| drop(run(statement)))));
    }

    if let Ok(model) = runtime.block_on(session.model("m")) {
        criterion.bench_function("rust/recommend one", |bench| {
            bench.iter(|| runtime.block_on(model.recommend_for(7, 10)).unwrap())
        });
    }
}

criterion_group! { name = benches; config = Criterion::default().sample_size(10); targets = fit }
criterion_main!(benches);
