use cairnflow_kernels::topk::{Hit, Query, Ranker, score_pairs};
use cairnflow_kernels::{Factors, Isa};
use proptest::prelude::*;
use rand::rngs::StdRng;
use rand::{Rng as _, SeedableRng};

/// Lengths vary widely, so pruning happens, and coarse values make many ties.
fn table(rows: usize, rank: usize, coarse: bool, rng: &mut StdRng) -> Factors {
    let mut table = Factors::zeros(rows, rank);
    for row in 0..rows {
        let length = rng.random::<f32>().powi(4) * 4.0;
        let mut value =
            |scale: f32| Some(rng.random_range(-scale..=scale)).map(|x| if coarse { x.round() } else { x }).unwrap();
        let factors: Vec<f32> = (0..rank).map(|_| value(length)).collect();
        table.rows_mut().set(row, &factors, value(1.0));
    }
    table
}

proptest! {
    #![proptest_config(crate::seeded(48))]

    #[test]
    fn top_k_is_the_brute_force_ranking(seed: u64, count in 0..1500_usize, rank in 1..70_usize, k in 0..40_usize, coarse: bool) {
        let mut rng = StdRng::seed_from_u64(seed);
        let (users, items) = (table(rng.random_range(1..20), rank, coarse, &mut rng), table(count, rank, coarse, &mut rng));
        let seen: Vec<Vec<u32>> = (0..users.rows()).map(|user| (0..count as u32).filter(|_| user == 3 || rng.random_bool(0.1)).collect()).collect();
        let query = |user: usize| Query { factors: users.row(user), offset: users.intercepts()[user], excluded: &seen[user] };
        let queries: Vec<Query> = (0..users.rows()).map(query).collect();
        let bias = |row: u32| items.intercepts()[row as usize];
        let ranker = Ranker::new(&items, 0..count as u32, bias);

        for isa in Isa::available() {
            for (query, hits) in queries.iter().zip(ranker.top_k(isa, &queries, k)) {
                let pairs: Vec<_> = (0..count).map(|item| (query.offset + bias(item as u32), query.factors, items.row(item))).collect();
                let scores = score_pairs(isa, &pairs);
                for (&(start, a, b), &score) in pairs.iter().zip(&scores) {
                    let exact = f64::from(start) + a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>();
                    prop_assert!((exact - f64::from(score)).abs() < 1e-3);
                }
                let mut all: Vec<Hit> = (0..).zip(scores).map(|(row, score)| Hit { row, score }).collect();
                all.retain(|hit| query.excluded.binary_search(&hit.row).is_err());
                all.sort_by(|a, b| b.score.total_cmp(&a.score).then(a.row.cmp(&b.row)));
                all.truncate(k);
                prop_assert_eq!(hits, all, "{}", isa.name());
            }
        }
    }
}
