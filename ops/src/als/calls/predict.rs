//! `ML.PREDICT`.

use std::sync::Arc;

use cairnflow_kernels::topk::score_pairs;
use datafusion::arrow::array::{ArrayRef, Float32Array};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Result, plan_err};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl,
    Signature, Volatility,
};

use super::find_ids;
use crate::als::data::UNKNOWN;
use crate::als::model::Loaded;
use crate::als::{Model, isa};

/// A model's score as a function of a user and an item.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Predict {
    pub(super) model: Model,
    name: String,
    signature: Signature,
}

impl ScalarUDFImpl for Predict {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Float32)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let (users, items) = (call.args[0].to_array(call.number_rows)?, call.args[1].to_array(call.number_rows)?);
        self.model.predict_arrays(&users, &items).map(ColumnarValue::Array)
    }
}

impl Model {
    /// The input's columns and `predicted_<rating_col>`. For an unknown id that is the sum of the
    /// intercepts that are known, or NULL in a model that has none.
    pub fn predict(&self, input: LogicalPlan) -> Result<LogicalPlan> {
        let (schema, manifest) = (input.schema(), self.0.info.manifest());
        let column = format!("predicted_{}", self.0.info.metadata.rating_col);
        if schema.has_column_with_unqualified_name(&column) {
            return plan_err!("the input already has a column '{column}': give it another name");
        }
        let ids = vec![find_ids(&self.0.users, &input)?, find_ids(&self.0.items, &input)?];
        let types = ids.iter().map(|id| id.get_type(schema)).collect::<Result<_>>()?;

        let (name, signature) = (format!("predict[{}]", manifest.name), Signature::exact(types, Volatility::Immutable));
        let predict = ScalarUDF::new_from_impl(Predict { model: self.clone(), name, signature });
        let columns: Vec<Expr> =
            schema.columns().into_iter().map(Expr::Column).chain([predict.call(ids).alias(column)]).collect();
        LogicalPlanBuilder::from(input).project(columns)?.build()
    }

    /// The scores of pairs of known rows.
    pub(super) fn scores(&self, pairs: impl Iterator<Item = (u32, u32)>) -> Result<Vec<f32>> {
        let Loaded { users, items, .. } = &*self.0;
        let terms = |(user, item)| {
            (
                users.offset(user) + items.offset(item),
                users.factors.row(user as usize),
                items.factors.row(item as usize),
            )
        };
        Ok(score_pairs(isa()?, &pairs.map(terms).collect::<Vec<_>>()))
    }

    fn predict_arrays(&self, user_ids: &ArrayRef, item_ids: &ArrayRef) -> Result<ArrayRef> {
        let Loaded { info, users, items, .. } = &*self.0;
        let pairs: Vec<_> = users.ids.rows_of(user_ids)?.into_iter().zip(items.ids.rows_of(item_ids)?).collect();
        let mut scores =
            self.scores(pairs.iter().copied().filter(|&(user, item)| user != UNKNOWN && item != UNKNOWN))?.into_iter();
        let global = info.metadata.global_intercept();
        let predictions = pairs.into_iter().map(|pair| match pair {
            (UNKNOWN, UNKNOWN) => global,
            (UNKNOWN, item) => global.map(|global| global + items.offset(item)),
            (user, UNKNOWN) => global.map(|_| users.offset(user)),
            _ => scores.next(),
        });
        Ok(Arc::new(Float32Array::from_iter(predictions)))
    }
}
