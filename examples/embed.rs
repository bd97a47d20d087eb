//! Adds Cairnflow to a program's own `SessionContext`, and uses it from SQL and from Rust.

use cairnflow::Session;
use cairnflow::als::{AlsOptions, FeedbackType, Ranking, Training};
use cairnflow::datafusion::error::Result;
use cairnflow::datafusion::prelude::SessionContext;
use cairnflow::stores::Store;

#[tokio::main]
async fn main() -> Result<()> {
    let context = SessionContext::new();
    context
        .sql(
            "CREATE TABLE purchases (user VARCHAR, item VARCHAR) AS VALUES
             ('ann', 'tea'), ('ann', 'milk'), ('ann', 'honey'), ('bob', 'tea'), ('bob', 'milk'),
             ('cy', 'nails'), ('cy', 'glue'), ('cy', 'saw'), ('di', 'nails'), ('di', 'saw')",
        )
        .await?;

    // `Store::open` takes a path or a URL, and its models and checkpoints outlast the process.
    let session = Session::builder().store(Store::in_memory()).add_to(&context)?;

    let options =
        AlsOptions { feedback_type: FeedbackType::Implicit, num_factors: 2, l2_reg: Some(0.1), ..Default::default() };
    let model = Training::new("shop", options).fit(context.table("purchases").await?).await?;

    // One user, with no query plan.
    let best = model.recommend_for("bob", 1).await?;
    println!("bob should try {}", best[0].item);
    assert_eq!(best[0].item.to_string(), "honey");

    // Everyone, as a DataFrame of the program's own context.
    let plan = model.recommend(None, &Ranking { top_k: 1, ..Default::default() })?;
    context.execute_logical_plan(plan).await?.show().await?;

    session.sql("SELECT * FROM ML.SIMILAR_ITEMS(MODEL shop, top_k => 1)").await?.show().await?;
    session.settle().await;
    Ok(())
}
