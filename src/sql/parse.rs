//! Cairnflow's own statements. Whatever is not one of them is left to DataFusion.

use std::time::Duration;

use cairnflow_ops::{OptionValue, Options};
use cairnflow_stores::IfExists;
use datafusion::common::{Result, plan_err};
use datafusion::sql::sqlparser::ast::{Expr, FunctionArg, FunctionArgExpr, FunctionArguments, UnaryOperator, Value};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

const DEFAULT_RETENTION: Duration = Duration::from_secs(3600);

pub(super) type Tokens = Vec<TokenWithSpan>;

pub(super) enum Statement {
    CreateModel { target: Target, options: Options, query: Tokens, explain: Option<Explain> },
    CopyModel { target: Target, source: String },
    ImportModel { target: Target, location: String, options: Options },
    ExportModel { name: String, location: String },
    RenameModel { name: String, must_exist: bool, new_name: String, if_exists: IfExists },
    DropModel { name: String, must_exist: bool },
    ShowModels,
    ResumeRun(String),
    Vacuum(Duration),
    Assert { condition: Tokens, message: Option<String> },
    Attach { url: String, name: String, options: Vec<(String, String)> },
    DataFusion(Tokens),
}

/// The name that a statement stores a model under.
pub(super) struct Target {
    pub(super) name: String,
    pub(super) if_exists: IfExists,
    /// `IF NOT EXISTS`.
    pub(super) is_optional: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Explain {
    pub(super) analyze: bool,
    pub(super) verbose: bool,
}

pub(super) fn parse(tokens: Tokens) -> Result<Statement> {
    let mut words = Words::new(tokens.clone());
    let explain =
        words.eat("EXPLAIN").then(|| Explain { analyze: words.eat("ANALYZE"), verbose: words.eat("VERBOSE") });
    let statement = if let Some(target) = words.target("CREATE")? {
        if explain.is_none() && words.eat("COPY") {
            Statement::CopyModel { target, source: words.name()? }
        } else {
            let options = words.options()?;
            words.expect("AS")?;
            return Ok(Statement::CreateModel { target, options, query: tokens[words.0.index()..].to_vec(), explain });
        }
    } else if explain.is_some() {
        return Ok(Statement::DataFusion(tokens));
    } else if let Some(target) = words.target("IMPORT")? {
        Statement::ImportModel { target, location: words.spark_location("FROM")?, options: words.options()? }
    } else if words.eat("EXPORT MODEL") {
        Statement::ExportModel { name: words.name()?, location: words.spark_location("TO")? }
    } else if words.eat("ALTER MODEL") {
        let (must_exist, name) = (!words.eat("IF EXISTS"), words.name()?);
        words.expect("RENAME TO")?;
        Statement::RenameModel { name, must_exist, new_name: words.name()?, if_exists: words.or_replace() }
    } else if words.eat("DROP MODEL") {
        Statement::DropModel { must_exist: !words.eat("IF EXISTS"), name: words.name()? }
    } else if words.eat("SHOW MODELS") {
        Statement::ShowModels
    } else if words.eat("RESUME RUN") {
        Statement::ResumeRun(words.0.parse_literal_string()?)
    } else if words.eat("VACUUM") {
        Statement::Vacuum(if words.eat("RETAIN") { words.duration()? } else { DEFAULT_RETENTION })
    } else if words.eat("ATTACH") {
        words.eat("DATABASE");
        let url = words.0.parse_literal_string()?;
        words.expect("AS")?;
        let name = words.name()?;
        let text = |(key, value)| (key, if let OptionValue::Text(text) = value { text } else { value.to_string() });
        Statement::Attach { url, name, options: words.named_values()?.into_iter().map(text).collect() }
    } else if words.eat("ASSERT") {
        return Ok(match &tokens[1..] {
            [condition @ .., keyword, TokenWithSpan { token: Token::SingleQuotedString(message), .. }]
                if is_word(&keyword.token, "AS") =>
            {
                Statement::Assert { condition: condition.to_vec(), message: Some(message.clone()) }
            }
            condition => Statement::Assert { condition: condition.to_vec(), message: None },
        });
    } else {
        return Ok(Statement::DataFusion(tokens));
    };
    if words.0.peek_token_ref().token != Token::EOF {
        words.0.expected::<()>("the end of the statement", words.0.peek_token())?;
    }
    Ok(statement)
}

/// Whether a token is this unquoted word, in any letter case.
pub(super) fn is_word(token: &Token, wanted: &str) -> bool {
    matches!(token, Token::Word(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case(wanted))
}

/// A literal, or `HPARAM_CANDIDATES` of literals.
pub(super) fn option_value(name: &str, expression: &Expr) -> Result<OptionValue> {
    let value = match expression {
        Expr::Value(literal) => match &literal.value {
            Value::Number(digits, _) => Some(OptionValue::Number(digits.clone())),
            Value::Boolean(truth) => Some(OptionValue::Boolean(*truth)),
            Value::Placeholder(parameter) => return plan_err!("the parameter {parameter} has no value"),
            other => other.clone().into_string().map(OptionValue::Text),
        },
        Expr::Nested(inner) => return option_value(name, inner),
        // A column's name reads naturally with or without quotes.
        Expr::Identifier(identifier) => Some(OptionValue::Text(identifier.value.clone())),
        Expr::UnaryOp { op: UnaryOperator::Minus, expr } => match option_value(name, expr)? {
            OptionValue::Number(digits) => Some(OptionValue::Number(format!("-{digits}"))),
            _ => None,
        },
        Expr::Function(call) if call.name.to_string().eq_ignore_ascii_case("HPARAM_CANDIDATES") => match &call.args {
            FunctionArguments::List(list) => match &list.args[..] {
                [FunctionArg::Unnamed(FunctionArgExpr::Expr(Expr::Array(array)))] => Some(OptionValue::Candidates(
                    array.elem.iter().map(|element| option_value(name, element)).collect::<Result<_>>()?,
                )),
                _ => None,
            },
            _ => None,
        },
        _ => None,
    };
    value.map_or_else(|| plan_err!("{name} takes a literal, or HPARAM_CANDIDATES([…]) of literals"), Ok)
}

/// sqlparser's parser, for phrases whose words are not among its keywords.
pub(super) struct Words(pub(super) Parser<'static>);

impl Words {
    pub(super) fn new(tokens: Tokens) -> Self {
        Self(Parser::new(&GenericDialect).with_tokens_with_locations(tokens))
    }

    /// A model's or a catalog's name. Like a table's, it is in lower case unless it is quoted.
    pub(super) fn name(&mut self) -> Result<String> {
        let mut parts = Vec::new();
        while parts.is_empty() || self.0.consume_token(&Token::Period) {
            let part = self.0.parse_identifier()?;
            parts.push(if part.quote_style.is_some() { part.value } else { part.value.to_lowercase() });
        }
        Ok(parts.join("."))
    }

    fn eat(&mut self, phrase: &str) -> bool {
        let is_next =
            phrase.split(' ').enumerate().all(|(ahead, word)| is_word(&self.0.peek_nth_token_ref(ahead).token, word));
        phrase.split(' ').filter(|_| is_next).for_each(|_| self.0.advance_token());
        is_next
    }

    fn expect(&mut self, phrase: &str) -> Result<()> {
        if self.eat(phrase) { Ok(()) } else { Ok(self.0.expected(phrase, self.0.peek_token())?) }
    }

    fn or_replace(&mut self) -> IfExists {
        if self.eat("OR REPLACE") { IfExists::Replace } else { IfExists::Fail }
    }

    /// `<verb> [OR REPLACE] MODEL [IF NOT EXISTS] name`.
    fn target(&mut self, verb: &str) -> Result<Option<Target>> {
        let if_exists = if self.eat(&format!("{verb} OR REPLACE MODEL")) {
            IfExists::Replace
        } else if self.eat(&format!("{verb} MODEL")) {
            IfExists::Fail
        } else {
            return Ok(None);
        };
        let is_optional = self.eat("IF NOT EXISTS");
        if is_optional && if_exists == IfExists::Replace {
            return plan_err!("OR REPLACE and IF NOT EXISTS cannot be used together");
        }
        Ok(Some(Target { name: self.name()?, if_exists, is_optional }))
    }

    fn spark_location(&mut self, preposition: &str) -> Result<String> {
        self.expect(preposition)?;
        let location = self.0.parse_literal_string()?;
        self.expect("FORMAT SPARK").map(|()| location)
    }

    fn duration(&mut self) -> Result<Duration> {
        let count = self.0.parse_literal_uint()?;
        for (unit, seconds) in [("SECOND", 1), ("MINUTE", 60), ("HOUR", 3600), ("DAY", 86400)] {
            if self.eat(unit) || self.eat(&format!("{unit}S")) {
                return Ok(Duration::from_secs(count.saturating_mul(seconds)));
            }
        }
        Ok(self.0.expected("SECONDS, MINUTES, HOURS or DAYS", self.0.peek_token())?)
    }

    fn options(&mut self) -> Result<Options> {
        let mut options = Options::default();
        self.named_values()?.into_iter().try_for_each(|(name, value)| options.insert(&name, value))?;
        Ok(options)
    }

    /// `[OPTIONS (name [=] value, …)]`.
    fn named_values(&mut self) -> Result<Vec<(String, OptionValue)>> {
        let mut values = Vec::new();
        if self.eat("OPTIONS") {
            self.0.expect_token(&Token::LParen)?;
            while !self.0.consume_token(&Token::RParen) {
                let name = self.0.parse_identifier()?.value;
                let _ = self.0.consume_token(&Token::Eq);
                let value = option_value(&name, &self.0.parse_expr()?)?;
                values.push((name, value));
                if self.0.peek_token_ref().token != Token::RParen {
                    self.0.expect_token(&Token::Comma)?;
                }
            }
        }
        Ok(values)
    }
}
