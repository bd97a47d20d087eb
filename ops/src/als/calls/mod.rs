//! What can be asked of a model, as plans: the typed forms of the `ML.*` calls.

mod evaluate;
mod factors;
mod fold_in;
mod node;
mod predict;
mod rank;
mod recommend;
mod similar;

use std::sync::Arc;

use cairnflow_runtime::Table;
use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::common::{Result, plan_err};
use datafusion::datasource::{MemTable, provider_as_source};
use datafusion::execution::SendableRecordBatchStream;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, Volatility, create_udf,
};
use futures::TryStreamExt;

pub use node::{CallPlanner, PushFilterIntoCall};

use super::Model;
use super::data::{ColumnNames, UNKNOWN, Workspace, conform, find_column, id_column, require_column};
use super::model::Side;

/// How a ranking is made. Write the fields that you want and `..Default::default()`.
#[derive(Clone, Debug)]
pub struct Ranking {
    /// The most rows for each user. The default is 10.
    pub top_k: usize,
    /// Leaves out pairs that were in the ratings. The default is true.
    pub exclude_seen: bool,
    /// The ids to choose among, in a column named as in training. By default all are.
    pub candidates: Option<LogicalPlan>,
}

impl Default for Ranking {
    fn default() -> Self {
        Self { top_k: 10, exclude_seen: true, candidates: None }
    }
}

impl Ranking {
    /// The plan of any candidates, which are of `side`.
    fn candidate_ids(&self, side: &Side) -> Result<Option<LogicalPlan>> {
        if self.top_k == 0 {
            return plan_err!("top_k must be at least 1");
        }
        self.candidates.clone().map(|candidates| ids_plan(side, Some(candidates))).transpose()
    }
}

/// One column of ids, named and typed as the model's: an input's, or else all that the model knows.
fn ids_plan(side: &Side, input: Option<LogicalPlan>) -> Result<LogicalPlan> {
    let input = match input {
        Some(input) => input,
        None => {
            let batch =
                RecordBatch::try_new(Arc::new(Schema::new(vec![side.field()])), vec![side.ids.values().clone()])?;
            let table = MemTable::try_new(batch.schema(), vec![vec![batch]])?;
            LogicalPlanBuilder::scan("known_ids", provider_as_source(Arc::new(table)), None)?.build()?
        }
    };
    let mut ids = find_ids(side, &input)?;
    let (given, wanted) = (ids.get_type(input.schema())?, side.field().data_type().clone());
    if given != wanted {
        let name = format!("as_{}_id", wanted.to_string().to_lowercase());
        ids = array_function(&name, vec![given], wanted.clone(), move |arrays| conform(&arrays[0], &wanted))(vec![ids]);
    }
    LogicalPlanBuilder::from(input).project([ids.alias(&side.column)])?.build()
}

fn find_ids(side: &Side, input: &LogicalPlan) -> Result<Expr> {
    id_column(input.schema(), require_column(input.schema(), &side.column, "as the model was trained")?)
}

fn array_function(
    name: &str,
    arguments: Vec<DataType>,
    result: DataType,
    function: impl Fn(&[ArrayRef]) -> Result<ArrayRef> + Send + Sync + 'static,
) -> impl FnOnce(Vec<Expr>) -> Expr {
    let function =
        move |values: &[ColumnarValue]| function(&ColumnarValue::values_to_arrays(values)?).map(ColumnarValue::Array);
    let udf = create_udf(name, arguments, result, Volatility::Immutable, Arc::new(function));
    move |arguments| udf.call(arguments)
}

impl Model {
    /// An input's users, items and ratings. For implicit feedback the ratings are optional.
    fn interactions_plan(&self, input: LogicalPlan, is_implicit: bool) -> Result<LogicalPlan> {
        let metadata = &self.0.info.metadata;
        let has_ratings = !is_implicit || find_column(input.schema(), &metadata.rating_col)?.is_some();
        let rating = has_ratings.then_some(metadata.rating_col.as_str());
        ColumnNames { user: &metadata.user_col, item: &metadata.item_col, rating }.select(input)
    }

    fn workspace(&self) -> Workspace {
        Workspace::new(self.0.shelf.clone())
    }

    async fn read_table(&self, mut input: SendableRecordBatchStream) -> Result<Table> {
        let mut table = Table::new(input.schema());
        while let Some(batch) = input.try_next().await? {
            table.push(&self.0.shelf, batch)?;
        }
        Ok(table)
    }

    /// The distinct rows of the ids in a stream's one column, in order. A notice counts unknown ids.
    async fn read_rows(&self, side: &Side, mut input: SendableRecordBatchStream) -> Result<Vec<u32>> {
        let (mut is_wanted, mut unknown) = (vec![false; side.ids.len()], 0);
        while let Some(batch) = input.try_next().await? {
            for row in side.ids.rows_of(batch.column(0))? {
                if row == UNKNOWN { unknown += 1 } else { is_wanted[row as usize] = true }
            }
        }
        self.report_unknown(unknown, side);
        Ok((0..).zip(is_wanted).filter(|(_, is_wanted)| *is_wanted).map(|(row, _)| row).collect())
    }

    fn report_unknown(&self, count: usize, side: &Side) {
        if count > 0 {
            let (name, rows) = (&self.0.info.manifest().name, if count == 1 { "row" } else { "rows" });
            let notice = format!("model {name}: skipped {count} input {rows} with an unknown {}", side.column);
            self.0.info.environment.observer().notice(&notice);
        }
    }
}
