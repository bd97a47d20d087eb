//! `EXPORT MODEL`.

use cairnflow_kernels::Factors;
use cairnflow_stores::redact;
use datafusion::arrow::array::{Array, ArrayRef, RecordBatch};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Result, exec_datafusion_err, plan_err};
use futures::TryStreamExt;
use object_store::ObjectStore;
use serde_json::json;

use super::{CLASS, FOLDERS, Folder};
use crate::als::Model;
use crate::als::data::factor_rows;
use crate::als::model::{Side, parquet, part_ranges};

impl Model {
    /// Writes the model to a new folder for Spark's `ALSModel.load`: the typed form of `EXPORT MODEL`.
    /// Intercepts become two more factors.
    pub async fn export_spark(&self, location: &str) -> Result<()> {
        let (info, sides) = (&self.0.info, [&self.0.users, &self.0.items]);
        let ids = [spark_ids(sides[0])?, spark_ids(sides[1])?];
        let folder = Folder::open(&info.runtime, location)?;
        if folder.store.list(Some(&folder.path)).try_next().await?.is_some() {
            return plan_err!("'{}' is not empty: export to a new folder", redact(location));
        }

        let has_intercepts = info.metadata.global_intercept().is_some();
        let rank = info.num_factors() + 2 * usize::from(has_intercepts);
        for (place, (side, ids)) in sides.into_iter().zip(ids).enumerate() {
            for (number, rows) in part_ranges(&side.factors).enumerate() {
                let (side, ids) = (side.clone(), ids.slice(rows.start, rows.len()));
                let encode = move || {
                    let (mut widened, mut values) = (Factors::zeros(rows.len(), rank), vec![1.0; rank]);
                    for (to, row) in rows.enumerate() {
                        values[..side.factors.rank()].copy_from_slice(side.factors.row(row));
                        if has_intercepts {
                            // Each side's intercept meets a 1 on the other.
                            values[side.factors.rank() + place] = side.offset(row as u32);
                        }
                        widened.rows_mut().set(to, &values, 0.0);
                    }
                    let [features, _] = factor_rows(&widened, 0..widened.rows());
                    parquet::encode(&RecordBatch::try_from_iter_with_nullable([
                        ("id", ids, false),
                        ("features", features, true),
                    ])?)
                };
                folder
                    .write(
                        FOLDERS[place],
                        &format!("part-{number:05}.parquet"),
                        info.environment.compute(encode).await?,
                    )
                    .await?;
            }
        }

        // Last, so that an export that was cut short does not load.
        let saved = json!({
            "class": CLASS,
            "timestamp": info.manifest().created_at.timestamp_millis(),
            "sparkVersion": "3.5.0",
            "uid": format!("ALS_{}", info.manifest().id),
            "paramMap": { "userCol": info.metadata.user_col, "itemCol": info.metadata.item_col },
            "defaultParamMap": { "predictionCol": "prediction", "coldStartStrategy": "nan", "blockSize": 4096 },
            "rank": rank,
        });
        folder.write("metadata", "part-00000", format!("{saved}\n").into()).await
    }
}

fn spark_ids(side: &Side) -> Result<ArrayRef> {
    let ids = side.ids.values();
    let narrowed = ids.data_type().is_integer().then(|| cast(ids, &DataType::Int32)).transpose()?;
    narrowed.filter(|ids| ids.null_count() == 0).ok_or_else(|| {
        exec_datafusion_err!(
            "Spark's ids are 32-bit integers, and those of '{}' are {}: train on numbers from dense_rank() OVER (ORDER BY …), \
             or COPY the rows of ML.USER_FACTORS and ML.ITEM_FACTORS to Parquet",
            side.column,
            if ids.data_type().is_integer() { "larger" } else { "strings" }
        )
    })
}
