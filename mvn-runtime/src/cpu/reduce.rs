//! Reduces each set of a region in parallel, along a tree that depends on the set's shape alone.

use super::region::{Along, Region, TILE};

/// Something that is found for pieces of sets, and merged.
pub(super) trait Reduction: Sync {
    type Result: Copy + Send;

    /// What stands in for a result until it is found.
    const BLANK: Self::Result;

    /// The sets that are best left together, since they share cache lines.
    fn neighbours(&self) -> usize {
        1
    }

    /// A result for each set of a region that has at most [`TILE`] elements of each, or one run of a rotation.
    fn of_pieces(&self, pieces: &Region, results: &mut [Self::Result]);

    fn merge(first: Self::Result, second: Self::Result) -> Self::Result;
}

/// A result for each set of `region`.
pub(super) fn reduce<R: Reduction>(reduction: &R, region: &Region) -> Vec<R::Result> {
    let mut results = vec![R::BLANK; region.sets()];
    reduce_into(reduction, region, &mut results);
    results
}

fn reduce_into<R: Reduction>(reduction: &R, region: &Region, results: &mut [R::Result]) {
    let shared = region.is_worth_sharing();
    if let Some([first, second]) = region.halves(Along::Reduced, TILE) {
        let (mut first, second) = (|| reduce_into(reduction, &first, results), || reduce(reduction, &second));
        let ((), others) = if shared { rayon::join(first, second) } else { (first(), second()) };
        results.iter_mut().zip(others).for_each(|(result, other)| *result = R::merge(*result, other));
    } else if shared && let Some([first, second]) = region.halves(Along::Kept, reduction.neighbours()) {
        let (front, back) = results.split_at_mut(first.sets());
        rayon::join(|| reduce_into(reduction, &first, front), || reduce_into(reduction, &second, back));
    } else {
        reduction.of_pieces(region, results);
    }
}

/// Gives `visit` tiles in which one piece follows the other, each with its share of `results`.
pub(super) fn for_each_tile_of_rows<T>(pieces: &Region, results: &mut [T], visit: impl FnMut(&Region, &mut [T])) {
    let limit = (TILE / pieces.size(Along::Reduced)).max(1);
    if pieces.ranges().is_sorted_by_key(|range| range.reduced) {
        return pieces.for_each_batch(limit, results, visit);
    }
    pieces.ordered_by(|range| range.reduced).for_each_batch(limit, results, visit);
}
