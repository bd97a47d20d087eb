//! Interrupted runs, and the checkpoint faults that other systems have had.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use cairnflow::Session;
use cairnflow::stores::Store;
use futures::TryStreamExt;
use object_store::path::Path;
use object_store::{ObjectStoreExt, PutPayload};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::support::{Db, create, stars};

fn statement(options: &str) -> String {
    create(
        "m",
        &format!("num_factors = 5, max_iterations = 10, checkpoint_interval = 2, {options}"),
        "SELECT * FROM ratings",
    )
}

fn process(store: &Store, threads: usize) -> Db {
    let db = Db::with(Session::builder().store(store.clone()).threads(threads));
    db.put("ratings", &[stars(1), stars(1)[..9].to_vec()].concat());
    db
}

async fn outcome(db: &Db) -> ([Vec<Value>; 2], Vec<Value>) {
    (db.factors("m").await, db.run("SELECT iteration, loss, eval_loss FROM ML.TRAINING_INFO(MODEL m)").await)
}

async fn unbroken(statement: &str) -> ([Vec<Value>; 2], Vec<Value>) {
    let db = process(&Store::in_memory(), 2);
    db.run(statement).await;
    outcome(&db).await
}

async fn objects(store: &Store, folder: &str) -> Vec<Path> {
    store.objects().list(Some(&folder.into())).map_ok(|object| object.location).try_collect().await.unwrap()
}

/// A store in which the statement has checkpoints at iterations 4 and 6.
async fn interrupted(store: Store, statement: &str) -> Store {
    let db = process(&store, 1);
    db.interrupt_after(7, statement).await;
    assert_eq!(db.value("SELECT array_agg(iteration) FROM cairnflow.checkpoints").await, json!([4, 6]));
    assert_eq!(db.value("SELECT status FROM cairnflow.runs").await, "cancelled");
    store
}

#[tokio::test]
async fn the_same_statement_resumes_to_the_same_bits_and_cleans_up() {
    for options in [
        "seed = 0",
        "feedback_type = 'implicit', data_split_eval_fraction = 0.2",
        "nonnegative = true, solver = 'exact'",
    ] {
        let statement = statement(options);
        let store = interrupted(Store::in_memory(), &statement).await;
        let db = process(&store, 3);
        db.run(&statement).await;
        db.assert_noticed("from iteration 6");
        assert!(outcome(&db).await == unbroken(&statement).await, "{options}");
        let runs = db.run("SELECT status, iterations, resumed_from, attempts FROM cairnflow.runs").await;
        assert_eq!(runs, [json!({"status": "finished", "iterations": 10, "resumed_from": 6, "attempts": 2})]);
        assert_eq!(objects(&store, "checkpoints").await, []);
    }
}

#[tokio::test]
async fn tuning_resumes_within_and_between_trials() {
    let options = "max_iterations = 3, checkpoint_interval = 1, num_factors = HPARAM_CANDIDATES([3, 9, 1]), l2_reg = 1";
    let statement = create("m", options, "SELECT * FROM ratings");
    let expected = unbroken(&statement).await;
    for rounds in 2..9 {
        let db = process(&Store::in_memory(), 2);
        db.interrupt_after(rounds, &statement).await;
        db.run(&statement).await;
        db.assert_noticed(&format!("from iteration {}", rounds - 1));
        assert!(outcome(&db).await == expected, "after {rounds}");
    }
}

#[tokio::test]
async fn other_options_or_other_data_start_afresh() {
    let store = interrupted(Store::in_memory(), &statement("seed = 0")).await;
    let db = process(&store, 2);
    db.run(&statement("seed = 1")).await;
    db.assert_noticed("starting afresh, because seed has changed");

    // The same values in each column, with two of the ratings exchanged.
    let mut swapped = [stars(1), stars(1)[..9].to_vec()].concat();
    let other = swapped.iter().position(|rating| rating.2 != swapped[0].2).unwrap();
    (swapped[0].2, swapped[other].2) = (swapped[other].2, swapped[0].2);
    db.put("ratings", &swapped);
    db.run(&statement("seed = 0")).await;
    db.assert_noticed("starting afresh, because the input data has changed");
    assert_eq!(db.value("SELECT count(resumed_from) FROM cairnflow.runs").await, 0);
}

#[tokio::test]
async fn resume_run_finishes_without_the_source() {
    for options in ["seed = 0", "feedback_type = 'implicit', data_split_eval_fraction = 0.2"] {
        let statement = statement(options);
        let db = Db::on(interrupted(Store::in_memory(), &statement).await);
        let resume = format!("RESUME RUN '{}'", db.value("SELECT run_id FROM cairnflow.runs").await.as_str().unwrap());
        db.run(&resume).await;
        assert!(outcome(&db).await == unbroken(&statement).await);
        db.assert_fails(&resume, &["has finished"]).await;
        db.assert_fails("RESUME RUN '../x'", &["not a run id"]).await;
    }
}

#[tokio::test]
async fn resume_run_gives_later_trials_their_warm_start() {
    let (store, tuning) =
        (Store::in_memory(), statement("warm_start_from = 'old', l2_reg = HPARAM_CANDIDATES([1, 10])"));
    let db = process(&store, 2);
    db.run(&create("old", "num_factors = 5", "SELECT * FROM ratings")).await;
    db.run(&tuning).await;
    let trials = "SELECT loss, eval_loss FROM ML.TRIAL_INFO(MODEL m)";
    let expected = db.run(trials).await;

    db.interrupt_after(5, &tuning).await;
    let run = db.value("SELECT min(run_id) FROM cairnflow.checkpoints").await;
    db.run(&format!("DROP MODEL m; RESUME RUN '{}'", run.as_str().unwrap())).await;
    assert_eq!(db.run(trials).await, expected);
}

#[tokio::test]
async fn resume_run_refuses_a_statement_that_was_masked() {
    let db = Db::new();
    let query = "WITH RECURSIVE c(k, n) USING KEY (k) AS (SELECT 0, 0 UNION ALL SELECT k, n + 1 FROM c WHERE n < 9)
                 SELECT n, 'https://shop/?keyword=tea' AS url FROM c";
    db.interrupt_after(5, &format!("SET cairnflow.checkpoint_interval = 2; {query}")).await;
    let run = db.value("SELECT min(run_id) FROM cairnflow.checkpoints").await;
    db.assert_fails(&format!("RESUME RUN '{}'", run.as_str().unwrap()), &["masked"]).await;
    assert_eq!(db.run(query).await, [json!({"n": 9, "url": "https://shop/?keyword=tea"})]);
}

#[tokio::test]
async fn string_ids_resume_from_the_stored_input() {
    let query = "SELECT 'user ' || user AS user, 'item ' || item AS item, rating FROM ratings";
    let statement = statement("seed = 0").replace("SELECT * FROM ratings", query);
    let db = Db::on(interrupted(Store::in_memory(), &statement).await);
    db.run(&format!("RESUME RUN '{}'", db.value("SELECT run_id FROM cairnflow.runs").await.as_str().unwrap())).await;
    assert!(outcome(&db).await == unbroken(&statement).await);
}

/// Cuts a file short, flips a bit of it, or deletes it.
async fn damage(store: &Store, path: &Path, how: usize) {
    let mut bytes = store.objects().get(path).await.unwrap().bytes().await.unwrap().to_vec();
    let middle = bytes.len() / 2;
    match how % 3 {
        0 => bytes.truncate(middle),
        1 => bytes[middle] ^= 1,
        _ => return store.objects().delete(path).await.unwrap(),
    }
    store.objects().put(path, PutPayload::from(bytes)).await.unwrap();
}

#[tokio::test]
async fn a_damaged_checkpoint_is_replayed_from_the_one_before() {
    let statement = statement("seed = 0");
    let expected = unbroken(&statement).await;
    for (file, how) in (0..4).flat_map(|file| (0..3).map(move |how| (file, how))) {
        let store = interrupted(Store::in_memory(), &statement).await;
        let run = store.checkpoints().unfinished().await.unwrap().remove(0);
        let name = run.checkpoints[0].states.get(file).map_or("checkpoint-6-1.json", |state| &state.files[0].name);
        damage(&store, &format!("checkpoints/{}/{name}", run.id).into(), how).await;
        let db = process(&store, 2);
        db.run(&statement).await;
        db.assert_noticed("from iteration 4");
        assert!(outcome(&db).await == expected);
    }

    let store = interrupted(Store::in_memory(), &statement).await;
    for path in objects(&store, "checkpoints").await.iter().filter(|path| path.as_ref().contains("data-")) {
        damage(&store, path, 1).await;
    }
    let db = process(&store, 2);
    db.run(&statement).await;
    assert!(outcome(&db).await == expected);
}

#[tokio::test]
async fn a_damaged_model_is_an_error_and_can_be_replaced() {
    for (file, how) in
        ["users-", "items-", "seen-", "manifest-"].into_iter().flat_map(|file| (0..2).map(move |how| (file, how)))
    {
        let store = Store::in_memory();
        let db = process(&store, 2);
        db.train("max_iterations = 1").await;
        damage(&store, objects(&store, "models").await.iter().find(|path| path.as_ref().contains(file)).unwrap(), how)
            .await;
        db.assert_fails("SELECT * FROM ML.RECOMMEND(MODEL m)", &["model 'm' is damaged"]).await;
        db.train("max_iterations = 1").await;
        assert_eq!(db.value("SELECT count(*) FROM ML.RECOMMEND(MODEL m)").await, 600);
    }
}

#[tokio::test]
async fn ten_thousand_iterations_take_the_plan_memory_and_checkpoints_of_ten() {
    let mut sizes = Vec::new();
    for iterations in [10_u64, 10_000] {
        let (db, peak) = (process(&Store::in_memory(), 1), Arc::new(Mutex::new(0)));
        let options =
            format!("num_factors = 2, max_iterations = {iterations}, checkpoint_interval = {}", iterations / 5);
        let statement = create("m", &options, "SELECT * FROM ratings WHERE user < 9");
        let plan =
            json!(db.run(&format!("EXPLAIN {statement}")).await).to_string().replace(&iterations.to_string(), "n");
        assert!(plan.contains("Loop: model m") && plan.contains("LoopExec: model m"), "{plan}");

        db.interrupt_after(iterations - 1, &statement).await;
        let run = db.session.store().checkpoints().unfinished().await.unwrap().remove(0);
        let states = run.checkpoints.iter().flat_map(|checkpoint| &checkpoint.states);
        let (history, factors): (Vec<_>, Vec<_>) =
            states.map(|state| (&state.name, state.files[0].size)).partition(|state| state.0 == "history");
        // The record that ML.TRAINING_INFO shows is all that grows.
        assert!(history.iter().all(|(_, bytes)| *bytes < 4096 + 41 * iterations));

        let (pool, seen) = (db.session.context().runtime_env().memory_pool.clone(), peak.clone());
        db.on_round(move |_| *seen.lock() = pool.reserved());
        let files = objects(db.session.store(), "checkpoints")
            .await
            .iter()
            .filter(|path| !path.as_ref().contains("heartbeat"))
            .count();
        db.run(&statement).await;
        sizes.push((plan, files, factors.iter().map(|(_, bytes)| bytes).sum::<u64>(), *peak.lock()));
    }
    assert_eq!(sizes[0], sizes[1]);
}

#[tokio::test(flavor = "multi_thread")]
async fn two_processes_on_one_statement_both_end_well_and_readers_see_whole_models() {
    let (store, statement) = (Store::in_memory(), statement("seed = 0"));
    let (first, second) = (process(&store, 1), Arc::new(process(&store, 1)));
    first.train("seed = 5").await;
    let (old, new) = (first.factors("m").await, unbroken(&statement).await.0);

    // The second takes the run over and finishes it while the first is held.
    let (runtime, rival, same) = (tokio::runtime::Handle::current(), second.clone(), statement.clone());
    first.on_round(move |iteration| {
        if iteration == 5 {
            std::thread::scope(|scope| drop(scope.spawn(|| runtime.block_on(rival.run(&same)))));
        }
    });
    let reader = process(&store, 1);
    let read_on = async {
        loop {
            let users = reader.run("SELECT * FROM ML.USER_FACTORS(MODEL m)").await;
            assert!(users == old[0] || users == new[0]);
            tokio::task::yield_now().await;
        }
    };
    tokio::select! {
        _ = first.run(&statement) => {}
        () = read_on => {}
    }
    first.assert_noticed("another process took over");
    assert!(reader.factors("m").await == new);
    assert_eq!(objects(&store, "checkpoints").await, []);
}

#[tokio::test]
async fn abandoned_runs_go_by_vacuum_or_after_a_week() {
    for (idle_hours, next) in [(2, "VACUUM".to_owned()), (8 * 24, statement("seed = 1"))] {
        let folder = tempfile::tempdir().unwrap();
        let store = interrupted(Store::open(folder.path().to_str().unwrap()).unwrap(), &statement("seed = 0")).await;
        let db = process(&store, 2);
        assert_eq!(db.run("VACUUM RETAIN 0 SECONDS").await, [json!({"runs_removed": 0, "files_removed": 0})]);

        let paths = objects(&store, "checkpoints").await;
        let foreign = folder.path().join(paths[0].as_ref()).with_file_name("notes.txt");
        std::fs::write(&foreign, "mine").unwrap();
        for path in paths {
            let file = std::fs::File::open(folder.path().join(path.as_ref())).unwrap();
            file.set_modified(SystemTime::now() - Duration::from_secs(idle_hours * 3600)).unwrap();
        }
        db.run(&next).await;
        assert!(objects(&store, "checkpoints").await.len() == 1 && foreign.exists());
    }
}
