//! The commit protocol of checkpoints.

use std::time::Duration;

use cairnflow_stores::{Error, Result, RunId, RunRecord, RunSpec, RunWriter, Store, StoredTable};
use futures::FutureExt;
use futures::future::join_all;

use crate::support::faulty::{Fault, Faulty};
use crate::support::{DAY, backdate, file_named, files_under, flip_last_byte, local_store, make_newer_format, plant};

async fn claim(store: &Store, run: RunId) -> RunWriter {
    store.checkpoints().claim(run, &RunSpec::default()).await.unwrap()
}

async fn table(writer: &RunWriter, contents: String) -> Result<Vec<StoredTable>> {
    Ok(vec![StoredTable { name: "t".into(), files: vec![writer.write_file(contents.into()).await?] }])
}

async fn commit(writer: &RunWriter, iteration: u64) -> Result<()> {
    writer.commit(iteration, table(writer, format!("state {iteration}")).await?, None).await
}

/// The iterations that have a manifest, newest first, each with whether its files are whole.
async fn stored(store: &Store, run: RunId) -> Vec<(u64, bool)> {
    let mut found = Vec::new();
    for checkpoint in store.checkpoints().find(run).await.unwrap().unwrap().checkpoints {
        let mut whole = true;
        for file in checkpoint.files() {
            whole &= match store.checkpoints().read(run, file).await {
                Err(Error::Damaged { .. }) => false,
                read => !read.unwrap().is_empty(),
            };
        }
        found.push((checkpoint.iteration, whole));
    }
    found
}

#[tokio::test]
async fn two_checkpoints_and_the_inputs_are_kept_until_the_run_finishes() {
    let ((folder, store), run) = (local_store(), RunId::generate());
    let writer = claim(&store, run).await;
    writer.commit(1, Vec::new(), Some(table(&writer, "inputs".into()).await.unwrap())).await.unwrap();
    for iteration in 2..=11 {
        commit(&writer, iteration).await.unwrap();
        writer.heartbeat().await.unwrap();
    }
    assert_eq!(stored(&store, run).await, [(11, true), (10, true)]);
    assert!(writer.has_inputs());
    // A claim, a heartbeat, the inputs, and two manifests with a file each.
    assert_eq!(files_under(folder.path()).len(), 7);

    writer.finish().await.unwrap();
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[tokio::test]
async fn nothing_is_deleted_before_the_commit() {
    let (store, run) = (Store::in_memory(), RunId::generate());
    let (faults, faulty) = Faulty::over(&store);
    let writer = claim(&faulty, run).await;
    commit(&writer, 1).await.unwrap();
    commit(&writer, 2).await.unwrap();
    faults.plan("put", "checkpoint-3", Fault::Refuse);
    commit(&writer, 3).await.unwrap_err();
    assert_eq!(stored(&store, run).await, [(2, true), (1, true)]);

    // A commit stands even if its cleaning does not, and no manifest outlives its files.
    faults.plan("delete", "checkpoint-1", Fault::Refuse);
    commit(&writer, 4).await.unwrap();
    assert_eq!(stored(&store, run).await, [(4, true), (2, true), (1, true)]);
    commit(&writer, 5).await.unwrap();
    assert_eq!(stored(&store, run).await, [(5, true), (4, true)]);
}

#[tokio::test]
async fn outages_and_lost_replies_change_nothing() {
    let (store, run) = (Store::in_memory(), RunId::generate());
    let (faults, faulty) = Faulty::over(&store);
    for part in ["claim-", "data-", "checkpoint-", "heartbeat-"] {
        faults.plan("put", part, Fault::Fail);
        faults.plan("put", part, Fault::LoseReply);
    }
    let writer = claim(&faulty, run).await;
    commit(&writer, 1).await.unwrap();
    writer.heartbeat().await.unwrap();
    faults.assert_all_struck();
    assert_eq!((writer.epoch(), stored(&store, run).await), (1, vec![(1, true)]));
}

#[tokio::test]
async fn a_fenced_writer_commits_and_deletes_nothing() {
    let (store, run) = (Store::in_memory(), RunId::generate());
    let old = claim(&store, run).await;
    commit(&old, 1).await.unwrap();
    let unfinished = table(&old, "state 9".into()).await.unwrap();
    let new = claim(&store, run).await;
    new.continue_from(store.checkpoints().find(run).await.unwrap().unwrap().checkpoints.remove(0));
    commit(&new, 2).await.unwrap();

    for outcome in [old.commit(9, unfinished, None).await, old.heartbeat().await, old.finish().await] {
        assert!(matches!(outcome, Err(Error::Fenced(_))), "{outcome:?}");
    }
    assert_eq!(stored(&store, run).await, [(2, true), (1, true)]);
}

#[tokio::test]
async fn a_writer_stays_fenced_when_its_epoch_is_used_again() {
    let (store, run) = (Store::in_memory(), RunId::generate());
    let old = claim(&store, run).await;
    claim(&store, run).await.finish().await.unwrap();
    // This one found the run before it finished.
    let late = claim(&store, run).await;
    assert_eq!(late.epoch(), old.epoch());
    commit(&late, 1).await.unwrap();

    assert!(matches!(old.finish().await, Err(Error::Fenced(_))));
    assert_eq!(stored(&store, run).await, [(1, true)]);
}

#[tokio::test]
async fn a_takeover_in_the_middle_of_a_commit_loses_nothing() {
    let (store, run) = (Store::in_memory(), RunId::generate());
    let (faults, faulty) = Faulty::over(&store);
    let (old, rival) = (claim(&faulty, run).await, store.clone());
    let take_over = async move { commit(&claim(&rival, run).await, 5).await.unwrap() };
    faults.plan("put", "checkpoint-1", Fault::After(take_over.boxed()));
    assert!(matches!(commit(&old, 1).await, Err(Error::Fenced(_))));
    assert_eq!(stored(&store, run).await[0], (5, true));
}

#[tokio::test(flavor = "multi_thread")]
async fn of_many_claims_at_once_one_holds() {
    let ((_folder, store), run) = (local_store(), RunId::generate());
    let writers = join_all((0..8).map(|_| claim(&store, run))).await;
    let mut epochs: Vec<_> = writers.iter().map(RunWriter::epoch).collect();
    epochs.sort();
    assert_eq!(epochs, Vec::from_iter(1..=8));
    for writer in writers {
        assert_eq!(writer.heartbeat().await.is_ok(), writer.epoch() == 8);
    }
}

#[tokio::test]
async fn a_name_that_is_taken_but_never_listed_does_not_stop_a_claim() {
    let ((folder, store), run) = (local_store(), RunId::generate());
    let (faults, faulty) = Faulty::over(&store);
    plant(&folder.path().join(format!("checkpoints/{run}/claim-1.json/file")));
    plant(&folder.path().join(format!("checkpoints/{run}/claim-{}.json", u64::MAX)));
    faults.plan("put", "claim-2", Fault::Fail);
    assert_eq!(claim(&faulty, run).await.epoch(), 2);
    faults.assert_all_struck();
}

#[tokio::test]
async fn damage_is_noticed_and_spares_the_parent() {
    type Damage = fn(&std::path::Path);
    let remove: Damage = |file| std::fs::remove_file(file).unwrap();
    let truncate: Damage = |file| std::fs::write(file, "s").unwrap();
    for (part, damages, expected) in [
        ("data-1-1", vec![remove, truncate, flip_last_byte], vec![(2, false), (1, true)]),
        ("checkpoint-2", vec![remove, truncate, flip_last_byte, make_newer_format], vec![(1, true)]),
    ] {
        for damage in damages {
            let ((folder, store), run) = (local_store(), RunId::generate());
            let writer = claim(&store, run).await;
            commit(&writer, 1).await.unwrap();
            commit(&writer, 2).await.unwrap();
            damage(&file_named(folder.path(), part));
            assert_eq!(stored(&store, run).await, expected);
        }
    }
}

#[tokio::test]
async fn a_refused_read_is_not_taken_for_damage() {
    let (store, run) = (Store::in_memory(), RunId::generate());
    commit(&claim(&store, run).await, 1).await.unwrap();
    let (faults, faulty) = Faulty::over(&store);
    faults.plan("get", "checkpoint-1", Fault::Refuse);
    assert!(matches!(faulty.checkpoints().find(run).await, Err(Error::Invalid(_))));
}

#[tokio::test]
async fn vacuum_removes_abandoned_runs_only() {
    let (folder, store) = local_store();
    let (abandoned, live) = (claim(&store, RunId::generate()).await, claim(&store, RunId::generate()).await);
    commit(&abandoned, 1).await.unwrap();
    commit(&live, 1).await.unwrap();
    let inside = |name| format!("checkpoints/{}/{name}", abandoned.run());
    let foreign = [inside("notes.txt"), inside("data-01-0.arrows"), "checkpoints/x/claim-1.json".into(), "top".into()];
    let foreign = foreign.map(|name| folder.path().join(name));
    foreign.iter().for_each(|file| plant(file));
    backdate(folder.path(), DAY);
    live.heartbeat().await.unwrap();

    assert_eq!(store.vacuum(2 * DAY).await.unwrap().runs, 0);
    let removed = store.vacuum(Duration::ZERO).await.unwrap();
    assert_eq!((removed.runs, removed.files), (1, 3));
    assert_eq!(stored(&store, live.run()).await, [(1, true)]);

    // Its writer was only asleep.
    assert!(matches!(commit(&abandoned, 2).await, Err(Error::Fenced(_))));
    assert_eq!(files_under(&folder.path().join(inside(""))).len(), 2);
    assert!(foreign.iter().all(|file| file.exists()));
}

#[tokio::test]
async fn one_bad_lineage_record_does_not_hide_the_rest() {
    let (folder, store) = local_store();
    let records = ["damaged", "deleted", "whole"].map(RunRecord::start);
    for record in &records {
        store.record_run(record).await.unwrap();
    }
    let file = |record: &RunRecord| file_named(folder.path(), &record.run_id.to_string());
    flip_last_byte(&file(&records[0]));
    plant(&folder.path().join("lineage/notes.json"));
    let ((faults, faulty), deleted) = (Faulty::over(&store), file(&records[1]));
    faults.plan(
        "get",
        &records[1].run_id.to_string(),
        Fault::After(async { std::fs::remove_file(deleted).unwrap() }.boxed()),
    );
    assert_eq!(faulty.run_records().await.unwrap(), records[2..]);
}
