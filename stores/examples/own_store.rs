//! A store of your own: implement two small traits, pass the conformance suites, and plug it in.
//!
//! This one keeps everything in maps. With a database, each map is a table, its key is the primary
//! key, and `create` is an INSERT.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use cairnflow_stores::{CheckpointStore, Entry, Error, LineageStore, Result, RunId, RunRecord, Store, conformance};
use chrono::Utc;
use tokio::sync::Mutex;

#[derive(Debug, Default)]
struct MapStore {
    entries: Mutex<BTreeMap<(RunId, String), (Entry, Bytes)>>,
    records: Mutex<BTreeMap<(RunId, u64), RunRecord>>,
}

#[async_trait]
impl CheckpointStore for MapStore {
    async fn create(&self, run: RunId, name: &str, bytes: Bytes) -> Result<()> {
        // The test and the insert are one atomic step. That is what keeps two writers apart.
        let mut entries = self.entries.lock().await;
        if entries.contains_key(&(run, name.into())) {
            return Err(Error::AlreadyExists(name.into()));
        }
        entries.insert((run, name.into()), (Entry { name: name.into(), created_at: Utc::now() }, bytes));
        Ok(())
    }

    async fn read(&self, run: RunId, name: &str) -> Result<Bytes> {
        let entries = self.entries.lock().await;
        entries.get(&(run, name.into())).map(|(_, bytes)| bytes.clone()).ok_or_else(|| Error::NotFound(name.into()))
    }

    async fn delete(&self, run: RunId, name: &str) -> Result<()> {
        self.entries.lock().await.remove(&(run, name.into()));
        Ok(())
    }

    async fn entries(&self, run: RunId) -> Result<Vec<Entry>> {
        let entries = self.entries.lock().await;
        Ok(entries.iter().filter(|((of, _), _)| *of == run).map(|(_, (entry, _))| entry.clone()).collect())
    }

    async fn runs(&self) -> Result<Vec<RunId>> {
        let runs: BTreeSet<_> = self.entries.lock().await.keys().map(|(run, _)| *run).collect();
        Ok(runs.into_iter().collect())
    }
}

#[async_trait]
impl LineageStore for MapStore {
    async fn record(&self, record: &RunRecord) -> Result<()> {
        self.records.lock().await.insert((record.run_id, record.attempt), record.clone());
        Ok(())
    }

    async fn records(&self) -> Result<Vec<RunRecord>> {
        Ok(self.records.lock().await.values().cloned().collect())
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    conformance::check_checkpoint_store(Arc::new(MapStore::default())).await;
    conformance::check_lineage_store(Arc::new(MapStore::default())).await;

    let own = Arc::new(MapStore::default());
    let store = Store::in_memory().with_checkpoint_store(own.clone()).with_lineage_store(own);
    store.record_run(&RunRecord::start("example")).await?;
    println!("MapStore conforms, and holds {} record", store.run_records().await?.len());
    Ok(())
}

#[test]
fn conforms() -> Result<()> {
    main()
}
