//! The system tables, which read the store each time that they are scanned.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use async_trait::async_trait;
use cairnflow_runtime::external;
use cairnflow_stores::{Dataset, RunRecord, Store};
use chrono::{DateTime, Utc};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef, TimeUnit};
use datafusion::arrow::json::ReaderBuilder;
use datafusion::catalog::{MemorySchemaProvider, SchemaProvider, Session, TableProvider};
use datafusion::common::Result;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::ExecutionPlan;
use serde_json::{Value, json};

type Rows = cairnflow_stores::Result<Vec<Value>>;

/// Adds the schema `cairnflow` to the session's default catalog.
pub(crate) fn register(state: &SessionState, store: Store) -> Result<()> {
    let tables = MemorySchemaProvider::new();
    for (name, kind) in
        [("models", Kind::Models), ("runs", Kind::Runs), ("checkpoints", Kind::Checkpoints), ("lineage", Kind::Lineage)]
    {
        tables.register_table(name.to_owned(), Arc::new(SystemTable { kind, store: store.clone() }))?;
    }
    if let Some(catalog) = state.catalog_list().catalog(&state.config_options().catalog.default_catalog) {
        catalog.register_schema("cairnflow", Arc::new(tables))?;
    }
    Ok(())
}

#[derive(Clone, Copy, Debug)]
enum Kind {
    Models,
    Runs,
    Checkpoints,
    Lineage,
}

#[derive(Debug)]
struct SystemTable {
    kind: Kind,
    store: Store,
}

#[async_trait]
impl TableProvider for SystemTable {
    fn schema(&self) -> SchemaRef {
        let columns = match self.kind {
            Kind::Models => "name model_type created_at size_bytes version run_id location details error",
            Kind::Runs => "run_id job status started_at updated_at iterations resumed_from attempts statement error",
            Kind::Checkpoints => "run_id job iteration parent_iteration created_at size_bytes has_inputs",
            Kind::Lineage => {
                "run_id model attempt kind table_name namespace name version iteration parent_iteration statement"
            }
        };
        let data_type = |column: &str| match column {
            "created_at" | "started_at" | "updated_at" => {
                DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into()))
            }
            "size_bytes" | "iterations" | "resumed_from" | "attempts" | "attempt" | "iteration"
            | "parent_iteration" => DataType::Int64,
            "has_inputs" => DataType::Boolean,
            _ => DataType::Utf8,
        };
        Arc::new(Schema::new(
            columns.split(' ').map(|column| Field::new(column, data_type(column), true)).collect::<Vec<_>>(),
        ))
    }

    fn table_type(&self) -> TableType {
        TableType::View
    }

    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let rows = match self.kind {
            Kind::Models => models(&self.store).await,
            Kind::Runs => runs(&self.store).await,
            Kind::Checkpoints => checkpoints(&self.store).await,
            Kind::Lineage => lineage(&self.store).await,
        };
        let mut decoder = ReaderBuilder::new(self.schema()).with_strict_mode(true).build_decoder()?;
        decoder.serialize(&rows.map_err(external)?)?;
        Ok(MemorySourceConfig::try_new_exec(
            &[decoder.flush()?.into_iter().collect()],
            self.schema(),
            projection.cloned(),
        )?)
    }
}

async fn models(store: &Store) -> Rows {
    let (models, mut rows) = (store.models(), Vec::new());
    let root = store.location().map_or(String::new(), |location| {
        let text = location.to_string();
        let folder = text.split_once('?').filter(|_| location.local_path().is_none()).map_or(&*text, |(url, _)| url);
        format!("{}/", folder.trim_end_matches('/'))
    });
    for (name, manifest) in models.list().await? {
        rows.push(match manifest {
            Err(error) => json!({ "name": name, "error": error.to_string() }),
            Ok(model) => json!({
                "name": name,
                "model_type": model.model_type,
                "created_at": model.created_at,
                "size_bytes": model.size(),
                "version": model.id,
                "run_id": model.run_id,
                "location": format!("{root}{}", models.folder_of(&model)?),
                "details": model.metadata.to_string(),
            }),
        });
    }
    Ok(rows)
}

/// A run stands as its latest attempt does, and started when its first did.
async fn runs(store: &Store) -> Rows {
    let mut runs = BTreeMap::<_, (DateTime<Utc>, RunRecord)>::new();
    for record in store.run_records().await? {
        let (_, latest) = runs.entry(record.run_id).or_insert_with(|| (record.started_at, record.clone()));
        if record.attempt > latest.attempt {
            *latest = record;
        }
    }
    let row = |(started_at, run): (DateTime<Utc>, RunRecord)| {
        json!({
            "run_id": run.run_id,
            "job": run.job,
            "status": run.status_word(),
            "started_at": started_at,
            "updated_at": run.updated_at,
            "iterations": run.iterations,
            "resumed_from": run.resumed_from,
            "attempts": run.attempt,
            "statement": run.statement,
            "error": run.error,
        })
    };
    Ok(runs.into_values().map(row).collect())
}

async fn checkpoints(store: &Store) -> Rows {
    let mut rows = Vec::new();
    for run in store.checkpoints().unfinished().await?.iter().rev() {
        rows.extend(run.checkpoints.iter().rev().map(|checkpoint| {
            json!({
                "run_id": run.id,
                "job": run.spec.job,
                "iteration": checkpoint.iteration,
                "parent_iteration": checkpoint.parent,
                "created_at": checkpoint.created_at,
                "size_bytes": checkpoint.states.iter().flat_map(|state| &state.files).map(|file| file.size).sum::<u64>(),
                "has_inputs": checkpoint.inputs.is_some(),
            })
        }));
    }
    Ok(rows)
}

/// A row for each input, resume, checkpoint and output of each attempt, with the model that came of it.
async fn lineage(store: &Store) -> Rows {
    let mut models = HashMap::<_, Vec<Option<String>>>::new();
    for (name, manifest) in store.models().list().await? {
        models.entry(manifest.ok().and_then(|model| model.run_id)).or_default().push(Some(name));
    }

    let mut rows = Vec::new();
    for run in store.run_records().await? {
        let dataset = |kind: &str, Dataset { namespace, name, version, table }: &Dataset| json!({ "kind": kind, "table_name": table, "namespace": namespace, "name": name, "version": version });
        let parents = [run.resumed_from].into_iter().chain(run.checkpoints.iter().copied().map(Some));
        let mut events: Vec<Value> = run.inputs.iter().map(|input| dataset("input", input)).collect();
        events.extend(run.resumed_from.map(|iteration| json!({ "kind": "resume", "iteration": iteration })));
        events.extend(run.checkpoints.iter().zip(parents).map(
            |(iteration, parent)| json!({ "kind": "checkpoint", "iteration": iteration, "parent_iteration": parent }),
        ));
        events.extend(run.outputs.iter().map(|output| dataset("output", output)));

        for model in models.get(&Some(run.run_id)).map_or(&[None][..], Vec::as_slice) {
            rows.extend(events.iter().cloned().map(|mut row| {
                (row["run_id"], row["model"]) = (json!(run.run_id), json!(model));
                (row["attempt"], row["statement"]) = (json!(run.attempt), json!(run.statement));
                row
            }));
        }
    }
    Ok(rows)
}
