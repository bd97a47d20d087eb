//! `ML.USER_FACTORS` and `ML.ITEM_FACTORS`.

use std::sync::Arc;

use datafusion::arrow::array::{AsArray, RecordBatch};
use datafusion::arrow::datatypes::Float32Type;
use datafusion::common::Result;
use datafusion::logical_expr::LogicalPlan;
use futures::{StreamExt, stream};

use super::node::Call;
use crate::als::Model;
use crate::als::model::{Side, factor_batch};

const BATCH_FLOATS: usize = 1 << 18;

impl Model {
    /// Each user's `id`, `features` and `intercept`. The intercept includes the global one, so a
    /// prediction is the two intercepts plus the dot product of the features.
    pub fn user_factors(&self) -> Result<LogicalPlan> {
        self.factors_of(self.0.users.clone(), "user_factors")
    }

    /// Each item's `id`, `features` and `intercept`.
    pub fn item_factors(&self) -> Result<LogicalPlan> {
        self.factors_of(self.0.items.clone(), "item_factors")
    }

    fn factors_of(&self, side: Arc<Side>, name: &str) -> Result<LogicalPlan> {
        let schema = factor_batch(&side.ids, &side.factors, 0..0)?.schema();
        let call = Call::new(self, name, schema, move |_| {
            let (side, rows, step) = (side.clone(), side.ids.len(), BATCH_FLOATS / side.factors.rank());
            let batch = move |first: usize| {
                let (schema, mut columns, _) =
                    factor_batch(&side.ids, &side.factors, first..rows.min(first + step))?.into_parts();
                columns[2] = Arc::new(
                    columns[2].as_primitive::<Float32Type>().unary::<_, Float32Type>(|own| side.shared_intercept + own),
                );
                Ok(RecordBatch::try_new(schema, columns)?)
            };
            std::future::ready(Ok(stream::iter((0..rows).step_by(step).map(batch)).boxed()))
        })?;
        call.on([])
    }
}
