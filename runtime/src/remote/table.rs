//! Rows in scratch files as a table, which the driver and executors can both scan.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use cairnflow_stores::FileRef;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{DataFusionError, Result, project_schema};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::{Address, Crew, Site, encode};
use crate::Shelved;
use crate::memory::take_bytes;

const FILE_BYTES: usize = 4 << 20;

#[derive(Debug)]
pub(crate) struct ScratchTable {
    schema: SchemaRef,
    files: Vec<FileRef>,
    /// Whether it is read again and again, so that executors should cache it.
    is_lasting: bool,
    address: Address,
    site: Site,
}

impl ScratchTable {
    /// Writes batches, which have exactly the columns `schema`.
    pub(crate) async fn write(
        crew: &Crew,
        schema: SchemaRef,
        batches: impl Iterator<Item = Result<RecordBatch>>,
        is_lasting: bool,
    ) -> Result<Self> {
        let (mut batches, mut files) = (batches.peekable(), Vec::new());
        while batches.peek().is_some() {
            let (group, _) = take_bytes(&mut batches, FILE_BYTES)?;
            files.push(crew.site().write(|| Ok(group)).await?);
        }
        Ok(Self { schema, files, is_lasting, address: crew.address.clone(), site: crew.site().clone() })
    }

    pub(crate) async fn discard(&self) {
        self.site.scratch().discard(self.files.clone()).await;
    }
}

#[async_trait]
impl TableProvider for ScratchTable {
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
        _limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let count = session.config().target_partitions().min(self.files.len()).max(1);
        let partition = |first: usize| Partition {
            address: self.address.clone(),
            files: self.files.iter().skip(first).step_by(count).cloned().collect(),
            columns: projection.cloned().unwrap_or_else(|| (0..self.schema.fields().len()).collect()),
            is_lasting: self.is_lasting,
        };
        let properties = PlanProperties::new(
            EquivalenceProperties::new(project_schema(&self.schema, projection)?),
            Partitioning::UnknownPartitioning(count),
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        let (partitions, properties) = ((0..count).map(partition).collect(), Arc::new(properties));
        Ok(Arc::new(ScratchExec { partitions, site: self.site.clone(), properties }))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Partition {
    pub(super) address: Address,
    files: Vec<FileRef>,
    columns: Vec<usize>,
    is_lasting: bool,
}

impl Partition {
    pub(super) fn read(self, site: Site) -> BoxStream<'static, Result<RecordBatch>> {
        let Self { files, columns, is_lasting, .. } = self;
        let batches = match is_lasting {
            true => stream::iter(files).then(move |file| read_cached(site.clone(), file)).try_flatten().boxed(),
            false => site.read_each(files),
        };
        batches.map(move |batch| Ok(batch?.project(&columns)?)).boxed()
    }
}

async fn read_cached(site: Site, file: FileRef) -> Result<BoxStream<'static, Result<RecordBatch>>> {
    let batches: Vec<Shelved> = match site.recall(&file.name) {
        Some(batches) => batches,
        None => {
            let batches = site.read(&file).await?.into_iter().map(|batch| site.shelf().keep(batch));
            let batches = batches.collect::<Result<Vec<_>, DataFusionError>>()?;
            site.remember(&file.name, batches.clone());
            batches
        }
    };
    Ok(stream::iter(batches).map(|batch| batch.load()).boxed())
}

/// A scan of scratch files.
#[derive(Debug)]
pub struct ScratchExec {
    partitions: Vec<Partition>,
    site: Site,
    properties: Arc<PlanProperties>,
}

impl ScratchExec {
    /// For each partition, the request with which an executor [reads](super::Executor::read) it.
    pub fn requests(&self) -> Result<Vec<Vec<u8>>> {
        self.partitions.iter().map(encode).collect()
    }
}

impl ExecutionPlan for ScratchExec {
    fn name(&self) -> &str {
        "ScratchExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        Vec::new()
    }

    fn apply_expressions(
        &self,
        _visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, _inputs: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(self)
    }

    fn execute(&self, partition: usize, _task: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let batches = self.partitions[partition].clone().read(self.site.clone());
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }
}

impl DisplayAs for ScratchExec {
    fn fmt_as(&self, _format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}
