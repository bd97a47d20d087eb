//! Cairnflow inside a program's own context.

use std::sync::Arc;

use async_trait::async_trait;
use cairnflow::runtime::{Environment, external};
use cairnflow::stores::{ModelManifest, Store};
use cairnflow::{ModelFunction, ModelType, NewModel, Session};
use datafusion::common::Result;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder, lit};
use datafusion::prelude::{SessionConfig, SessionContext};
use serde_json::json;

use crate::support::Db;

#[tokio::test]
async fn a_context_keeps_its_tables_and_settings_and_runs_our_plans() -> Result<()> {
    let context = SessionContext::new_with_config(SessionConfig::new().with_batch_size(77));
    context.sql("CREATE TABLE clicks (user INT, item INT) AS VALUES (1, 1), (1, 2), (2, 1)").await?;
    let session = Session::builder().store(Store::in_memory()).add_to(&context)?;
    session.sql("CREATE MODEL m OPTIONS (model_type = 'matrix_factorization', feedback_type = 'implicit') AS SELECT * FROM clicks").await?;

    let advice = session.model("m").await?.recommend(None, &Default::default())?;
    assert_eq!(context.execute_logical_plan(advice).await?.count().await?, 1);
    assert_eq!(context.sql("SELECT * FROM cairnflow.models").await?.count().await?, 1);
    assert_eq!(context.copied_config().batch_size(), 77);
    assert!(Session::builder().add_to(&context).is_err());
    Ok(())
}

/// A model that is one number.
#[derive(Debug)]
struct Constant;

#[async_trait]
impl ModelType for Constant {
    fn name(&self) -> &str {
        "constant"
    }

    async fn train(&self, session: &SessionState, mut model: NewModel) -> Result<LogicalPlan> {
        let value = json!(model.options.take::<f64>("value")?);
        let draft = Environment::of(session.config())?.store().models().draft(&model.name).map_err(external)?;
        draft.publish(self.name(), None, value, model.if_exists).await.map_err(external)?;
        LogicalPlanBuilder::empty(false).build()
    }

    async fn function(&self, _: &SessionState, model: ModelManifest, _: &str) -> Result<ModelFunction> {
        let value = model.metadata.as_f64().unwrap_or_default();
        Ok(Box::new(move |_| LogicalPlanBuilder::empty(true).project([lit(value).alias("value")])?.build()))
    }
}

#[tokio::test]
async fn another_crate_can_add_a_type_of_model() {
    let db = Db::with(Session::builder().store(Store::in_memory()).model_type(Arc::new(Constant)));
    db.run("CREATE MODEL c OPTIONS (model_type = 'constant', value = 2.5) AS SELECT 1").await;
    assert_eq!(db.value("SELECT * FROM ML.PREDICT(MODEL c)").await, 2.5);
}
