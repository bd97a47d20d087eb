//! Refusing statements whose trees would be too deep for the stack.
//!
//! The parser limits parentheses, but `a + b + c + …` and `… UNION … UNION …` nest one level for each
//! operator without any, and copying or dropping such a tree recurses.

use datafusion::common::{Result, plan_err};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

const DEEPEST: usize = 1000;

/// The chains that are open within one pair of brackets, from the loosest binding to the tightest.
#[derive(Clone, Copy, Default)]
struct Chains {
    lengths: [usize; 3],
    /// The depth of the deepest bracket among their operands.
    inner: usize,
    deepest: usize,
}

pub(super) fn check(tokens: &[TokenWithSpan]) -> Result<()> {
    let (mut outer, mut chains) = (Vec::new(), Chains::default());
    for token in tokens {
        match &token.token {
            Token::LParen | Token::LBracket => {
                // A subscript is an operator too.
                chains.lengths[2] += usize::from(token.token == Token::LBracket);
                outer.push(std::mem::take(&mut chains));
            }
            Token::RParen | Token::RBracket => {
                let closed = std::mem::replace(&mut chains, outer.pop().unwrap_or_default());
                chains.inner = chains.inner.max(closed.deepest + 1);
            }
            Token::Comma => chains.lengths[1..].fill(0),
            Token::Word(word) => match word.keyword {
                Keyword::UNION | Keyword::EXCEPT | Keyword::INTERSECT | Keyword::JOIN => {
                    chains.lengths = [chains.lengths[0] + 1, 0, 0]
                }
                Keyword::AND | Keyword::OR => chains.lengths = [chains.lengths[0], chains.lengths[1] + 1, 0],
                Keyword::WHEN | Keyword::THEN => chains.lengths[1..].fill(0),
                Keyword::IS | Keyword::IN | Keyword::LIKE | Keyword::ILIKE | Keyword::AT => chains.lengths[2] += 1,
                _ => {}
            },
            Token::Number(..) | Token::SingleQuotedString(_) => {}
            _ => chains.lengths[2] += 1,
        }
        chains.deepest = chains.deepest.max(chains.inner + chains.lengths.iter().sum::<usize>());
        if chains.deepest > DEEPEST {
            return plan_err!(
                "the statement chains more than {DEEPEST} operators: use IN (…), VALUES or a table for a long list"
            );
        }
    }
    Ok(())
}
