//! The promised bound on the workspace: a part of x, and some bytes that any call may have.

use crate::geometry::volume;
use crate::problem::Columns;
use crate::schedule::PARTIAL_BYTES;
use crate::{Extent, Gpu, Problem, Sizes};

/// Partials may be this part of x, and so may subtotals.
const PARTS_OF_X: u64 = 100;

/// The partials that any call may have, with room to align them.
pub(super) const FREE_PARTIAL_BYTES: u64 = 990_000;

/// The subtotals that any call may have for each multiprocessor.
const FREE_SUBTOTAL_BYTES: u64 = 64 << 10;

/// Subtotals stop growing with x at this size.
const MOST_SUBTOTAL_BYTES: u64 = 16 << 20;

/// What the subtotals of a problem's calls may take.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Budget {
    free_bytes: u64,
    /// For a count of 1.
    x_bytes: Extent,
    gradients: Vec<Columns>,
}

/// The subtotals that any call may have.
pub(super) fn free_subtotal_bytes(gpu: &Gpu) -> u64 {
    u64::from(gpu.multiprocessors) * FREE_SUBTOTAL_BYTES
}

impl Budget {
    pub fn of(problem: &Problem, gpu: &Gpu) -> Self {
        Self {
            free_bytes: free_subtotal_bytes(gpu),
            x_bytes: volume(&problem.geometry.kept).times(problem.set_bytes()),
            gradients: problem.spec.summed().map(|output| problem.geometry.columns(output)).collect(),
        }
    }

    /// With each of its sizes replaced.
    pub fn map(&self, size: impl Fn(Extent) -> Extent) -> Self {
        let gradients = self.gradients.iter().map(|columns| columns.map(&size)).collect();
        Self { x_bytes: size(self.x_bytes), gradients, ..*self }
    }

    /// It never falls as the count grows.
    #[inline]
    pub fn bytes(&self, sizes: Sizes) -> u64 {
        let of_x = self.part_of_x(sizes).min(MOST_SUBTOTAL_BYTES.saturating_sub(self.free_bytes));
        self.least_bytes(sizes).saturating_add(of_x)
    }

    /// The same for the partials.
    pub fn partial_bytes(&self, sizes: Sizes) -> u64 {
        FREE_PARTIAL_BYTES + self.part_of_x(sizes)
    }

    #[inline]
    fn part_of_x(&self, sizes: Sizes) -> u64 {
        self.x_bytes.at(sizes.len).saturating_mul(sizes.count) / PARTS_OF_X
    }

    /// Without the part of x: the free bytes, and twice the gradients as f32.
    #[inline]
    pub fn least_bytes(&self, sizes: Sizes) -> u64 {
        let twice = |columns: &Columns| columns.at(sizes).saturating_mul(2 * 4);
        self.gradients.iter().map(twice).fold(self.free_bytes, u64::saturating_add)
    }
}

impl Problem {
    /// The partials that one piece of a set leaves.
    pub(super) fn piece_bytes(&self) -> u64 {
        self.spec.phases.reductions.len().max(1) as u64 * PARTIAL_BYTES
    }

    /// The least of a set that a piece has.
    pub(super) fn least_piece_bytes(&self) -> u64 {
        PARTS_OF_X * self.piece_bytes()
    }
}
