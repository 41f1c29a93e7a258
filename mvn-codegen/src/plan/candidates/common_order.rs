//! Schedules for batch-invariant sets that may alternate in memory.
//!
//! With 80 channels the sets of `[batch, frames, channels]` alternate, and with one they are rows, yet a set's bits may
//! not depend on how many others there are. So both families add these sets up in one order: a few threads lie along a
//! set, each takes single elements of it, and their sums meet as in a warp's butterfly. The order follows from the
//! set's length alone, and not from the width of the vectors or from what else a block takes.

use super::Request;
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

/// With this much shared memory in each block, three share a multiprocessor and hide each other's reductions.
const SHARED_BYTES: u64 = 72 << 10;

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
    pub(in crate::plan) fn in_common_order(self) -> Option<Schedule> {
        let order = self.order()?;
        let sets = self.task.interleave().filter(|sets| sets.group_len() == 1);
        let strip = |sets| self.widths().chain([1]).find_map(|width| self.strip_in(order, sets, width));
        sets.and_then(strip).or_else(|| self.rows_in(order))
    }

    fn order(self) -> Option<Order> {
        let problem = &self.task.problem;
        let is_wanted = problem.spec.batch_invariant && problem.keeps_last_axis && problem.block.is_none();
        let longest = LONGEST_PIECE * self.task.gpu.max_cluster();
        let len = self.set_len().constant().filter(|&len| is_wanted && self.measures() && len <= longest)?;
        let most = if problem.spec.is_backward() { 4 } else { 8 };
        let depth = len.div_ceil(most).next_power_of_two().clamp(LEAST_DEPTH, WARP.into());
        let vectors = len.div_ceil(depth).min(most);
        let chunks = len.div_ceil(depth * vectors);
        let trips = chunks.div_ceil(chunks.div_ceil(TRIPS).min(self.task.gpu.max_cluster()));
        Some(Order { depth, vectors, trips, cluster: chunks.div_ceil(trips) })
    }

    /// `None` if such vectors do not suit the tensors, or take too many registers.
    fn strip_in(self, order: Order, sets: Interleave, width: u64) -> Option<Schedule> {
        let all = sets.channels().with_product(self.len.max).div_ceil(width);
        let (columns, rows) = (all.min(STRIP_THREADS / order.depth) as u32, order.depth as u32);
        let block = self.block_in(order, Tiling::Interleaved { columns, rows, fold: 1 }, width);
        let suits = width == 1 || (self.len.divides(width, sets.channels()) && self.streams_by_vector(block));
        self.within_registers(block).filter(|_| suits)
    }

    fn rows_in(self, order: Order) -> Option<Schedule> {
        let (team, teams) = (order.depth as u32, (ROW_THREADS / order.depth) as u32);
        let block = self.block_in(order, Tiling::Rows { team, teams, path: Path::Direct }, 1);
        self.within_registers(block).or_else(|| self.with_every_register(block))
    }

    fn block_in(self, order: Order, tiling: Tiling, width: u64) -> Schedule {
        let (block, overlaps) = (self.schedule(tiling, width, order.vectors), self.task.gpu.sm >= 90);
        // Left alone, ptxas may spill a thread's sums for its many sets.
        let hints = Hints { resident_blocks: 1, prefetch: overlaps, ..block.hints };
        let schedule = Schedule { sharing: Sharing::among(order.cluster as u32), hints, ..block };
        self.stashing(schedule, order.trips, SHARED_BYTES)
    }
}
