//! One stream of a scan: a connection that reads pieces until none is left.
//!
//! The first stream to start leads, and can finish the scan alone. The others only help: one that
//! cannot get a connection, the lock or memory ends without rows. So no stream waits for another,
//! and DataFusion may poll them in any order.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use datafusion::arrow::array::RecordBatch;
use datafusion::common::{DataFusionError, Result, exec_datafusion_err};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::metrics::Count;
use tokio::sync::OnceCell;
use tokio::sync::mpsc::Sender;

use super::batches::Batches;
use super::copy::CopyOut;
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
        let mut copy = CopyOut::start(transaction, &piece.sql).await?;
        match &piece.format {
            Format::Rows => {
                while let Some(row) = copy.next(self.scan.request.columns.len()).await? {
                    if batches.is_full_for(1, row.len()) {
                        self.flush(batches).await?;
                    }
                    batches.push_row(&row)?;
                }
            }
            Format::Packed(packing) => {
                while let Some(run) = copy.next(packing.fields()).await? {
                    let (rows, lanes) = split_count(&run)?;
                    if batches.is_full_for(rows, lanes.len()) {
                        self.flush(batches).await?;
                    }
                    batches.push_run(packing, rows, lanes)?;
                }
            }
            Format::Count => {
                while let Some(row) = copy.next(1).await? {
                    batches.push_empty_rows(split_count(&row)?.0);
                }
            }
        }
        Ok(())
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

/// A leading `count(*)`, and the fields after it.
fn split_count(row: &[u8]) -> Result<(usize, &[u8])> {
    let mut fields = Cursor(row);
    let count = fields.field().and_then(|field| {
        let count = Cursor(field.unwrap_or_default()).i64()?;
        usize::try_from(count).map_err(|_| MALFORMED)
    });
    let count = count.map_err(|fault| exec_datafusion_err!("Postgres sent {fault} as a count"))?;
    Ok((count, fields.0))
}
