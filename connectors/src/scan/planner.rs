//! Turns a request for columns and rows into the statements that fetch them.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::{Result, plan_datafusion_err, plan_err};
use datafusion::logical_expr::Expr;

use super::facts::{self, Estimate};
use super::filter::filter_sql;
use super::packed::Packing;
use super::ranges;
use super::split::{self, Split, Storage, Wishes};
use crate::options::Options;
use crate::source::Source;
use crate::sql::where_clause;
use crate::types::Column;

/// The part of the split that a table's options settle.
#[derive(Debug, Default)]
pub(crate) struct Forced {
    column: Option<usize>,
    pieces: Option<usize>,
}

impl Forced {
    pub(crate) fn new(source: &Source, options: &Options) -> Result<Self> {
        let mut column = None;
        if let Some(name) = &options.partition_column {
            column = match source.find_columns("partition_column", name)?[..] {
                [index] if ranges::is_key(&source.columns[index]) => Some(index),
                _ => {
                    return plan_err!(
                        "partition_column '{name}' must be one integer, numeric, date or \
                         timestamp column"
                    );
                }
            };
        }
        let pieces = options.partitions;
        Ok(Self { column, pieces })
    }
}

/// What DataFusion wants of a table.
#[derive(Debug)]
pub(crate) struct Request {
    pub(super) source: Arc<Source>,
    pub(super) columns: Vec<Column>,
    pub(super) filters: Vec<Expr>,
    /// The filters as SQL.
    pub(super) conditions: Vec<String>,
    limit: Option<i64>,
}

impl Request {
    pub(crate) fn new(
        source: Arc<Source>,
        columns: Vec<Column>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Self> {
        let condition = |filter| {
            filter_sql(&source, filter).ok_or_else(|| plan_datafusion_err!("Postgres cannot apply the filter {filter}"))
        };
        Ok(Self {
            conditions: filters.iter().map(condition).collect::<Result<_>>()?,
            filters: filters.to_vec(),
            source,
            columns,
            limit: limit.and_then(|limit| limit.try_into().ok()),
        })
    }

    /// The query for the rows that also meet `condition`.
    pub(super) fn select(&self, condition: Option<&String>) -> String {
        let list: Vec<_> = self.columns.iter().map(Column::select_sql).collect();
        let list = if list.is_empty() { "1".to_owned() } else { list.join(", ") };
        let conditions = where_clause(self.conditions.iter().chain(condition));
        let limit = self.limit.map(|limit| format!(" LIMIT {limit}"));
        let (origin, limit) = (&self.source.origin, limit.unwrap_or_default());
        format!("SELECT {list} FROM {origin}{conditions}{limit}")
    }

    /// The query for the rows on these pages.
    pub(super) fn select_pages(&self, Range { start, end }: &Range<u64>) -> String {
        self.select(Some(&format!("ctid >= '({start},0)' AND ctid < '({end},0)'")))
    }

    fn rows(&self, condition: Option<&String>) -> Piece {
        Piece { sql: self.select(condition), format: Format::Rows }
    }
}

/// A planned scan.
#[derive(Debug)]
pub(crate) struct Scan {
    pub(super) request: Request,
    pub(super) schema: SchemaRef,
    pub(super) split: Split,
    pub(super) reason: &'static str,
    pub(super) pieces: Vec<Piece>,
    pub(super) streams: usize,
    pub(super) is_lockable: bool,
    pub(super) shares_snapshots: bool,
    pub(super) estimate: Estimate,
}

/// One query, and the shape of its result.
pub(super) struct Piece {
    pub(super) sql: String,
    pub(super) format: Format,
}

/// Without the SQL, which may hold a secret.
impl std::fmt::Debug for Piece {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Piece").field("format", &self.format).finish_non_exhaustive()
    }
}

#[derive(Debug)]
pub(super) enum Format {
    /// A row for each row.
    Rows,
    /// A row for each run of these pages.
    Packed(Arc<Packing>, Range<u64>),
    /// The number of rows, which is all there is to a scan of no columns.
    Count,
}

pub(crate) async fn plan(request: Request, forced: &Forced, threads: usize) -> Result<Scan> {
    let source = &request.source;
    let transaction = source.database.begin("READ ONLY").await?;
    let (facts, estimate) = facts::gather(&transaction, &request).await?;
    let wishes = Wishes {
        streams: source.database.streams(threads),
        column: forced.column,
        pieces: forced.pieces,
        has_limit: request.limit.is_some(),
        only_counts: request.columns.is_empty(),
    };
    let (split, reason) = split::choose(&facts, &wishes);
    let pieces = match split {
        Split::Whole if wishes.only_counts => vec![Piece {
            sql: format!("SELECT count(*) FROM ({}) AS counted", request.select(None)),
            format: Format::Count,
        }],
        Split::Whole => vec![request.rows(None)],
        Split::Segments(segments) => {
            (0..segments).map(|segment| request.rows(Some(&format!("gp_segment_id = {segment}")))).collect()
        }
        Split::Pages { pages, pieces } => {
            // Packing is bounded in bytes by the pages of one heap, and turns off plans that policies need.
            let is_plain =
                matches!(&facts.storage, Storage::Local(table) if table.heaps == 1 && !table.has_row_policies);
            let packing = Packing::new(&request.columns, estimate.row_bytes).filter(|_| is_plain);
            page_ranges(&request, packing.map(Arc::new), pages, pieces)
        }
        Split::Keys { column, pieces } => {
            let (storage, key) = (&facts.storage, &source.columns[column]);
            let ranges = ranges::conditions(&transaction, &request, storage, key, pieces).await?;
            ranges.iter().map(|range| request.rows(Some(range))).collect()
        }
    };
    let is_lockable = match source.relation() {
        Some(relation) => facts::is_lockable(&transaction, relation).await?,
        None => false,
    };
    transaction.commit().await?;

    let fields: Vec<_> = request.columns.iter().map(Column::field).collect();
    let streams = if facts.shares_snapshots { wishes.streams } else { 1 };
    Ok(Scan {
        request,
        schema: Arc::new(Schema::new(fields)),
        split,
        reason,
        streams: streams.min(pieces.len()).max(1),
        pieces,
        is_lockable,
        shares_snapshots: facts.shares_snapshots,
        estimate,
    })
}

/// The ranges go through the table's own name even if it has partitions, so that its grants and
/// policies apply. Each then covers those pages of every partition.
fn page_ranges(request: &Request, packing: Option<Arc<Packing>>, pages: u64, count: u64) -> Vec<Piece> {
    let ranges = (0..count).map(|index| pages * index / count..pages * (index + 1) / count);
    let piece = |range| match packing.clone() {
        Some(packing) => Piece { sql: packing.select(request, &range), format: Format::Packed(packing, range) },
        None => Piece { sql: request.select_pages(&range), format: Format::Rows },
    };
    let mut pieces: Vec<_> = ranges.map(piece).collect();
    // The table may grow before it is read.
    pieces.push(request.rows(Some(&format!("ctid >= '({pages},0)'"))));
    pieces
}
