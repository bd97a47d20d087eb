//! A wire format that spares the server a message for every row.
//!
//! For each run of pages the server sends the number of rows and one `bytea` for each *lane*: a
//! column of fixed width, or two `int4` columns, which then cost it one call between them. A lane
//! is its rows' binary values with a zero byte between them. A row that has a NULL is followed by
//! one more byte, a mask of the lane's NULL columns, which is never zero. All lanes are aggregated
//! in one pass over the same rows, so they line up.

use std::ops::Range;

use super::planner::Request;
use crate::sql::{quote_text, where_clause};
use crate::types::{Column, Cursor, Decoder, Fault, MALFORMED, Scalar};

/// At most 291 rows fit on a page of 8 KB, so a run stays in the processor's cache.
const PAGES_PER_RUN: u64 = 32;
/// With more lanes the aggregates cost the server more than the messages do.
const MAX_LANES: usize = 5;

/// With any other plan, each run of pages would repeat the whole scan.
pub(super) const SETTINGS: &[(&str, &str)] =
    &[("enable_seqscan", "off"), ("enable_indexscan", "off"), ("enable_bitmapscan", "off")];

#[derive(Debug)]
pub(super) struct Packing {
    lanes: Vec<Lane>,
}

#[derive(Debug)]
struct Lane {
    /// Indexes into the scan's columns.
    columns: Vec<usize>,
    send: &'static str,
    /// Of one column.
    width: usize,
}

/// The function that gives a type's binary form, and the length of that form.
fn binary_form(scalar: Scalar) -> Option<(&'static str, usize)> {
    Some(match scalar {
        Scalar::Bool => ("boolsend", 1),
        Scalar::Int16 => ("int2send", 2),
        Scalar::Int32 => ("int4send", 4),
        Scalar::Int64 => ("int8send", 8),
        Scalar::Float32 => ("float4send", 4),
        Scalar::Float64 => ("float8send", 8),
        Scalar::Date => ("date_send", 4),
        Scalar::Time => ("time_send", 8),
        Scalar::Timestamp => ("timestamp_send", 8),
        Scalar::Timestamptz => ("timestamptz_send", 8),
        Scalar::Interval => ("interval_send", 16),
        Scalar::Uuid => ("uuid_send", 16),
        _ => return None,
    })
}

impl Packing {
    /// `None` if these columns cannot be packed, or are better sent as rows.
    pub(super) fn new(columns: &[Column]) -> Option<Self> {
        let mut lanes: Vec<Lane> = Vec::new();
        let mut unpaired: Option<usize> = None;
        for (index, column) in columns.iter().enumerate() {
            let (send, width) = binary_form(column.plain()?)?;
            if column.scalar == Scalar::Int32 {
                if let Some(lane) = unpaired.take() {
                    lanes[lane].columns.push(index);
                    continue;
                }
                unpaired = Some(lanes.len());
            }
            let columns = vec![index];
            lanes.push(Lane { columns, send, width });
        }
        (lanes.len() <= MAX_LANES).then_some(Self { lanes })
    }

    /// The number of fields in a run.
    pub(super) fn fields(&self) -> usize {
        1 + self.lanes.len()
    }

    pub(super) fn select(&self, request: &Request, pages: Range<u64>) -> String {
        let Range { start, end } = pages;
        let lanes: Vec<_> = (self.lanes.iter()).map(|lane| lane.aggregate(&request.columns)).collect();
        let in_run = format!(
            "ctid >= format('(%s,0)', run.page)::tid \
             AND ctid < format('(%s,0)', least(run.page + {PAGES_PER_RUN}, {end}))::tid"
        );
        format!(
            "SELECT packed.* FROM generate_series({start}::int8, {end} - 1, {PAGES_PER_RUN}) \
             AS run (page), LATERAL (SELECT count(*), {} FROM {} AS t{}) AS packed",
            lanes.join(", "),
            request.source.origin,
            where_clause(request.conditions.iter().chain([&in_run])),
        )
    }

    /// Decodes the lanes of a run of `rows` rows. A fault comes with the index of its column.
    pub(super) fn unpack(
        &self,
        mut lanes: Cursor<'_>,
        rows: usize,
        decoders: &mut [Box<dyn Decoder>],
    ) -> Result<(), (usize, Fault)> {
        for lane in &self.lanes {
            let bytes = lanes.field().ok().flatten().unwrap_or_default();
            for (position, &column) in lane.columns.iter().enumerate() {
                lane.unpack(bytes, rows, position, decoders[column].as_mut()).map_err(|fault| (column, fault))?;
            }
        }
        Ok(())
    }
}

impl Lane {
    fn aggregate(&self, columns: &[Column]) -> String {
        let bytes = |hex: &str| quote_text(&format!(r"\x{hex}"));
        let name = |position: usize| columns[self.columns[position]].quoted_name();
        let (value, with_nulls) = if self.columns.len() == 2 {
            // The cast through `oid` widens without extending the sign.
            let pair = |a: &str, b: &str| format!("int8send({a} * 4294967296 | {b}::oid::int8)");
            let (a, b) = (name(0), name(1));
            let filled = pair(&format!("coalesce({a}, 0)"), &format!("coalesce({b}, 0)"));
            let mask = format!("({a} IS NULL)::int + 2 * ({b} IS NULL)::int");
            let mask = format!("set_byte({}, 0, {mask})", bytes("00"));
            (pair(&a, &b), format!("{filled} || {mask}"))
        } else {
            let null = bytes(&format!("{}01", "00".repeat(self.width)));
            (format!("{}({})", self.send, name(0)), null)
        };
        format!("string_agg(coalesce({value}, {with_nulls}), {})", bytes("00"))
    }

    /// Decodes the lane's column at `position`.
    fn unpack(&self, bytes: &[u8], rows: usize, position: usize, decoder: &mut dyn Decoder) -> Result<(), Fault> {
        let (offset, length) = (position * self.width, self.columns.len() * self.width);
        let has_no_masks = rows.checked_mul(length + 1) == Some(bytes.len() + 1);
        if has_no_masks {
            return decoder.push_strided(&bytes[offset..], self.width, length + 1);
        }
        let mut cursor = Cursor(bytes);
        for _ in 0..rows {
            let value = &cursor.bytes(length)?[offset..][..self.width];
            let mask = cursor.0.split_off_first().copied().unwrap_or(0);
            if mask != 0 {
                let _separator = cursor.0.split_off_first();
            }
            decoder.push((mask >> position & 1 == 0).then_some(value))?;
        }
        cursor.0.is_empty().then_some(()).ok_or(MALFORMED)
    }
}
