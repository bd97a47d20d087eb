//! Models in the form that Spark's `ALSModel.save` writes.
//!
//! That is a folder with one line of JSON in `metadata/`, and `userFactors/` and `itemFactors/` in
//! Parquet with the columns `id int` and `features array<float>`.

use std::sync::Arc;

use bytes::Bytes;
use cairnflow_kernels::Factors;
use cairnflow_runtime::{Environment, Shelf, external};
use cairnflow_stores::{IfExists, redact};
use datafusion::arrow::array::{Array, ArrayRef, AsArray, Int32Array, RecordBatch};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Field, Int32Type, Schema};
use datafusion::common::{Result, exec_datafusion_err, exec_err, plan_err};
use datafusion::datasource::listing::ListingTableUrl;
use datafusion::execution::SessionState;
use datafusion::execution::runtime_env::RuntimeEnv;
use futures::TryStreamExt;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use serde_json::{Value, json};

use super::data::{FactorRows, Ids, factor_rows};
use super::model::{Metadata, ModelWriter, Side, parquet, part_ranges};
use super::options::{MOST_FACTORS, check_amount};
use super::train::Settings;
use super::{FeedbackType, Model};
use crate::Options;

const CLASS: &str = "org.apache.spark.ml.recommendation.ALSModel";
const FOLDERS: [&str; 2] = ["userFactors", "itemFactors"];

/// What Spark does not save about a model. Write the fields that you want and `..Default::default()`.
#[derive(Clone, Debug, Default)]
pub struct ImportOptions {
    /// Needed to evaluate and to fold in.
    pub feedback_type: Option<FeedbackType>,
    /// Spark's `regParam`. One of the two ridges is needed to fold in.
    pub reg_param: Option<f64>,
    /// A flat ridge.
    pub l2_reg: Option<f64>,
    /// Spark's `alpha`. Needed to fold in implicit feedback.
    pub wals_alpha: Option<f64>,
    /// Spark's `nonnegative`.
    pub nonnegative: bool,
    /// By default, the name that Spark saved.
    pub user_col: Option<String>,
    /// By default, the name that Spark saved.
    pub item_col: Option<String>,
    /// The default is `rating`.
    pub rating_col: Option<String>,
}

impl ImportOptions {
    /// Reads the `OPTIONS` of `IMPORT MODEL`.
    pub fn parse(mut given: Options) -> Result<Self> {
        let options = Self {
            feedback_type: given.take("feedback_type")?,
            reg_param: given.take("reg_param")?,
            l2_reg: given.take("l2_reg")?,
            wals_alpha: given.take("wals_alpha")?,
            nonnegative: given.take("nonnegative")?.unwrap_or_default(),
            user_col: given.take("user_col")?,
            item_col: given.take("item_col")?,
            rating_col: given.take("rating_col")?,
        };
        given.finish("option", super::options::SYNONYMS).map(|()| options)
    }

    /// All that folding in needs, if it has been given.
    fn settings(&self, num_factors: usize) -> Option<Settings> {
        let Self { reg_param, l2_reg, nonnegative, .. } = *self;
        let feedback_type = self.feedback_type.filter(|_| reg_param.or(l2_reg).is_some())?;
        let wals_alpha = if feedback_type == FeedbackType::Implicit { Some(self.wals_alpha?) } else { None };
        let (l2_reg, reg_param) = (l2_reg.unwrap_or(0.0), reg_param.unwrap_or(0.0));
        Some(Settings {
            feedback_type,
            num_factors,
            l2_reg,
            reg_param,
            wals_alpha,
            nonnegative,
            global_intercept: None,
            unit: 1.0,
        })
    }
}

/// Stores the Spark model at `location` as the model `name`: the typed form of `IMPORT MODEL`.
pub async fn import_spark(
    session: &SessionState,
    name: &str,
    location: &str,
    options: ImportOptions,
    if_exists: IfExists,
) -> Result<()> {
    for (option, amount) in
        [("reg_param", options.reg_param), ("l2_reg", options.l2_reg), ("wals_alpha", options.wals_alpha)]
    {
        check_amount(option, amount)?;
    }
    let (folder, environment) = (Folder::open(session.runtime_env(), location)?, Environment::of(session.config())?);
    let not_a_model = |why: &str| exec_datafusion_err!("'{}' is not a saved Spark ALSModel: {why}", redact(location));
    let mut text = Vec::new();
    for part in folder.parts("metadata").await? {
        text.extend(folder.read(&part).await?);
    }
    let saved: Value =
        serde_json::from_slice(&text).map_err(|_| not_a_model("it has no metadata/part-* with a line of JSON"))?;
    if saved["class"] != CLASS {
        return Err(not_a_model(&format!(
            "its class is {}; of a pipeline, name the ALS folder under stages/",
            saved["class"]
        )));
    }
    let rank = saved["rank"].as_u64().map(|rank| rank as usize).filter(|rank| (1..=MOST_FACTORS).contains(rank));
    let rank =
        rank.ok_or_else(|| not_a_model(&format!("its rank is {}, and not from 1 to {MOST_FACTORS}", saved["rank"])))?;

    let shelf = Shelf::new(&format!("model {name}"), session.runtime_env());
    let (mut sides, mut charges) = (Vec::new(), Vec::new());
    for table in FOLDERS {
        let mut batches = Vec::new();
        for part in folder.parts(table).await? {
            let file = folder.read(&part).await?;
            batches.extend(
                environment.compute(|| parquet::decode(file)).await.map_err(|error| error.context(part.to_string()))?,
            );
        }
        let rows = batches.iter().map(RecordBatch::num_rows).sum();
        charges.push(shelf.reserve(Factors::bytes_for(rows, rank), "the imported factors")?);
        let shelf = shelf.clone();
        let sorted = environment.compute(move || sort_by_id(&batches, rank, &shelf)).await;
        sides.push(sorted.map_err(|error| not_a_model(&format!("in {table}, {}", error.message())))?);
    }

    let column = |given: &Option<String>, key: &str, default: &str| {
        let saved = saved["paramMap"][key].as_str().or(saved["defaultParamMap"][key].as_str());
        Field::new(given.as_deref().or(saved).unwrap_or(default), DataType::Null, true)
    };
    let columns = Schema::new(vec![
        column(&options.user_col, "userCol", "user"),
        column(&options.item_col, "itemCol", "item"),
        column(&options.rating_col, "ratingCol", "rating"),
    ]);
    let ((user_ids, users), (item_ids, items)) = (&sides[0], &sides[1]);
    let metadata = Metadata {
        feedback_type: options.feedback_type,
        ..Metadata::new(&columns, (users, items), options.settings(rank), None)
    };
    let writer = ModelWriter::new(&environment, name)?;
    writer.write_factors((user_ids, users), (item_ids, items)).await?;
    writer.publish(&metadata, None, if_exists).await.map(drop)
}

fn sort_by_id(batches: &[RecordBatch], rank: usize, shelf: &Shelf) -> Result<(Arc<Ids>, Arc<Factors>)> {
    let mut rows = Vec::new();
    for batch in batches {
        let ids = batch
            .column_by_name("id")
            .and_then(|ids| ids.as_primitive_opt::<Int32Type>())
            .filter(|ids| ids.null_count() == 0);
        let ids = ids.ok_or_else(|| exec_datafusion_err!("the ids are not 32-bit integers"))?;
        rows.extend(ids.values().iter().copied().zip(FactorRows::new(batch, rank)?.iter().map(|(factors, _)| factors)));
    }
    rows.sort_unstable_by_key(|(id, _)| *id);
    if rows.is_empty() {
        return exec_err!("there are no rows");
    } else if let Some(same) = rows.windows(2).find(|pair| pair[0].0 == pair[1].0) {
        return exec_err!("the id {} comes twice", same[0].0);
    } else if let Some((id, _)) = rows.iter().find(|(_, factors)| !factors.iter().all(|factor| factor.is_finite())) {
        return exec_err!("the id {id} has a factor that is NaN or infinite");
    }
    let mut table = Factors::zeros(rows.len(), rank);
    rows.iter().enumerate().for_each(|(row, (_, factors))| table.rows_mut().set(row, factors, 0.0));
    let ids = Arc::new(Int32Array::from_iter_values(rows.iter().map(|(id, _)| *id)));
    Ok((Arc::new(Ids::new(ids, shelf)?), Arc::new(table)))
}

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

/// A folder on any store that the session knows.
struct Folder {
    store: Arc<dyn ObjectStore>,
    path: Path,
}

impl Folder {
    fn open(runtime: &RuntimeEnv, location: &str) -> Result<Self> {
        let url = match location.contains("://") {
            true => ListingTableUrl::parse(location)?,
            // As a URL, so that `*` and `[` in a name are not taken for a pattern.
            false => {
                let url = url::Url::from_directory_path(std::path::absolute(location)?);
                ListingTableUrl::parse(url.map_err(|()| exec_datafusion_err!("'{location}' is not a path"))?)?
            }
        };
        Ok(Self { store: runtime.object_store(&url)?, path: url.prefix().clone() })
    }

    /// The data files of a subfolder, without Spark's `_SUCCESS` and `.crc` files.
    async fn parts(&self, subfolder: &str) -> Result<Vec<Path>> {
        let listing = self.store.list_with_delimiter(Some(&self.path.clone().join(subfolder))).await?;
        let paths = listing.objects.into_iter().map(|object| object.location);
        Ok(paths.filter(|path| path.filename().is_some_and(|name| name.starts_with("part-"))).collect())
    }

    async fn read(&self, path: &Path) -> Result<Bytes> {
        Ok(self.store.get(path).await?.bytes().await?)
    }

    async fn write(&self, subfolder: &str, name: &str, bytes: Bytes) -> Result<()> {
        self.store.put(&self.path.clone().join(subfolder).join(name), bytes.into()).await.map(drop).map_err(external)
    }
}
