//! Scores, and each query's best candidates without the whole score matrix.
//!
//! A score is `(offset + bias)`, plus the products of the factors added in order. Ranking and single
//! predictions sum in just that way, so they agree to the bit, and the ranking is exactly the
//! brute-force one. Candidates are visited longest first, and a query stops once no shorter vector
//! can beat its current k-th best.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use pulp::Simd;

use crate::dense::{Tile, multiply_tile};
use crate::simd::{Kernel, LINE, Line, load, store, zeroed_lines};
use crate::{Factors, Isa};

/// Candidates are visited in slabs of about this many lines, which stay in the second-level cache.
const SLAB_LINES: usize = 2048;

/// One row that candidates are scored against.
#[derive(Clone, Copy, Debug)]
pub struct Query<'a> {
    /// Its factors.
    pub factors: &'a [f32],
    /// Added to each score.
    pub offset: f32,
    /// Candidate rows to leave out, in rising order.
    pub excluded: &'a [u32],
}

/// A candidate row and its score.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Hit {
    /// The candidate's row in its table.
    pub row: u32,
    /// Its score.
    pub score: f32,
}

/// The scores of pairs, each given as `offset + bias` and the two rows' factors.
pub fn score_pairs<'a>(isa: Isa, pairs: &[(f32, &'a [f32], &'a [f32])]) -> Vec<f32> {
    isa.run(ScorePairs(pairs))
}

struct ScorePairs<'a>(&'a [(f32, &'a [f32], &'a [f32])]);

impl Kernel for ScorePairs<'_> {
    type Output = Vec<f32>;

    #[inline(always)]
    fn run<S: Simd, const W: usize, const R: usize>(self, _simd: S) -> Vec<f32> {
        let mut scores = Vec::with_capacity(self.0.len());
        // A sum in order is one long chain, so several are run side by side.
        for pairs in self.0.chunks(8) {
            let (mut group, mut sums, rank) = ([pairs[0]; 8], [0.0; 8], pairs[0].1.len());
            group[..pairs.len()].copy_from_slice(pairs);
            for (pair, sum) in group.iter_mut().zip(&mut sums) {
                (*sum, pair.1, pair.2) = (pair.0, &pair.1[..rank], &pair.2[..rank]);
            }
            for d in 0..rank {
                for ((_, a, b), sum) in group.iter().zip(&mut sums) {
                    // Every instruction set with vectors fuses, and the portable one does not.
                    *sum = if S::F32_LANES > 1 { a[d].mul_add(b[d], *sum) } else { a[d] * b[d] + *sum };
                }
            }
            scores.extend(sums[..pairs.len()].iter().map(|score| score + 0.0));
        }
        scores
    }
}

/// Candidates, laid out for ranking.
#[derive(Clone, Debug)]
pub struct Ranker {
    rank: usize,
    /// The candidates' rows, longest vector first.
    rows: Vec<u32>,
    /// For each 16 candidates, a line of biases and then a line for each dimension.
    panels: Vec<Line>,
    /// For each panel, the greatest length and bias of any candidate from there on.
    bounds: Vec<(f32, f32)>,
}

impl Ranker {
    /// The memory that a ranker takes.
    pub fn bytes_for(candidates: usize, rank: usize) -> usize {
        candidates.next_multiple_of(LINE) * (rank + 3) * size_of::<f32>()
    }

    /// Lays out the distinct `rows` of `table`, each with `bias(row)` added to its scores.
    pub fn new(table: &Factors, rows: impl Iterator<Item = u32>, bias: impl Fn(u32) -> f32) -> Self {
        let rank = table.rank();
        let mut by_length: Vec<_> = rows.map(|row| (length(table.row(row as usize)), row)).collect();
        by_length.sort_unstable_by(|a, b| b.0.total_cmp(&a.0));

        let mut panels = zeroed_lines(by_length.len().div_ceil(LINE) * (rank + 1));
        let mut bounds = Vec::new();
        for (panel, candidates) in panels.chunks_mut(rank + 1).zip(by_length.chunks(LINE)) {
            for (lane, &(_, row)) in candidates.iter().enumerate() {
                panel[0].0[lane] = bias(row);
                panel[1..].iter_mut().zip(table.row(row as usize)).for_each(|(line, &value)| line.0[lane] = value);
            }
            bounds.push((candidates[0].0, panel[0].0[..candidates.len()].iter().copied().fold(f32::MIN, f32::max)));
        }
        (1..bounds.len()).rev().for_each(|panel| bounds[panel - 1].1 = bounds[panel - 1].1.max(bounds[panel].1));
        Self { rank, rows: by_length.into_iter().map(|(_, row)| row).collect(), panels, bounds }
    }

    /// How many candidates there are.
    pub fn candidates(&self) -> usize {
        self.rows.len()
    }

    /// Each query's `k` best candidates, best first. Of equal scores, the lower row comes first.
    pub fn top_k(&self, isa: Isa, queries: &[Query<'_>], k: usize) -> Vec<Vec<Hit>> {
        let search =
            |&query| Search { query, length: length(query.factors), k, best: BinaryHeap::new(), threshold: f32::MIN };
        let mut searches: Vec<Search> = queries.iter().map(search).collect();
        if k > 0 {
            isa.run(Rank { ranker: self, searches: &mut searches });
        }
        let hits = |search: Search| search.best.into_sorted_vec().into_iter().map(|key| Hit::from_key(key.0)).collect();
        searches.into_iter().map(hits).collect()
    }
}

/// A vector's length.
pub fn length(factors: &[f32]) -> f32 {
    let (eights, rest) = factors.as_chunks::<8>();
    let mut sums = [0.0; 8];
    for values in eights.iter().map(|eight| &eight[..]).chain([rest]) {
        sums.iter_mut().zip(values).for_each(|(sum, &value)| *sum += f64::from(value) * f64::from(value));
    }
    sums.iter().sum::<f64>().sqrt() as f32
}

impl Hit {
    /// A number that is greater for a better hit.
    fn key(self) -> u64 {
        let bits = (self.score + 0.0).to_bits();
        u64::from(if bits >> 31 == 1 { !bits } else { bits | 1 << 31 }) << 32 | u64::from(!self.row)
    }

    fn from_key(key: u64) -> Self {
        let ordered = (key >> 32) as u32;
        Self {
            row: !(key as u32),
            score: f32::from_bits(if ordered >> 31 == 1 { ordered ^ 1 << 31 } else { !ordered }),
        }
    }
}

struct Search<'a> {
    query: Query<'a>,
    length: f32,
    k: usize,
    best: BinaryHeap<Reverse<u64>>,
    /// The k-th best score so far.
    threshold: f32,
}

impl Search<'_> {
    /// Whether a candidate within `bounds` could still enter, with room for the rounding of a score.
    fn can_improve(&self, (length, bias): (f32, f32), rank: usize) -> bool {
        let (reach, start) = (self.length * length, self.query.offset + bias);
        reach + start + (reach + start.abs()) * (rank + 8) as f32 * f32::EPSILON >= self.threshold
    }

    fn offer(&mut self, rows: &[u32], scores: Line) {
        for (&row, score) in rows.iter().zip(scores.0) {
            if score >= self.threshold && self.query.excluded.binary_search(&row).is_err() {
                let key = Reverse(Hit { row, score }.key());
                if self.best.len() < self.k {
                    self.best.push(key);
                } else if let Some(mut worst) = self.best.peek_mut().filter(|worst| key < **worst) {
                    *worst = key;
                }
                if let Some(worst) = self.best.peek().filter(|_| self.best.len() == self.k) {
                    self.threshold = Hit::from_key(worst.0).score;
                }
            }
        }
    }
}

struct Rank<'a, 'q> {
    ranker: &'a Ranker,
    searches: &'a mut [Search<'q>],
}

impl Kernel for Rank<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd, const W: usize, const R: usize>(self, simd: S) {
        let Ranker { rank, rows, panels, bounds } = self.ranker;
        let slab_panels = (SLAB_LINES / (rank + 1)).clamp(1, 32);
        let mut active: Vec<&mut Search> = self.searches.iter_mut().collect();
        for (slab, lines) in panels.chunks(slab_panels * (rank + 1)).enumerate() {
            active.retain(|search| search.can_improve(bounds[slab * slab_panels], *rank));
            let rows = &rows[slab * slab_panels * LINE..];
            for searches in active.chunks_mut(R) {
                match searches {
                    [_] => scan::<S, W, 1>(simd, searches, lines, rows, *rank),
                    _ => scan::<S, W, R>(simd, searches, lines, rows, *rank),
                }
            }
        }
    }
}

/// Offers some panels' candidates to up to `R` searches.
#[inline(always)]
fn scan<S: Simd, const W: usize, const R: usize>(
    simd: S,
    searches: &mut [&mut Search<'_>],
    panels: &[Line],
    rows: &[u32],
    rank: usize,
) {
    let (mut factors, mut offsets, mut thresholds) = ([searches[0].query.factors; R], [0.0; R], [f32::INFINITY; R]);
    for (r, search) in searches.iter().enumerate() {
        (factors[r], offsets[r], thresholds[r]) = (search.query.factors, search.query.offset, search.threshold);
    }
    for (panel, rows) in panels.chunks_exact(rank + 1).zip(rows.chunks(LINE)) {
        let mut tile: Tile<S, W, R> = [load::<S, W>(&panel[0]); R];
        for (scores, offset) in tile.iter_mut().zip(offsets) {
            for score in scores {
                *score = simd.add_f32s(simd.splat_f32s(offset), *score);
            }
        }
        let [tile] = multiply_tile(simd, [tile], rank, (factors, 1), ([&panel[1..]], 1));

        let mut margins = [simd.splat_f32s(f32::MIN); R];
        let mut best_margin = margins[0];
        for r in 0..R {
            for score in tile[r] {
                margins[r] = simd.max_f32s(margins[r], simd.sub_f32s(score, simd.splat_f32s(thresholds[r])));
            }
            best_margin = simd.max_f32s(best_margin, margins[r]);
        }
        if simd.reduce_max_f32s(best_margin) >= 0.0 {
            for (r, search) in searches.iter_mut().enumerate() {
                if simd.reduce_max_f32s(margins[r]) >= 0.0 {
                    search.offer(rows, store::<S, W>(tile[r]));
                    thresholds[r] = search.threshold;
                }
            }
        }
    }
}
