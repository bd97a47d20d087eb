//! What can be asked of a model, as plans: the typed forms of the `ML.*` calls.

mod evaluate;
mod exec;
mod factors;
mod fold_in;
mod node;
mod predict;
mod pushdown;
mod rank;
mod recommend;
mod remote;
mod similar;

use std::sync::Arc;

use cairnflow_stores::Dataset;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::Schema;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, plan_err};
use datafusion::execution::SendableRecordBatchStream;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, Volatility, create_udf,
};
use futures::{StreamExt, TryStreamExt, stream};

pub use exec::CallPlanner;
pub use pushdown::PushFilterIntoCall;
pub(super) use remote::RankUsers;

use self::node::{Call, CallNode};
use self::predict::Predict;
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
        self.candidates.clone().map(|candidates| select_ids(side, candidates)).transpose()
    }
}

/// The models that one node of a plan calls, for lineage.
pub fn models_called_by(node: &LogicalPlan) -> Vec<Dataset> {
    let mut models = Vec::new();
    if let LogicalPlan::Extension(extension) = node {
        models.extend(extension.node.as_any().downcast_ref::<CallNode>().map(|node| node.call.model.clone()));
    }
    let mut visit = |expression: &Expr| {
        if let Expr::ScalarFunction(call) = expression {
            models.extend(
                call.func.inner().downcast_ref::<Predict>().map(|predict| predict.model.0.info.manifest().dataset()),
            );
        }
        Ok(TreeNodeRecursion::Continue)
    };
    node.apply_expressions(|expression| expression.apply(&mut visit)).ok();
    models
}

/// An input's one column of ids, named and typed as the model's.
fn select_ids(side: &Side, input: LogicalPlan) -> Result<LogicalPlan> {
    let mut ids = find_ids(side, &input)?;
    let (given, wanted) = (ids.get_type(input.schema())?, side.field().data_type().clone());
    if given != wanted {
        let name = format!("as_{}_id", wanted.to_string().to_lowercase());
        let result = wanted.clone();
        let convert = move |ids: &[ColumnarValue]| {
            conform(&ColumnarValue::values_to_arrays(ids)?[0], &wanted).map(ColumnarValue::Array)
        };
        ids = create_udf(&name, vec![given], result, Volatility::Immutable, Arc::new(convert)).call(vec![ids]);
    }
    LogicalPlanBuilder::from(input).project([ids.alias(&side.column)])?.build()
}

fn find_ids(side: &Side, input: &LogicalPlan) -> Result<Expr> {
    id_column(input.schema(), require_column(input.schema(), &side.column, "as the model was trained")?)
}

impl Model {
    /// The ids of an input, or else all that the model knows.
    fn ids_plan(&self, side: &Side, input: Option<LogicalPlan>) -> Result<LogicalPlan> {
        if let Some(input) = input {
            return select_ids(side, input);
        }
        let ids = RecordBatch::try_new(Arc::new(Schema::new(vec![side.field()])), vec![side.ids.values().clone()])?;
        let call = Call::new(self, "ids", ids.schema(), move |_| {
            std::future::ready(Ok(stream::iter([Ok(ids.clone())]).boxed()))
        })?;
        call.on([])
    }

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

    fn notice(&self, message: &str) {
        self.0.info.environment.observer().notice(&format!("model {}: {message}", self.0.info.manifest().name));
    }

    fn report_unknown(&self, count: usize, side: &Side) {
        if count > 0 {
            let rows = if count == 1 { "row" } else { "rows" };
            self.notice(&format!("skipped {count} input {rows} with an unknown {}", side.column));
        }
    }
}
