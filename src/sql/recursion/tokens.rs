//! Rewriting `USING KEY` to what sqlparser can read.

use std::ops::Range;

use datafusion::common::{Result, plan_err};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use super::ast::LOOP_FUNCTION;
use crate::sql::parse::{Tokens, is_word};

/// Turns each `name(columns) USING KEY (key) AS (body)` into
/// `name AS (SELECT * FROM "USING KEY"((WITH name(columns) AS (body) SELECT key)))`.
pub(in crate::sql) fn rewrite(mut tokens: Tokens) -> Result<Tokens> {
    while let Some(using) = tokens.windows(3).position(is_key_clause) {
        let head = head_before(&tokens, using)?;
        let Some((key, body)) = key_and_body(&tokens, using + 2) else {
            return plan_err!("USING KEY (…) is followed by AS and a query in parentheses");
        };
        let words = |tokens: &[Token]| tokens.iter().cloned().map(TokenWithSpan::wrap).collect::<Tokens>();
        let (keyword, function) = (Token::make_keyword, Token::make_word(LOOP_FUNCTION, Some('"')));
        let call = [
            words(&[keyword("AS"), Token::LParen, keyword("SELECT"), Token::Mul, keyword("FROM"), function]),
            words(&[Token::LParen, Token::LParen, keyword("WITH")]),
            tokens[head..using].to_vec(),
            words(&[keyword("AS")]),
            tokens[body.clone()].to_vec(),
            words(&[keyword("SELECT")]),
            tokens[key].to_vec(),
            words(&[Token::RParen, Token::RParen, Token::RParen]),
        ];
        tokens.splice(head + 1..body.end, call.concat());
    }
    Ok(tokens)
}

fn is_key_clause(tokens: &[TokenWithSpan]) -> bool {
    is_word(&tokens[0].token, "USING") && is_word(&tokens[1].token, "KEY") && tokens[2].token == Token::LParen
}

/// Where the CTE's name is, given where its `USING` is.
fn head_before(tokens: &[TokenWithSpan], using: usize) -> Result<usize> {
    let mut depth = 0;
    let mut outside_parentheses = (0..using).rev().filter(|&at| {
        depth += i32::from(tokens[at].token == Token::RParen);
        let is_outside = depth == 0;
        depth -= i32::from(tokens[at].token == Token::LParen);
        is_outside
    });
    let name = outside_parentheses.next();
    let with = outside_parentheses.find(|&at| is_word(&tokens[at].token, "WITH"));
    match name.zip(with) {
        Some((name, with)) if is_word(&tokens[with + 1].token, "RECURSIVE") => Ok(name),
        _ => plan_err!("USING KEY belongs to a CTE of WITH RECURSIVE"),
    }
}

/// The key list without its parentheses, and the body with its own, given where the list opens.
fn key_and_body(tokens: &[TokenWithSpan], open: usize) -> Option<(Range<usize>, Range<usize>)> {
    let close = closing(tokens, open)?;
    let is_next = |at: usize, word| tokens.get(at).is_some_and(|token| is_word(&token.token, word));
    let mut body = is_next(close + 1, "AS").then_some(close + 2)?;
    // A loop runs once however often it is read, so neither hint changes anything.
    body += usize::from(is_next(body, "NOT") && is_next(body + 1, "MATERIALIZED"));
    body += usize::from(is_next(body, "MATERIALIZED"));
    Some((open + 1..close, body..closing(tokens, body)? + 1))
}

/// The parenthesis that closes the one at `open`.
fn closing(tokens: &[TokenWithSpan], open: usize) -> Option<usize> {
    tokens.get(open).filter(|token| token.token == Token::LParen)?;
    let mut depth = 0;
    (open..tokens.len()).find(|&at| {
        depth += i32::from(tokens[at].token == Token::LParen) - i32::from(tokens[at].token == Token::RParen);
        depth == 0
    })
}
