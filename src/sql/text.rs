//! SQL text as tokens: splitting a script, and filling in parameters.

use std::collections::HashMap;
use std::ops::Range;

use datafusion::common::{Result, plan_err};
use datafusion::sql::sqlparser::dialect::{Dialect, GenericDialect};
use datafusion::sql::sqlparser::parser::ParserError;
use datafusion::sql::sqlparser::tokenizer::{Location, Token, TokenWithSpan, Tokenizer};

/// Values for `$name` in a statement. Each becomes one literal, so it can never add SQL of its own.
///
/// A value that is a plain decimal number, such as `10` or `-0.5`, is a number. Any other is a string.
#[derive(Clone, Default)]
pub struct Parameters(HashMap<String, String>);

impl<N: Into<String>, V: Into<String>> FromIterator<(N, V)> for Parameters {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(values: I) -> Self {
        Self(values.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}

/// A script's complete statements, without their semicolons, and the text after the last of them.
/// That text is empty if it holds only spaces and comments.
pub fn split_statements(script: &str) -> (Vec<&str>, &str) {
    let mut tokens = Vec::new();
    let is_whole = Tokenizer::new(&GenericDialect, script).tokenize_with_location_into_buf(&mut tokens).is_ok();
    let (mut statements, mut start, mut rest) = (Vec::new(), None, 0);
    for (token, range) in tokens.iter().zip(ranges(script, &tokens)) {
        match token.token {
            Token::Whitespace(_) => {}
            Token::SemiColon => {
                statements.extend(start.take().map(|start| &script[start..range.start]));
                rest = range.end;
            }
            _ => start = start.or(Some(range.start)),
        }
    }
    (statements, start.or((!is_whole).then_some(rest)).map_or("", |start| &script[start..]))
}

/// A statement's tokens without spaces and comments, and its text, both with parameters filled in.
pub(super) fn tokenize(
    statement: &str,
    dialect: &dyn Dialect,
    parameters: &Parameters,
) -> Result<(Vec<TokenWithSpan>, String)> {
    let all = Tokenizer::new(dialect, statement).tokenize_with_location().map_err(ParserError::from)?;
    let (mut tokens, mut text) = (Vec::new(), String::new());
    for (token, range) in all.iter().zip(ranges(statement, &all)) {
        let name = match &token.token {
            Token::Placeholder(name) => name.strip_prefix('$'),
            _ => None,
        };
        let Some(value) = name.and_then(|name| parameters.0.get(name)) else {
            text.push_str(&statement[range]);
            tokens.extend((!matches!(token.token, Token::Whitespace(_))).then(|| token.clone()));
            continue;
        };
        let (literal, written) = match value.strip_prefix('-') {
            Some(digits) if is_plain_number(digits) => (Token::Number(value.clone(), false), format!("({value})")),
            None if is_plain_number(value) => (Token::Number(value.clone(), false), value.clone()),
            _ => (Token::SingleQuotedString(value.clone()), format!("'{}'", value.replace('\'', "''"))),
        };
        text.push_str(&written);
        tokens.push(TokenWithSpan::new(literal, token.span));
    }

    while tokens.pop_if(|last| last.token == Token::SemiColon).is_some() {}
    if tokens.is_empty() || tokens.iter().any(|token| token.token == Token::SemiColon) {
        return plan_err!("give exactly one statement at a time: split_statements cuts a script into them");
    }
    Ok((tokens, text.trim().to_owned()))
}

/// `007` is not one, since as a number it would lose its zeros.
fn is_plain_number(text: &str) -> bool {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, "0"));
    let is_digits = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    is_digits(whole) && is_digits(fraction) && (whole == "0" || !whole.starts_with('0'))
}

/// The bytes of each token, whose spans count lines and characters.
fn ranges(text: &str, tokens: &[TokenWithSpan]) -> Vec<Range<usize>> {
    let (mut characters, mut at) = (text.chars(), Location::new(1, 1));
    let mut offset_of = |wanted: Location| {
        while at < wanted
            && let Some(character) = characters.next()
        {
            at = if character == '\n' { Location::new(at.line + 1, 1) } else { Location::new(at.line, at.column + 1) };
        }
        text.len() - characters.as_str().len()
    };
    tokens.iter().map(|token| offset_of(token.span.start)..offset_of(token.span.end)).collect()
}
