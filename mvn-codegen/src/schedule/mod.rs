//! How a kernel does its work, as data. The planner chooses it, and the generator follows it.

mod access;
mod frame;
mod subtotals;
mod variant;

pub(crate) use access::{Access, Transposition};
pub(crate) use frame::{Cut, Frame, Grid, Interleave};
pub(crate) use subtotals::{Subtotals, Turns, most_plain_terms};
pub use variant::{Entry, MAX_PARAMS, Sink, Variant};
pub(crate) use variant::{PARTIAL_BYTES, Slot};

use crate::ptx::WARP;
use crate::{Extent, MAX_SPAN, Spec};

/// The widest access.
pub(crate) const VECTOR_BYTES: u64 = 16;

/// A grid's limits along x and y.
pub(crate) const MAX_BLOCKS: u64 = i32::MAX as u64;
pub(crate) const MAX_PIECES: u64 = 65535;

/// The most teams along a dimension that is taken in turns.
pub(crate) const MAX_SEATS: u64 = 1 << 24;

/// How a block's threads lie over memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Tiling {
    /// Vectors run along a set.
    Rows {
        /// Threads that share a set: a power of two up to a warp, or whole warps.
        team: u32,
        /// Sets in a block.
        teams: u32,
        /// Whether the ends of a set go by single elements, so that the vectors between can be aligned.
        peeled: bool,
    },
    /// Sets alternate in memory, and vectors run across them. A thread keeps its channels from pixel to pixel.
    Interleaved {
        /// Vectors in a block's strip of whole groups.
        columns: u32,
        /// Threads that share a column.
        rows: u32,
        /// Pixels that count as one, so that few channels still fill whole vectors.
        fold: u32,
    },
}

/// The values of an open `len` that a kernel takes. Where a set has further symbols, `max` bounds their product too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct LenRange {
    pub multiple: u64,
    pub min: u64,
    pub max: u64,
}

impl LenRange {
    /// No restriction.
    pub const ALL: Self = Self { multiple: 1, min: 0, max: MAX_SPAN };

    /// Only 0.
    pub(crate) const EMPTY: Self = Self { max: 0, ..Self::ALL };

    /// With a `max` up to this, a kernel may also count on having no more sets. It then divides in 32 bits.
    pub(crate) const NARROW: u64 = 1 << 30;

    #[inline]
    pub(crate) fn contains(self, len: u64) -> bool {
        (self.min..=self.max).contains(&len) && len & (self.multiple - 1) == 0
    }

    /// Whether `extent` is a multiple of `divisor` for every `len` in the range.
    pub(crate) fn divides(self, divisor: u64, extent: Extent) -> bool {
        extent.at(self.multiple).is_multiple_of(divisor)
    }
}

/// Choices that change speed and never a result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Hints {
    /// Reads what the last pass needs for the last chunk before the reduction, which trades registers for latency.
    pub early_inputs: bool,
    /// Lets the next launch start while this one runs.
    pub early_trigger: bool,
    /// Asks L2 for the block's first chunk while the launch before may still be running.
    pub prefetch: bool,
    /// Asks L2 for the units that lie this many times a block's further on, so that their blocks do not wait for memory.
    /// It is divided by the symbols of a unit's size.
    pub blocks_ahead: u32,
    /// Asks L2 for the block's own chunks this many steps ahead.
    pub steps_ahead: u32,
    /// The blocks that ptxas leaves registers for on a multiprocessor. With 0 it chooses, and may spill to fit more.
    pub resident_blocks: u32,
}

/// All that is folded into a kernel besides the operation and the geometry.
///
/// A block holds one *chunk* in registers: `vectors` vectors in each thread. Chunks are dealt in turn to the blocks
/// that share a set, and a block with several takes them in *steps*.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Schedule {
    /// How threads lie over memory.
    pub tiling: Tiling,
    /// Elements in a vector.
    pub width: u32,
    /// Vectors that a thread holds at once.
    pub vectors: u32,
    /// Blocks that share a set within one launch.
    pub cluster: u32,
    /// Set if that is only the most. A launch then chooses a cluster of 2 or more: one that keeps a set on chip, and
    /// that brings the launch to about this number of blocks.
    pub elastic: Option<u32>,
    /// Whether blocks share a set through a barrier of the whole grid, all of which is then resident at once.
    pub cooperative: bool,
    /// Whether a block's sets pass through shared memory, so that short odd ones travel as aligned vectors.
    pub staged: bool,
    /// Whether a thread adds its sums for the summed outputs to its subtotals after each *lap* of turns and steps, and not
    /// only at the end. That keeps any number of terms accurate. A pass that only sums them always does.
    pub laps: bool,
    /// Steps whose chunks wait in shared memory for the second pass. The last step's stays in registers.
    pub stash: u32,
    /// Whether tensors start on 16-byte boundaries.
    pub aligned: bool,
    /// The values that an open `len` may have.
    pub len: LenRange,
    /// See [`Hints`].
    pub hints: Hints,
}

impl Schedule {
    /// Threads in a block.
    pub fn threads(&self) -> u32 {
        match self.tiling {
            Tiling::Rows { team, teams, .. } => team * teams,
            Tiling::Interleaved { columns, rows, .. } => (columns * rows).next_multiple_of(WARP),
        }
    }

    /// Whether each thread has its elements' rotation partners, and each team whole blocks.
    pub fn holds_blocks_and_runs(&self, spec: &Spec) -> bool {
        let (graph, width) = (&spec.graph, u64::from(self.width));
        match self.tiling {
            _ if graph.period() == 1 => true,
            Tiling::Rows { team, peeled: false, .. } => {
                !self.staged
                    && u64::from(self.vectors).is_multiple_of(graph.bundle(width))
                    && graph.lanes_in_block(width) <= team.into()
            }
            _ => false,
        }
    }

    pub(crate) fn is_peeled(&self) -> bool {
        matches!(self.tiling, Tiling::Rows { peeled: true, .. })
    }
}

pub(crate) fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}
