//! Printing results as they arrive.

use std::io::Write;
use std::sync::Arc;

use clap::ValueEnum;
use datafusion::arrow::array::{ArrayRef, RecordBatch, StringArray};
use datafusion::arrow::datatypes::Schema;
use datafusion::arrow::error::ArrowError;
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::arrow::{csv, json};
use datafusion::common::DataFusionError;
use datafusion::execution::SendableRecordBatchStream;
use futures::TryStreamExt;
use tokio::sync::mpsc;
use unicode_width::UnicodeWidthStr;

use crate::failure::Failure;

/// A table's columns are as wide as this many first rows need. A longer value after them sticks out.
const MEASURED_ROWS: usize = 2000;
/// Rows are turned into text about this much at a time, so that the text takes little memory.
const SLICE_BYTES: usize = 1 << 17;
const FEWEST_SLICE_ROWS: usize = 32;

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Format {
    /// Aligned columns
    Table,
    /// With a header
    Csv,
    /// One object a line
    Json,
}

pub(crate) async fn print(mut rows: SendableRecordBatchStream, format: Format) -> Result<(), Failure> {
    let schema = rows.schema();
    if schema.fields().is_empty() {
        // A statement that only defines something prints nothing.
        return Ok(rows.try_for_each(|_| async { Ok(()) }).await?);
    }

    // A slow reader blocks a thread that has nothing else to do. Each batch comes with whether it is the last.
    let (sender, mut receiver) = mpsc::channel::<(RecordBatch, bool)>(1);
    let mut printer = Printer { format, has_begun: false, table: Table::new(&schema) };
    let printing = tokio::task::spawn_blocking(move || {
        std::iter::from_fn(|| receiver.blocking_recv()).try_for_each(|(batch, is_last)| printer.print(&batch, is_last))
    });
    let reading = async move {
        while let Ok(room) = sender.reserve().await {
            let Some(batch) = rows.try_next().await? else {
                room.send((RecordBatch::new_empty(schema), true));
                break;
            };
            room.send((batch, false));
        }
        Ok::<_, Failure>(())
    };
    let read = reading.await;
    printing.await.map_err(|panic| Failure::Error(panic.to_string()))?.and(read)
}

struct Printer {
    format: Format,
    has_begun: bool,
    table: Table,
}

impl Printer {
    fn print(&mut self, batch: &RecordBatch, is_last: bool) -> Result<(), Failure> {
        let (mut output, mut text) = (std::io::stdout().lock(), Vec::new());
        let step = (SLICE_BYTES * batch.num_rows() / batch.get_array_memory_size().max(1))
            .clamp(FEWEST_SLICE_ROWS, MEASURED_ROWS);
        for first in (0..batch.num_rows().max(1)).step_by(step) {
            let slice = batch.slice(first, step.min(batch.num_rows() - first));
            text.clear();
            self.render(&slice, is_last, &mut text).map_err(DataFusionError::from)?;
            output.write_all(&text)?;
        }
        Ok(output.flush()?)
    }

    fn render(&mut self, batch: &RecordBatch, is_last: bool, text: &mut Vec<u8>) -> Result<(), ArrowError> {
        let is_first = !std::mem::replace(&mut self.has_begun, true);
        match self.format {
            Format::Table => self.table.render(batch, is_last, text),
            Format::Csv => csv::WriterBuilder::new().with_header(is_first).build(text).write(&flattened(batch)?),
            Format::Json => json::WriterBuilder::new()
                .with_explicit_nulls(true)
                .build::<_, json::writer::LineDelimited>(text)
                .write(batch),
        }
    }
}

/// CSV has no lists or structs, so they become text.
fn flattened(batch: &RecordBatch) -> Result<RecordBatch, ArrowError> {
    let mut columns = Vec::new();
    for (field, column) in batch.schema_ref().fields().iter().zip(batch.columns()) {
        let column: ArrayRef = if field.data_type().is_nested() {
            Arc::new(StringArray::from(cells(column, "")?))
        } else {
            column.clone()
        };
        columns.push((field.name(), column));
    }
    RecordBatch::try_from_iter(columns)
}

fn cells(column: &ArrayRef, null: &str) -> Result<Vec<String>, ArrowError> {
    let formatter = ArrayFormatter::try_new(column, &FormatOptions::new().with_null(null))?;
    (0..column.len()).map(|row| formatter.value(row).try_to_string()).collect()
}

struct Table {
    /// The cells not yet printed, by column. The header is the first.
    columns: Vec<Vec<String>>,
    /// Set when printing begins.
    widths: Option<Vec<usize>>,
}

impl Table {
    fn new(schema: &Schema) -> Self {
        Self { columns: schema.fields().iter().map(|field| vec![field.name().clone()]).collect(), widths: None }
    }

    fn render(&mut self, batch: &RecordBatch, is_last: bool, text: &mut Vec<u8>) -> Result<(), ArrowError> {
        for (waiting, column) in self.columns.iter_mut().zip(batch.columns()) {
            waiting.extend(cells(column, "NULL")?);
        }
        let (rows, has_header) = (self.columns[0].len(), self.widths.is_none());
        let is_enough =
            || rows > MEASURED_ROWS || self.columns.iter().flatten().map(String::len).sum::<usize>() > 8 * SLICE_BYTES;
        if has_header && !is_last && !is_enough() {
            return Ok(());
        }

        let width = |cells: &Vec<String>| cells.iter().flat_map(|cell| cell.lines()).map(str::width).max().unwrap_or(0);
        let widths = self.widths.get_or_insert_with(|| self.columns.iter().map(width).collect());
        let rule: String =
            widths.iter().map(|width| format!("+{}", "-".repeat(width + 2))).chain(["+\n".to_owned()]).collect();
        for row in 0..rows {
            let rule = if has_header && row == 0 { rule.as_bytes() } else { b"" };
            text.extend(rule);
            render_row(self.columns.iter().map(|cells| cells[row].lines()).collect(), widths, text);
            text.extend(rule);
        }
        if is_last {
            text.extend(rule.bytes());
        }
        self.columns.iter_mut().for_each(Vec::clear);
        Ok(())
    }
}

/// A row is as tall as its cell with the most lines.
fn render_row(mut cells: Vec<std::str::Lines<'_>>, widths: &[usize], text: &mut Vec<u8>) {
    loop {
        for (lines, width) in cells.iter_mut().zip(widths) {
            let line = lines.next().unwrap_or_default();
            text.extend(b"| ");
            text.extend(line.as_bytes());
            text.resize(text.len() + width.saturating_sub(line.width()) + 1, b' ');
        }
        text.extend(b"|\n");
        if cells.iter().all(|lines| lines.clone().next().is_none()) {
            return;
        }
    }
}
