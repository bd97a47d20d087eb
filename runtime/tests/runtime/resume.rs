//! Loops that fail, and are run again in another session.

use std::sync::Arc;

use cairnflow_runtime::dataflow::{Key, Loop};
use cairnflow_stores::Store;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Result, exec_err};
use datafusion::functions_aggregate::expr_fn::{count, sum};
use datafusion::logical_expr::{ColumnarValue, Volatility, create_udf};
use datafusion::prelude::{Expr, SessionContext, col, lit};
use parking_lot::Mutex;

use crate::{assert_fails, context_on, integers};

const KEYS: i64 = 20_000;
const ROUNDS: i64 = 5;

#[derive(Clone, Default)]
struct Job {
    calls_user_code: bool,
    version: Option<&'static str>,
    fails: bool,
}

impl Job {
    /// Adds each key to its total in every round, and returns the first round that it ran.
    async fn run(&self, context: &SessionContext) -> Result<u64> {
        context.sql("SET cairnflow.checkpoint_interval = 2").await?;
        let keys = context.sql(&format!("SELECT value AS k, 0 AS total FROM range({KEYS})")).await?;
        let mut job = Loop::new("adding");
        let totals =
            job.keyed_state("totals", keys, Key::new(["k"]).aggregate(sum(col("total"))).forward_every_row())?;
        job.update(&totals, totals.frontier().select([col("k"), self.addend().alias("addend")])?)?;
        job.rounds(ROUNDS as u64);
        if let Some(version) = self.version {
            job.version(version);
        }

        let (first_round, fails) = (Arc::new(Mutex::new(None)), self.fails);
        let record = first_round.clone();
        job.after_each_round(move |round| {
            record.lock().get_or_insert(round.rounds());
            // By now the second checkpoint has begun, so the first is whole.
            if fails && round.rounds() == 5 { exec_err!("a planned failure") } else { Ok(()) }
        });
        let right =
            totals.rows().filter(col("total").eq(col("k") * lit(ROUNDS)))?.aggregate(vec![], vec![count(col("k"))])?;
        assert_eq!(integers(job.finish(right)?).await?, [[KEYS]]);
        Ok(first_round.lock().unwrap())
    }

    fn addend(&self) -> Expr {
        let same = Arc::new(|arguments: &[ColumnarValue]| Ok(arguments[0].clone()));
        // It has the name of a built-in function, which must not pass it off as one.
        let function = create_udf("abs", vec![DataType::Int64], DataType::Int64, Volatility::Immutable, same);
        if self.calls_user_code { function.call(vec![col("k")]) } else { col("k") }
    }

    async fn fail(&self, context: &SessionContext) {
        assert_fails(Self { fails: true, ..self.clone() }.run(context).await, "a planned failure");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_checkpoint_resumes_with_other_threads_and_less_memory() -> Result<()> {
    let (store, job) = (Store::in_memory(), Job::default());
    job.fail(&context_on(&store, 3, 1 << 30)?).await;
    assert!(job.run(&context_on(&store, 1, 1 << 20)?).await? > 2);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn user_code_resumes_only_under_the_same_version() -> Result<()> {
    let context = context_on(&Store::in_memory(), 2, 1 << 30)?;
    let job = |version| Job { calls_user_code: true, version, fails: false };
    job(None).fail(&context).await;
    assert_eq!(job(None).run(&context).await?, 1);

    job(Some("1")).fail(&context).await;
    assert_eq!(job(Some("2")).run(&context).await?, 1);
    assert!(job(Some("1")).run(&context).await? > 2);
    Ok(())
}
