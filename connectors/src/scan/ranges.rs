//! Ranges of a key that hold about as many rows each.

use std::cmp::Ordering::{Equal, Greater, Less};

use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};

use super::copy::CopyOut;
use super::facts::ServerPlan;
use super::planner::Request;
use super::split::Storage;
use crate::connect::Transaction;
use crate::sql::literal;
use crate::types::{Column, Cursor, Scalar, decoder};

const SAMPLE_ROWS: u64 = 30_000;
const SAMPLE_ROWS_PER_RANGE: u64 = 100;
/// Neighbours on a page often have neighbouring keys, so a sample needs enough pages too.
const SAMPLE_PAGES_PER_RANGE: u64 = 30;

pub(super) fn is_key(column: &Column) -> bool {
    use Scalar::*;
    matches!(column.plain(), Some(Int16 | Int32 | Int64 | Decimal { .. } | Date | Timestamp | Timestamptz))
}

/// Conditions that every row meets exactly one of, less those that the filters rule out.
pub(super) async fn conditions(
    transaction: &Transaction,
    request: &Request,
    storage: &Storage,
    key: &Column,
    count: u64,
) -> Result<Vec<String>> {
    let bounds = quantiles(transaction, request, storage, key, count).await?;
    let ends: Vec<_> = (bounds.iter().map(Some)).collect();
    // Both ends are open, so the bounds need only be roughly right.
    let lowers = [None].into_iter().chain(ends.iter().copied());
    let uppers = ends.iter().copied().chain([None]);
    let ranges = (lowers.zip(uppers)).map(|(lower, upper)| Range::Values { lower, upper }).chain([Range::Null]);
    Ok(ranges
        .filter(|range| request.filters.iter().all(|f| range.may_match(f, key)))
        .map(|range| range.sql(&key.quoted_name()))
        .collect())
}

struct Bound {
    value: ScalarValue,
    sql: String,
}

/// Up to `count - 1` rising bounds, from a sample.
async fn quantiles(
    transaction: &Transaction,
    request: &Request,
    storage: &Storage,
    key: &Column,
    count: u64,
) -> Result<Vec<Bound>> {
    let (name, origin) = (key.quoted_name(), &request.source.origin);
    let plan = ServerPlan::explain(transaction, &format!("SELECT {name} FROM {origin}")).await?;
    let share = |wanted: u64, of: u64| (wanted as f64 / of.max(1) as f64).min(1.0);
    let rows = share(SAMPLE_ROWS + count * SAMPLE_ROWS_PER_RANGE, plan.estimate().rows);
    let sample = match storage {
        Storage::Local(table) if request.source.database.server.version >= 90500 => {
            let percent = 100.0 * rows.max(share(count * SAMPLE_PAGES_PER_RANGE, table.pages));
            format!("TABLESAMPLE SYSTEM ({percent}) REPEATABLE (0) WHERE")
        }
        _ => format!("WHERE random() < {rows} AND"),
    };
    let sql = format!(
        "SELECT min(key) FROM (
             SELECT {name} AS key, ntile({count}) OVER (ORDER BY {name}) AS tile
             FROM {origin} {sample} {name} IS NOT NULL) AS tiles
         GROUP BY tile ORDER BY tile"
    );
    let mut minimums = CopyOut::start(transaction, &sql).await?;
    let mut decoder = decoder(key);
    while let Some(row) = minimums.next(1).await? {
        // A value that Arrow cannot hold, such as infinity, makes no bound.
        let _ = Cursor(&row).field().and_then(|value| decoder.push(value));
    }
    let minimums = decoder.finish()?;
    let mut values =
        (0..minimums.len()).map(|index| ScalarValue::try_from_array(&minimums, index)).collect::<Result<Vec<_>>>()?;
    values.dedup();
    // The first range starts below the smallest value.
    let bounds = values.into_iter().skip(1).filter_map(|value| {
        let sql = literal(&value)?;
        Some(Bound { value, sql })
    });
    Ok(bounds.collect())
}

enum Range<'a> {
    /// From `lower` up to, but without, `upper`.
    Values {
        lower: Option<&'a Bound>,
        upper: Option<&'a Bound>,
    },
    Null,
}

impl Range<'_> {
    fn sql(&self, key: &str) -> String {
        let Self::Values { lower, upper } = self else {
            return format!("{key} IS NULL");
        };
        match (lower, upper) {
            (None, None) => format!("{key} IS NOT NULL"),
            (None, Some(upper)) => format!("{key} < {}", upper.sql),
            (Some(lower), None) => format!("{key} >= {}", lower.sql),
            (Some(lower), Some(upper)) => {
                format!("{key} >= {} AND {key} < {}", lower.sql, upper.sql)
            }
        }
    }

    /// False only if no row in the range can pass the filter.
    fn may_match(&self, filter: &Expr, key: &Column) -> bool {
        let is_key = |expr: &Expr| matches!(expr, Expr::Column(column) if column.name == key.name);
        match filter {
            Expr::IsNull(expr) if is_key(expr) => matches!(self, Self::Null),
            Expr::IsNotNull(expr) if is_key(expr) => !matches!(self, Self::Null),
            Expr::InList(list) if is_key(&list.expr) && !list.negated => {
                (list.list.iter()).any(|item| self.may_compare(Operator::Eq, item))
            }
            Expr::BinaryExpr(BinaryExpr { left, op, right }) => match op {
                Operator::And => self.may_match(left, key) && self.may_match(right, key),
                Operator::Or => self.may_match(left, key) || self.may_match(right, key),
                _ if is_key(left) => self.may_compare(*op, right),
                _ if is_key(right) => op.swap().is_none_or(|op| self.may_compare(op, left)),
                _ => true,
            },
            _ => true,
        }
    }

    fn may_compare(&self, op: Operator, operand: &Expr) -> bool {
        use Operator::{Eq, Gt, GtEq, Lt, LtEq, NotEq};
        let Self::Values { lower, upper } = self else {
            return !matches!(op, Eq | NotEq | Lt | LtEq | Gt | GtEq);
        };
        let order = |bound: &Option<&Bound>| {
            let (bound, value) = (&(*bound)?.value, operand.as_literal()?);
            (bound.data_type() == value.data_type()).then(|| bound.partial_cmp(value))?
        };
        !matches!(
            (op, order(lower), order(upper)),
            (Lt, Some(Greater | Equal), _) | (LtEq | Eq, Some(Greater), _) | (Gt | GtEq | Eq, _, Some(Less | Equal))
        )
    }
}
