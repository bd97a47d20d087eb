//! Cutting a DataFrame's plan.

use cairnflow_runtime::dataflow::{Checkpoint, Loop};
use cairnflow_stores::Store;
use datafusion::common::Result;
use datafusion::functions_aggregate::expr_fn::sum;
use datafusion::prelude::{JoinType, col, lit};

use crate::{context, context_on, integers};

#[tokio::test]
async fn a_plan_that_would_double_stays_the_same_size() -> Result<()> {
    let (mut frame, mut sizes) = (context()?.sql("SELECT value AS k, 1 AS v FROM range(2)").await?, Vec::new());
    for _ in 0..20 {
        let both = frame.clone().alias("a")?.join(frame.alias("b")?, JoinType::Inner, &["k"], &["k"], None)?;
        frame = both.checkpoint().await?.select([col("a.k"), (col("a.v") + col("b.v")).alias("v")])?;
        sizes.push(frame.logical_plan().display_indent().to_string().lines().count());
    }
    assert_eq!(sizes, [sizes[0]; 20]);
    assert_eq!(integers(frame).await?, [[0, 1 << 20], [1, 1 << 20]]);
    Ok(())
}

#[tokio::test]
async fn rows_are_computed_once_spill_and_are_freed() -> Result<()> {
    let context = context_on(&Store::in_memory(), 2, 1 << 20)?;
    let random = context.sql("SELECT CAST(random() * 1e9 AS BIGINT) AS x FROM range(300000)").await?;
    let total = random.checkpoint().await?.aggregate(vec![], vec![sum(col("x"))])?;
    assert_eq!(integers(total.clone()).await?, integers(total.clone()).await?);

    let pool = context.runtime_env().memory_pool.clone();
    assert!(pool.reserved() > 0);
    drop(total);
    assert_eq!(pool.reserved(), 0);
    Ok(())
}

#[tokio::test]
async fn lineage_reaches_past_a_checkpoint() -> Result<()> {
    let store = Store::in_memory();
    let context = context_on(&store, 1, 1 << 30)?;
    context.sql("CREATE TABLE origin AS SELECT 1 AS n").await?;
    let mut job = Loop::new("job");
    let state = job.state("s", context.table("origin").await?.checkpoint().await?)?;
    job.update(&state, state.rows().select([col("n") * lit(0)])?)?;
    assert_eq!(integers(job.finish(state.rows())?).await?, [[0]]);

    let inputs = store.run_records().await.unwrap().remove(0).inputs;
    assert_eq!(inputs.iter().map(|input| input.name.as_str()).collect::<Vec<_>>(), ["origin"]);
    Ok(())
}
