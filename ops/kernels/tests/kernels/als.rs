use cairnflow_kernels::als::{Basis, Feedback, HalfStep, Loss, Objective, Solver, sample_by_count};
use cairnflow_kernels::blocking::{Duplicates, OwnedBlock, Triple};
use cairnflow_kernels::{Factors, Isa};
use proptest::prelude::*;
use rand::rngs::StdRng;
use rand::{Rng as _, SeedableRng};

const ROWS: usize = 12;
const COLUMNS: usize = 150;

struct Problem {
    objective: Objective,
    block: OwnedBlock,
    solved: Factors,
    fixed: Factors,
}

impl Problem {
    fn random(seed: u64, rank: usize, objective: Objective) -> Self {
        Self::with_columns(COLUMNS, seed, rank, objective)
    }

    /// Rows have from no ratings to nearly all, so every path through a solver is taken.
    fn with_columns(columns: usize, seed: u64, rank: usize, objective: Objective) -> Self {
        let mut rng = StdRng::seed_from_u64(seed);
        let mut triples: Vec<Triple> = Vec::new();
        for row in 0..ROWS as u32 {
            let density = (f64::from(row) / ROWS as f64).powi(3);
            for column in 0..columns as u32 {
                triples.extend(
                    rng.random_bool(density).then(|| [row, column, (rng.random_range(-2..6) as f32).to_bits()]),
                );
            }
        }
        let mut fixed = Factors::random(columns, rank, seed, 1.0, objective.nonnegative);
        if has_intercepts(&objective) {
            for row in 0..columns {
                let factors = fixed.row(row).to_vec();
                fixed.rows_mut().set(row, &factors, rng.random_range(-1.0..1.0));
            }
        }
        let solved = Factors::random(ROWS, rank, !seed, 1.0, objective.nonnegative);
        Self { objective, block: OwnedBlock::build(0..ROWS, &[&triples], Duplicates::Keep), solved, fixed }
    }

    fn step(&mut self, isa: Isa) -> Loss {
        let sample = sample_by_count(std::iter::repeat_n(1, self.fixed.rows()));
        let basis = Basis::rotate(isa, &self.objective, (&mut self.fixed, &sample), ROWS).unwrap();
        let step =
            HalfStep { isa, objective: self.objective, fixed: &self.fixed, basis: &basis, is_cancelled: &|| false };
        step.solve(vec![(self.block.view(), self.solved.rows_mut())])[0]
    }

    /// A row's objective and half its gradient, with the intercept last, straight from the definitions.
    fn loss_and_gradient(&self, row: usize) -> (f64, Vec<f64>) {
        let widen =
            |factors: &[f32], last: f32| factors.iter().chain([&last]).map(|&x| f64::from(x)).collect::<Vec<_>>();
        let x = widen(self.solved.row(row), self.solved.intercepts()[row]);
        let (columns, ratings) = self.block.view().row(row);
        let (mut loss, mut gradient, mut counted) = (0.0, vec![0.0; x.len()], 0.0);
        for column in 0..self.fixed.rows() {
            let rating = columns.binary_search(&(column as u32)).ok().map(|place| ratings[place]);
            let (confidence, wanted, counts) = match (self.objective.feedback, rating) {
                (Feedback::Explicit { .. }, None) => continue,
                (Feedback::Explicit { center, scale, .. }, Some(r)) => {
                    (1.0, (r - center) * scale - self.fixed.intercepts()[column], true)
                }
                (Feedback::Implicit { .. }, None) => (1.0, 0.0, false),
                (Feedback::Implicit { alpha }, Some(r)) => (1.0 + alpha * r.abs(), f32::from(r > 0.0), r > 0.0),
            };
            let y = widen(self.fixed.row(column), has_intercepts(&self.objective).into());
            let error = x.iter().zip(&y).map(|(x, y)| x * y).sum::<f64>() - f64::from(wanted);
            loss += f64::from(confidence) * error * error;
            gradient.iter_mut().zip(y).for_each(|(gradient, y)| *gradient += f64::from(confidence) * error * y);
            counted += f32::from(counts);
        }
        let ridge = f64::from(self.objective.flat_ridge + self.objective.ridge_per_rating * counted);
        for (d, &x) in x.iter().enumerate() {
            let ridge = if d == self.solved.rank() { ridge.min(4.0) } else { ridge };
            (loss, gradient[d]) = (loss + ridge * x * x, gradient[d] + ridge * x);
        }
        (loss, gradient)
    }

    fn loss(&self) -> f64 {
        (0..ROWS).map(|row| self.loss_and_gradient(row).0).sum()
    }

    /// The steepest way down that the constraints allow, in any row.
    fn steepest_descent(&self) -> f64 {
        let slopes = (0..ROWS).flat_map(|row| {
            let is_held = move |d: usize| self.objective.nonnegative && self.solved.row(row).get(d) == Some(&0.0);
            self.loss_and_gradient(row)
                .1
                .into_iter()
                .enumerate()
                .map(move |(d, slope)| if is_held(d) { -slope } else { slope.abs() })
        });
        slopes.fold(0.0, |a, b| if b.is_nan() { f64::INFINITY } else { a.max(b) })
    }
}

fn has_intercepts(objective: &Objective) -> bool {
    matches!(objective.feedback, Feedback::Explicit { intercepts: true, .. })
}

fn objectives(solver: Solver) -> impl Strategy<Value = Objective> {
    let feedback = prop_oneof![
        any::<bool>().prop_map(|intercepts| Feedback::Explicit { center: 1.5, scale: 0.5, intercepts }),
        prop_oneof![Just(0.0), Just(1.0), Just(10.0)].prop_map(|alpha| Feedback::Implicit { alpha }),
    ];
    (feedback, 0.3..8_f32, 0.0..0.2_f32, prop::bool::weighted(0.25)).prop_map(
        move |(feedback, flat_ridge, ridge_per_rating, nonnegative)| Objective {
            feedback,
            flat_ridge,
            ridge_per_rating,
            nonnegative,
            solver,
        },
    )
}

fn ranks() -> impl Strategy<Value = usize> {
    prop_oneof![1..70_usize, Just(16), Just(32), Just(64), Just(130)]
}

proptest! {
    #![proptest_config(crate::seeded(60))]

    #[test]
    fn the_exact_solver_reaches_the_minimum_in_one_step(seed: u64, rank in ranks(), objective in objectives(Solver::Exact)) {
        for isa in Isa::available() {
            let mut problem = Problem::random(seed, rank, objective);
            let reported = problem.step(isa).total;
            prop_assert!(problem.steepest_descent() < if objective.nonnegative { 0.05 } else { 1e-3 }, "{}", problem.steepest_descent());
            prop_assert!((reported / problem.loss() - 1.0).abs() < 1e-4);
            prop_assert!(!objective.nonnegative || (0..ROWS).all(|row| problem.solved.row(row).iter().all(|&x| x >= 0.0)));
        }
    }

    #[test]
    fn the_fast_solver_descends_to_the_same_minimum(seed: u64, rank in ranks(), objective in objectives(Solver::Fast)) {
        for isa in Isa::available() {
            let mut exact = Problem::random(seed, rank, Objective { solver: Solver::Exact, ..objective });
            let least = exact.step(isa).total;
            let mut problem = Problem::random(seed, rank, objective);
            let mut last = problem.loss();
            for _ in 0..40 {
                let reported = problem.step(isa).total;
                prop_assert!(reported <= last * (1.0 + 1e-5));
                last = reported;
            }
            prop_assert!((last / problem.loss() - 1.0).abs() < 1e-4);
            prop_assert!((last / least - 1.0).abs() < 5e-3, "{last} against {least}");
        }
    }
}

#[test]
fn a_singular_problem_stays_finite_long_after_it_has_converged() {
    let feedbacks =
        [Feedback::Explicit { center: 0.0, scale: 1.0, intercepts: false }, Feedback::Implicit { alpha: 1e6 }];
    for (feedback, solver) in
        feedbacks.into_iter().flat_map(|feedback| [(feedback, Solver::Fast), (feedback, Solver::Exact)])
    {
        let objective = Objective { feedback, flat_ridge: 0.0, ridge_per_rating: 0.0, nonnegative: false, solver };
        let mut problem = Problem::random(1, 40, objective);
        let first = problem.loss();
        (0..300).for_each(|_| assert!(problem.step(Isa::available()[0]).total.is_finite()));
        assert!(problem.loss() < first, "{objective:?}");
    }
}

#[test]
fn every_instruction_set_gives_the_portable_predictions() {
    let feedbacks =
        [Feedback::Explicit { center: 1.5, scale: 0.5, intercepts: true }, Feedback::Implicit { alpha: 2.0 }];
    for (feedback, solver, nonnegative) in feedbacks.into_iter().flat_map(|feedback| {
        [(feedback, Solver::Fast, false), (feedback, Solver::Exact, false), (feedback, Solver::Exact, true)]
    }) {
        let objective = Objective { feedback, flat_ridge: 2.0, ridge_per_rating: 0.05, nonnegative, solver };
        for rank in [10, 50, 64, 200] {
            let predictions = |isa: Isa| {
                let mut problem = Problem::random(rank as u64, rank, objective);
                (0..20).for_each(|_| _ = problem.step(isa));
                let Problem { solved, fixed, .. } = problem;
                let score =
                    |pair: usize| solved.row(pair % ROWS).iter().zip(fixed.row(pair / ROWS)).map(|(x, y)| x * y).sum();
                (0..ROWS * COLUMNS).map(score).collect::<Vec<f32>>()
            };
            let mut all: Vec<_> = Isa::available().into_iter().map(predictions).collect();
            let portable = all.pop().unwrap();
            for other in all {
                let gap = other.iter().zip(&portable).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
                assert!(gap < 1e-4, "{gap} at rank {rank} of {objective:?}");
            }
        }
    }
}

#[test]
fn a_nearly_diagonal_basis_is_kept_and_has_the_same_minimum() {
    let feedback = Feedback::Implicit { alpha: 1.0 };
    let objective =
        Objective { feedback, flat_ridge: 1.0, ridge_per_rating: 0.0, nonnegative: false, solver: Solver::Fast };
    for (isa, rank) in Isa::available().into_iter().flat_map(|isa| [(isa, 5), (isa, 40), (isa, 64)]) {
        let mut problem = Problem::random(3, rank, Objective { solver: Solver::Exact, ..objective });
        problem.step(isa);
        for row in 0..COLUMNS {
            let mut factors = problem.fixed.row(row).to_vec();
            factors[0] += 0.1 * factors[1];
            problem.fixed.rows_mut().set(row, &factors, 0.0);
        }
        let skewed = problem.fixed.clone();
        problem.objective = objective;
        let reported = (0..200).map(|_| problem.step(isa).total).reduce(|_, last| last).unwrap();
        assert!(problem.fixed == skewed);
        assert!(problem.steepest_descent() < 1e-3, "{}", problem.steepest_descent());
        assert!((reported / problem.loss() - 1.0).abs() < 1e-4);
    }
}

#[test]
fn long_rows_of_a_table_past_the_cache_reach_the_same_minimum_in_any_company() {
    let feedbacks =
        [Feedback::Explicit { center: 1.5, scale: 0.5, intercepts: true }, Feedback::Implicit { alpha: 2.0 }];
    let shapes = [(10, 270_000), (20, 140_000), (64, 70_000), (130, 30_001)];
    for (feedback, (rank, columns)) in feedbacks.into_iter().cycle().zip(shapes) {
        let objective =
            Objective { feedback, flat_ridge: 2.0, ridge_per_rating: 0.05, nonnegative: false, solver: Solver::Fast };
        let mut exact = Problem::with_columns(columns, 5, rank, Objective { solver: Solver::Exact, ..objective });
        let least = exact.step(Isa::available()[0]).total;
        for isa in Isa::available() {
            // Each thread has its own team of rows.
            let [(alone, _), (problem, reported)] = [ROWS, 1].map(|threads| {
                let mut problem = Problem::with_columns(columns, 5, rank, objective);
                let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
                let reported = pool.install(|| [(); 8].map(|()| problem.step(isa).total));
                (problem, reported[7])
            });
            assert!(alone.solved == problem.solved);
            assert!((reported / problem.loss() - 1.0).abs() < 1e-4, "rank {rank}");
            assert!((reported / least - 1.0).abs() < 1e-4, "{reported} against {least} at rank {rank}");
            // The loss is flat near its minimum, so the rows are compared too, by what no rotation changes.
            let score =
                |it: &Problem| it.solved.row(ROWS - 1).iter().zip(it.fixed.row(0)).map(|(x, y)| x * y).sum::<f32>();
            assert!((score(&problem) - score(&exact)).abs() < 1e-4, "rank {rank}");
        }
    }
}
