//! Sums a few quantities over each set, in one pass and in f64.
//!
//! Rows and columns deal a piece's elements out to the same lanes and fold them alike, so a set that is one column of
//! many gets the bits that it would get alone.

use super::reduce::{Reduction, for_each_tile_of_rows, reduce};
use super::region::{Along, Range, Region, TILE};
use super::scratch::Scratch;
use super::vector::vectorized;

/// Independent sums, which a vector unit can work on at once.
const LANES: usize = 8;

/// The rows that are summed before their lanes are folded.
pub(super) const BUNDLE: usize = 16;

/// The columns that are summed side by side. Their lanes fit the L1 cache.
const STRIP: usize = 128;

/// `N` quantities that have a value at each element.
pub(super) trait Source<const N: usize>: Sync {
    type Total: Total;

    fn with_scratch(&self, work: impl FnOnce(&mut Scratch));

    /// Whether the pivot is the first element of each piece, and not 0.
    fn is_centered(&self) -> bool {
        false
    }

    /// Each quantity's values in a tile. One that is `None` is not wanted, and has a total of zero.
    fn read<'a>(&'a self, scratch: &'a mut Scratch, tile: &Region) -> [Option<&'a [f32]>; N];
}

/// What is kept of a quantity's values.
pub(super) trait Total: Copy + Send {
    const ZERO: Self;
    const HAS_SQUARES: bool;

    /// From Σ(v − pivot) and Σ(v − pivot)². Squares about a pivot of 0 come with no sum.
    fn from_sums(count: usize, pivot: f64, sum: f64, squares: f64) -> Self;

    /// The total of both sides' values. Neither side is empty.
    fn merge(self, other: Self) -> Self;
}

/// The plain sum.
impl Total for f64 {
    const ZERO: Self = 0.0;
    const HAS_SQUARES: bool = false;

    fn from_sums(count: usize, pivot: f64, sum: f64, _squares: f64) -> Self {
        count as f64 * pivot + sum
    }

    fn merge(self, other: Self) -> Self {
        self + other
    }
}

/// The totals of each set.
pub(super) fn measure<S: Source<N>, const N: usize>(source: &S, sets: &Region) -> Vec<[S::Total; N]> {
    let last_kept = sets.ranges().iter().rfind(|range| !range.reduced).map_or(0, |range| range.axis);
    let width = sets.ranges().iter().filter(|range| range.axis > last_kept).map(|range| range.len).product();
    if width <= STRIP / 2 && sets.size(Along::Reduced) >= width * LANES {
        reduce(&Columns { source, last_kept, width }, sets)
    } else {
        reduce(&Rows { source }, sets)
    }
}

fn merge_each<T: Total, const N: usize>(first: [T; N], second: [T; N]) -> [T; N] {
    std::array::from_fn(|quantity| first[quantity].merge(second[quantity]))
}

/// The quantities that are wanted, with their numbers.
fn wanted<const N: usize>(quantities: [Option<&[f32]>; N]) -> impl Iterator<Item = (usize, &[f32])> {
    quantities.into_iter().enumerate().filter_map(|(quantity, values)| Some((quantity, values?)))
}

/// Sets that lie in long runs, or are too short for columns.
struct Rows<'a, S, const N: usize> {
    source: &'a S,
}

impl<S: Source<N>, const N: usize> Reduction for Rows<'_, S, N> {
    type Result = [S::Total; N];
    const BLANK: Self::Result = [S::Total::ZERO; N];

    fn of_pieces(&self, pieces: &Region, results: &mut [Self::Result]) {
        let len = pieces.size(Along::Reduced);
        let of_rows = if self.source.is_centered() { of_rows::<_, true, N> } else { of_rows::<_, false, N> };
        self.source.with_scratch(|scratch| {
            for_each_tile_of_rows(pieces, results, |tile, results| {
                for (quantity, values) in wanted(self.source.read(scratch, tile)) {
                    of_rows(values, len, quantity, results);
                }
            })
        });
    }

    fn merge(first: Self::Result, second: Self::Result) -> Self::Result {
        merge_each(first, second)
    }
}

/// Sets one quantity of each result from a row of `len` values.
fn of_rows<T: Total, const CENTERED: bool, const N: usize>(
    values: &[f32],
    len: usize,
    quantity: usize,
    results: &mut [[T; N]],
) {
    let mut bundle = Bundle::<BUNDLE>::EMPTY;
    vectorized!(for (values, results) in values.chunks(len * BUNDLE).zip(results.chunks_mut(BUNDLE)) {
        bundle.sum::<T, CENTERED>(values, len);
        results.iter_mut().enumerate().for_each(|(row, result)| result[quantity] = bundle.total(row, len));
    });
}

/// The sums of a few rows, with their lanes folded once.
///
/// Summing is vectorized across a row's lanes, and the rest of the folding across rows, if each has a loop of its own.
pub(super) struct Bundle<const ROWS: usize> {
    pivots: [f32; ROWS],
    sums: [[f64; LANES / 2]; ROWS],
    squares: [[f64; LANES / 2]; ROWS],
}

impl<const ROWS: usize> Bundle<ROWS> {
    pub const EMPTY: Self =
        Self { pivots: [0.0; ROWS], sums: [[0.0; LANES / 2]; ROWS], squares: [[0.0; LANES / 2]; ROWS] };

    /// Sums the first rows of `values`, and counts them.
    #[inline(always)]
    pub fn sum<T: Total, const CENTERED: bool>(&mut self, mut values: &[f32], len: usize) -> usize {
        for row in 0..ROWS {
            let Some(rest) = values.get(len..) else { return row };
            let [sums, squares] = lanes_of_row::<T, CENTERED>(values, len);
            let halved = |lanes: [f64; LANES]| std::array::from_fn(|lane| lanes[lane] + lanes[lane + LANES / 2]);
            (self.pivots[row], self.sums[row], self.squares[row]) =
                (pivot(CENTERED, values), halved(sums), halved(squares));
            values = rest;
        }
        ROWS
    }

    #[inline(always)]
    pub fn total<T: Total>(&self, row: usize, len: usize) -> T {
        let folded = |[a, b, c, d]: [f64; LANES / 2]| (a + c) + (b + d);
        T::from_sums(len, self.pivots[row].into(), folded(self.sums[row]), folded(self.squares[row]))
    }
}

/// The lanes of the first of `rows`.
#[inline(always)]
fn lanes_of_row<T: Total, const CENTERED: bool>(rows: &[f32], len: usize) -> [[f64; LANES]; 2] {
    let (pivot, (whole, rest)) = (pivot(CENTERED, rows), rows[..len].as_chunks::<LANES>());
    let (pivots, mut sums, mut squares) = ([f64::from(pivot); LANES], [0.0; LANES], [0.0; LANES]);
    for values in whole {
        accumulate::<T>(values, &pivots, &mut sums, &mut squares);
    }
    if !rest.is_empty() {
        accumulate::<T>(&padded(&rows[len - rest.len()..], rest.len(), pivot), &pivots, &mut sums, &mut squares);
    }
    [if has_sum::<T>(CENTERED) { sums } else { [0.0; LANES] }, squares]
}

/// The first `len` of `values`, and then `filler`.
#[inline(always)]
fn padded(values: &[f32], len: usize, filler: f32) -> [f32; LANES] {
    const MASKS: [[u32; LANES]; 2] = [[u32::MAX; LANES], [0; LANES]];
    // One load that reaches into the next row, and a mask, cost less than a branch for each lane.
    let mut last;
    let values = match values.first_chunk::<LANES>() {
        Some(values) => values,
        None => {
            last = [0.0; LANES];
            last[..values.len()].copy_from_slice(values);
            &last
        }
    };
    let mask = &MASKS.as_flattened()[LANES - len..][..LANES];
    std::array::from_fn(|lane| f32::from_bits(values[lane].to_bits() & mask[lane] | filler.to_bits() & !mask[lane]))
}

#[inline(always)]
fn pivot(centered: bool, piece: &[f32]) -> f32 {
    if centered { piece[0] } else { 0.0 }
}

#[inline(always)]
fn has_sum<T: Total>(centered: bool) -> bool {
    centered || !T::HAS_SQUARES
}

/// Sets that alternate in memory, as in NHWC: each has `width` adjacent columns of a matrix.
struct Columns<'a, S, const N: usize> {
    source: &'a S,
    /// The reduced axes before this one run down the matrix, and those after it across.
    last_kept: usize,
    width: usize,
}

impl<S: Source<N>, const N: usize> Reduction for Columns<'_, S, N> {
    type Result = [S::Total; N];
    const BLANK: Self::Result = [S::Total::ZERO; N];

    fn neighbours(&self) -> usize {
        STRIP / self.width
    }

    fn of_pieces(&self, pieces: &Region, results: &mut [Self::Result]) {
        let mut lanes = std::array::from_fn(|_| Lanes::default());
        let runs_across = |range: &Range| !range.reduced || range.axis > self.last_kept;
        let pieces = pieces.ordered_by(runs_across);
        self.source.with_scratch(|scratch| {
            pieces.for_each_batch(self.neighbours(), results, |strip, results| {
                self.sum(strip, scratch, &mut lanes);
                for (quantity, lanes) in lanes.iter_mut().enumerate().filter(|(_, lanes)| !lanes.pivots.is_empty()) {
                    let totals = self.totals(lanes, strip.size(Along::Reduced));
                    results.iter_mut().zip(totals).for_each(|(result, total)| result[quantity] = total);
                }
            })
        });
    }

    fn merge(first: Self::Result, second: Self::Result) -> Self::Result {
        merge_each(first, second)
    }
}

impl<S: Source<N>, const N: usize> Columns<'_, S, N> {
    fn sum(&self, strip: &Region, scratch: &mut Scratch, lanes: &mut [Lanes; N]) {
        let (columns, mut first_tile) = (strip.sets() * self.width, true);
        strip.for_each_part(Along::All, TILE, &mut |tile| {
            for (quantity, values) in wanted(self.source.read(scratch, tile)) {
                let lanes = &mut lanes[quantity];
                if first_tile {
                    let pivot = |set| f64::from(pivot(self.source.is_centered(), set));
                    let sets = values[..columns].chunks_exact(self.width);
                    lanes.restart(sets.flat_map(|set| std::iter::repeat_n(pivot(set), self.width)));
                }
                vectorized!(lanes.absorb::<S::Total>(values));
            }
            first_tile = false;
        });
    }

    /// The total of each set of a strip, which has `count` elements of each.
    fn totals(&self, lanes: &mut Lanes, count: usize) -> impl Iterator<Item = S::Total> {
        let (pivots, [sums, squares]) = (&lanes.pivots, [&mut lanes.sums, &mut lanes.squares].map(|lanes| fold(lanes)));
        (0..sums.len()).step_by(self.width).map(move |first| {
            let total = |columns: &[f64]| columns[first..][..self.width].iter().sum();
            let sum = if has_sum::<S::Total>(self.source.is_centered()) { total(sums) } else { 0.0 };
            S::Total::from_sums(count, pivots[first], sum, total(squares))
        })
    }
}

/// [`LANES`] rows of sums, which a strip's rows are dealt out to in turn.
#[derive(Default)]
struct Lanes {
    pivots: Vec<f64>,
    sums: Vec<f64>,
    squares: Vec<f64>,
    next: usize,
}

impl Lanes {
    fn restart(&mut self, pivots: impl Iterator<Item = f64>) {
        self.pivots.clear();
        self.pivots.extend(pivots);
        let columns = self.pivots.len();
        (1..LANES).for_each(|_| self.pivots.extend_from_within(..columns));
        for sums in [&mut self.sums, &mut self.squares] {
            sums.clear();
            sums.resize(columns * LANES, 0.0);
        }
        self.next = 0;
    }

    #[inline(always)]
    fn absorb<T: Total>(&mut self, mut values: &[f32]) {
        while !values.is_empty() {
            let (at, len) = (self.next, values.len().min(self.pivots.len() - self.next));
            accumulate::<T>(values, &self.pivots[at..], &mut self.sums[at..], &mut self.squares[at..]);
            values = &values[len..];
            self.next = if at + len == self.pivots.len() { 0 } else { at + len };
        }
    }
}

/// Adds one value to each lane, as far as both go.
#[inline(always)]
fn accumulate<T: Total>(values: &[f32], pivots: &[f64], sums: &mut [f64], squares: &mut [f64]) {
    for (((&value, pivot), sum), squares) in values.iter().zip(pivots).zip(sums).zip(squares) {
        let deviation = f64::from(value) - pivot;
        *sum += deviation;
        if T::HAS_SQUARES {
            *squares += deviation * deviation;
        }
    }
}

/// Adds [`LANES`] rows up in pairs, and returns the one that is left.
#[inline(always)]
fn fold(mut rows: &mut [f64]) -> &[f64] {
    for _ in 0..LANES.ilog2() {
        let (front, back) = rows.split_at_mut(rows.len() / 2);
        front.iter_mut().zip(back).for_each(|(front, back)| *front += *back);
        rows = front;
    }
    rows
}
