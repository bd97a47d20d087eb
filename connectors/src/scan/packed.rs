//! A wire format that spares both sides a message for every row.
//!
//! For each run of pages the server sends the first page, the number of rows, and one value for
//! each *lane*: the values of a column, end to end. All lanes are aggregated in one pass over the
//! same rows, so they line up.
//!
//! The server's time goes by the number of function calls, so lanes have no lengths or NULL masks,
//! only marks. Data can imitate a mark. That is always detected, and the run is then read as rows.

use std::ops::Range;

use memchr::{memchr_iter, memmem};

use super::planner::Request;
use crate::sql::{quote_bytes, where_clause};
use crate::types::{Column, Cursor, Decoder, Fault, MALFORMED, Scalar};

/// About 64 KB. Longer runs are no faster, and need larger buffers on both sides.
pub(super) const PAGES_PER_RUN: u64 = 8;
/// These two keep a run to a few megabytes, whatever is NULL, compressed or stored out of line.
const MAX_COLUMNS: usize = 32;
const MAX_TEXT_BYTES: usize = 512;

/// Goes before a fixed-width entry that has a NULL, with a mask of the lane's NULL columns.
const NULL_MARK: [u8; 4] = [0xa5, 0xc3, 0xf1, 0x97];
/// In place of a `numeric`'s count of digits.
const NULL_NUMERIC: [u8; 2] = [0xff, 0xff];
const TEXT_SEPARATOR: u8 = 1;
const NULL_TEXT: u8 = 2;

/// With any other plan, each run of pages would repeat the whole scan.
pub(super) const SETTINGS: &[(&str, &str)] =
    &[("enable_seqscan", "off"), ("enable_indexscan", "off"), ("enable_bitmapscan", "off")];

#[derive(Debug)]
pub(super) struct Packing {
    lanes: Vec<Lane>,
}

#[derive(Debug)]
struct Lane {
    /// Indexes into the scan's columns. Two `int4` columns share a lane, and so one call.
    columns: Vec<usize>,
    layout: Layout,
}

#[derive(Clone, Copy, Debug)]
enum Layout {
    /// The function that gives a column's binary form, and the length of that form.
    Fixed(&'static str, usize),
    Numeric,
    Text,
}

impl Layout {
    fn new(column: &Column) -> Option<Self> {
        Some(match column.plain()? {
            Scalar::Bool => Self::Fixed("boolsend", 1),
            Scalar::Int16 => Self::Fixed("int2send", 2),
            Scalar::Int32 => Self::Fixed("int4send", 4),
            Scalar::Int64 => Self::Fixed("int8send", 8),
            Scalar::Float32 => Self::Fixed("float4send", 4),
            Scalar::Float64 => Self::Fixed("float8send", 8),
            Scalar::Date => Self::Fixed("date_send", 4),
            Scalar::Time => Self::Fixed("time_send", 8),
            Scalar::Timestamp => Self::Fixed("timestamp_send", 8),
            Scalar::Timestamptz => Self::Fixed("timestamptz_send", 8),
            Scalar::Interval => Self::Fixed("interval_send", 16),
            Scalar::Uuid => Self::Fixed("uuid_send", 16),
            // Not one without a precision, which can be any length.
            Scalar::Decimal { precision: ..=38, .. } => Self::Numeric,
            Scalar::Text => Self::Text,
            _ => return None,
        })
    }
}

impl Packing {
    /// `None` if these columns cannot be packed, or their rows are expected to be too long.
    pub(super) fn new(columns: &[Column], row_bytes: u64) -> Option<Self> {
        if columns.len() > MAX_COLUMNS || row_bytes > MAX_TEXT_BYTES as u64 {
            return None;
        }
        let mut lanes: Vec<Lane> = Vec::new();
        let mut unpaired: Option<usize> = None;
        for (index, column) in columns.iter().enumerate() {
            let layout = Layout::new(column)?;
            if column.scalar == Scalar::Int32 {
                if let Some(lane) = unpaired.take() {
                    lanes[lane].columns.push(index);
                    continue;
                }
                unpaired = Some(lanes.len());
            }
            lanes.push(Lane { columns: vec![index], layout });
        }
        Some(Self { lanes })
    }

    /// The number of fields in a run.
    pub(super) fn fields(&self) -> usize {
        2 + self.lanes.len()
    }

    pub(super) fn select(&self, request: &Request, pages: &Range<u64>) -> String {
        let Range { start, end } = pages;
        let lanes: Vec<_> = self.lanes.iter().map(|lane| lane.aggregate(&request.columns)).collect();
        let in_run = format!(
            "ctid >= format('(%s,0)', run.page)::tid \
             AND ctid < format('(%s,0)', least(run.page + {PAGES_PER_RUN}, {end}))::tid"
        );
        format!(
            "SELECT run.page, packed.* FROM generate_series({start}::int8, {end} - 1, {PAGES_PER_RUN}) \
             AS run (page), LATERAL (SELECT count(*), {} FROM {} AS t{}) AS packed",
            lanes.join(", "),
            request.source.origin,
            where_clause(request.conditions.iter().chain([&in_run])),
        )
    }

    fn split<'a>(&'a self, fields: &'a [u8]) -> impl Iterator<Item = (&'a Lane, &'a [u8])> {
        let mut fields = Cursor(fields);
        self.lanes.iter().map(move |lane| (lane, fields.field().ok().flatten().unwrap_or_default()))
    }

    /// Whether every mark in the lanes of a run is one that the server put there.
    pub(super) fn is_unambiguous(&self, lanes: &[u8], rows: usize) -> bool {
        self.split(lanes).all(|(lane, bytes)| match lane.layout {
            Layout::Fixed(_, width) => {
                let extra = bytes.len().saturating_sub(rows.saturating_mul(lane.columns.len() * width));
                extra == 0 || extra == memmem::find_iter(bytes, &NULL_MARK).count() * (NULL_MARK.len() + 1)
            }
            Layout::Numeric => true,
            Layout::Text => memchr_iter(TEXT_SEPARATOR, bytes).count() + 1 == rows,
        })
    }

    /// Decodes the lanes of an unambiguous run. A fault comes with the index of its column.
    pub(super) fn unpack(
        &self,
        lanes: &[u8],
        rows: usize,
        decoders: &mut [Box<dyn Decoder>],
    ) -> Result<(), (usize, Fault)> {
        for (lane, bytes) in self.split(lanes) {
            for (position, &column) in lane.columns.iter().enumerate() {
                let decoder = decoders[column].as_mut();
                let unpacked = match lane.layout {
                    Layout::Fixed(_, width) => unpack_fixed(bytes, rows, width, position, lane.columns.len(), decoder),
                    Layout::Numeric => unpack_numeric(bytes, rows, decoder),
                    Layout::Text => unpack_text(bytes, decoder),
                };
                unpacked.map_err(|fault| (column, fault))?;
            }
        }
        Ok(())
    }
}

impl Lane {
    fn aggregate(&self, columns: &[Column]) -> String {
        let marked = |mask: u8, value: &[u8]| quote_bytes(&[&NULL_MARK[..], &[mask], value].concat());
        let a = columns[self.columns[0]].quoted_name();
        let entry = match (self.layout, self.columns.get(1)) {
            (Layout::Fixed(..), Some(&second)) => {
                let b = columns[second].quoted_name();
                // The cast through `oid` widens without extending the sign.
                let pair = |a: &str, b: &str| format!("int8send({a} * 4294967296 | {b}::oid::int8)");
                let filled = pair(&format!("coalesce({a}, 0)"), &format!("coalesce({b}, 0)"));
                let mask = format!("({a} IS NULL)::int + 2 * ({b} IS NULL)::int");
                let mark = format!("set_byte({}, {}, {mask})", marked(0, &[]), NULL_MARK.len());
                format!("{}, {mark} || {filled}", pair(&a, &b))
            }
            (Layout::Fixed(send, width), None) => format!("{send}({a}), {}", marked(1, &vec![0; width])),
            (Layout::Numeric, _) => format!("numeric_send({a}), {}", quote_bytes(&NULL_NUMERIC)),
            // A value that cannot be sent becomes one separator too many.
            (Layout::Text, _) => {
                let (null, separator) = (format!("chr({NULL_TEXT})"), format!("chr({TEXT_SEPARATOR})"));
                return format!(
                    "string_agg(CASE WHEN {a} IS NULL THEN {null} WHEN octet_length({a}) > {MAX_TEXT_BYTES} \
                     OR {a} = {null} COLLATE \"C\" THEN {separator} ELSE {a}::text END, {separator})"
                );
            }
        };
        format!("string_agg(coalesce({entry}), NULL)")
    }
}

/// Decodes the column at `position` among the `columns` of a lane.
fn unpack_fixed(
    bytes: &[u8],
    rows: usize,
    width: usize,
    position: usize,
    columns: usize,
    decoder: &mut dyn Decoder,
) -> Result<(), Fault> {
    let (offset, length) = (position * width, columns * width);
    if rows.checked_mul(length) == Some(bytes.len()) {
        return decoder.push_strided(bytes.get(offset..).unwrap_or_default(), width, length);
    }
    unpack_entries(bytes, rows, decoder, |cursor| {
        let is_marked = cursor.0.starts_with(&NULL_MARK);
        let mask = if is_marked { cursor.bytes(NULL_MARK.len() + 1)?[NULL_MARK.len()] } else { 0 };
        let value = &cursor.bytes(length)?[offset..][..width];
        Ok((mask >> position & 1 == 0).then_some(value))
    })
}

fn unpack_numeric(bytes: &[u8], rows: usize, decoder: &mut dyn Decoder) -> Result<(), Fault> {
    const HEADER_BYTES: usize = 8;
    unpack_entries(bytes, rows, decoder, |cursor| match usize::try_from(Cursor(cursor.0).i16()?) {
        Ok(digits) => cursor.bytes(HEADER_BYTES + digits * size_of::<i16>()).map(Some),
        Err(_) => cursor.bytes(NULL_NUMERIC.len()).map(|_| None),
    })
}

fn unpack_entries<'a>(
    bytes: &'a [u8],
    rows: usize,
    decoder: &mut dyn Decoder,
    next: impl Fn(&mut Cursor<'a>) -> Result<Option<&'a [u8]>, Fault>,
) -> Result<(), Fault> {
    let mut cursor = Cursor(bytes);
    (0..rows).try_for_each(|_| decoder.push(next(&mut cursor)?))?;
    cursor.0.is_empty().then_some(()).ok_or(MALFORMED)
}

fn unpack_text(bytes: &[u8], decoder: &mut dyn Decoder) -> Result<(), Fault> {
    let mut start = 0;
    for end in memchr_iter(TEXT_SEPARATOR, bytes).chain([bytes.len()]) {
        decoder.push(Some(&bytes[start..end]).filter(|text| *text != [NULL_TEXT]))?;
        start = end + 1;
    }
    Ok(())
}
