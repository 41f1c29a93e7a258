//! Sums the values of a pass over each set, whether the sets lie as rows or as columns.

use std::marker::PhantomData;

use super::gathered::Gathered;
use super::lanes::{self, BLOCK, DEPTH, LANES, OfColumns, Terms};
use super::method::Method;
use super::program::Values;
use super::reduce::{Reduction, for_each_few_rows, reduce};
use super::region::{Along, Range, Region, TILE};
use super::scratch::Scratch;
use super::vector::vectorized;

/// The rows that are summed before their lanes are folded.
const BUNDLE: usize = 16;

/// The most adjacent elements that a set has if it is summed as columns.
const WIDEST: usize = 64;

/// The totals of each set, for each of the `N` or fewer roots.
pub(super) fn measure<M: Method, const N: usize>(values: Values, sets: &Region, threads: usize) -> Vec<[M::Total; N]> {
    let ignores_axes = values.sources.task.call.ignores_axes;
    let reduced_axes = sets.ranges().iter().filter(|range| range.reduced);
    if ignores_axes && sets.size(Along::Reduced) > TILE && reduced_axes.count() > 1 {
        return reduce(&Gathered::<M, N> { values, method: PhantomData }, sets, threads);
    }
    let last_kept = sets.ranges().iter().rfind(|range| !range.reduced).map_or(0, |range| range.axis);
    let width = sets.ranges().iter().filter(|range| range.axis > last_kept).map(|range| range.len).product();
    let widest = if ignores_axes { 1 } else { WIDEST };
    let alternate = width <= widest && sets.size(Along::Reduced) >= width * BLOCK;
    let columns = alternate.then_some(Columns { last_kept, width });
    reduce(&Measure::<M, N> { values, columns, method: PhantomData }, sets, threads)
}

struct Measure<'a, M, const N: usize> {
    values: Values<'a>,
    /// `None` for sets that lie in long runs, or are too short for columns.
    columns: Option<Columns>,
    method: PhantomData<fn(M)>,
}

impl<M: Method, const N: usize> Reduction for Measure<'_, M, N> {
    type Result = [M::Total; N];
    const BLANK: Self::Result = [M::BLANK; N];

    fn neighbours(&self) -> usize {
        self.columns.map_or(1, Columns::sets_in_panel)
    }

    fn of_pieces(&self, pieces: &Region, results: &mut [Self::Result]) {
        // Among many short pieces there is always one that is not sound.
        if pieces.size(Along::Reduced) < BLOCK {
            return self.sum::<M::Careful>(pieces, results);
        }
        self.sum::<M>(pieces, results);
        if !results.as_flattened().iter().all(M::is_sound) {
            let mut careful = results.to_vec();
            self.sum::<M::Careful>(pieces, &mut careful);
            // A piece's bits must not depend on its neighbours.
            let pairs = results.as_flattened_mut().iter_mut().zip(careful.as_flattened());
            pairs.filter(|(total, _)| !M::is_sound(total)).for_each(|(total, &careful)| *total = careful);
        }
    }

    fn merge(first: Self::Result, second: Self::Result) -> Self::Result {
        std::array::from_fn(|root| M::merge(first[root], second[root]))
    }
}

impl<Any, const N: usize> Measure<'_, Any, N> {
    fn sum<M: Method>(&self, pieces: &Region, results: &mut [[M::Total; N]]) {
        if let Some(columns) = self.columns {
            return columns.sum::<M, N>(self.values, pieces, results);
        }
        let (len, mut bundle) = (pieces.size(Along::Reduced), Bundle::default());
        for_each_few_rows(self.values, pieces, results, |root, rows, results| {
            vectorized!(for (rows, results) in rows.chunks(len * BUNDLE).zip(results.chunks_mut(BUNDLE)) {
                bundle.sum::<M>(rows, len);
                results.iter_mut().enumerate().for_each(|(row, result)| result[root] = bundle.total::<M>(row, len));
            });
        });
    }
}

/// The sums of a few rows, with their lanes folded once.
///
/// Summing is vectorized across a row's lanes, and the rest of the folding across rows, if each has a loop of its own.
#[derive(Default)]
struct Bundle {
    pivots: [f32; BUNDLE],
    sums: [[f64; LANES / 2]; BUNDLE],
    squares: [[f64; LANES / 2]; BUNDLE],
}

impl Bundle {
    /// Sums the first rows of `values`.
    #[inline(always)]
    fn sum<T: Terms>(&mut self, mut values: &[f32], len: usize) {
        for row in 0..BUNDLE {
            let Some(rest) = values.get(len..) else { return };
            let [sums, squares] = lanes::of_row::<T>(values, len);
            let halved = |lanes: [f64; LANES]| std::array::from_fn(|lane| lanes[lane] + lanes[lane + LANES / 2]);
            (self.pivots[row], self.sums[row], self.squares[row]) = (T::pivot(values), halved(sums), halved(squares));
            values = rest;
        }
    }

    #[inline(always)]
    fn total<M: Method>(&self, row: usize, len: usize) -> M::Total {
        let folded = |[a, b, c, d]: [f64; LANES / 2]| (a + c) + (b + d);
        M::total(len, self.pivots[row], folded(self.sums[row]), folded(self.squares[row]))
    }
}

/// Sets that alternate in memory, as in NHWC: each has `width` adjacent columns of a matrix.
#[derive(Clone, Copy)]
struct Columns {
    /// The reduced axes before this one run down the matrix, and those after it across.
    last_kept: usize,
    width: usize,
}

impl Columns {
    /// The lanes of each column. A set has about as many as a row does, which keeps them in the first cache.
    fn lanes(self) -> usize {
        LANES.div_ceil(self.width.next_power_of_two())
    }

    /// The sets that are summed side by side: as many as a tile has a block of, since memory gives long runs fastest.
    fn sets_in_panel(self) -> usize {
        TILE / (DEPTH * self.lanes() * self.width)
    }

    fn sum<M: Method, const N: usize>(self, values: Values, pieces: &Region, results: &mut [[M::Total; N]]) {
        let runs_across = |range: &Range| !range.reduced || range.axis > self.last_kept;
        let count = pieces.size(Along::Reduced);
        values.program.with_scratch(|scratch| {
            pieces.ordered_by(runs_across).for_each_batch(self.sets_in_panel(), |panel, first| {
                for (root, mut lanes) in self.of_panel::<M, N>(values, scratch, panel).into_iter().flatten().enumerate()
                {
                    let (pivots, sums, squares) = lanes.finish::<M>();
                    for (result, column) in results[first..].iter_mut().zip((0..sums.len()).step_by(self.width)) {
                        let total = |columns: &[f64]| columns[column..][..self.width].iter().sum();
                        result[root] = M::total(count, pivots[column], total(sums), total(squares));
                    }
                }
            })
        });
    }

    fn of_panel<T: Terms, const N: usize>(
        self,
        values: Values,
        scratch: &mut Scratch,
        panel: &Region,
    ) -> [Option<OfColumns>; N] {
        let (columns, mut lanes) = (panel.sets() * self.width, [const { None }; N]);
        let block = DEPTH * self.lanes() * columns;
        panel.for_each_part(Along::All, TILE / block * block, &mut |tile| {
            values.visit(scratch, tile, block, &mut |root, _, rows| {
                let sets = rows[..columns].chunks_exact(self.width);
                let pivots = sets.flat_map(|set| std::iter::repeat_n(T::pivot(set), self.width));
                lanes[root]
                    .get_or_insert_with(|| OfColumns::new(&pivots.collect::<Vec<_>>(), self.lanes()))
                    .absorb::<T>(rows);
            });
        });
        lanes
    }
}
