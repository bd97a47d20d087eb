//! The tests that every [`CheckpointStore`] and [`LineageStore`] must pass.
//!
//! Call them from a test of your own store. Each panics at the first broken promise, and names it.
//! They work under new run ids, so the store need not be empty.
//!
//! ```
//! # use std::sync::Arc;
//! # use cairnflow_stores::{ObjectCheckpointStore, conformance};
//! # #[tokio::main] async fn main() {
//! let store = ObjectCheckpointStore::new(Arc::new(object_store::memory::InMemory::new()));
//! conformance::check_checkpoint_store(Arc::new(store)).await;
//! # }
//! ```

use std::sync::Arc;

use bytes::Bytes;
use chrono::{TimeDelta, Utc};
use futures::future::{join_all, try_join_all};
use futures::{StreamExt, TryStreamExt, stream};

use crate::store::LIVENESS;
use crate::{CheckpointStore, Dataset, Error, LineageStore, RunId, RunRecord, RunSpec, RunStatus, Store, StoredTable};

const RIVALS: u8 = 8;

/// Checks a checkpoint store, and removes what it wrote.
pub async fn check_checkpoint_store(store: Arc<dyn CheckpointStore>) {
    absent_entries(&*store).await;
    entries_keep_their_bytes(&*store).await;
    runs_are_apart(&*store).await;
    listings_are_whole(&*store).await;
    one_creator_wins(&store).await;
    a_run_is_taken_over(store).await;
}

async fn absent_entries(store: &dyn CheckpointStore) {
    let run = RunId::generate();
    let read = store.read(run, "absent").await;
    assert!(matches!(read, Err(Error::NotFound(_))), "reading an absent entry must be NotFound, not {read:?}");
    store.delete(run, "absent").await.expect("deleting an absent entry must succeed");
    assert!(names(store, run).await.is_empty(), "an unknown run must have no entries");
}

async fn entries_keep_their_bytes(store: &dyn CheckpointStore) {
    let run = RunId::generate();
    for size in [0_u32, 1, 6_000_001] {
        let bytes: Bytes = (0..size).map(|at| (at.wrapping_mul(0x9e37_79b1) >> 24) as u8).collect();
        store.create(run, "entry-1.bin", bytes.clone()).await.expect("a free name must be accepted");
        let again = store.create(run, "entry-1.bin", "other".into()).await;
        assert!(matches!(again, Err(Error::AlreadyExists(_))), "a taken name must be AlreadyExists, not {again:?}");
        let read = store.read(run, "entry-1.bin").await.expect("an entry must be readable");
        assert!(read == bytes, "an entry of {size} bytes must keep the bytes that it was created with");

        store.delete(run, "entry-1.bin").await.expect("an entry must be deletable");
        let read = store.read(run, "entry-1.bin").await;
        assert!(matches!(read, Err(Error::NotFound(_))), "a deleted entry must be NotFound");
    }
}

async fn runs_are_apart(store: &dyn CheckpointStore) {
    let runs = [RunId::generate(), RunId::generate()];
    for run in runs {
        store.create(run, "same", run.to_string().into()).await.expect("two runs must be able to use one name");
    }
    let listed = store.runs().await.expect("runs must be listable");
    for run in runs {
        let times = listed.iter().filter(|listed| **listed == run).count();
        assert_eq!(times, 1, "a run with entries must be listed once");
        let read = store.read(run, "same").await.expect("deleting in one run must not affect another");
        assert_eq!(read, run.to_string(), "each run must have its own entries");
        store.delete(run, "same").await.expect("an entry must be deletable");
    }
}

async fn listings_are_whole(store: &dyn CheckpointStore) {
    let run = RunId::generate();
    // Some of these names begin with others.
    let mut expected: Vec<_> = (0..50).map(|number| format!("entry-{number}")).collect();
    expected.sort();
    let create = |name: String| async move { store.create(run, &name, Bytes::new()).await };
    let creates = stream::iter(expected.clone()).map(create).buffer_unordered(RIVALS.into());
    creates.try_collect::<()>().await.expect("entries must be creatable at the same time");
    assert_eq!(names(store, run).await, expected, "every created entry must be listed once");

    for entry in store.entries(run).await.expect("entries must be listable") {
        let error = (Utc::now() - entry.created_at).abs().to_std().unwrap_or_default();
        assert!(error < LIVENESS, "created_at must be the time of creation, since it tells live runs: {entry:?}");
    }

    store.delete(run, "entry-1").await.expect("an entry must be deletable");
    expected.retain(|name| name != "entry-1");
    assert_eq!(names(store, run).await, expected, "a delete must remove one entry from the listing");
    try_join_all(expected.iter().map(|name| store.delete(run, name))).await.expect("entries must be deletable");
    assert!(names(store, run).await.is_empty(), "deleted entries must not be listed");
}

async fn one_creator_wins(store: &Arc<dyn CheckpointStore>) {
    let run = RunId::generate();
    let bytes = |rival| Bytes::from(vec![rival; 100_000]);
    for _ in 0..3 {
        let rivals = (0..RIVALS).map(|rival| {
            let store = store.clone();
            tokio::spawn(async move { store.create(run, "claim", bytes(rival)).await })
        });
        let mut winners = Vec::new();
        for (rival, outcome) in (0..).zip(join_all(rivals).await) {
            match outcome.expect("create must not panic") {
                Ok(()) => winners.push(rival),
                Err(Error::AlreadyExists(_)) => {}
                Err(other) => panic!("losing a race must be AlreadyExists, not {other:?}"),
            }
        }
        assert_eq!(winners.len(), 1, "exactly one of several creators of a name must succeed");
        let read = store.read(run, "claim").await.expect("an entry must be readable");
        assert!(read == bytes(winners[0]), "an entry must hold the bytes of the creator that succeeded");
        assert_eq!(names(&**store, run).await, ["claim"], "the losers must leave nothing in the listing");
        store.delete(run, "claim").await.expect("an entry must be deletable");
    }
}

async fn a_run_is_taken_over(store: Arc<dyn CheckpointStore>) {
    let checkpoints = Store::in_memory().with_checkpoint_store(store.clone()).checkpoints();
    let (run, spec) = (RunId::generate(), RunSpec::default());
    let first = checkpoints.claim(run, &spec).await.expect("a run must be claimable");
    let file = first.write_file("state".into()).await.expect("a file must be writable");
    let states = vec![StoredTable { name: "state".into(), files: vec![file.clone()] }];
    first.commit(1, states, None).await.expect("a checkpoint must be committable");

    let second = checkpoints.claim(run, &spec).await.expect("a run must be claimable again");
    assert!(matches!(first.heartbeat().await, Err(Error::Fenced(_))), "a new claim must fence the old writer");
    let found = checkpoints.find(run).await.expect("a run must be readable").expect("a claimed run must be found");
    assert_eq!(found.checkpoints.len(), 1, "a committed checkpoint must be found");
    assert_eq!(checkpoints.read(run, &file).await.expect("a committed file must be readable"), "state");
    second.finish().await.expect("a run must be finishable");
    assert!(names(&*store, run).await.is_empty(), "a finished run must leave no entries");
}

async fn names(store: &dyn CheckpointStore, run: RunId) -> Vec<String> {
    let entries = store.entries(run).await.expect("entries must be listable");
    let mut names: Vec<_> = entries.into_iter().map(|entry| entry.name).collect();
    names.sort();
    names
}

/// Checks a lineage store. The records that it writes stay, since the trait cannot remove any.
pub async fn check_lineage_store(store: Arc<dyn LineageStore>) {
    let mut first = RunRecord::start("model ../'it''s' 100% \u{1f3d4}\n");
    save(&*store, &first).await;
    assert_eq!(attempts(&*store, first.run_id).await, [first.clone()], "a record must be kept as given");

    let dataset = |name: &str, version: Option<&str>| Dataset {
        namespace: "file".into(),
        name: name.into(),
        version: version.map(Into::into),
        table: version.map(|_| "ratings".into()),
    };
    first = RunRecord {
        statement: Some("SELECT '\"\\'".into()),
        status: RunStatus::Failed,
        updated_at: first.started_at + TimeDelta::seconds(1),
        iterations: 7,
        checkpoints: vec![3, 6],
        inputs: vec![dataset("/z", Some("1")), dataset("/a", None)],
        error: Some("the disk is full".into()),
        ..first
    };
    save(&*store, &first).await;
    save(&*store, &first).await;
    assert_eq!(attempts(&*store, first.run_id).await, [first.clone()], "a record must replace that of its attempt");

    let resumed = (2..=u64::from(RIVALS)).map(|attempt| RunRecord {
        attempt,
        status: RunStatus::Finished,
        resumed_from: Some(6),
        outputs: vec![dataset("/model", Some("2"))],
        error: None,
        ..first.clone()
    });
    let expected: Vec<_> = [first.clone()].into_iter().chain(resumed).collect();
    let other = RunRecord::start(&first.job);
    join_all(expected[1..].iter().chain([&other]).map(|record| save(&*store, record))).await;
    store.flush().await;
    assert_eq!(attempts(&*store, first.run_id).await, expected, "each attempt must have its own record");
    assert_eq!(attempts(&*store, other.run_id).await, [other], "each run of a job must have its own record");
}

async fn save(store: &dyn LineageStore, record: &RunRecord) {
    store.record(record).await.expect("a record must be accepted");
}

async fn attempts(store: &dyn LineageStore, run: RunId) -> Vec<RunRecord> {
    let mut records = store.records().await.expect("records must be listable");
    records.retain(|record| record.run_id == run);
    records.sort_by_key(|record| record.attempt);
    records
}
