//! `IMPORT MODEL`.

use std::sync::Arc;

use cairnflow_kernels::Factors;
use cairnflow_runtime::{Environment, Shelf};
use cairnflow_stores::{IfExists, redact};
use datafusion::arrow::array::{Array, AsArray, Int32Array, RecordBatch};
use datafusion::arrow::datatypes::{DataType, Field, Int32Type, Schema};
use datafusion::common::{Result, exec_datafusion_err, exec_err};
use datafusion::execution::SessionState;
use serde_json::Value;

use super::{CLASS, FOLDERS, Folder};
use crate::Options;
use crate::als::FeedbackType;
use crate::als::data::{FactorRows, Ids};
use crate::als::model::{Metadata, ModelWriter, parquet};
use crate::als::options::{MOST_FACTORS, check_amount};
use crate::als::train::Settings;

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
        given.finish("option", crate::als::options::SYNONYMS).map(|()| options)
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
