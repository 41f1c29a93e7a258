//! The widest vectors that each family can lay over a problem's tensors.

use super::Request;
use crate::geometry::{is_contiguous, volume};
use crate::graph::Usage;
use crate::schedule::{Access, Interleave, gcd};
use crate::{Extent, Operand, Path, Schedule, Tiling};

/// The fewest full vectors in a set that is worth peeling, and the most in one that is worth staging.
const LEAST_PEELED: u64 = 12;
const MOST_STAGED: u64 = 48;

/// The most full vectors in a set that is measured by shifted ones. In a cluster they are no quicker than single elements.
const MOST_SHIFTED: u64 = 2048;

/// The most elements in a pixel that several were folded into.
const MOST_FOLDED: u64 = 1024;

impl Request<'_> {
    /// The width of a row's vectors, and their path.
    pub(super) fn along_rows(self, may_peel: bool) -> (u64, Path) {
        let (spec, reduced, widest) = (self.spec(), &self.task.problem.geometry.reduced, self.widest());
        // A vector has whole runs of a rotation, or lies in one half of a run.
        let distances = spec.graph.distances();
        let suits = |width: u64| distances.iter().all(|&it| it.is_multiple_of(width) || width.is_multiple_of(2 * it));
        let mut whole_vectors = self.widths().filter(|&width| self.len.divides(width, volume(reduced)) && suits(width));
        let is_long = self.set_len().with_product(self.len.max) >= LEAST_PEELED * widest;
        if spec.batch_invariant || self.follows_last_axis() {
            // Strides and addresses must have no say here. Peeling would move blocks and runs off their places.
            let width = whole_vectors.next().unwrap_or(1);
            let peels = 2 * width < widest && may_peel && is_long && self.can_measure_shifted();
            return if peels { (widest, Path::Peeled) } else { (width, Path::Direct) };
        }
        let trial = |width| self.trial_row((width, Path::Direct));
        let contiguous = |tensor| is_contiguous(reduced, tensor);
        let off_grid = |&(tensor, access): &(Operand, Access)| access == Access::Gather && contiguous(tensor);
        let is_on_grid = self.len.divides(widest, volume(reduced))
            && !self.task.whole_kernel(trial(widest)).accesses.iter().any(off_grid);
        if !is_on_grid && may_peel && is_long && contiguous(spec.lead()) && contiguous(spec.anchor()) {
            return (widest, Path::Peeled);
        }
        (whole_vectors.find(|&width| self.streams_by_vector(trial(width))).unwrap_or(1), Path::Direct)
    }

    /// Whether batch-invariant sets can be [peeled](crate::Variant::measures_shifted). A set must then have one block,
    /// since nothing orders the reads of a cluster's blocks before each other's writes.
    fn can_measure_shifted(self) -> bool {
        let fits_a_block = self.set_len().constant().is_some_and(|len| len <= MOST_SHIFTED * self.widest());
        fits_a_block && self.task.problem.has_rows && !self.follows_last_axis()
    }

    /// The width of a staged set's vectors, if it is so short, and of such a length, that a team's own accesses would
    /// be scattered or narrow.
    pub(super) fn through_window(self) -> Option<u64> {
        let (len, widest) = (self.set_len().constant()?, self.widest());
        let most = if len.is_multiple_of(widest) { LEAST_PEELED - 1 } else { MOST_STAGED };
        let is_awkward = len <= most * widest && !len.is_power_of_two();
        let is_possible = self.aligned && !self.spec().is_backward() && !self.spec().batch_invariant;
        (is_awkward && is_possible && !self.follows_last_axis()).then(|| gcd(len, widest))
    }

    /// The width of vectors across the `sets`, and the pixels to fold so that they fill whole vectors.
    pub(super) fn across(self, sets: Interleave) -> (u64, u64) {
        self.folding(sets, MOST_FOLDED)
    }

    /// The widest vectors, and narrower ones if the widest need a fold. That gives a thread many sets, whose sums leave
    /// the backward step short of registers.
    pub(super) fn ways_across(self, sets: Interleave) -> Vec<(u64, u64)> {
        let widest @ (_, fold) = self.across(sets);
        let may_unfold = self.spec().is_backward() && !self.spec().batch_invariant;
        let unfolded = (fold > 1 && may_unfold).then(|| self.folding(sets, 0));
        [widest].into_iter().chain(unfolded).collect()
    }

    /// With no more than the `most` elements in a folded pixel.
    fn folding(self, sets: Interleave, most: u64) -> (u64, u64) {
        let (spec, channels, len) = (self.spec(), sets.channels(), self.len);
        let foldable = |fold| {
            matches!(sets.pixels, [only] if only.strides[spec.lead()] == channels && len.divides(fold, only.size))
                && channels.constant().is_some_and(|channels| channels * fold <= most)
        };
        let fitted = |width| {
            let fold = if len.divides(width, channels) { 1 } else { width / gcd(width, channels.factor) };
            let trial = self.schedule(Tiling::Interleaved { columns: 1, rows: 1, fold: fold as u32 }, width, 1);
            let are_whole = len.divides(width, channels.times(Extent::fixed(fold))) && (fold == 1 || foldable(fold));
            // Batch-invariant calls take the same shape at any alignment.
            (are_whole && (spec.batch_invariant || self.streams_by_vector(trial))).then_some((width, fold))
        };
        self.widths().find_map(fitted).unwrap_or((1, 1))
    }

    /// Whether the lead input, the anchor and the guide go by whole vectors, or through shared memory.
    pub(super) fn streams_by_vector(self, schedule: Schedule) -> bool {
        let (spec, guide) = (self.spec(), self.task.problem.geometry.guide);
        let is_quick = |&(tensor, access): &(Operand, Access)| {
            let is_lead = tensor == spec.lead() && spec.tensor(tensor).usage == Usage::Stream;
            let matters = is_lead || tensor == spec.anchor() || Some(tensor) == guide;
            matches!(access, Access::Vector | Access::Transposed(_)) || !matters
        };
        self.task.whole_kernel(schedule).accesses.iter().all(is_quick)
    }

    /// Whether rows with these `vectors` [shift much](crate::plan::footprint::Footprint::shifts_much).
    /// That depends on strides, which may have no say in the order of batch-invariant sets.
    pub(super) fn shifts_much(self, vectors: (u64, Path)) -> bool {
        let trial = self.trial_row(vectors);
        trial.is_peeled() && !self.spec().batch_invariant && self.task.whole_kernel(trial).shifts_much()
    }

    /// The least block of rows, which shows how vectors of this `width` and `path` would reach each tensor.
    pub(super) fn trial_row(self, (width, path): (u64, Path)) -> Schedule {
        self.schedule(Tiling::Rows { team: 1, teams: 1, path }, width, 1)
    }

    /// Those to try, widest first.
    pub(super) fn widths(self) -> impl Iterator<Item = u64> {
        (1..=self.widest().ilog2()).rev().map(|power| 1 << power)
    }
}
