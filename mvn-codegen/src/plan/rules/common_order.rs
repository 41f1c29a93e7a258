//! Schedules for batch-invariant sets that may alternate in memory.
//!
//! With 80 channels the sets of `[batch, frames, channels]` alternate, and with one they are rows, yet a set's bits may
//! not depend on how many others there are. So both families add these sets up in one order: a few threads lie along a
//! set, each takes single elements of it, and their sums meet as in a warp's butterfly. The order follows from the
//! set's length alone, and not from the width of the vectors or from what else a block takes.

use super::interleaved::Strips;
use super::{Request, SMALL_SHARE_BYTES};
use crate::ptx::WARP;
use crate::schedule::Interleave;
use crate::{Hints, Path, Schedule, Sharing, Tiling};

/// The most of a set that one block takes. A set that is too long for a cluster is better split.
const LONGEST_PIECE: u64 = 4096;

/// The trips that a block takes before a set is shared with another.
const TRIPS: u64 = 3;

/// An interleaved block needs a thread for each of its sets, of which a vector has up to this many.
const LEAST_DEPTH: u64 = 8;

const ROW_THREADS: u64 = 128;
const STRIP_THREADS: u64 = 256;

/// A bound on the shared memory in which the blocks of a cluster of rows meet, for each reduction.
const ROW_SCRATCH_BYTES: u64 = 2 << 10;

/// All that decides the order of a sum.
#[derive(Clone, Copy)]
struct Order {
    /// The threads along a set.
    depth: u64,
    vectors: u64,
    trips: u64,
    cluster: u64,
}

impl Request<'_> {
    /// `None` if the problem has no need of that order, or its sets are too long for it.
    pub(super) fn in_common_order(self) -> Option<Schedule> {
        let order = self.order()?;
        let sets = Interleave::of(&self.problem.geometry, self.lead()).filter(|sets| sets.group_len() == 1);
        let strip = |sets| self.widths().chain([1]).find_map(|width| self.strip_in(order, sets, width));
        Some(sets.and_then(strip).unwrap_or_else(|| self.rows_in(order)))
    }

    fn order(self) -> Option<Order> {
        let problem = self.problem;
        let is_wanted = problem.spec.batch_invariant && problem.keeps_last_axis && problem.block.is_none();
        let longest = LONGEST_PIECE * self.gpu.max_cluster();
        let len = self.set_len().constant().filter(|&len| is_wanted && self.measures() && len <= longest)?;
        let most = if problem.spec.is_backward() { 4 } else { 8 };
        let depth = len.div_ceil(most).next_power_of_two().clamp(LEAST_DEPTH, WARP.into());
        let vectors = len.div_ceil(depth).min(most);
        let chunks = len.div_ceil(depth * vectors);
        let trips = chunks.div_ceil(chunks.div_ceil(TRIPS).min(self.gpu.max_cluster()));
        Some(Order { depth, vectors, trips, cluster: chunks.div_ceil(trips) })
    }

    /// `None` if such vectors do not suit the tensors, or take too many registers.
    fn strip_in(self, order: Order, sets: Interleave, width: u64) -> Option<Schedule> {
        let strips = Strips::with(self, sets, width, 1);
        let columns = strips.all.min(STRIP_THREADS / order.depth);
        let tiling = Tiling::Interleaved { columns: columns as u32, rows: order.depth as u32, fold: 1 };
        let block = self.block_in(order, tiling, width);
        let suits = width == 1 || (self.len.divides(width, sets.channels()) && self.streams_by_vector(block));
        let scratch = strips.scratch_of(block, columns);
        let fits = suits && scratch <= self.gpu.shared_bytes.into() && self.lack_of_registers(block) == 0.0;
        self.within_registers(self.looping_in(order, block, scratch)).filter(|_| fits)
    }

    fn rows_in(self, order: Order) -> Schedule {
        let (team, teams) = (order.depth as u32, (ROW_THREADS / order.depth) as u32);
        let block = self.block_in(order, Tiling::Rows { team, teams, path: Path::Direct }, 1);
        let schedule = self.looping_in(order, block, ROW_SCRATCH_BYTES * self.reductions());
        self.within_registers(schedule).unwrap_or_else(|| self.with_every_register(schedule))
    }

    fn block_in(self, order: Order, tiling: Tiling, width: u64) -> Schedule {
        let block = self.schedule(tiling, width, order.vectors);
        // Left alone, ptxas may spill a thread's sums for its many sets.
        let hints = Hints { resident_blocks: 1, ..block.hints };
        self.overlapped(Schedule { sharing: Sharing::among(order.cluster as u32), hints, ..block })
    }

    fn looping_in(self, order: Order, block: Schedule, scratch: u64) -> Schedule {
        let revisits = self.problem.spec.has_last_pass() || self.problem.spec.phases.depth() > 1;
        self.stashing(block, if revisits { order.trips } else { 1 }, SMALL_SHARE_BYTES, scratch)
    }
}
