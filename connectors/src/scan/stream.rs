//! One stream of a scan: a connection that reads pieces until none is left.
//!
//! The first stream to start leads, and can finish the scan alone. The others only help: one that
//! cannot get a connection, the lock or memory ends without rows. So no stream waits for another,
//! and DataFusion may poll them in any order.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use datafusion::arrow::array::RecordBatch;
use datafusion::common::{DataFusionError, Result, exec_datafusion_err};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::metrics::Count;
use tokio::sync::OnceCell;
use tokio::sync::mpsc::Sender;

use super::batches::Batches;
use super::copy::CopyOut;
use super::packed::{PAGES_PER_RUN, Packing};
use super::planner::{Format, Piece, Scan};
use super::snapshot;
use crate::connect::Transaction;
use crate::types::{Cursor, MALFORMED};

/// What the streams of one execution share.
#[derive(Debug, Default)]
pub(super) struct Execution {
    /// The name of the leader's snapshot, if it can be shared, and the transaction that holds it.
    snapshot: OnceCell<(Option<String>, Weak<Transaction>)>,
    next_piece: AtomicUsize,
    /// Set once so many packed runs had to be read again that packing costs more than it saves.
    avoids_packing: AtomicBool,
}

pub(super) struct Stream {
    pub(super) scan: Arc<Scan>,
    pub(super) execution: Arc<Execution>,
    pub(super) context: Arc<TaskContext>,
    pub(super) output: Sender<Result<RecordBatch>>,
    pub(super) pieces_read: Count,
}

/// A stream's place in an execution.
struct Member<'a> {
    /// Open until the last stream ends. Greenplum keeps old rows only for the transaction that
    /// exported a snapshot, so without it a VACUUM would take them from under the followers.
    leader: Arc<Transaction>,
    /// `None` for the leader itself.
    own: Option<Transaction>,
    batches: Batches<'a>,
}

impl Stream {
    pub(super) async fn run(self) -> Result<()> {
        let Some(Member { leader, own, mut batches }) = self.join().await? else {
            return Ok(());
        };
        let next = || self.execution.next_piece.fetch_add(1, Ordering::Relaxed);
        while let Some(piece) = self.scan.pieces.get(next()) {
            self.read(own.as_ref().unwrap_or(&leader), piece, &mut batches).await?;
            self.pieces_read.add(1);
        }
        // Before the last batch, since a consumer with a LIMIT drops the stream on receiving it.
        if let Some(own) = own {
            own.commit().await?;
        }
        release(leader).await?;
        self.flush(&mut batches).await
    }

    /// Reads every piece in a transaction that is already open.
    pub(super) async fn run_alone(self, transaction: Transaction) -> Result<()> {
        let mut batches = Batches::new(&self.scan, &self.context)?;
        for piece in &self.scan.pieces {
            self.read(&transaction, piece, &mut batches).await?;
        }
        transaction.commit().await?;
        self.flush(&mut batches).await
    }

    async fn join(&self) -> Result<Option<Member<'_>>> {
        let mut member = None;
        let lead = async {
            let batches = Batches::new(&self.scan, &self.context)?;
            let (transaction, snapshot) = snapshot::lead(&self.scan).await?;
            let Member { leader, .. } = member.insert(Member { leader: Arc::new(transaction), own: None, batches });
            Ok::<_, DataFusionError>((snapshot, Arc::downgrade(leader)))
        };
        let (snapshot, leader) = self.execution.snapshot.get_or_try_init(|| lead).await?;
        let has_work = self.execution.next_piece.load(Ordering::Relaxed) < self.scan.pieces.len();
        if member.is_none()
            && has_work
            && let Some(snapshot) = snapshot
            && let Some(leader) = leader.upgrade()
        {
            match self.follow(snapshot).await {
                Ok(Some((own, batches))) => return Ok(Some(Member { leader, own: Some(own), batches })),
                Ok(None) => {}
                Err(error) => tracing::debug!("a Postgres stream leaves its share to the others: {error}"),
            }
            release(leader).await?;
        }
        Ok(member)
    }

    async fn follow(&self, snapshot: &str) -> Result<Option<(Transaction, Batches<'_>)>> {
        let batches = Batches::new(&self.scan, &self.context)?;
        if batches.is_cramped() {
            return Ok(None);
        }
        let transaction = snapshot::follow(&self.scan, snapshot).await?;
        Ok(transaction.map(|transaction| (transaction, batches)))
    }

    async fn read(&self, transaction: &Transaction, piece: &Piece, batches: &mut Batches<'_>) -> Result<()> {
        match &piece.format {
            Format::Rows => self.read_rows(transaction, &piece.sql, batches).await,
            Format::Packed(packing, pages) => {
                let unread = match self.execution.avoids_packing.load(Ordering::Relaxed) {
                    true => vec![pages.clone()],
                    false => self.read_packed(transaction, &piece.sql, packing, pages, batches).await?,
                };
                for pages in &unread {
                    self.read_rows(transaction, &self.scan.request.select_pages(pages), batches).await?;
                }
                Ok(())
            }
            Format::Count => {
                let mut copy = CopyOut::start(transaction, &piece.sql).await?;
                while let Some(row) = copy.next(1).await? {
                    batches.push_empty_rows(take_number(&mut Cursor(&row))?);
                }
                Ok(())
            }
        }
    }

    async fn read_rows(&self, transaction: &Transaction, sql: &str, batches: &mut Batches<'_>) -> Result<()> {
        let mut copy = CopyOut::start(transaction, sql).await?;
        while let Some(row) = copy.next(self.scan.request.columns.len()).await? {
            if batches.is_full_for(1, row.len()) {
                self.flush(batches).await?;
            }
            batches.push_row(&row)?;
        }
        Ok(())
    }

    /// Returns the runs that could not be packed.
    async fn read_packed(
        &self,
        transaction: &Transaction,
        sql: &str,
        packing: &Packing,
        pages: &Range<u64>,
        batches: &mut Batches<'_>,
    ) -> Result<Vec<Range<u64>>> {
        let mut copy = CopyOut::start(transaction, sql).await?;
        let (mut runs, mut unread) = (0, Vec::new());
        while let Some(run) = copy.next(packing.fields()).await? {
            let mut fields = Cursor(&run);
            let (page, rows) = (take_number(&mut fields)? as u64, take_number(&mut fields)?);
            runs += 1;
            if rows == 0 {
                continue;
            }
            if !packing.is_unambiguous(fields.0, rows) {
                unread.push(page..pages.end.min(page + PAGES_PER_RUN));
                continue;
            }
            if batches.is_full_for(rows, run.len()) {
                self.flush(batches).await?;
            }
            batches.push_run(packing, rows, fields.0)?;
        }
        if unread.len() > runs / 4 {
            self.execution.avoids_packing.store(true, Ordering::Relaxed);
        }
        Ok(unread)
    }

    /// Waits for room in the queue, which in turn stops the socket and the server.
    async fn flush(&self, batches: &mut Batches<'_>) -> Result<()> {
        let batch = batches.finish()?;
        for start in (0..batch.num_rows()).step_by(batches.max_rows) {
            let slice = batch.slice(start, batches.max_rows.min(batch.num_rows() - start));
            let sent = self.output.send(Ok(slice)).await;
            sent.map_err(|_| exec_datafusion_err!("the Postgres scan was dropped"))?;
        }
        Ok(())
    }
}

/// The last stream to let go of the leader's transaction ends it.
async fn release(leader: Arc<Transaction>) -> Result<()> {
    match Arc::into_inner(leader) {
        Some(transaction) => transaction.commit().await,
        None => Ok(()),
    }
}

/// A `bigint` field that holds a count or a page.
fn take_number(fields: &mut Cursor<'_>) -> Result<usize> {
    let number = fields.field().and_then(|field| Cursor(field.unwrap_or_default()).i64());
    let number = number.ok().and_then(|number| number.try_into().ok());
    number.ok_or_else(|| exec_datafusion_err!("Postgres sent {MALFORMED} for a count"))
}
