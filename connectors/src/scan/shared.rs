//! A scan whose partitions are read by other processes, all from one snapshot.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{DataFusionError, Result, exec_datafusion_err, exec_err, internal_datafusion_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::metrics::Count;
use datafusion::physical_plan::stream::RecordBatchReceiverStream;
use serde::{Deserialize, Serialize};

use super::PostgresScanExec;
use super::facts::Estimate;
use super::packed::Packing;
use super::planner::{Format, Piece, Request, Scan};
use super::snapshot;
use super::split::Split;
use super::stream::Stream;
use crate::connect::{Database, Parameters, Transaction};
use crate::source::{Origin, Source};
use crate::types::Column;

/// Holds a scan's lock and snapshot, for as long as other processes may [`read`](Self::read) its parts.
pub struct SharedScan {
    leader: Transaction,
    parts: Vec<Vec<u8>>,
}

/// All that a process needs to read one partition, except for credentials.
#[derive(Serialize, Deserialize)]
struct Part {
    connection: Parameters,
    /// Takes the leader's snapshot, and the lock.
    import: String,
    origin: Origin,
    /// Each one's name, and whether it is read as text.
    columns: Vec<(String, bool)>,
    conditions: Vec<String>,
    split: Split,
    pieces: Vec<(String, Wire)>,
    estimate: Estimate,
}

#[derive(Serialize, Deserialize)]
enum Wire {
    Rows,
    Packed(Range<u64>),
    Count,
}

impl SharedScan {
    /// Whether `plan` is a Postgres scan whose server shares snapshots, and whose query shows no password.
    pub fn can_share(plan: &dyn ExecutionPlan) -> bool {
        plan.downcast_ref::<PostgresScanExec>()
            .map(PostgresScanExec::scan)
            .is_some_and(|scan| scan.shares_snapshots && !scan.request.source.origin.may_hold_secret())
    }

    /// Takes the snapshot of a plan that [can be shared](Self::can_share).
    pub async fn open(plan: &dyn ExecutionPlan) -> Result<Self> {
        let exec = plan.downcast_ref::<PostgresScanExec>();
        let scan = exec.ok_or_else(|| internal_datafusion_err!("{} is not a Postgres scan", plan.name()))?.scan();
        let (leader, import) = snapshot::lead_other_processes(scan).await?;
        let Request { source, columns, conditions, .. } = &scan.request;
        let piece = |Piece { sql, format }: &Piece| match format {
            Format::Rows => (sql.clone(), Wire::Rows),
            Format::Packed(_, pages) => (sql.clone(), Wire::Packed(pages.clone())),
            Format::Count => (sql.clone(), Wire::Count),
        };
        let part = |stream: usize| Part {
            connection: source.database.without_credentials().clone(),
            import: import.clone(),
            origin: source.origin.clone(),
            columns: columns.iter().map(|column| (column.name.clone(), column.is_read_as_text())).collect(),
            conditions: conditions.clone(),
            split: scan.split,
            pieces: scan.pieces.iter().skip(stream).step_by(scan.streams).map(piece).collect(),
            estimate: scan.estimate.clone(),
        };
        let parts = (0..scan.streams).map(|stream| serde_json::to_vec(&part(stream)).map_err(malformed));
        Ok(Self { parts: parts.collect::<Result<_>>()?, leader })
    }

    /// A description of each partition. None holds a password.
    pub fn parts(&self) -> &[Vec<u8>] {
        &self.parts
    }

    /// Lets go of the snapshot. Dropping this does so too, less politely.
    pub async fn close(self) -> Result<()> {
        self.leader.commit().await
    }

    /// Reads one of the [`parts`](Self::parts), with this process's own credentials. `schema` is the plan's.
    pub fn read(part: &[u8], schema: SchemaRef, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let part: Part = serde_json::from_slice(part).map_err(malformed)?;
        let mut builder = RecordBatchReceiverStream::builder(schema.clone(), 1);
        let output = builder.tx();
        builder.spawn(async move {
            let (scan, transaction) = part.join(schema).await?;
            let (scan, execution, pieces_read) = (Arc::new(scan), Arc::default(), Count::new());
            Stream { scan, execution, context, output, pieces_read }.run_alone(transaction).await
        });
        Ok(builder.build())
    }
}

impl Part {
    async fn join(self, schema: SchemaRef) -> Result<(Scan, Transaction)> {
        let database = Database::connect("postgresql://", &self.connection, None).await.map_err(|error| {
            exec_datafusion_err!("{}. An executor finds its own password, in PGPASSWORD or ~/.pgpass", error.message())
        })?;
        let mut transaction = snapshot::follow_another_process(&database, &self.import).await?;
        let source = Arc::new(Source::describe(database, &mut transaction, self.origin).await?);

        let column = |(name, is_text): &(String, bool)| {
            let mut column = source.column(name)?.clone();
            if *is_text {
                column.read_as_text();
            }
            Some(column)
        };
        let columns: Vec<Column> = self.columns.iter().filter_map(column).collect();
        if !columns.iter().map(Column::field).eq(schema.fields().iter().map(|field| field.as_ref().clone())) {
            return exec_err!("the columns of {} have changed: create the external table again", source.name());
        }

        let packing = Packing::new(&columns, self.estimate.row_bytes).map(Arc::new);
        let piece = |(sql, wire)| {
            let format = match wire {
                Wire::Rows => Format::Rows,
                Wire::Packed(pages) => Format::Packed(packing.clone()?, pages),
                Wire::Count => Format::Count,
            };
            Some(Piece { sql, format })
        };
        let pieces = self.pieces.into_iter().map(piece).collect::<Option<_>>();
        let mut request = Request::new(source, columns, &[], None)?;
        request.conditions = self.conditions;
        let scan = Scan {
            request,
            schema,
            split: self.split,
            reason: "another process chose it",
            pieces: pieces.ok_or_else(|| internal_datafusion_err!("the driver packs columns that this cannot"))?,
            streams: 1,
            is_lockable: false,
            shares_snapshots: true,
            estimate: self.estimate,
        };
        snapshot::configure(&scan, &transaction).await?;
        Ok((scan, transaction))
    }
}

fn malformed(error: serde_json::Error) -> DataFusionError {
    exec_datafusion_err!("a part of a Postgres scan is malformed: {error}")
}
