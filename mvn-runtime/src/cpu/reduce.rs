//! Reduces each set of a region, along a tree that depends on the set's shape alone.

use super::program::Values;
use super::region::{Along, Region, TILE};
use super::threads::{self, SHARES_PER_THREAD};

/// Something that is found for pieces of sets, and merged.
pub(super) trait Reduction: Sync {
    type Result: Copy + Send;

    /// What stands in for a result until it is found.
    const BLANK: Self::Result;

    /// The most elements that a piece has of one set, unless it is one run of a rotation.
    fn piece(&self) -> usize {
        TILE
    }

    /// The sets that are best left together, since they share cache lines.
    fn neighbours(&self) -> usize {
        1
    }

    /// A result for each set of a region that has one piece of each.
    fn of_pieces(&self, pieces: &Region, results: &mut [Self::Result]);

    fn merge(first: Self::Result, second: Self::Result) -> Self::Result;
}

/// A result for each set of `region`. Threads take branches of the same tree, so their number changes no bit.
pub(super) fn reduce<R: Reduction>(reduction: &R, region: &Region, threads: usize) -> Vec<R::Result> {
    let threads = region.threads_that_pay(threads);
    if threads == 1 {
        return merged(reduction, region, &mut |branch| {
            branch.halves(Along::Reduced, reduction.piece()).is_none().then(|| {
                let mut results = vec![R::BLANK; branch.sets()];
                reduction.of_pieces(branch, &mut results);
                results
            })
        });
    }
    let shares = region.shares(threads * SHARES_PER_THREAD, |branch| branches(reduction, branch));
    let mut shares: Vec<_> = shares.into_iter().map(|share| (share, Vec::new())).collect();
    threads::share(threads, shares.iter_mut(), |(share, results)| *results = reduce(reduction, share, 1));
    let mut shares = shares.into_iter().peekable();
    merged(reduction, region, &mut |branch| {
        shares.next_if(|(share, _)| share.size(Along::All) == branch.size(Along::All)).map(|(_, results)| results)
    })
}

fn branches(reduction: &impl Reduction, region: &Region) -> Option<[Region; 2]> {
    region.halves(Along::Reduced, reduction.piece()).or_else(|| region.halves(Along::Kept, reduction.neighbours()))
}

/// Goes down the tree, from left to right, as far as the branches whose results are `found`.
fn merged<R: Reduction>(
    reduction: &R,
    region: &Region,
    found: &mut impl FnMut(&Region) -> Option<Vec<R::Result>>,
) -> Vec<R::Result> {
    if let Some(results) = found(region) {
        return results;
    }
    let [first, second] = &branches(reduction, region).expect("the results of a leaf are found");
    let (mut results, others) = (merged(reduction, first, found), merged(reduction, second, found));
    if results.len() < region.sets() {
        results.extend(others);
    } else {
        results.iter_mut().zip(others).for_each(|(result, other)| *result = R::merge(*result, other));
    }
    results
}

/// Gives `visit` a root's position, its values in a few pieces one after the other, and the results of those pieces.
pub(super) fn for_each_few_rows<T>(
    values: Values,
    pieces: &Region,
    results: &mut [T],
    mut visit: impl FnMut(usize, &[f32], &mut [T]),
) {
    if !pieces.ranges().is_sorted_by_key(|range| range.reduced) {
        return for_each_few_rows(values, &pieces.ordered_by(|range| range.reduced), results, visit);
    }
    let len = pieces.size(Along::Reduced);
    values.program.with_scratch(|scratch| {
        pieces.for_each_batch((TILE / len).max(1), |tile, first| {
            values.visit(scratch, tile, len, &mut |root, numbers, rows| {
                visit(root, rows, &mut results[first..][numbers.start / len..numbers.end / len]);
            });
        });
    });
}
