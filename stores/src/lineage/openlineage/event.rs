//! A record as a run event of OpenLineage 2-0-2.

use chrono::{DateTime, Utc};
use serde_json::{Value, json};
use uuid::Uuid;

use crate::{Dataset, RunRecord, RunStatus, redact};

const PRODUCER: &str = concat!("pkg:cargo/cairnflow@", env!("CARGO_PKG_VERSION"));
const SPEC: &str = "https://openlineage.io/spec";

pub(super) fn start(namespace: &str, record: &RunRecord) -> Value {
    event(namespace, record, "START", record.started_at)
}

pub(super) fn update(namespace: &str, record: &RunRecord) -> Value {
    let kind = match record.status {
        RunStatus::Running => "RUNNING",
        RunStatus::Finished => "COMPLETE",
        RunStatus::Failed => "FAIL",
        RunStatus::Cancelled => "ABORT",
    };
    event(namespace, record, kind, record.updated_at)
}

fn event(namespace: &str, record: &RunRecord, kind: &str, time: DateTime<Utc>) -> Value {
    let progress = json!({
        "runId": record.run_id,
        "attempt": record.attempt,
        "iterations": record.iterations,
        "resumedFrom": record.resumed_from,
        "checkpoints": record.checkpoints,
    });
    let mut run_facets = json!({ "cairnflow_progress": facet("2-0-2/OpenLineage.json#/$defs/RunFacet", progress) });
    if let Some(error) = record.error.as_ref().filter(|_| kind != "START") {
        let fields = json!({ "message": redact(error), "programmingLanguage": "Rust" });
        run_facets["errorMessage"] = standard_facet("1-0-1", "ErrorMessageRunFacet", fields);
    }
    let mut job_facets = json!({});
    if let Some(statement) = &record.statement {
        job_facets["sql"] = standard_facet("1-1-0", "SQLJobFacet", json!({ "query": redact(statement) }));
    }
    json!({
        "eventType": kind,
        "eventTime": time,
        "producer": PRODUCER,
        "schemaURL": format!("{SPEC}/2-0-2/OpenLineage.json#/$defs/RunEvent"),
        "run": { "runId": attempt_id(record).to_string(), "facets": run_facets },
        "job": { "namespace": namespace, "name": redact(&record.job), "facets": job_facets },
        "inputs": Value::from_iter(record.inputs.iter().map(dataset)),
        "outputs": Value::from_iter(record.outputs.iter().map(dataset)),
    })
}

/// An OpenLineage run starts and ends once, so each attempt is one. The first has the run's own id.
fn attempt_id(record: &RunRecord) -> Uuid {
    let run = Uuid::parse_str(&record.run_id.to_string()).expect("a run id is a UUID");
    Uuid::from_u128(run.as_u128() ^ u128::from(record.attempt.saturating_sub(1)))
}

fn dataset(dataset: &Dataset) -> Value {
    let mut facets = json!({});
    if let Some(version) = &dataset.version {
        let fields = json!({ "datasetVersion": redact(version) });
        facets["version"] = standard_facet("1-0-1", "DatasetVersionDatasetFacet", fields);
    }
    json!({ "namespace": redact(&dataset.namespace), "name": redact(&dataset.name), "facets": facets })
}

fn standard_facet(version: &str, name: &str, fields: Value) -> Value {
    facet(&format!("facets/{version}/{name}.json#/$defs/{name}"), fields)
}

fn facet(schema: &str, mut fields: Value) -> Value {
    fields["_producer"] = PRODUCER.into();
    fields["_schemaURL"] = format!("{SPEC}/{schema}").into();
    fields
}
