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

/// What L2 keeps together.
pub(crate) const LINE_BYTES: u64 = 128;

/// A grid's limits along x and y.
pub(crate) const MAX_BLOCKS: u64 = i32::MAX as u64;
pub(crate) const MAX_PIECES: u64 = 65535;

/// The waves of a cooperative launch take turns at this many places for their partials.
pub(crate) const PLACES_FOR_WAVES: u64 = 2;

/// The most teams along a dimension that is taken in turns.
pub(crate) const MAX_SEATS: u64 = 1 << 24;

/// How a block's threads lie over memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Tiling {
    /// Vectors run along a set.
    Rows {
        /// Threads that share a set: a power of two up to a warp, or whole warps.
        team: u32,
        /// Sets in a block.
        teams: u32,
        /// How the sets travel.
        path: Path,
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

/// How a row's elements travel between memory and the threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Path {
    /// As vectors that start where the set does.
    Direct,
    /// The ends go by single elements, so that the vectors between can be aligned.
    Peeled,
    /// A block's sets pass through shared memory together, so that short odd ones travel as aligned vectors. A team is
    /// then a warp at most.
    Staged,
}

/// Which blocks share a set, and where their sums meet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Sharing {
    /// One block has the whole set.
    Alone,
    /// In the shared memory of a cluster of this many blocks, which are 2 or more.
    Cluster(u32),
    /// The same, but each launch chooses the cluster: one that keeps a set on chip.
    Elastic {
        /// The largest cluster.
        most: u32,
        /// What the whole launch aims for.
        blocks: u32,
    },
    /// In the workspace, within one launch. The grid takes as many sets at a time as it can keep on chip.
    Cooperative {
        /// The most that the launch has. They are all resident at once.
        blocks: u32,
    },
    /// In the workspace, between one launch and the next.
    Split {
        /// What each launch that reduces aims for.
        measure_blocks: u32,
        /// What the launch that writes aims for.
        apply_blocks: u32,
    },
}

impl Sharing {
    /// A cluster of this many blocks, which may be 1.
    pub fn among(blocks: u32) -> Self {
        if blocks > 1 { Self::Cluster(blocks) } else { Self::Alone }
    }
}

/// The values of an open `len` that a kernel takes. Where a set has further symbols, `max` bounds their product too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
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
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Hints {
    /// Reads what the last pass needs for the last chunk before the reduction, which trades registers for latency.
    pub early_inputs: bool,
    /// Lets the next launch start while this one runs.
    pub early_trigger: bool,
    /// Asks L2 for the block's first chunk while the launch before may still be running.
    pub prefetch: bool,
    /// Asks L2 for the units of the block that is this many blocks further on, so that it does not wait for memory.
    /// It is divided by the symbols of a unit's size.
    pub blocks_ahead: u32,
    /// Asks L2 for the block's own chunks this many trips ahead, and for the first of its next wave.
    pub trips_ahead: u32,
    /// The blocks that ptxas leaves registers for on a multiprocessor. With 0 it chooses, and may spill to fit more.
    pub resident_blocks: u32,
}

/// All that is folded into a kernel besides the operation and the geometry.
///
/// A block holds one *chunk* in registers: `vectors` vectors in each thread. Chunks are dealt in turn to the blocks
/// that share a set, and a block with several takes them in *trips*.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Schedule {
    /// How threads lie over memory.
    pub tiling: Tiling,
    /// Elements in a vector.
    pub width: u32,
    /// Vectors that a thread holds at once.
    pub vectors: u32,
    /// See [`Sharing`].
    pub sharing: Sharing,
    /// Whether a thread adds its sums for the summed outputs to its subtotals after each *lap* of turns and trips, and not
    /// only at the end. That keeps any number of terms accurate. A pass that only sums them always does.
    pub laps: bool,
    /// Trips whose chunks wait in shared memory for the later passes. The last trip's stays in registers.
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
            Tiling::Rows { team, path: Path::Direct, .. } => {
                u64::from(self.vectors).is_multiple_of(graph.bundle(width))
                    && graph.lanes_in_block(width) <= team.into()
            }
            _ => false,
        }
    }

    /// The most blocks in a cluster; 1 if there is none.
    pub fn cluster(&self) -> u32 {
        match self.sharing {
            Sharing::Cluster(most) | Sharing::Elastic { most, .. } => most,
            _ => 1,
        }
    }

    /// Whether its blocks are all resident at once, and wait for each other.
    pub fn is_cooperative(&self) -> bool {
        matches!(self.sharing, Sharing::Cooperative { .. })
    }

    /// Whether its blocks leave their sums in the workspace.
    pub fn meets_in_workspace(&self) -> bool {
        matches!(self.sharing, Sharing::Cooperative { .. } | Sharing::Split { .. })
    }

    pub(crate) fn is_elastic(&self) -> bool {
        matches!(self.sharing, Sharing::Elastic { .. })
    }

    /// Whether its rows are [peeled](Path::Peeled).
    pub fn is_peeled(&self) -> bool {
        matches!(self.tiling, Tiling::Rows { path: Path::Peeled, .. })
    }

    /// Whether its rows are [staged](Path::Staged).
    pub fn is_staged(&self) -> bool {
        matches!(self.tiling, Tiling::Rows { path: Path::Staged, .. })
    }
}

pub(crate) fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}
