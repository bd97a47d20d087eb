//! CSV columns whose type was inferred must not turn `007` and `7` into one number.
//!
//! Such a column is read as text. It stays text if the first rows show a value that an integer would
//! not keep as written. Otherwise it is converted, and a later value like that is an error.

use std::borrow::Cow;
use std::sync::Arc;

use async_trait::async_trait;
use cairnflow_stores::redact;
use datafusion::arrow::array::AsArray;
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::catalog::{Session, TableProvider, TableProviderFactory};
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::dataframe::DataFrame;
use datafusion::datasource::file_format::csv::CsvFormat;
use datafusion::datasource::listing::{ListingTable, ListingTableConfig};
use datafusion::datasource::provider::DefaultTableFactory;
use datafusion::datasource::{ViewTable, provider_as_source};
use datafusion::execution::SessionState;
use datafusion::logical_expr::dml::InsertOp;
use datafusion::logical_expr::{CreateExternalTable, Expr, LogicalPlan, LogicalPlanBuilder, TableType, cast};
use datafusion::physical_plan::ExecutionPlan;

use super::csv_integer::{exact_integer, to_integer};

/// DataFusion's own default for `schema_infer_max_rec`.
const SAMPLE_ROWS: usize = 1000;

/// `STORED AS CSV`. Columns that the statement declares are taken as declared.
#[derive(Debug)]
pub(crate) struct CsvFactory;

#[async_trait]
impl TableProviderFactory for CsvFactory {
    async fn create(&self, session: &dyn Session, command: &CreateExternalTable) -> Result<Arc<dyn TableProvider>> {
        let table = DefaultTableFactory::new().create(session, command).await?;
        let state = session.as_any().downcast_ref().ok_or_else(|| internal_datafusion_err!("not a SessionState"))?;
        if command.schema.fields().is_empty() {
            keep_ids_apart(table, state, command.name.table()).await
        } else {
            Ok(table)
        }
    }
}

/// Guards the inferred integer columns of a CSV table. Any other table comes back as it is.
pub(super) async fn keep_ids_apart(
    table: Arc<dyn TableProvider>,
    state: &SessionState,
    name: &str,
) -> Result<Arc<dyn TableProvider>> {
    let Some(listing) = table.downcast_ref::<ListingTable>() else { return Ok(table) };
    let Some(format) = listing.options().format.downcast_ref::<CsvFormat>() else { return Ok(table) };
    let schema = table.schema();
    let in_files = &schema.fields()[..schema.fields().len() - listing.options().table_partition_cols.len()];
    // Integers with a space after each comma are inferred as text.
    let is_doubtful = |place: usize| {
        in_files.get(place).is_some_and(|field| matches!(field.data_type(), DataType::Int64 | DataType::Utf8))
    };
    if !(0..in_files.len()).any(is_doubtful) {
        return Ok(table);
    }

    let retyped = |data_type: &dyn Fn(usize) -> Option<DataType>| {
        let field = |(place, field): (usize, &Arc<Field>)| {
            Field::clone(field).with_data_type(data_type(place).unwrap_or(field.data_type().clone()))
        };
        let schema = Arc::new(Schema::new(in_files.iter().enumerate().map(field).collect::<Vec<_>>()));
        let config = ListingTableConfig::new_with_multi_paths(listing.table_paths().clone());
        ListingTable::try_new(config.with_listing_options(listing.options().clone()).with_schema(schema)).map(Arc::new)
    };
    let as_text = retyped(&|place| is_doubtful(place).then_some(DataType::Utf8View))?;
    let scan = LogicalPlanBuilder::scan(
        datafusion::common::TableReference::bare(redact(name)),
        provider_as_source(as_text),
        None,
    )?;

    // One partition, so that the sample is the rows that inference saw.
    let mut sampler = state.clone();
    sampler.config_mut().options_mut().execution.target_partitions = 1;
    let doubtful: Vec<usize> = (0..in_files.len()).filter(|&place| is_doubtful(place)).collect();
    let sample = scan
        .clone()
        .select(doubtful.clone())?
        .limit(0, Some(format.options().schema_infer_max_rec.unwrap_or(SAMPLE_ROWS)))?;
    let sample = DataFrame::new(sampler, sample.build()?).collect().await?;
    let is_integer = |place: usize| {
        doubtful.binary_search(&place).is_ok_and(|column| {
            let mut texts =
                sample.iter().flat_map(|batch| batch.column(column).as_string_view().iter().flatten()).peekable();
            texts.peek().is_some() && texts.all(|text| exact_integer(text).is_some())
        })
    };

    let columns = scan.schema().columns().into_iter().enumerate().map(|(place, column)| match column.name.clone() {
        name if is_integer(place) => to_integer(column).alias(name),
        name if is_doubtful(place) => cast(Expr::Column(column), DataType::Utf8).alias(name),
        _ => Expr::Column(column),
    });
    let view = ViewTable::new(scan.clone().project(columns)?.build()?, table.get_table_definition().map(str::to_owned));
    let files = retyped(&|place| Some(view.schema().field(place).data_type().clone()))?;
    Ok(Arc::new(GuardedCsv { view, files }))
}

/// Reads through the guards, and writes to the files.
#[derive(Debug)]
struct GuardedCsv {
    view: ViewTable,
    files: Arc<ListingTable>,
}

#[async_trait]
impl TableProvider for GuardedCsv {
    fn schema(&self) -> SchemaRef {
        self.view.schema()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn get_table_definition(&self) -> Option<&str> {
        self.view.get_table_definition()
    }

    fn get_logical_plan(&self) -> Option<Cow<'_, LogicalPlan>> {
        self.view.get_logical_plan()
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        self.view.scan(session, projection, filters, limit).await
    }

    async fn insert_into(
        &self,
        session: &dyn Session,
        input: Arc<dyn ExecutionPlan>,
        op: InsertOp,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        self.files.insert_into(session, input, op).await
    }
}
