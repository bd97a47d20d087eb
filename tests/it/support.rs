//! A session in a scratch folder, and ratings to give it.

use std::path::PathBuf;
use std::sync::Arc;

use cairnflow::runtime::{Observer, Phase, Progress};
use cairnflow::stores::Store;
use cairnflow::{Session, SessionBuilder, split_statements};
use datafusion::arrow::array::{Float32Array, Int32Array, RecordBatch};
use datafusion::arrow::json::{WriterBuilder, writer::JsonArray};
use datafusion::common::Result;
use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::Value;
use tempfile::TempDir;
use tokio::sync::Notify;

pub(crate) type Rating = (i32, i32, f32);
type Hook = Box<dyn FnMut(u64) + Send>;

/// Collects notices, and can hold a loop at an iteration.
#[derive(Default)]
pub(crate) struct Watcher {
    notices: Mutex<Vec<String>>,
    on_round: Mutex<Option<Hook>>,
}

impl Observer for Watcher {
    fn progress(&self, progress: &Progress<'_>) {
        if let Some(hook) = self.on_round.lock().as_mut().filter(|_| progress.phase == Phase::Iterating) {
            hook(progress.iteration);
        }
    }

    fn notice(&self, message: &str) {
        self.notices.lock().push(message.to_owned());
    }
}

pub(crate) struct Db {
    pub(crate) session: Session,
    watcher: Arc<Watcher>,
    folder: TempDir,
}

impl Db {
    pub(crate) fn new() -> Self {
        Self::on(Store::in_memory())
    }

    pub(crate) fn on(store: Store) -> Self {
        Self::with(Session::builder().store(store).threads(2))
    }

    pub(crate) fn with(builder: SessionBuilder) -> Self {
        let watcher = Arc::new(Watcher::default());
        Self { session: builder.observer(watcher.clone()).build().unwrap(), watcher, folder: TempDir::new().unwrap() }
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Runs a script, in which `{dir}` is the scratch folder, and returns its last statement's rows.
    pub(crate) async fn try_run(&self, script: &str) -> Result<Vec<Value>> {
        let script = script.replace("{dir}", self.folder.path().to_str().unwrap()) + "\n;";
        let mut batches = Vec::new();
        for statement in split_statements(&script).0 {
            batches = self.session.sql(statement).await?.collect().await?;
        }
        let mut writer = WriterBuilder::new().with_explicit_nulls(true).build::<_, JsonArray>(Vec::new());
        batches.iter().try_for_each(|batch| writer.write(batch))?;
        writer.finish()?;
        Ok(serde_json::from_slice(&writer.into_inner()).unwrap_or_default())
    }

    pub(crate) async fn run(&self, script: &str) -> Vec<Value> {
        self.try_run(script).await.unwrap_or_else(|error| panic!("{script}\n{error}"))
    }

    /// The one value of a result.
    pub(crate) async fn value(&self, query: &str) -> Value {
        let rows = self.run(query).await;
        assert!(rows.len() == 1 && rows[0].as_object().unwrap().len() == 1, "{query} gave {rows:?}");
        rows[0].as_object().unwrap().values().next().unwrap().clone()
    }

    pub(crate) async fn number(&self, query: &str) -> f64 {
        let value = self.value(query).await;
        value.as_f64().unwrap_or_else(|| panic!("{query} gave {value}"))
    }

    pub(crate) async fn assert_fails(&self, script: &str, parts: &[&str]) {
        let error = self.try_run(script).await.expect_err(script).strip_backtrace();
        assert!(parts.iter().all(|part| error.contains(part)), "{script}\ngave: {error}\nwanted: {parts:?}");
    }

    pub(crate) fn assert_noticed(&self, part: &str) {
        let notices = std::mem::take(&mut *self.watcher.notices.lock());
        assert!(notices.iter().any(|notice| notice.contains(part)), "no '{part}' in {notices:?}");
    }

    /// Makes the table `name`, with the columns `user`, `item` and `rating`.
    pub(crate) fn put(&self, name: &str, ratings: &[Rating]) {
        let batch = RecordBatch::try_from_iter([
            ("user", Arc::new(Int32Array::from_iter_values(ratings.iter().map(|rating| rating.0))) as _),
            ("item", Arc::new(Int32Array::from_iter_values(ratings.iter().map(|rating| rating.1))) as _),
            ("rating", Arc::new(Float32Array::from_iter_values(ratings.iter().map(|rating| rating.2))) as _),
        ]);
        self.session.context().deregister_table(name).unwrap();
        self.session.context().register_batch(name, batch.unwrap()).unwrap();
    }

    /// Trains the model `m` on the table `ratings`.
    pub(crate) async fn train(&self, options: &str) {
        self.run(&create("m", options, "SELECT * FROM ratings")).await;
    }

    /// The users' and then the items' rows of a model. JSON keeps every bit of a float.
    pub(crate) async fn factors(&self, model: &str) -> [Vec<Value>; 2] {
        let users = self.run(&format!("SELECT * FROM ML.USER_FACTORS(MODEL {model})")).await;
        [users, self.run(&format!("SELECT * FROM ML.ITEM_FACTORS(MODEL {model})")).await]
    }

    /// Calls `hook` on a loop's thread with each count of rounds.
    pub(crate) fn on_round(&self, hook: impl FnMut(u64) + Send + 'static) {
        *self.watcher.on_round.lock() = Some(Box::new(hook));
    }

    /// Runs a statement until its loop has done `rounds` rounds, and drops it there.
    pub(crate) async fn interrupt_after(&self, rounds: u64, statement: &str) {
        let (reached, (release, released)) = (Arc::new(Notify::new()), std::sync::mpsc::channel::<()>());
        let signal = reached.clone();
        self.on_round(move |iteration| {
            if iteration == rounds {
                signal.notify_one();
                released.recv().ok();
            }
        });
        tokio::select! {
            ended = self.try_run(statement) => panic!("it ended before round {rounds}: {ended:?}"),
            () = reached.notified() => {}
        }
        drop(release);
        self.session.settle().await;
        *self.watcher.on_round.lock() = None;
    }
}

pub(crate) fn create(name: &str, options: &str, query: &str) -> String {
    format!("CREATE OR REPLACE MODEL {name} OPTIONS (model_type = 'matrix_factorization', {options}) AS {query}")
}

pub(crate) fn floats(list: &Value) -> Vec<f64> {
    list.as_array().unwrap().iter().map(|value| value.as_f64().expect("a finite number")).collect()
}

pub(crate) fn column(rows: &[Value], name: &str) -> Vec<f64> {
    floats(&rows.iter().map(|row| row[name].clone()).collect())
}

/// A random share of a matrix of this rank, with entries of about 1, plus uniform noise of this deviation.
pub(crate) fn planted(seed: u64, (users, items): (i32, i32), rank: usize, share: f64, noise: f32) -> Vec<Rating> {
    let mut rng = StdRng::seed_from_u64(seed);
    let mut table = |rows: i32| -> Vec<Vec<f32>> {
        (0..rows).map(|_| (0..rank).map(|_| rng.random_range(-1.0..1.0)).collect()).collect()
    };
    let (left, right) = (table(users), table(items));
    let mut ratings = Vec::new();
    for (user, item) in (0..users).flat_map(|user| (0..items).map(move |item| (user, item))) {
        if rng.random_bool(share) {
            let product: f32 = left[user as usize].iter().zip(&right[item as usize]).map(|(a, b)| a * b).sum();
            ratings.push((user, item, product + noise * 3_f32.sqrt() * rng.random_range(-1.0..1.0)));
        }
    }
    ratings
}

/// Stars from 1 to 5, from 60 users on 40 items.
pub(crate) fn stars(seed: u64) -> Vec<Rating> {
    let to_stars = |(user, item, taste): Rating| (user, item, (3.0 + 1.5 * taste).round().clamp(1.0, 5.0));
    planted(seed, (60, 40), 3, 0.4, 0.2).into_iter().map(to_stars).collect()
}

/// A folder of the public data, or `None` after saying that the test is skipped.
pub(crate) fn public_data(name: &str) -> Option<PathBuf> {
    let folder = std::env::var_os("CAIRNFLOW_TEST_DATA").map(|root| PathBuf::from(root).join(name));
    if folder.is_none() {
        std::io::Write::write_all(
            &mut std::io::stderr(),
            format!("skipped a test on {name}: CAIRNFLOW_TEST_DATA is unset\n").as_bytes(),
        )
        .ok();
    }
    folder
}
