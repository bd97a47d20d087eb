//! k-means as a loop over DataFrames: `cargo run --example kmeans`.

use cairnflow::Session;
use cairnflow::runtime::dataflow::Loop;
use cairnflow::stores::Store;
use datafusion::error::Result;
use datafusion::functions_aggregate::expr_fn::{avg, first_value, max};
use datafusion::prelude::{DataFrame, Expr, JoinType, col, lit};

/// `points` has an `id`, `x` and `y`, and `seeds` a `centre`, `cx` and `cy`.
fn k_means(points: DataFrame, seeds: DataFrame) -> Result<DataFrame> {
    let mut fit = Loop::new("k-means");
    let centres = fit.state("centres", seeds)?;

    let distance = squared(col("x") - col("cx")) + squared(col("y") - col("cy"));
    let nearest = first_value(col("centre"), vec![distance.sort(true, false), col("centre").sort(true, false)]);
    let pairs = points.join_on(centres.rows(), JoinType::Inner, [lit(true)])?;
    let assigned = pairs.aggregate(vec![col("id"), col("x"), col("y")], vec![nearest.alias("nearest")])?;
    let moved = fit.update(&centres, assigned.aggregate(vec![col("nearest")], vec![avg(col("x")), avg(col("y"))])?)?;

    let both = centres.rows().join(moved.alias("moved")?, JoinType::Inner, &["centre"], &["centre"], None)?;
    let shift = squared(col("moved.cx") - col("centres.cx")) + squared(col("moved.cy") - col("centres.cy"));
    fit.until(both.aggregate(vec![], vec![max(shift).alias("shift")])?.select([col("shift").lt(lit(1e-9))])?)?;
    fit.rounds(100);
    fit.after_each_round(|round| {
        println!("round {}: {} centres", round.rounds(), round.row_count("centres")?);
        Ok(())
    });
    fit.finish(centres.rows())
}

fn squared(value: Expr) -> Expr {
    value.clone() * value
}

#[tokio::main]
async fn main() -> Result<()> {
    // With a store on disk or in S3, a fit that is killed carries on when it is run again.
    let session = Session::builder().store(Store::in_memory()).build()?;
    let blobs = "SELECT value AS id, 10 * (value % 3) + sin(value) AS x, 5 * (value % 3 % 2) + cos(7 * value) AS y
                 FROM range(3000)";
    let seeds = "SELECT value AS centre, 7.0 * value AS cx, 1.0 AS cy FROM range(3)";
    k_means(session.sql(blobs).await?, session.sql(seeds).await?)?.sort_by(vec![col("centre")])?.show().await
}
