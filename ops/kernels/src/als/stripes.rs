//! The fast solver for long rows, when the fixed table is larger than the cache.
//!
//! Row by row, nearly every rating would fetch its fixed row from memory. So a team of rows takes each
//! pass together, one stripe of the fixed table at a time, and a stripe is fetched once for them all.
//! Stripes depend on the table alone, so a row's result does not depend on its team.

use pulp::Simd;

use super::cg::Search;
use super::diagonal::Diagonal;
use super::row::{Row, Terms};
use super::sweep::{BATCH, Pass, Sums, sweep};
use super::{Chunk, HalfStep, Loss, Solver, fast};
use crate::blocking::OwnedBlock;
use crate::simd::{Kernel, LINE, Line, prefetch, zeroed_lines};

/// 2 MiB, which is about one core's share of the caches.
const STRIPE_LINES: usize = 1 << 15;
/// A table of fewer stripes stays in the shared cache anyway.
const FEWEST_STRIPES: usize = 8;
/// With fewer ratings in its average stripe, a row loses more by its many parts than it gains.
const FEWEST_RATINGS_IN_STRIPE: usize = 16;
/// Parts of rows are copied side by side until they have this many ratings, and then swept.
const GATHERED_RATINGS: usize = 2048;
/// How many rows ahead ratings are asked for, and how many of each row's.
const ROWS_AHEAD: usize = 4;
const RATINGS_AHEAD: usize = 3 * BATCH;

/// A row's columns and values.
type Ratings<'a> = (&'a [u32], &'a [f32]);

fn stripe_rows(step: &HalfStep<'_>) -> usize {
    STRIPE_LINES.div_ceil(step.fixed.width())
}

/// The ratings from which a row counts as long.
pub(super) fn least_ratings(step: &HalfStep<'_>) -> usize {
    let stripes = step.fixed.rows().div_ceil(stripe_rows(step));
    if step.objective.solver != Solver::Fast || step.objective.nonnegative || stripes < FEWEST_STRIPES {
        return usize::MAX;
    }
    (FEWEST_RATINGS_IN_STRIPE * stripes).max(fast::ratings_for_one_step(step.fixed.rank()))
}

/// Divides long rows into at most `count` teams of about equal ratings.
pub(super) fn teams<'a, 'b>(rows: Vec<&'b mut Chunk<'a>>, count: usize) -> Vec<Vec<&'b mut Chunk<'a>>> {
    let (total, mut passed) = (rows.iter().map(|row| ratings_of(row).0.len()).sum::<usize>(), 0);
    let mut teams: Vec<_> = (0..count).map(|_| Vec::new()).collect();
    for row in rows {
        let size = ratings_of(row).0.len();
        teams[(passed + size / 2) * count / total].push(row);
        passed += size;
    }
    teams.retain(|team| !team.is_empty());
    teams
}

fn ratings_of<'a>(row: &Chunk<'a>) -> Ratings<'a> {
    row.block.row(row.range.start)
}

pub(super) fn solve(step: &HalfStep<'_>, mut team: Vec<&mut Chunk<'_>>) {
    if let Some(rotation) = &step.basis.rotation {
        rotation.apply(step.isa, team.iter_mut().map(|row| &mut *row.rows.lines));
    }
    match step.fixed.width() {
        1 => step.isa.run(Striped::<1> { step, team }),
        2 => step.isa.run(Striped::<2> { step, team }),
        4 => step.isa.run(Striped::<4> { step, team }),
        _ => step.isa.run(Striped::<0> { step, team }),
    }
}

/// `WIDTH` is the lines in a row, or 0 where that is known only when running.
struct Striped<'a, 'b, const WIDTH: usize> {
    step: &'b HalfStep<'b>,
    team: Vec<&'b mut Chunk<'a>>,
}

/// What a pass finds over all of a row's parts.
#[derive(Clone, Copy, Default)]
struct Totals {
    sums: Sums,
    weight: f32,
    counted: f32,
}

impl<const WIDTH: usize> Kernel for Striped<'_, '_, WIDTH> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd, const W: usize, const R: usize>(self, simd: S) {
        let Self { step, mut team } = self;
        let width = if WIDTH > 0 { WIDTH } else { step.fixed.width() };
        let ratings: Vec<_> = team.iter().map(|row| ratings_of(row)).collect();
        let mut residuals = zeroed_lines(team.len() * width);
        let points: Vec<_> = team.iter().map(|row| (&*row.rows.lines, row.rows.intercepts[0])).collect();
        let totals = sweep_all::<S, W>(simd, (step, width), Pass::Residual, &ratings, &points, &mut residuals);

        let whole = |((columns, _), totals): (&Ratings<'_>, &Totals)| {
            let mut row = Row::without_ratings(step, columns.len());
            (row.total_weight, row.counted) = (totals.weight, totals.counted);
            row.set_ridges(&step.objective);
            row
        };
        let rows: Vec<_> = ratings.iter().zip(&totals).map(whole).collect();
        let mut memories = vec![Search::memory(width); team.len()];
        let (mut diagonal, mut searches) = (Diagonal::new(width), Vec::new());
        for (index, (chunk, memory)) in team.iter_mut().zip(&mut memories).enumerate() {
            let x = (&mut *chunk.rows.lines, &mut chunk.rows.intercepts[0]);
            let swept = (&residuals[index * width..][..width], totals[index].sums);
            let mut search = Search::begin_from(simd, &rows[index], x, memory, swept);
            diagonal.prepare(simd, &rows[index]);
            search.aim(simd, &mut diagonal);
            searches.push(search);
        }

        let directions: Vec<_> = searches.iter().map(Search::direction).collect();
        let totals = sweep_all::<S, W>(simd, (step, width), Pass::Curvature, &ratings, &directions, &mut residuals);
        let mut losses = Vec::new();
        for (search, totals) in searches.into_iter().zip(totals) {
            let stretch = fast::only_stretch(simd, &search);
            losses.push(search.finish_from(simd, totals.sums, stretch));
        }
        for ((chunk, row), total) in team.into_iter().zip(&rows).zip(losses) {
            let penalty = row.penalty(simd, chunk.rows.lines, chunk.rows.intercepts[0]);
            chunk.loss = Loss { total: total.into(), penalty: penalty.into() };
        }
    }
}

/// [`sweep`] for each row of a team, with its own vector and its own lines of `outs`.
#[inline(always)]
fn sweep_all<S: Simd, const W: usize>(
    simd: S,
    (step, width): (&HalfStep<'_>, usize),
    pass: Pass,
    ratings: &[Ratings<'_>],
    vectors: &[(&[Line], f32)],
    outs: &mut [Line],
) -> Vec<Totals> {
    let mut totals = vec![Totals::default(); ratings.len()];
    let mut walk = Walk::new(ratings, step);
    while !(step.is_cancelled)() && walk.gather() {
        let terms = Terms::new(step, walk.parts.view(), 0..walk.owners.len());
        for (place, &owner) in walk.owners.iter().enumerate() {
            let (mut part, total) = (terms.row(simd, place, width), &mut totals[owner]);
            part.stays_cached = false;
            total.sums.add(sweep::<S, W>(simd, &part, pass, vectors[owner], &mut outs[owner * width..]));
            total.weight += part.total_weight;
            total.counted += part.counted;
        }
    }
    totals
}

/// Goes through a team's ratings by stripe, and within a stripe by row.
struct Walk<'a> {
    /// What is left of each row.
    rest: Vec<Ratings<'a>>,
    next_row: usize,
    /// The first column of the current stripe.
    first: usize,
    stripe_rows: usize,
    fixed_rows: usize,
    /// The parts that were gathered last, and the row of each.
    parts: OwnedBlock,
    owners: Vec<usize>,
}

impl<'a> Walk<'a> {
    fn new(ratings: &[Ratings<'a>], step: &HalfStep<'_>) -> Self {
        let parts = OwnedBlock { offsets: vec![0], ..OwnedBlock::default() };
        let (stripe_rows, fixed_rows) = (stripe_rows(step), step.fixed.rows());
        Self { rest: ratings.to_vec(), next_row: 0, first: 0, stripe_rows, fixed_rows, parts, owners: Vec::new() }
    }

    /// Gathers the next parts. Returns false if there are none.
    fn gather(&mut self) -> bool {
        self.parts.offsets.truncate(1);
        self.parts.columns.clear();
        self.parts.values.clear();
        self.owners.clear();
        while self.first < self.fixed_rows && self.parts.columns.len() < GATHERED_RATINGS {
            if let Some((columns, values)) = self.rest.get(self.next_row + ROWS_AHEAD) {
                for place in (0..RATINGS_AHEAD).step_by(LINE) {
                    prefetch(columns, place, 1);
                    prefetch(values, place, 1);
                }
            }
            // A part is whole batches: those that begin within the stripe.
            let ((columns, values), end) = (self.rest[self.next_row], self.first + self.stripe_rows);
            let batches = columns.iter().step_by(BATCH).take_while(|&&column| (column as usize) < end).count();
            let count = columns.len().min(batches * BATCH);
            if count > 0 {
                self.parts.columns.extend_from_slice(&columns[..count]);
                self.parts.values.extend_from_slice(&values[..count]);
                self.parts.offsets.push(self.parts.columns.len() as i64);
                self.owners.push(self.next_row);
                self.rest[self.next_row] = (&columns[count..], &values[count..]);
            }
            self.next_row += 1;
            if self.next_row == self.rest.len() {
                (self.next_row, self.first) = (0, end);
            }
        }
        !self.owners.is_empty()
    }
}
