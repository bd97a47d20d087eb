//! The rows of a binary `COPY … TO STDOUT`.

use std::pin::Pin;

use bytes::{Buf, Bytes};
use datafusion::common::{Result, exec_err};
use futures::TryStreamExt;
use tokio_postgres::CopyOutStream;

use crate::connect::{Transaction, server_error};
use crate::types::{COPY_HEADER, COPY_TRAILER, Cursor};

pub(super) fn copy_sql(select: &str) -> String {
    format!("COPY ({select}) TO STDOUT (FORMAT binary)")
}

pub(super) struct CopyOut {
    /// The protocol promises a message for each row. The first also has the header.
    messages: Pin<Box<CopyOutStream>>,
    header: &'static [u8],
}

impl CopyOut {
    pub(super) async fn start(transaction: &Transaction, select: &str) -> Result<Self> {
        let sql = copy_sql(select);
        tracing::debug!(sql, "Postgres statement");
        let messages = transaction.client().copy_out(&sql).await;
        Ok(Self { messages: Box::pin(messages.map_err(server_error)?), header: COPY_HEADER })
    }

    /// The fields of the next row, which must number `fields`. `None` only after the trailer, so
    /// a broken connection cannot pass for the end.
    #[inline]
    pub(super) async fn next(&mut self, fields: usize) -> Result<Option<Bytes>> {
        let message = self.messages.try_next().await.map_err(server_error)?;
        let mut row = message.unwrap_or_default();
        if !self.header.is_empty() {
            if !row.starts_with(self.header) {
                return exec_err!("Postgres sent COPY data without the binary header");
            }
            row.advance(std::mem::take(&mut self.header).len());
        }
        if Cursor(&row).i16().is_ok_and(|count| count as usize == fields) {
            row.advance(size_of::<i16>());
            Ok(Some(row))
        } else if row == COPY_TRAILER {
            Ok(None)
        } else {
            exec_err!("Postgres sent a malformed or incomplete COPY stream")
        }
    }
}
