//! OpenLineage events: what they say, and where they go.

use std::path::Path;
use std::sync::Arc;

use cairnflow_stores::{Dataset, LineageStore, OpenLineage, RunRecord, RunStatus, Store, conformance};
use serde_json::Value;
use tempfile::TempDir;

use crate::support::http::{Reply, Server};
use crate::support::{assert_mentions, files_under, in_child_with, setting_or_skip};

fn reporting_to(target: &str) -> cairnflow_stores::Result<OpenLineage> {
    OpenLineage::new(Store::in_memory().lineage_store().clone(), target)
}

/// The events of a run that fails, is resumed and cancelled, and is resumed again to its end.
async fn story() -> Vec<Value> {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("new folder/events.jsonl");
    let lineage = reporting_to(file.to_str().unwrap()).unwrap();
    let url = "postgresql://ann:SECRET@db/shop";
    let dataset = Dataset { namespace: url.into(), name: "ratings".into(), version: Some("7".into()), table: None };

    let mut record = RunRecord::start("model movies");
    record.statement = Some(format!("SELECT * FROM '{url}'"));
    record.inputs.push(dataset.clone());
    lineage.record(&record).await.unwrap();
    lineage.record(&RunRecord { iterations: 1, ..record.clone() }).await.unwrap();
    record.checkpoints.push(5);
    lineage.record(&record).await.unwrap();
    let error = Some("cannot read webhdfs://n/x?delegation=SECRET".to_owned());
    let failed = RunRecord { status: RunStatus::Failed, error, ..record.clone() };
    lineage.record(&failed).await.unwrap();
    lineage.record(&failed).await.unwrap();
    record.resumed_from = Some(5);
    lineage.record(&RunRecord { attempt: 2, status: RunStatus::Cancelled, ..record.clone() }).await.unwrap();
    record.outputs.push(Dataset { namespace: "cairnflow://models".into(), name: "movies".into(), ..dataset });
    lineage.record(&RunRecord { attempt: 3, status: RunStatus::Finished, ..record }).await.unwrap();
    lineage.flush().await;
    std::fs::read_to_string(file).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[tokio::test]
async fn each_attempt_starts_and_ends_once_and_holds_no_secret() {
    let events = story().await;
    let runs = events.chunk_by(|a, b| a["run"]["runId"] == b["run"]["runId"]);
    let kinds: Vec<Vec<_>> = runs.map(|run| run.iter().map(|e| e["eventType"].as_str().unwrap()).collect()).collect();
    assert_eq!(kinds, [vec!["START", "RUNNING", "FAIL"], vec!["START", "ABORT"], vec!["START", "COMPLETE"]]);

    let last = events.last().unwrap();
    assert_eq!(last["run"]["facets"]["cairnflow_progress"]["runId"], events[0]["run"]["runId"]);
    assert_eq!(last["run"]["facets"]["cairnflow_progress"]["resumedFrom"], 5);
    assert_eq!(last["inputs"][0]["facets"]["version"]["datasetVersion"], "7");
    assert_eq!(last["outputs"][0]["name"], "movies");
    assert!(!Value::from(events).to_string().contains("SECRET"));
}

#[tokio::test]
async fn events_and_their_facets_satisfy_the_specification() {
    let Some(data) = setting_or_skip("CAIRNFLOW_TEST_DATA") else { return };
    let (mut compiler, mut schemas) = (boon::Compiler::new(), boon::Schemas::new());
    compiler.enable_format_assertions();
    for file in files_under(&Path::new(&data).join("openlineage")) {
        if file.extension().is_some_and(|extension| extension == "json") {
            let schema: Value = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
            compiler.add_resource(schema["$id"].as_str().unwrap(), schema.clone()).unwrap();
        }
    }

    let mut checked = std::collections::BTreeSet::new();
    let mut pending = story().await;
    while let Some(value) = pending.pop() {
        if let Some(url) = value.get("schemaURL").or(value.get("_schemaURL")).and_then(Value::as_str) {
            let schema = compiler.compile(url, &mut schemas).unwrap();
            schemas.validate(&value, schema).unwrap_or_else(|error| panic!("{error:#}"));
            checked.insert(url.to_owned());
        }
        match value {
            Value::Object(fields) => pending.extend(fields.into_iter().map(|field| field.1)),
            Value::Array(items) => pending.extend(items),
            _ => {}
        }
    }
    assert_eq!(checked.len(), 5, "{checked:?}");
}

#[tokio::test]
async fn it_conforms() {
    let folder = TempDir::new().unwrap();
    let lineage = reporting_to(folder.path().join("events").to_str().unwrap()).unwrap();
    conformance::check_lineage_store(Arc::new(lineage)).await;
}

#[tokio::test]
async fn a_server_gets_the_key_and_the_namespace_and_a_second_try() {
    if !in_child_with(&[("OPENLINEAGE_API_KEY", "SECRET"), ("OPENLINEAGE_NAMESPACE", "shop")]).await {
        return;
    }
    for path in ["/base", "/base/api/v1/lineage/"] {
        let mut statuses = [503].into_iter();
        let server = Server::start(move |_| Reply::new(statuses.next().unwrap_or(201), "")).await;
        let lineage = reporting_to(&format!("http://{}{path}", server.address)).unwrap();
        lineage.record(&RunRecord::start("job")).await.unwrap();
        lineage.flush().await;

        let [failed, request] = <[_; 2]>::try_from(server.requests()).unwrap();
        assert_eq!(failed.body, request.body);
        assert_eq!((&*request.method, request.url.path()), ("POST", "/base/api/v1/lineage"));
        assert_eq!(request.headers["authorization"], "Bearer SECRET");
        assert_eq!(serde_json::from_slice::<Value>(&request.body).unwrap()["job"]["namespace"], "shop");
        assert!(!format!("{lineage:?}").contains("SECRET"));
    }
}

#[tokio::test]
async fn a_server_that_hangs_or_hangs_up_stops_nothing() {
    for reply in [Reply::Hang, Reply::lost()] {
        let server = Server::start(move |_| reply.clone()).await;
        let lineage = reporting_to(&format!("http://{}", server.address)).unwrap();
        // More than the queue holds. Waiting for the server would take hours.
        for _ in 0..1500 {
            lineage.record(&RunRecord::start("job")).await.unwrap();
        }
        lineage.flush().await;
        assert_eq!(lineage.records().await.unwrap().len(), 1500);
    }
}

#[test]
fn a_bad_target_says_why() {
    let folder = TempDir::new().unwrap();
    assert_mentions(reporting_to(folder.path().to_str().unwrap()).unwrap_err(), "it is a folder");
    assert_mentions(reporting_to("kafka://ann:SECRET@broker").unwrap_err(), "ann:***@broker: give a file");
    assert_mentions(reporting_to("http://").unwrap_err(), "empty host");
}
