//! The Rust API's side of `benches/run.py`. Each command prints one line of JSON.
//!
//! ```text
//! api fit STORE RATINGS.parquet ITERATIONS CHECKPOINT_INTERVAL DELAY_MS
//! api calls STORE RATINGS.parquet
//! ```

use std::error::Error;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cairnflow::Session;
use cairnflow::als::{AlsOptions, FeedbackType, Ranking, Training};
use cairnflow::stores::Store;
use datafusion::common::ScalarValue;
use datafusion::dataframe::DataFrame;
use futures::TryStreamExt;
use object_store::chunked::ChunkedStore;
use object_store::throttle::{ThrottleConfig, ThrottledStore};
use serde_json::{Value, json};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const SAMPLED_USERS: usize = 2000;

#[tokio::main]
async fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let figures = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["fit", store, file, iterations, interval, delay] => {
            let store = delayed(Store::open(store)?, Duration::from_millis(delay.parse()?));
            fit(Session::builder().store(store).build()?, file, iterations.parse()?, interval.parse()?).await?
        }
        ["calls", store, file] => calls(Session::builder().store(Store::open(store)?).build()?, file).await?,
        _ => json!("run benches/run.py, which calls this program"),
    };
    println!("{figures}");
    Ok(())
}

fn delayed(store: Store, delay: Duration) -> Store {
    if delay.is_zero() {
        return store;
    }
    let delays = ThrottleConfig {
        wait_put_per_call: delay,
        wait_get_per_call: delay,
        wait_delete_per_call: delay,
        wait_list_per_call: delay,
        wait_list_with_delimiter_per_call: delay,
        ..Default::default()
    };
    // `ThrottledStore` cannot read a local file unless that comes as a stream.
    Store::new(Arc::new(ThrottledStore::new(ChunkedStore::new(store.objects().clone(), 1 << 23), delays)))
}

async fn pairs(session: &Session, file: &str) -> Result<DataFrame> {
    Ok(session.context().read_parquet(file, Default::default()).await?.select_columns(&["user", "item"])?)
}

/// Trains the model `m`. An `interval` of 0 is the default, by time.
async fn fit(session: Session, file: &str, iterations: u64, interval: u64) -> Result<Value> {
    let options = AlsOptions {
        feedback_type: FeedbackType::Implicit,
        num_factors: 64,
        max_iterations: iterations,
        checkpoint_interval: NonZeroU64::new(interval),
        ..Default::default()
    };
    let started = Instant::now();
    Training::new("m", options).or_replace().fit(pairs(&session, file).await?).await?;
    let seconds = started.elapsed().as_secs_f64();
    session.settle().await;
    let runs = session.store().run_records().await?;
    Ok(json!({ "seconds": seconds, "checkpoints": runs.last().map(|run| run.checkpoints.len()) }))
}

/// The seconds of each call on the model `m`. For one user, that is the median over a sample of them.
async fn calls(session: Session, file: &str) -> Result<Value> {
    let started = Instant::now();
    let model = session.model("m").await?;
    let mut figures = json!({ "load": started.elapsed().as_secs_f64() });

    let (input, ranking) = (pairs(&session, file).await?, Ranking::default());
    let plan = || input.logical_plan().clone();
    for (name, plan) in [
        ("recommend", model.recommend(None, &ranking)?),
        ("predict", model.predict(plan())?),
        ("evaluate", model.evaluate(plan(), &ranking)?),
        ("fold_in", model.fold_in(plan(), &ranking)?),
        ("similar_items", model.similar_items(None, &ranking)?),
    ] {
        let started = Instant::now();
        let batches = session.context().execute_logical_plan(plan).await?.execute_stream().await?;
        batches.try_for_each(|_| async { Ok(()) }).await?;
        figures[name] = started.elapsed().as_secs_f64().into();
    }

    let mut seconds = Vec::new();
    for batch in input.limit(0, Some(SAMPLED_USERS))?.collect().await? {
        for row in 0..batch.num_rows() {
            let (user, started) = (ScalarValue::try_from_array(batch.column(0), row)?, Instant::now());
            model.recommend_for(user, ranking.top_k).await?;
            seconds.push(started.elapsed().as_secs_f64());
        }
    }
    seconds.sort_by(f64::total_cmp);
    figures["one_user"] = seconds.get(seconds.len() / 2).copied().into();
    figures["one_user_p99"] = seconds.get(seconds.len() * 99 / 100).copied().into();
    Ok(figures)
}
