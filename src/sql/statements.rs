//! Carrying out each kind of statement.

use std::sync::Arc;

use cairnflow_connectors::PostgresCatalog;
use cairnflow_ops::als::{ImportOptions, import_spark};
use cairnflow_ops::{Options, open_manifest};
use cairnflow_runtime::{Statement as Provenance, external};
use cairnflow_stores::{RunId, RunStatus, Vacuumed};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Result, exec_err, plan_err};
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder, lit};
use datafusion::prelude::DataFrame;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use super::parse::{Explain, Statement, Target, Tokens};
use super::{Execution, Parameters};
use crate::NewModel;

impl Execution<'_> {
    pub(super) async fn carry_out(self, statement: Statement) -> Result<DataFrame> {
        let (session, models) = (self.session, self.session.store().models());
        if let Statement::CreateModel { target, .. }
        | Statement::CopyModel { target, .. }
        | Statement::ImportModel { target, .. } = &statement
            && target.is_optional
            && models.exists(&target.name).await.map_err(external)?
        {
            session.notice(&format!("model {}: it exists, so nothing was done", target.name));
            return self.no_rows();
        }

        match statement {
            Statement::DataFusion(tokens) => return self.run_datafusion(&tokens).await,
            Statement::CreateModel { target, options, query, explain } => {
                return self.create_model(target, options, query, explain).await;
            }
            Statement::ResumeRun(id) => return self.resume_run(id.parse().map_err(external)?).await,
            Statement::ShowModels => {
                return session.context().table("cairnflow.models").await?.select_columns(&[
                    "name",
                    "model_type",
                    "created_at",
                    "size_bytes",
                ]);
            }
            Statement::Vacuum(retain) => {
                let Vacuumed { runs, files } = session.store().vacuum(retain).await.map_err(external)?;
                return self
                    .no_columns(true)?
                    .select([lit(runs).alias("runs_removed"), lit(files).alias("files_removed")]);
            }
            Statement::CopyModel { target, source } => {
                drop(models.copy(&source, &target.name, target.if_exists).await.map_err(external)?)
            }
            Statement::ImportModel { target, location, options } => {
                import_spark(&self.state, &target.name, &location, ImportOptions::parse(options)?, target.if_exists)
                    .await?;
            }
            Statement::ExportModel { name, location } => session.model(&name).await?.export_spark(&location).await?,
            Statement::RenameModel { name, must_exist, new_name, if_exists } => {
                if must_exist || models.exists(&name).await.map_err(external)? {
                    models.rename(&name, &new_name, if_exists).await.map_err(external)?;
                }
            }
            Statement::DropModel { name, must_exist } => {
                if !models.remove(&name).await.map_err(external)? && must_exist {
                    open_manifest(&self.state, &name).await?;
                }
            }
            Statement::Assert { condition, message } => self.assert(condition, message).await?,
            Statement::Attach { url, name, options } => {
                if session.context().catalog(&name).is_some() {
                    return plan_err!("there is already a catalog called '{name}'");
                }
                let catalog = PostgresCatalog::connect(&url, &options.into_iter().collect()).await?;
                session.context().register_catalog(name, Arc::new(catalog));
            }
        }
        self.no_rows()
    }

    async fn create_model(
        self,
        target: Target,
        mut options: Options,
        query: Tokens,
        explain: Option<Explain>,
    ) -> Result<DataFrame> {
        let model_type = self.session.model_types.get(options.take::<String>("model_type")?.as_deref())?;
        let input = self.plan(&query).await?;
        if matches!(input, LogicalPlan::Ddl(_) | LogicalPlan::Dml(_) | LogicalPlan::Copy(_) | LogicalPlan::Statement(_))
        {
            return plan_err!("CREATE MODEL … AS takes a query");
        }
        let plan = model_type
            .train(&self.state, NewModel { name: target.name, if_exists: target.if_exists, options, input })
            .await?;
        let training = DataFrame::new(self.state.clone(), plan);
        match explain {
            Some(Explain { analyze, verbose }) => training.explain(verbose, analyze),
            None => training.collect().await.and_then(|_| self.no_rows()),
        }
    }

    async fn resume_run(mut self, id: RunId) -> Result<DataFrame> {
        let store = self.session.store();
        let Some(run) = store.checkpoints().find(id).await.map_err(external)? else {
            let records = store.run_records().await.map_err(external)?;
            return match records.iter().rfind(|record| record.run_id == id).map(|record| record.status) {
                Some(RunStatus::Finished) => plan_err!("run {id} has finished"),
                Some(_) => plan_err!("run {id} has no checkpoint: run its statement again"),
                None => plan_err!("there is no run {id}: cairnflow.runs lists them"),
            };
        };

        match (run.spec.recipe, run.spec.statement) {
            (Some(recipe), sql) if recipe["model_type"].is_string() => {
                self.state.config_mut().set_extension(Arc::new(Provenance { sql, resume: Some(id) }));
                let plan =
                    self.session.model_types.get(recipe["model_type"].as_str())?.resume(&self.state, recipe).await?;
                DataFrame::new(self.state.clone(), plan).collect().await.and_then(|_| self.no_rows())
            }
            (_, Some(statement)) if statement.contains("://") && statement.contains("***") => {
                plan_err!("the statement of run {id} was stored with a secret masked: run the statement again")
            }
            (_, Some(statement)) => Execution::run(self.session, &statement, &Parameters::default(), Some(id)).await,
            (_, None) => plan_err!("run {id} was started from Rust: run its program again"),
        }
    }

    async fn assert(&self, condition: Tokens, message: Option<String>) -> Result<()> {
        let opening = [Token::make_keyword("SELECT"), Token::LParen].map(TokenWithSpan::wrap);
        let query: Tokens = opening.into_iter().chain(condition).chain([TokenWithSpan::wrap(Token::RParen)]).collect();
        let condition = match self.plan(&query).await? {
            LogicalPlan::Projection(select) if select.schema.field(0).data_type() == &DataType::Boolean => {
                select.expr[0].clone()
            }
            _ => return plan_err!("ASSERT takes a condition that is true or false"),
        };
        if self.no_columns(true)?.filter(condition.unalias().is_true())?.count().await? == 1 {
            return Ok(());
        }
        let statement = self.state.config().get_extension::<Provenance>().and_then(|statement| statement.sql.clone());
        exec_err!("assertion failed: {}", message.or(statement).unwrap_or_default())
    }

    fn no_rows(&self) -> Result<DataFrame> {
        self.no_columns(false)
    }

    fn no_columns(&self, has_a_row: bool) -> Result<DataFrame> {
        Ok(DataFrame::new(self.state.clone(), LogicalPlanBuilder::empty(has_a_row).build()?))
    }
}
