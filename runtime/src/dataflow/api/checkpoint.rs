//! Cutting a DataFrame's plan.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use async_trait::async_trait;
use cairnflow_stores::Dataset;
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{Result, TableReference};
use datafusion::dataframe::DataFrame;
use datafusion::datasource::provider_as_source;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{Expr, LogicalPlanBuilder, TableType, ident};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use futures::stream;

use crate::dataflow::engine::conform;
use crate::operator::sources;
use crate::{Environment, Shelf, Shelved, Table};

/// Adds [`checkpoint`](Self::checkpoint) to DataFrames.
#[async_trait]
pub trait Checkpoint {
    /// Computes the rows once, and returns a DataFrame with the same columns that just scans them.
    ///
    /// The rows are charged to the memory pool and spill past it, and last until the last DataFrame that
    /// reads them is dropped. The lineage of a run that reads them names the tables that they came from.
    async fn checkpoint(self) -> Result<DataFrame>;
}

#[async_trait]
impl Checkpoint for DataFrame {
    async fn checkpoint(self) -> Result<DataFrame> {
        let (session, plan) = self.into_parts();
        let optimized = session.optimize(&plan)?;
        let physical = session.query_planner().create_physical_plan(&optimized, &session).await?;
        let namer = Environment::of(session.config())?.source_namer;
        let sources = sources::of(&[&optimized], std::slice::from_ref(&physical), namer)?;
        let rows = Table::collect(
            execute_stream(physical, session.task_ctx())?,
            &Shelf::new("a checkpoint", session.runtime_env()),
        )
        .await?;

        // Columns of a join may differ only by their tables, so they are stored by number.
        let fields = rows
            .schema()
            .fields()
            .iter()
            .enumerate()
            .map(|(index, it)| it.as_ref().clone().with_name(index.to_string()));
        let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
        // DataFusion takes two scans of one name for the same rows.
        static COUNT: AtomicUsize = AtomicUsize::new(1);
        let name = TableReference::bare(format!("checkpoint {}", COUNT.fetch_add(1, Relaxed)));
        let table = provider_as_source(Arc::new(Checkpointed { schema, rows, sources }));
        let columns = plan.schema().iter().enumerate();
        let columns = columns
            .map(|(index, (table, field))| ident(index.to_string()).alias_qualified(table.cloned(), field.name()));
        Ok(DataFrame::new(session, LogicalPlanBuilder::scan(name, table, None)?.project(columns)?.build()?))
    }
}

/// What the rows of `table` were computed from, if it is a checkpoint.
pub(crate) fn checkpoint_sources(table: &dyn TableProvider) -> Option<&[Dataset]> {
    table.downcast_ref::<Checkpointed>().map(|checkpoint| &checkpoint.sources[..])
}

#[derive(Debug)]
struct Checkpointed {
    schema: SchemaRef,
    rows: Table,
    sources: Vec<Dataset>,
}

#[async_trait]
impl TableProvider for Checkpointed {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        _filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let batches = self.rows.batches();
        let count = session.config().target_partitions().min(batches.len()).max(1);
        let partitions = (0..count).map(|partition| {
            let batches = batches[partition * batches.len() / count..(partition + 1) * batches.len() / count].to_vec();
            Arc::new(Partition { schema: self.schema.clone(), batches }) as _
        });
        Ok(Arc::new(StreamingTableExec::try_new(
            self.schema.clone(),
            partitions.collect(),
            projection,
            [],
            false,
            limit,
        )?))
    }
}

#[derive(Debug)]
struct Partition {
    schema: SchemaRef,
    batches: Vec<Shelved>,
}

impl PartitionStream for Partition {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _task: Arc<TaskContext>) -> SendableRecordBatchStream {
        let schema = self.schema.clone();
        let load = move |batch: Shelved| conform(&batch.load()?, &schema);
        Box::pin(RecordBatchStreamAdapter::new(
            self.schema.clone(),
            stream::iter(self.batches.clone().into_iter().map(load)),
        ))
    }
}
