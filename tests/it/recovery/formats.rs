//! What earlier releases stored must open, whole, in this one.
//!
//! Each folder of `tests/fixtures/formats` is a store as a release left it: a model `stored` and an
//! interrupted run for the model `unfinished`. Never change one. For a new format version add another,
//! with `cargo test --test it -- --ignored write_a_fixture`.

use std::path::{Path, PathBuf};

use cairnflow::stores::Store;
use futures::TryStreamExt;
use object_store::ObjectStoreExt;
use serde_json::{Value, json};

use crate::support::{Db, column, create, stars};

const ADVICE: &str = "SELECT * FROM ML.RECOMMEND(MODEL stored, top_k => 2)";

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/formats")
}

#[tokio::test]
async fn every_format_version_opens() {
    let versions: Vec<_> = std::fs::read_dir(fixtures()).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(!versions.is_empty());
    for version in versions {
        let (fixture, copy) = (Store::open(version.to_str().unwrap()).unwrap(), Store::in_memory());
        for object in fixture.objects().list(None).try_collect::<Vec<_>>().await.unwrap() {
            let bytes = fixture.objects().get(&object.location).await.unwrap().bytes().await.unwrap();
            copy.objects().put(&object.location, bytes.into()).await.unwrap();
        }
        let db = Db::on(copy);
        let expected: Vec<Value> =
            serde_json::from_slice(&std::fs::read(version.join("advice.json")).unwrap()).unwrap();
        let advice = db.run(ADVICE).await;
        assert_eq!(column(&advice, "item"), column(&expected, "item"));
        assert!(column(&advice, "score").iter().zip(column(&expected, "score")).all(|(a, b)| (a - b).abs() < 1e-5));
        assert_eq!(db.value("SELECT count(*) FROM ML.TRAINING_INFO(MODEL stored)").await, 4);
        assert_eq!(
            db.value("SELECT array_agg(kind) FROM cairnflow.lineage WHERE model = 'stored'").await,
            json!(["input", "checkpoint", "output"])
        );

        db.run(&format!(
            "RESUME RUN '{}'",
            db.value("SELECT run_id FROM cairnflow.checkpoints").await.as_str().unwrap()
        ))
        .await;
        db.assert_noticed("from iteration 2");
        // Another release may take other steps, so what must agree is the history and the start of the next round.
        let losses =
            async |model| column(&db.run(&format!("SELECT loss FROM ML.TRAINING_INFO(MODEL {model})")).await, "loss");
        let (resumed, whole) = (losses("unfinished").await, losses("stored").await);
        assert_eq!(resumed[..2], whole[..2]);
        assert!(
            (2..4).all(|round| (resumed[round] - whole[round]).abs() < 0.5 * (whole[1] - whole[2])),
            "{resumed:?} {whole:?}"
        );
    }
}

#[tokio::test]
#[ignore = "writes the fixture of a new format version"]
async fn write_a_fixture() {
    let folder = fixtures().join(format!("v{}", std::fs::read_dir(fixtures()).map_or(0, Iterator::count) + 1));
    let db = Db::on(Store::open(folder.to_str().unwrap()).unwrap());
    db.put("ratings", &stars(1)[..80]);
    let train = |name| {
        create(
            name,
            "num_factors = 2, max_iterations = 4, checkpoint_interval = 2, l2_reg = 1",
            "SELECT * FROM ratings",
        )
    };
    db.run(&train("stored")).await;
    db.interrupt_after(3, &train("unfinished")).await;
    std::fs::write(folder.join("advice.json"), json!(db.run(ADVICE).await).to_string()).unwrap();
}
