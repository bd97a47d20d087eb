//! Filters as SQL, only where the server's answer is the one DataFusion would give.

use datafusion::arrow::datatypes::DataType;
use datafusion::logical_expr::expr::InList;
use datafusion::logical_expr::{BinaryExpr, Expr, Like, Operator};

use crate::source::Source;
use crate::sql::{literal, quote_text};
use crate::types::{Column, Scalar};

/// Deeper filters stay with DataFusion, so that neither our stack nor the server's overflows.
const MAX_DEPTH: usize = 100;
/// Compares bytes, as DataFusion does.
const BYTEWISE: &str = r#" COLLATE "C""#;

pub(crate) fn filter_sql(source: &Source, filter: &Expr) -> Option<String> {
    Translator { source, depth: 0 }.predicate(filter)
}

#[derive(Clone, Copy)]
struct Translator<'a> {
    source: &'a Source,
    depth: usize,
}

/// An expression, and the type that DataFusion gives it.
struct Operand {
    sql: String,
    data_type: DataType,
}

impl Translator<'_> {
    fn deeper(self) -> Option<Self> {
        let depth = self.depth + 1;
        (depth <= MAX_DEPTH).then_some(Self { depth, ..self })
    }

    fn column(&self, expr: &Expr) -> Option<&Column> {
        self.source.column(&expr.try_as_col()?.name)
    }

    /// A boolean expression that needs no further parentheses.
    fn predicate(self, expr: &Expr) -> Option<String> {
        let inner = self.deeper()?;
        let test = |expr, test| Some(format!("{} IS {test}", inner.predicate(expr)?));
        let sql = match expr {
            Expr::Column(_) | Expr::Literal(..) => {
                let operand = inner.operand(expr)?;
                return (operand.data_type == DataType::Boolean).then_some(operand.sql);
            }
            Expr::BinaryExpr(BinaryExpr { left, op, right }) => match op {
                Operator::And | Operator::Or => {
                    format!("{} {op} {}", inner.predicate(left)?, inner.predicate(right)?)
                }
                _ => inner.comparison(left, *op, right)?,
            },
            Expr::Not(expr) => format!("NOT {}", inner.predicate(expr)?),
            Expr::IsNull(expr) => format!("{} IS NULL", inner.nullable(expr)?),
            Expr::IsNotNull(expr) => format!("{} IS NOT NULL", inner.nullable(expr)?),
            Expr::IsTrue(expr) => test(expr, "TRUE")?,
            Expr::IsFalse(expr) => test(expr, "FALSE")?,
            Expr::IsUnknown(expr) => test(expr, "UNKNOWN")?,
            Expr::IsNotTrue(expr) => test(expr, "NOT TRUE")?,
            Expr::IsNotFalse(expr) => test(expr, "NOT FALSE")?,
            Expr::IsNotUnknown(expr) => test(expr, "NOT UNKNOWN")?,
            Expr::InList(list) => inner.in_list(list)?,
            Expr::Like(like) => inner.like(like)?,
            _ => return None,
        };
        Some(format!("({sql})"))
    }

    fn nullable(self, expr: &Expr) -> Option<String> {
        match self.column(expr) {
            // To Postgres a composite value with NULL fields is NULL too, but its text is not.
            Some(column) if column.scalar == Scalar::Other => Some(column.select_sql()),
            Some(column) => Some(column.quoted_name()),
            None => Some(self.operand(expr)?.sql),
        }
    }

    fn comparison(self, left: &Expr, op: Operator, right: &Expr) -> Option<String> {
        use Operator::*;
        let is_equality = match op {
            Eq | NotEq | IsDistinctFrom | IsNotDistinctFrom => true,
            Lt | LtEq | Gt | GtEq => false,
            _ => return None,
        };
        let (left, right) = self.comparable(left, std::slice::from_ref(right), is_equality)?;
        Some(format!("{left} {op} {right}"))
    }

    fn in_list(self, InList { expr, list, negated }: &InList) -> Option<String> {
        // DataFusion looks floats up by their bits, so it may tell -0 from 0.
        if list.is_empty() || self.operand(expr)?.data_type.is_floating() {
            return None;
        }
        let (left, items) = self.comparable(expr, list, true)?;
        let not = if *negated { "NOT " } else { "" };
        Some(format!("{left} {not}IN ({items})"))
    }

    /// The left side, and the right sides as a list, such that they compare as in DataFusion.
    fn comparable(self, left: &Expr, rights: &[Expr], is_equality: bool) -> Option<(String, String)> {
        if let Some(column) = self.column(left)
            && column.plain() == Some(Scalar::Uuid)
            && let Some(uuids) = rights.iter().map(uuid_literal).collect::<Option<Vec<_>>>()
        {
            // UUIDs order as their text does, and without a cast an index applies.
            return Some((column.quoted_name(), uuids.join(", ")));
        }
        let Operand { mut sql, data_type } = self.operand(left)?;
        let items = rights.iter().map(|right| {
            let right = self.operand(right)?;
            let is_text = data_type.is_string() && right.data_type.is_string();
            (is_text || right.data_type == data_type).then_some(right.sql)
        });
        let items = items.collect::<Option<Vec<_>>>()?.join(", ");
        if data_type.is_string() {
            // Other encodings order differently.
            if !is_equality && !self.source.database.server.is_utf8 {
                return None;
            }
            // Where the column's own collation gives the same answer, keep it for its indexes.
            let are_constants = rights.iter().all(|right| right.as_literal().is_some());
            if !is_equality || !are_constants || self.source.has_loose_collations {
                sql += BYTEWISE;
            }
        }
        Some((sql, items))
    }

    fn like(self, like: &Like) -> Option<String> {
        let pattern = like.pattern.as_literal()?.try_as_str()??;
        let (text, pattern_sql) = (self.operand(&like.expr)?, self.operand(&like.pattern)?.sql);
        // The two fold case differently, and only Postgres objects to a dangling escape.
        let agrees = !like.case_insensitive
            && matches!(like.escape_char, None | Some('\\'))
            && !pattern.ends_with('\\')
            && text.data_type.is_string()
            && self.source.database.server.is_utf8;
        let not = if like.negated { "NOT " } else { "" };
        agrees.then(|| format!("{}{BYTEWISE} {not}LIKE {pattern_sql}", text.sql))
    }

    fn operand(self, expr: &Expr) -> Option<Operand> {
        let (sql, data_type) = match expr {
            Expr::Column(_) => {
                let column = self.column(expr)?;
                let sql = match column.plain()? {
                    // Postgres takes a month to equal 30 days.
                    Scalar::Interval => return None,
                    Scalar::Uuid => format!("{}::text", column.quoted_name()),
                    _ => column.select_sql(),
                };
                (sql, column.data_type())
            }
            Expr::Literal(value, _) => {
                // Another encoding may lack the character, which is an error.
                let is_storable = |sql: &String| self.source.database.server.is_utf8 || sql.is_ascii();
                (literal(value).filter(is_storable)?, value.data_type())
            }
            Expr::Cast(cast) => {
                let to = cast.field.data_type();
                (widen(self.deeper()?.operand(&cast.expr)?, to)?, to.clone())
            }
            _ => (self.predicate(expr)?, DataType::Boolean),
        };
        Some(Operand { sql, data_type })
    }
}

/// The casts that DataFusion adds to compare two types, where both sides round alike or not at all.
fn widen(Operand { sql, data_type }: Operand, to: &DataType) -> Option<String> {
    use DataType::*;
    use datafusion::arrow::datatypes::TimeUnit::{Microsecond, Nanosecond};
    let keeps_value = match (&data_type, to) {
        (Int16 | Int32 | Int64, Float32) => return Some(format!("{sql}::float4")),
        (Int16 | Int32 | Int64, Float64) => return Some(format!("{sql}::float8")),
        (Int16, Int32 | Int64) | (Int32, Int64) | (Float32, Float64) => true,
        (Utf8, Utf8View | LargeUtf8) | (Binary, BinaryView | LargeBinary) => true,
        (Time64(Microsecond), Time64(Nanosecond)) | (Date32, Timestamp(_, None)) => true,
        (Timestamp(Microsecond, from), Timestamp(Microsecond | Nanosecond, to)) => from.is_some() == to.is_some(),
        (from, Decimal128(..) | Decimal256(..)) => {
            let (from, to) = (digits(from)?, digits(to)?);
            from.0 <= to.0 && from.1 <= to.1
        }
        _ => false,
    };
    keeps_value.then_some(sql)
}

/// How many digits a type has before and after the point.
fn digits(data_type: &DataType) -> Option<(i16, i16)> {
    match *data_type {
        DataType::Int16 => Some((5, 0)),
        DataType::Int32 => Some((10, 0)),
        DataType::Int64 => Some((19, 0)),
        DataType::Decimal128(precision, scale) | DataType::Decimal256(precision, scale) => {
            Some((i16::from(precision) - i16::from(scale), scale.into()))
        }
        _ => None,
    }
}

/// A string constant, if it is spelled as we spell UUIDs.
fn uuid_literal(expr: &Expr) -> Option<String> {
    let text = expr.as_literal()?.try_as_str()??;
    let is_lower_hex = |byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f' | b'-');
    let is_uuid = text.split('-').map(str::len).eq([8, 4, 4, 4, 12]) && text.bytes().all(is_lower_hex);
    is_uuid.then(|| format!("{}::uuid", quote_text(text)))
}
