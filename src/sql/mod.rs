//! Cairnflow's SQL. Statements are handled as tokens, never as text, so a string stays a string.

mod calls;
mod depth;
mod parse;
mod recursion;
mod statements;
mod text;

use std::sync::Arc;

use cairnflow_runtime::Statement as Provenance;
use cairnflow_stores::{RunId, redact};
use datafusion::common::{DataFusionError, Result, plan_datafusion_err, plan_err};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{DdlStatement, LogicalPlan};
use datafusion::prelude::{DataFrame, SessionContext};
use datafusion::sql::parser::DFParserBuilder;
use datafusion::sql::sqlparser::dialect::{Dialect, dialect_from_str};
use datafusion::sql::sqlparser::parser::ParserError;
use datafusion::sql::sqlparser::tokenizer::TokenWithSpan;
use futures::FutureExt;
use futures::future::BoxFuture;

pub use text::{Parameters, split_statements};

use crate::{Session, files};

pub(crate) async fn execute(session: &Session, statement: &str, parameters: &Parameters) -> Result<DataFrame> {
    Execution::run(session, statement, parameters, None).await.map_err(|error| {
        // An error may quote a URL with a password.
        let (message, safe) = (error.strip_backtrace(), redact(&error.strip_backtrace()));
        if safe == message { error } else { DataFusionError::Plan(safe) }
    })
}

/// One statement on its way through a session.
struct Execution<'a> {
    session: &'a Session,
    /// The session's state, which also tells loops what statement they are part of.
    state: SessionState,
}

impl<'a> Execution<'a> {
    fn run(
        session: &'a Session,
        statement: &'a str,
        parameters: &'a Parameters,
        resume: Option<RunId>,
    ) -> BoxFuture<'a, Result<DataFrame>> {
        async move {
            let mut state = session.context().state();
            let (tokens, text) = text::tokenize(statement, dialect(&state)?.as_ref(), parameters)?;
            depth::check(&tokens)?;
            state.config_mut().set_extension(Arc::new(Provenance { sql: Some(redact(&text)), resume }));
            let outcome = async { Self { session, state }.carry_out(parse::parse(tokens.clone())?).await }.await;
            outcome.map_err(|error| without_strings(error, &tokens))
        }
        .boxed()
    }

    /// Plans a statement of DataFusion's, in which files are tables and models can be called.
    async fn plan(&self, tokens: &[TokenWithSpan]) -> Result<LogicalPlan> {
        let mut state = self.state.clone();
        let (tokens, calls) = calls::rewrite(tokens)?;
        files::allow_in(&mut state, &tokens);
        let tokens = recursion::rewrite(tokens)?;

        let statement = {
            let (dialect, depth) = (dialect(&state)?, state.config_options().sql_parser.recursion_limit.get());
            DFParserBuilder::new(tokens)
                .with_dialect(dialect.as_ref())
                .with_recursion_limit(depth)
                .build()?
                .parse_statements()?
                .pop_front()
        };
        let Some(mut statement) = statement else { return plan_err!("a query is missing") };
        files::complete_copy(&mut statement);
        state.register_relation_planner(Arc::new(
            calls::Calls::open(calls, &self.session.model_types, &self.state).await?,
        ))?;
        state.register_relation_planner(Arc::new(recursion::KeyedRecursion::default()))?;
        state.statement_to_plan(statement).await.map_err(|error| files::advise_quotes(error, &state))
    }

    async fn run_datafusion(self, tokens: &[TokenWithSpan]) -> Result<DataFrame> {
        match self.plan(tokens).await? {
            // Its query runs now, and the table lands in the catalog that every copy of the state shares.
            plan @ LogicalPlan::Ddl(DdlStatement::CreateMemoryTable(_)) => {
                SessionContext::new_with_state(self.state).execute_logical_plan(plan).await
            }
            plan @ (LogicalPlan::Ddl(_) | LogicalPlan::Statement(_)) => {
                self.session.context().execute_logical_plan(plan).await
            }
            plan => Ok(DataFrame::new(self.state, plan)),
        }
    }
}

/// A syntax error quotes the token that it met, and a misplaced string may be a password.
fn without_strings(error: DataFusionError, tokens: &[TokenWithSpan]) -> DataFusionError {
    let DataFusionError::SQL(syntax, _) = error.find_root() else { return error };
    let ParserError::ParserError(message) = &**syntax else { return error };
    let strings =
        tokens.iter().map(|token| token.token.to_string()).filter(|text| text.len() > 2 && text.ends_with(['\'', '$']));
    ParserError::ParserError(strings.fold(message.clone(), |message, string| message.replace(&string, "a string")))
        .into()
}

fn dialect(state: &SessionState) -> Result<Box<dyn Dialect>> {
    let name = &state.config_options().sql_parser.dialect;
    dialect_from_str(name).ok_or_else(|| plan_datafusion_err!("there is no SQL dialect '{name}'"))
}
