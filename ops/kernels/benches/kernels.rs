//! The kernels alone, on each instruction set: `cargo bench --bench kernels`.
#![allow(missing_docs)]

use cairnflow_kernels::als::{Basis, Feedback, HalfStep, Objective, Solver, sample_by_count};
use cairnflow_kernels::blocking::{Duplicates, OwnedBlock, Triple};
use cairnflow_kernels::topk::{Query, Ranker};
use cairnflow_kernels::{Factors, Isa, mix};
use criterion::{Criterion, Throughput, criterion_group, criterion_main};

const USERS: usize = 4096;
const ITEMS: usize = 20_000;

/// About `per_user` ratings a user, mostly of the first items.
fn triples(per_user: usize) -> Vec<Triple> {
    let item = |draw: u64| ((draw as f64 / u64::MAX as f64).powi(3) * (ITEMS - 1) as f64) as u32;
    (0..(USERS * per_user) as u64).map(|n| [(mix(!n) % USERS as u64) as u32, item(mix(n)), 1_f32.to_bits()]).collect()
}

fn half_step(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("half_step");
    for (solver, rank, per_user) in [
        (Solver::Fast, 10, 100),
        (Solver::Fast, 64, 100),
        (Solver::Fast, 64, 8),
        (Solver::Fast, 200, 100),
        (Solver::Exact, 64, 100),
    ] {
        let block = OwnedBlock::build(0..USERS, &[&triples(per_user)], Duplicates::Add);
        let objective = Objective {
            feedback: Feedback::Implicit { alpha: 10.0 },
            flat_ridge: 10.0,
            ridge_per_rating: 0.0,
            nonnegative: false,
            solver,
        };
        for isa in Isa::available() {
            let (mut users, mut items) = (Factors::zeros(USERS, rank), Factors::random(ITEMS, rank, 1, 1.0, false));
            let basis =
                Basis::rotate(isa, &objective, (&mut items, &sample_by_count(std::iter::repeat_n(1, ITEMS))), USERS)
                    .unwrap();
            let step = HalfStep { isa, objective, fixed: &items, basis: &basis, is_cancelled: &|| false };
            let name = format!("{solver:?}/rank {rank}/{per_user} a row/{}", isa.name());
            group.throughput(Throughput::Elements(block.values.len() as u64));
            group.bench_function(name, |bench| bench.iter(|| step.solve(vec![(block.view(), users.rows_mut())])));
        }
    }
}

fn blocking(criterion: &mut Criterion) {
    let triples = triples(64);
    criterion.bench_function("build_block", |bench| {
        bench.iter(|| OwnedBlock::build(0..USERS, &[&triples], Duplicates::Add))
    });
}

fn top_k(criterion: &mut Criterion) {
    let (users, items) = (Factors::random(600, 64, 1, 1.0, false), Factors::random(ITEMS, 64, 2, 1.0, false));
    let ranker = Ranker::new(&items, 0..ITEMS as u32, |_| 0.0);
    let queries: Vec<Query> =
        (0..users.rows()).map(|user| Query { factors: users.row(user), offset: 0.0, excluded: &[] }).collect();
    for (isa, count) in Isa::available().into_iter().flat_map(|isa| [(isa, 1), (isa, queries.len())]) {
        criterion.bench_function(&format!("top_10/{count} users/{}", isa.name()), |bench| {
            bench.iter(|| ranker.top_k(isa, &queries[..count], 10))
        });
    }
}

criterion_group!(benches, half_step, blocking, top_k);
criterion_main!(benches);
