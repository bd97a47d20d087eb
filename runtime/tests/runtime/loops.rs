//! States, stop rules and hooks.

use std::sync::Arc;

use cairnflow_runtime::dataflow::{Key, Loop};
use datafusion::common::Result;
use datafusion::functions_aggregate::expr_fn::{max, sum};
use datafusion::physical_plan::{collect, displayable};
use datafusion::prelude::{JoinType, col, lit};
use parking_lot::Mutex;

use crate::{assert_fails, context, integers};

#[tokio::test]
async fn steps_see_every_state_as_the_round_began() -> Result<()> {
    let (context, mut fibonacci) = (context()?, Loop::new("fibonacci"));
    let a = fibonacci.state("a", context.sql("SELECT 0 AS x").await?)?;
    let b = fibonacci.state("b", context.sql("SELECT 1 AS y").await?)?;
    let both = a.rows().join_on(b.rows(), JoinType::Inner, [lit(true)])?;
    fibonacci.update(&a, b.rows())?;
    fibonacci.update(&b, both.clone().select([col("x") + col("y")])?)?;
    fibonacci.rounds(50);
    assert_eq!(integers(fibonacci.finish(both)?).await?, [[12_586_269_025, 20_365_011_074]]);
    Ok(())
}

#[tokio::test]
async fn a_replaced_state_stops_at_a_fixed_point() -> Result<()> {
    let mut halving = Loop::new("halving");
    let numbers = halving.state("numbers", context()?.sql("SELECT value * 1000 AS n FROM range(3)").await?)?;
    halving.update(&numbers, numbers.rows().select([(col("n") + lit(1)) / lit(2)])?)?;
    assert_eq!(integers(halving.finish(numbers.rows())?).await?, [[0], [1], [1]]);
    Ok(())
}

#[tokio::test]
async fn a_keyed_state_gathers_what_another_step_gives_until_a_query_says_stop() -> Result<()> {
    let (context, mut tally) = (context()?, Loop::new("tally"));
    let counter = tally.state("counter", context.sql("SELECT 0 AS n").await?)?;
    let first = context.sql("SELECT 0 AS parity, 0 AS total").await?;
    let totals = tally.keyed_state("totals", first, Key::new(["parity"]).aggregate(sum(col("total"))))?;
    let next = tally.update(&counter, counter.rows().select([col("n") + lit(1)])?)?;
    tally.update(&totals, next.clone().select([col("n") % lit(2), col("n")])?)?;
    tally.until(next.select([col("n").eq(lit(10))])?)?;
    assert_eq!(integers(tally.finish(totals.rows())?).await?, [[0, 30], [1, 25]]);
    Ok(())
}

#[tokio::test]
async fn a_hook_sees_each_round() -> Result<()> {
    let (mut doubling, seen) = (Loop::new("doubling"), Arc::new(Mutex::new(Vec::new())));
    let reached = doubling.keyed_state("reached", context()?.sql("VALUES (1), (3)").await?, Key::new(["column1"]))?;
    doubling.update(&reached, reached.frontier().select([col("column1") * lit(2) % lit(8)])?)?;
    let record = seen.clone();
    doubling.after_each_round(move |round| {
        let collected = round.collect("reached")?.iter().map(|batch| batch.num_rows()).sum();
        assert_eq!(round.row_count("reached")?, collected);
        assert_fails(round.row_count("other"), "loop doubling has no state 'other'");
        record.lock().push((round.rounds(), round.frontier_count("reached")?, collected));
        Ok(())
    });
    doubling.finish(reached.rows())?.collect().await?;
    assert_eq!(*seen.lock(), [(1, 2, 4), (2, 1, 5), (3, 1, 6), (4, 0, 6)]);
    Ok(())
}

#[tokio::test]
async fn what_reads_no_state_is_computed_once() -> Result<()> {
    let (context, mut adding) = (context()?, Loop::new("adding"));
    let greatest =
        context.sql("SELECT * FROM range(7)").await?.aggregate(vec![], vec![max(col("value")).alias("step")])?;
    let total = adding.state("total", context.sql("SELECT 0 AS n").await?)?;
    adding.update(
        &total,
        total.rows().join_on(greatest, JoinType::Inner, [lit(true)])?.select([col("n") + col("step")])?,
    )?;
    adding.rounds(1000);
    let result = adding.finish(total.rows())?;
    assert_eq!(integers(result.clone()).await?, [[6000]]);

    let plan = result.create_physical_plan().await?;
    collect(plan.clone(), context.task_ctx()).await?;
    let aggregate = plan
        .children()
        .into_iter()
        .find(|input| displayable(input.as_ref()).indent(false).to_string().contains("AggregateExec"));
    assert_eq!(aggregate.and_then(|input| input.metrics()?.output_rows()), Some(1));
    Ok(())
}

#[tokio::test]
async fn misuse_is_refused() -> Result<()> {
    let one = context()?.sql("SELECT 1 AS n").await?;
    let begin = || -> Result<_> {
        let mut job = Loop::new("job");
        Ok((job.state("s", one.clone())?, job))
    };
    let (state, mut job) = begin()?;
    assert_fails(state.rows().collect().await, "can be read only by that loop's steps");
    assert_fails(job.state("s", one.clone()), "already has a state named 's'");
    assert_fails(job.state("t", state.rows()), "cannot depend on the loop's states");
    assert_fails(job.update(&begin()?.0, one.clone()), "a state of another loop");
    assert_fails(job.until(state.rows()), "must have one Boolean column");
    let next = job.update(&state, state.rows())?;
    assert_fails(job.update(&state, state.rows()), "s already has a step");
    assert_fails(job.finish(next), "reads a step's rows");
    assert_fails(begin()?.1.finish(one.clone()), "s has no step");
    assert_fails(Loop::new("empty").finish(one), "has no state");
    Ok(())
}
