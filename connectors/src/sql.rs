//! Names and values as SQL text. `COPY` takes no parameters, so all quoting happens here.

use chrono::{DateTime, Datelike, NaiveDateTime, NaiveTime};
use datafusion::common::ScalarValue;

/// Postgres reaches back to late in the year before.
const FIRST_WHOLE_YEAR: i32 = -4712;

pub(crate) fn quote_name(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// A string constant that means the same whatever `standard_conforming_strings` is.
pub(crate) fn quote_text(text: &str) -> String {
    let prefix = if text.contains('\\') { "E" } else { "" };
    let escaped = text.replace('\\', r"\\").replace('\'', "''");
    format!("{prefix}'{escaped}'")
}

pub(crate) fn quote_bytes(bytes: &[u8]) -> String {
    let hex: Vec<_> = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
    format!(r"E'\\x{}'::bytea", hex.concat())
}

/// Reads a list of SQL identifiers as Postgres would: in lower case unless they are quoted.
pub(crate) fn parse_names(text: &str, separator: char) -> Vec<String> {
    let mut names = Vec::new();
    let mut name = String::new();
    let mut quoted = false;
    let mut chars = text.chars().peekable();
    while let Some(c) = chars.next() {
        match c {
            '"' if quoted && chars.next_if_eq(&'"').is_some() => name.push('"'),
            '"' => quoted = !quoted,
            c if quoted => name.push(c),
            c if c == separator => names.push(std::mem::take(&mut name)),
            c if c.is_whitespace() => {}
            c => name.push(c.to_ascii_lowercase()),
        }
    }
    names.push(name);
    names
}

/// ` WHERE a AND b`, or nothing.
pub(crate) fn where_clause<'a>(conditions: impl IntoIterator<Item = &'a String>) -> String {
    let conditions: Vec<_> = conditions.into_iter().map(String::as_str).collect();
    if conditions.is_empty() {
        return String::new();
    }
    format!(" WHERE {}", conditions.join(" AND "))
}

/// A constant of exactly this value, whatever the session's settings. `None` if it is NULL, or if
/// Postgres might not hold it exactly.
pub(crate) fn literal(value: &ScalarValue) -> Option<String> {
    use ScalarValue::*;
    if let Some(text) = value.try_as_str() {
        return text.filter(|text| !text.contains('\0')).map(quote_text);
    }
    Some(match value {
        Boolean(Some(value)) => value.to_string(),
        Int8(Some(_)) | Int16(Some(_)) | Int32(Some(_)) | Int64(Some(_)) => value.to_string(),
        Float32(Some(value)) => float(f64::from(*value))?,
        Float64(Some(value)) => float(*value)?,
        Decimal128(Some(unscaled), _, scale) => decimal(&unscaled.to_string(), *scale),
        Decimal256(Some(unscaled), _, scale) => decimal(&unscaled.to_string(), *scale),
        Binary(Some(bytes)) | BinaryView(Some(bytes)) | LargeBinary(Some(bytes)) => quote_bytes(bytes),
        Date32(Some(days)) => {
            let midnight = DateTime::from_timestamp(i64::from(*days) * 86_400, 0)?;
            calendar(midnight.naive_utc(), "", "date")?
        }
        Time64Microsecond(Some(micros)) => time(*micros)?,
        Time64Nanosecond(Some(nanos)) => time(whole_micros(*nanos)?)?,
        TimestampSecond(Some(n), zone) => timestamp(n.checked_mul(1_000_000)?, zone.is_some())?,
        TimestampMillisecond(Some(n), zone) => timestamp(n.checked_mul(1000)?, zone.is_some())?,
        TimestampMicrosecond(Some(n), zone) => timestamp(*n, zone.is_some())?,
        TimestampNanosecond(Some(n), zone) => timestamp(whole_micros(*n)?, zone.is_some())?,
        _ => return None,
    })
}

pub(crate) fn whole_micros(nanos: i64) -> Option<i64> {
    (nanos % 1000 == 0).then_some(nanos / 1000)
}

/// DataFusion tells NaNs apart by their bits, and older servers refuse subnormal numbers.
fn float(value: f64) -> Option<String> {
    (value.is_normal() || value == 0.0).then(|| format!("'{value:?}'::float8"))
}

fn decimal(unscaled: &str, scale: i8) -> String {
    let Ok(scale @ 1..) = usize::try_from(scale) else {
        return format!("{unscaled}{}", "0".repeat(scale.unsigned_abs().into()));
    };
    let (sign, digits) = unscaled.split_at(usize::from(unscaled.starts_with('-')));
    let digits = format!("{digits:0>width$}", width = scale + 1);
    let (whole, fraction) = digits.split_at(digits.len() - scale);
    format!("{sign}{whole}.{fraction}")
}

fn time(micros: i64) -> Option<String> {
    let micros = u64::try_from(micros).ok()?;
    let seconds = u32::try_from(micros / 1_000_000).ok()?;
    let nanos = (micros % 1_000_000) as u32 * 1000;
    let time = NaiveTime::from_num_seconds_from_midnight_opt(seconds, nanos)?;
    Some(format!("'{time}'::time"))
}

fn timestamp(micros: i64, has_zone: bool) -> Option<String> {
    let moment = DateTime::from_timestamp_micros(micros)?.naive_utc();
    if has_zone {
        calendar(moment, &format!(" {}+00", moment.time()), "timestamptz")
    } else {
        calendar(moment, &format!(" {}", moment.time()), "timestamp")
    }
}

fn calendar(moment: NaiveDateTime, time: &str, sql_type: &str) -> Option<String> {
    let (year, era) = match moment.year() {
        year @ 1.. => (year, ""),
        year @ FIRST_WHOLE_YEAR..=0 => (1 - year, " BC"),
        _ => return None,
    };
    let (month, day) = (moment.month(), moment.day());
    Some(format!("'{year:04}-{month:02}-{day:02}{time}{era}'::{sql_type}"))
}
