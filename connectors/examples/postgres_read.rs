//! Streams a query's result out of an attached Postgres database, and counts its rows.
//!
//! ```sh
//! cargo run --release --example postgres_read -- postgresql://reader@db/shop 'SELECT * FROM ratings'
//! ```
//!
//! A third argument is a pause after each batch, in milliseconds, to play a slow consumer.

use std::collections::HashMap;
use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cairnflow_connectors::PostgresCatalog;
use datafusion::prelude::{SessionConfig, SessionContext};
use futures::TryStreamExt;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let (Some(url), Some(sql)) = (arguments.next(), arguments.next()) else {
        return Err("usage: postgres_read URL SQL [PAUSE_MS]".into());
    };
    let pause = arguments.next().map(|text| text.parse()).transpose()?;

    let config = SessionConfig::new().with_default_catalog_and_schema("pg", "public");
    let context = SessionContext::new_with_config(config);
    cairnflow_connectors::register(&mut context.state_ref().write());
    let catalog = PostgresCatalog::connect(&url, &HashMap::new()).await?;
    context.register_catalog("pg", Arc::new(catalog));

    let started = Instant::now();
    let mut batches = context.sql(&sql).await?.execute_stream().await?;
    let mut rows = 0;
    while let Some(batch) = batches.try_next().await? {
        rows += batch.num_rows();
        if let Some(pause) = pause {
            tokio::time::sleep(Duration::from_millis(pause)).await;
        }
    }
    let seconds = started.elapsed().as_secs_f64();
    println!(r#"{{"rows": {rows}, "seconds": {seconds:.3}}}"#);
    Ok(())
}
