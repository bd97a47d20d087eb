//! What checkpoints cost a run of about a minute: `cargo bench --bench checkpoints [-- RATINGS.parquet ITERATIONS]`.
//!
//! The same fit runs without checkpoints, with the default ones, and with 50 ms added to each store call.

use std::sync::Arc;
use std::time::{Duration, Instant};

use cairnflow::stores::Store;
use cairnflow::{Parameters, Session};
use datafusion::arrow::array::AsArray;
use datafusion::common::Result;
use object_store::chunked::ChunkedStore;
use object_store::throttle::{ThrottleConfig, ThrottledStore};

const MADE_UP: &str = "(SELECT n % 100003 AS user, n * 7919 % 20011 AS item FROM range(10000000) AS t(n))";

#[tokio::main]
async fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let (source, iterations) =
        (if arguments.is_empty() { MADE_UP } else { "$file" }, arguments.get(1).map_or("150", String::as_str));
    let parameters =
        Parameters::from_iter([("file", arguments.first().map_or("", String::as_str)), ("iterations", iterations)]);

    for (case, interval, delay_ms) in
        [("no checkpoints", u32::MAX, 0), ("default", 0, 0), ("default, slow store", 0, 50)]
    {
        let (folder, delay) = (tempfile::tempdir()?, Duration::from_millis(delay_ms));
        let local = Store::open(&folder.path().to_string_lossy()).map_err(cairnflow::runtime::external)?;
        let delays = ThrottleConfig {
            wait_put_per_call: delay,
            wait_get_per_call: delay,
            wait_delete_per_call: delay,
            wait_list_per_call: delay,
            wait_list_with_delimiter_per_call: delay,
            ..Default::default()
        };
        // `ThrottledStore` cannot read a local file unless that comes as a stream.
        let slow = ThrottledStore::new(ChunkedStore::new(local.objects().clone(), 1 << 23), delays);
        let session = Session::builder().store(Store::new(Arc::new(slow))).build()?;
        session.sql(&format!("SET cairnflow.checkpoint_interval = {interval}")).await?;

        let options = "model_type = 'matrix_factorization', feedback_type = 'implicit', num_factors = 64, max_iterations = $iterations";
        let statement = format!("EXPLAIN ANALYZE CREATE MODEL m OPTIONS ({options}) AS SELECT * FROM {source}");
        let started = Instant::now();
        let plan = session.sql_with(&statement, &parameters).await?.collect().await?;
        let metrics =
            plan[0].column(1).as_string::<i32>().value(0).lines().next().and_then(|line| line.split("metrics=").nth(1));
        println!("{case}: {:.2?} {}", started.elapsed(), metrics.unwrap_or_default());
    }
    Ok(())
}
