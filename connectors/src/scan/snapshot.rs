//! Opens the transactions of a scan, all on one snapshot.
//!
//! The leader locks the table and only then takes the snapshot: `TRUNCATE` and table rewrites do
//! not respect older ones. Followers import it. They never wait for a lock, because they could
//! queue behind an `ALTER TABLE` that is itself waiting for the leader.

use datafusion::common::{Result, exec_datafusion_err, exec_err};

use super::planner::{Format, Scan};
use super::split::{Split, Storage};
use super::{facts, packed};
use crate::connect::{Database, Transaction};
use crate::sql::quote_text;

const MODES: &str = "ISOLATION LEVEL REPEATABLE READ, READ ONLY";
const LOCK_ATTEMPTS: usize = 10;

/// The locked tables whose file is not the one in the snapshot's `pg_class`.
const REWRITTEN_SINCE_SNAPSHOT: &str = "
    SELECT relation FROM pg_locks l LEFT JOIN pg_class c ON c.oid = relation
    WHERE locktype = 'relation' AND l.pid = pg_backend_pid()
        AND (c.oid IS NULL OR nullif(relfilenode, 0) <> pg_relation_filenode(c.oid))";

/// The scan's first transaction, and the name of its snapshot if others can import it.
pub(super) async fn lead(scan: &Scan) -> Result<(Transaction, Option<String>)> {
    let transaction = open(scan).await?;
    if scan.streams == 1 {
        return Ok((transaction, None));
    }
    match transaction.row("SELECT pg_export_snapshot()").await {
        Ok(row) => Ok((transaction, Some(row.get(0)?))),
        Err(error) => {
            tracing::warn!("reading with one stream, for want of a shared snapshot: {error}");
            drop(transaction);
            Ok((open(scan).await?, None))
        }
    }
}

/// Another transaction on the leader's snapshot, if there is a connection to spare.
pub(super) async fn follow(scan: &Scan, snapshot: &str) -> Result<Option<Transaction>> {
    let Some(transaction) = scan.request.source.database.begin_spare(MODES).await? else {
        return Ok(None);
    };
    transaction.execute(&import_statements(scan, snapshot)).await?;
    configure(scan, &transaction).await?;
    Ok(Some(transaction))
}

/// The first transaction of a scan that other processes read, and the statements by which they follow it.
pub(super) async fn lead_other_processes(scan: &Scan) -> Result<(Transaction, String)> {
    let transaction = open(scan).await?;
    let snapshot: String = transaction.row("SELECT pg_export_snapshot()").await?.get(0)?;
    Ok((transaction, import_statements(scan, &snapshot)))
}

pub(super) async fn follow_another_process(database: &Database, import: &str) -> Result<Transaction> {
    let transaction = database.begin(MODES).await?;
    transaction.execute(import).await.map_err(|error| {
        let why = "the table is about to be altered, or the address leads to another server than on the driver";
        exec_datafusion_err!("cannot share the driver's snapshot, perhaps because {why}: {}", error.message())
    })?;
    Ok(transaction)
}

fn import_statements(scan: &Scan, snapshot: &str) -> String {
    format!("SET TRANSACTION SNAPSHOT {}; {}", quote_text(snapshot), lock_at_once(scan))
}

async fn open(scan: &Scan) -> Result<Transaction> {
    let source = &scan.request.source;
    let mut transaction = lock(scan).await?;
    configure(scan, &transaction).await?;
    source.check_unchanged(&mut transaction).await?;
    if let (Split::Segments(segments), Some(relation)) = (scan.split, source.relation())
        && facts::storage(&transaction, &source.database.server, relation).await? != Storage::Distributed(segments)
    {
        return exec_err!("{relation} was redistributed after planning: run the statement again");
    }
    Ok(transaction)
}

async fn lock(scan: &Scan) -> Result<Transaction> {
    let source = &scan.request.source;
    for _ in 0..LOCK_ATTEMPTS {
        let transaction = source.database.begin(MODES).await?;
        transaction.execute(&lock_statement(scan)).await?;
        if scan.is_lockable || transaction.rows(REWRITTEN_SINCE_SNAPSHOT).await?.is_empty() {
            return Ok(transaction);
        }
        transaction.commit().await?;
    }
    exec_err!("the tables under {} keep being rewritten: run the statement again", source.name())
}

fn lock_statement(scan: &Scan) -> String {
    if scan.is_lockable {
        format!("LOCK TABLE {} IN ACCESS SHARE MODE", scan.request.source.origin)
    } else {
        // Planning a query locks every table under it, but takes the snapshot first.
        format!("EXPLAIN {}", scan.request.select(None))
    }
}

fn lock_at_once(scan: &Scan) -> String {
    let lock = lock_statement(scan);
    if scan.is_lockable {
        format!("{lock} NOWAIT")
    } else {
        format!("SET LOCAL lock_timeout = 1; {lock}; SET LOCAL lock_timeout TO DEFAULT")
    }
}

pub(super) async fn configure(scan: &Scan, transaction: &Transaction) -> Result<()> {
    let mut settings = Vec::new();
    if scan.split != Split::Whole {
        // The pieces are the parallelism, and each is too short to repay compiling it.
        settings.extend([("max_parallel_workers_per_gather", "0"), ("jit", "off")]);
    }
    if matches!(scan.split, Split::Pages { .. }) {
        settings.push(("enable_tidscan", "on"));
    }
    if (scan.pieces.iter()).any(|piece| matches!(piece.format, Format::Packed(..))) {
        settings.extend(packed::SETTINGS);
    }
    transaction.prepare_transfer(&scan.request.source.database.server, &settings).await
}
