//! A loop's invariant inputs, which are read once.

mod digest;

use std::sync::{Arc, OnceLock};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::common::runtime::SpawnedTask;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::{ExecutionPlan, execute_stream_partitioned};
use futures::TryStreamExt;
use futures::future::try_join_all;

pub(crate) use digest::Digest;

use crate::{LoopContext, Shelf, Table, external};

/// An input that has not been read yet. Reading consumes it, so it cannot be read twice.
#[derive(Debug)]
pub struct Input {
    source: Source,
    digest: Arc<OnceLock<Digest>>,
}

#[derive(Debug)]
enum Source {
    Plan(Arc<dyn ExecutionPlan>),
    /// A run is being finished on the rows that it began with.
    Stored(Table),
}

impl Input {
    pub(crate) fn planned(plan: Arc<dyn ExecutionPlan>, digest: Arc<OnceLock<Digest>>) -> Self {
        Self { source: Source::Plan(plan), digest }
    }

    pub(crate) fn stored(table: Table) -> Self {
        Self { source: Source::Stored(table), digest: Arc::default() }
    }

    /// Its columns.
    pub fn schema(&self) -> SchemaRef {
        match &self.source {
            Source::Plan(plan) => plan.schema(),
            Source::Stored(table) => table.schema().clone(),
        }
    }

    pub(crate) fn plan(&self) -> Option<&Arc<dyn ExecutionPlan>> {
        match &self.source {
            Source::Plan(plan) => Some(plan),
            Source::Stored(_) => None,
        }
    }

    pub(crate) fn was_read_elsewhere(self, digest: Digest) {
        self.digest.get_or_init(|| digest);
    }

    /// Reads every partition at once onto the loop's shelf.
    pub async fn read(self, context: &LoopContext) -> Result<Table> {
        match self.source {
            Source::Stored(table) => Ok(table),
            Source::Plan(ref plan) => {
                let schema = plan.schema();
                self.read_as(schema, Ok, context).await
            }
        }
    }

    /// As [`read`](Self::read), but keeps what `convert` makes of each batch, which has the columns `schema`.
    pub async fn read_as(
        self,
        schema: SchemaRef,
        convert: impl Fn(RecordBatch) -> Result<RecordBatch> + Clone + Send + 'static,
        context: &LoopContext,
    ) -> Result<Table> {
        let plan = match self.source {
            Source::Plan(plan) => plan,
            Source::Stored(stored) => {
                let mut table = Table::new(schema);
                for batch in stored.into_batches() {
                    table.push(context.shelf(), convert(batch.load()?)?)?;
                }
                return Ok(table);
            }
        };
        let readers = execute_stream_partitioned(plan, context.task().clone())?.into_iter().map(|stream| {
            let reader = SpawnedTask::spawn(read_partition(stream, convert.clone(), context.shelf().clone()));
            async { reader.join_unwind().await.map_err(external)? }
        });

        let (mut table, mut digest) = (Table::new(schema.clone()), Digest::default());
        for (part, part_digest) in try_join_all(readers).await? {
            table.append(part);
            digest.merge(part_digest);
        }
        self.digest.get_or_init(|| digest);
        Ok(table)
    }
}

pub(crate) async fn read_partition(
    mut stream: SendableRecordBatchStream,
    convert: impl Fn(RecordBatch) -> Result<RecordBatch>,
    shelf: Shelf,
) -> Result<(Table, Digest)> {
    let (mut table, mut digest) = (Table::new(stream.schema()), Digest::default());
    while let Some(batch) = stream.try_next().await? {
        digest.add(&batch)?;
        table.push(&shelf, convert(batch)?)?;
    }
    Ok((table, digest))
}
