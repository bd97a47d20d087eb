//! A run that replaces a model, on a store that fails: at each call in turn, and on seeded schedules.
//! Whatever happens, the model is never wrong, and it is the right one at once or on the rerun.

use std::sync::Arc;
use std::time::Duration;

use cairnflow::als::{AlsOptions, Recommendation, Training};
use cairnflow::stores::{Retry, Store};
use datafusion::common::Result;
use object_store::memory::InMemory;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::faulty::{Fault, Faulty};
use crate::support::{Db, stars};

const FAULTS: [Fault; 5] = [Fault::Error, Fault::LostReply, Fault::Short, Fault::Flip, Fault::DiskFull];
const OLD: i64 = 1;
const NEW: i64 = 2;

/// One session on a store whose contents and faults change between runs.
struct World {
    db: Db,
    store: Faulty,
}

impl World {
    fn new(retry: Retry) -> Self {
        let store = Faulty::default();
        let db = Db::on(Store::new(Arc::new(store.clone())).with_retry(retry));
        db.put("ratings", &stars(1)[..60]);
        Self { db, store }
    }

    async fn train(&self, seed: i64) -> Result<()> {
        let options = AlsOptions {
            seed,
            num_factors: 2,
            max_iterations: 4,
            l2_reg: Some(0.5),
            checkpoint_interval: 1.try_into().ok(),
            ..Default::default()
        };
        Training::new("m", options).or_replace().fit(self.db.session.context().table("ratings").await?).await.map(drop)
    }

    /// What a process that has not seen the model before would recommend.
    async fn advice(&self) -> Result<Vec<Recommendation>> {
        let model = cairnflow::als::ModelInfo::open(&self.db.session.context().state(), "m").await?.load().await?;
        model.recommend_for(1, 100).await
    }
}

struct Simulation {
    world: World,
    with_old_model: InMemory,
    old: Vec<Recommendation>,
    new: Vec<Recommendation>,
    calls: usize,
}

impl Simulation {
    async fn new(retry: Retry) -> Self {
        let world = World::new(retry);
        world.train(OLD).await.unwrap();
        let (with_old_model, old) = (world.store.contents(), world.advice().await.unwrap());
        world.store.fail(|_| None);
        world.train(NEW).await.unwrap();
        let (calls, new) = (world.store.calls(), world.advice().await.unwrap());
        assert!(old != new && calls > 30);
        Self { world, with_old_model, old, new, calls }
    }

    /// Makes an attempt under each schedule, and then one under none. Returns whether the first succeeded.
    async fn run<F: Fn(usize) -> Option<Fault> + Send + Sync + 'static>(
        &self,
        schedules: Vec<F>,
        may_damage: bool,
        case: &str,
    ) -> bool {
        let (world, mut successes) = (&self.world, Vec::new());
        world.store.set_contents(self.with_old_model.fork());
        for schedule in schedules {
            world.store.fail(schedule);
            let succeeded = world.train(NEW).await.is_ok();
            world.store.fail(|_| None);
            match world.advice().await {
                Ok(advice) => {
                    assert!(advice == self.new || (advice == self.old && !succeeded), "{case}: a wrong model")
                }
                Err(error) => assert!(may_damage && error.to_string().contains("damaged"), "{case}: {error}"),
            }
            successes.push(succeeded);
        }
        if may_damage || !successes[successes.len() - 1] {
            world.train(NEW).await.unwrap_or_else(|error| panic!("{case}: the rerun failed: {error}"));
            assert!(world.advice().await.unwrap() == self.new, "{case}: a wrong model from the rerun");
        }
        successes[0]
    }
}

fn never_retry() -> Retry {
    Retry { first_pause: Duration::from_millis(1), brief: Duration::ZERO, patient: Duration::ZERO }
}

#[tokio::test]
async fn a_crash_at_any_call_leaves_one_whole_model_and_the_rerun_finishes() {
    let simulation = Simulation::new(never_retry()).await;
    for (at, last) in (0..simulation.calls).flat_map(|at| [(at, Fault::Error), (at, Fault::LostReply)]) {
        // To the store, a dead process is one whose calls no longer arrive.
        let crash = move |call| (call >= at).then_some(if call == at { last } else { Fault::Error });
        simulation.run(vec![crash], false, &format!("{last:?} and a crash at call {at}")).await;
    }
}

#[tokio::test]
async fn a_passing_outage_at_any_call_is_ridden_out() {
    let simulation = Simulation::new(Retry { first_pause: Duration::from_micros(1), ..Retry::default() }).await;
    for (at, fault) in (0..simulation.calls).flat_map(|at| FAULTS.map(|fault| (at, fault))) {
        let garbles = matches!(fault, Fault::Short | Fault::Flip);
        let outage = move |call| (at..at + if garbles { 1 } else { 3 }).contains(&call).then_some(fault);
        let case = format!("{fault:?} at call {at}");
        assert!(simulation.run(vec![outage], garbles, &case).await || garbles, "{case} failed the run");
    }
}

async fn random_schedules(seeds: std::ops::Range<u64>) {
    let simulation = Simulation::new(never_retry()).await;
    for seed in seeds {
        let mut rng = StdRng::seed_from_u64(seed);
        let mut schedule = || {
            let (rate, end, ending) = (
                rng.random_range(0.01..0.2),
                rng.random_range(0..2 * simulation.calls),
                [Fault::Error, Fault::DiskFull],
            );
            let mut faults: Vec<_> =
                (0..end).map(|_| rng.random_bool(rate).then(|| *FAULTS.choose(&mut rng).unwrap())).collect();
            faults.push(ending.choose(&mut rng).copied());
            move |call: usize| faults[call.min(end)]
        };
        simulation.run(vec![schedule(), schedule()], true, &format!("seed {seed}")).await;
    }
}

#[tokio::test]
async fn five_hundred_random_schedules_end_right() {
    random_schedules(0..500).await;
}

#[tokio::test]
async fn five_hundred_more_random_schedules_end_right() {
    random_schedules(500..1000).await;
}
