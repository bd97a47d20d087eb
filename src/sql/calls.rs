//! `ML.<function>(MODEL m, TABLE t, name => value)` as a relation.
//!
//! sqlparser knows neither `MODEL m` nor `TABLE t`, so the tokens are first rewritten to a string and
//! a subquery. Planning is not async, so each model is opened before it begins.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt;

use cairnflow_ops::open_manifest;
use datafusion::common::{Result, plan_err};
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlanBuilder;
use datafusion::logical_expr::planner::{PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning};
use datafusion::sql::sqlparser::ast::{Expr, FunctionArg, FunctionArgExpr, TableFactor};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use super::parse::{Tokens, Words, is_word, option_value};
use crate::models::ModelTypes;
use crate::{CallArguments, ModelFunction};

/// A function's name in lower case, and a model's name.
type Call = (String, String);

/// Rewrites a statement's calls to what sqlparser can read, and lists them.
pub(super) fn rewrite(tokens: &[TokenWithSpan]) -> Result<(Tokens, Vec<Call>)> {
    /// An open parenthesis. A call's may owe a closing one, for a subquery that was put round its argument.
    enum Open {
        Plain,
        Call { owes_parenthesis: bool },
    }
    let (mut output, mut calls, mut open, mut rest) = (Tokens::new(), Vec::new(), Vec::new(), tokens);
    while let Some(token) = rest.first() {
        if let Some((function, length)) = call_at(rest) {
            let model = Words::new(rest[5..length].to_vec()).name()?;
            output.extend_from_slice(&rest[..4]);
            output.push(TokenWithSpan::new(Token::SingleQuotedString(model.clone()), rest[5].span));
            calls.push((function, model));
            open.push(Open::Call { owes_parenthesis: false });
            rest = &rest[length..];
            continue;
        }

        rest = &rest[1..];
        if let Some(Open::Call { owes_parenthesis }) = open.last_mut() {
            let begins_argument = output.last().is_some_and(|last| matches!(last.token, Token::Comma | Token::RArrow));
            let is_table = is_word(&token.token, "TABLE");
            let is_select =
                rest.first().is_some_and(|next| is_word(&next.token, "SELECT") || is_word(&next.token, "WITH"));
            if begins_argument && (is_table || (token.token == Token::LParen && !is_select)) {
                output.extend(
                    [Token::LParen, Token::make_keyword("SELECT"), Token::Mul, Token::make_keyword("FROM")]
                        .map(TokenWithSpan::wrap),
                );
                *owes_parenthesis = true;
                if is_table {
                    continue;
                }
            } else if matches!(token.token, Token::Comma | Token::RParen) && std::mem::take(owes_parenthesis) {
                output.push(TokenWithSpan::wrap(Token::RParen));
            }
        }
        match token.token {
            Token::LParen => open.push(Open::Plain),
            Token::RParen => drop(open.pop()),
            _ => {}
        }
        output.push(token.clone());
    }
    Ok((output, calls))
}

/// If `ML.function(MODEL name` comes next, the function and the number of tokens.
fn call_at(tokens: &[TokenWithSpan]) -> Option<(String, usize)> {
    let [ml, period, TokenWithSpan { token: Token::Word(function), .. }, parenthesis, model, name @ ..] = tokens else {
        return None;
    };
    let is_call = is_word(&ml.token, "ML")
        && period.token == Token::Period
        && parenthesis.token == Token::LParen
        && is_word(&model.token, "MODEL");
    let periods = || name.iter().skip(1).step_by(2).take_while(|token| token.token == Token::Period).count();
    is_call.then(|| (function.value.to_lowercase(), tokens.len().min(6 + 2 * periods())))
}

/// Plans the calls of one statement, which all see the same version of a model.
pub(super) struct Calls(HashMap<Call, ModelFunction>);

impl Calls {
    pub(super) async fn open(calls: Vec<Call>, types: &ModelTypes, state: &SessionState) -> Result<Self> {
        let (mut functions, mut manifests) = (HashMap::new(), HashMap::new());
        for call in calls {
            let manifest = match manifests.entry(call.1.clone()) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(unknown) => unknown.insert(open_manifest(state, &call.1).await?),
            };
            if let Entry::Vacant(unopened) = functions.entry(call) {
                let function =
                    types.get(Some(&manifest.model_type))?.function(state, manifest.clone(), &unopened.key().0).await?;
                unopened.insert(function);
            }
        }
        Ok(Self(functions))
    }
}

impl RelationPlanner for Calls {
    fn plan_relation(
        &self,
        relation: TableFactor,
        context: &mut dyn RelationPlannerContext,
    ) -> Result<RelationPlanning> {
        let TableFactor::Table { name, alias, args: Some(arguments), .. } = &relation else {
            return Ok(RelationPlanning::Original(Box::new(relation)));
        };
        let Some(function) = name.to_string().to_lowercase().strip_prefix("ml.").map(str::to_owned) else {
            return Ok(RelationPlanning::Original(Box::new(relation)));
        };
        let model = match arguments.args.first() {
            Some(FunctionArg::Unnamed(FunctionArgExpr::Expr(Expr::Value(model)))) => model.value.clone().into_string(),
            _ => None,
        };
        let Some(plan) = model.and_then(|model| self.0.get(&(function.clone(), model))) else {
            return plan_err!("the first argument of {name} is MODEL name");
        };

        let mut given = CallArguments::default();
        for argument in &arguments.args[1..] {
            let (label, value) = match argument {
                FunctionArg::Named { name, arg, .. }
                | FunctionArg::ExprNamed { name: Expr::Identifier(name), arg, .. } => {
                    (Some(name.value.to_lowercase()), arg)
                }
                FunctionArg::ExprNamed { arg, .. } | FunctionArg::Unnamed(arg) => (None, arg),
            };
            match (label.as_deref(), value) {
                (label @ (None | Some("candidates")), FunctionArgExpr::Expr(Expr::Subquery(query))) => {
                    let table =
                        TableFactor::Derived { lateral: false, subquery: query.clone(), alias: None, sample: None };
                    let place = if label.is_none() { &mut given.input } else { &mut given.candidates };
                    if place.replace(context.plan(table)?).is_some() {
                        return plan_err!("{name} is given two inputs: name the second, as in candidates => TABLE t");
                    }
                }
                (Some(label), FunctionArgExpr::Expr(value))
                    if label != "candidates" && !matches!(value, Expr::Subquery(_)) =>
                {
                    given.options.insert(label, option_value(label, value)?)?;
                }
                _ => {
                    return plan_err!(
                        "{name} cannot take {argument}: an input is TABLE name or (a query), and a value is named, as in top_k => 10"
                    );
                }
            }
        }
        // Columns with no table's name would clash with those of any table that they are joined to.
        let plan = if alias.is_some() {
            plan(given)?
        } else {
            LogicalPlanBuilder::from(plan(given)?).alias(function)?.build()?
        };
        Ok(RelationPlanning::Planned(Box::new(PlannedRelation::new(plan, alias.clone()))))
    }
}

impl fmt::Debug for Calls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}
