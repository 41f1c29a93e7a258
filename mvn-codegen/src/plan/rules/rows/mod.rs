//! Schedules for sets that vectors run along.

mod long;
mod short;

use super::{Request, Rung};
use crate::geometry::{is_contiguous, volume};
use crate::graph::Usage;
use crate::ptx::WARP;
use crate::schedule::Access;
use crate::{Extent, Operand, Path, Schedule, Tiling};

const LANES: u64 = WARP as u64;

/// The most vectors that a block holds in registers alone, going forward.
const BLOCK_VECTORS: u64 = 2048;

#[derive(Clone, Copy)]
pub(super) struct Rows<'a> {
    pub request: Request<'a>,
    pub width: u64,
    peeled: bool,
    /// In a set.
    pub vectors: u64,
}

pub(super) fn schedule(request: Request) -> Schedule {
    let rows = Rows::of(request, true);
    if request.has_open_sets()
        && (!matches!(request.rung, Some(Rung::Resident(_))) || rows.vectors > rows.team_capacity())
    {
        return rows.of_open_length();
    }
    if rows.vectors > rows.team_capacity() {
        return rows.long();
    }
    rows.spread().unwrap_or_else(|| rows.short())
}

/// The schedule of a pass that only sums outputs.
pub(super) fn apart(request: Request, may_peel: bool) -> Schedule {
    let rows = Rows::of(request, may_peel);
    let is_short = rows.vectors <= capacity(request, rows.width).min(512);
    request.overlapped(if is_short { rows.resident(rows.vectors, 2, 256) } else { rows.streaming(256, 2) })
}

impl<'a> Rows<'a> {
    pub fn of(request: Request<'a>, may_peel: bool) -> Self {
        let (width, peeled) = vectorization(request, may_peel);
        let len = request.size(request.set_len());
        let vectors = if peeled && !request.has_open_sets() { len / width } else { len.div_ceil(width) };
        Self { request, width, peeled, vectors }
    }

    pub fn path(self) -> Path {
        if self.peeled { Path::Peeled } else { Path::Direct }
    }

    fn tiling(self, team: u32, teams: u32) -> Tiling {
        Tiling::Rows { team, teams, path: self.path() }
    }

    /// How many weights are as long as a set, so that a block reads as much of each as of a stream.
    fn long_weights(self) -> usize {
        let inner = self.request.problem.geometry.reduced.last();
        let is_long = |&weight: &Operand| inner.is_some_and(|dim| dim.strides[weight] != Extent::ZERO);
        self.request.problem.spec.used_as(Usage::Weight).filter(is_long).count()
    }

    /// Two weights that are out of step with x take four times its registers.
    fn shifts_two_weights(self) -> bool {
        self.peeled && self.long_weights() >= 2
    }

    /// The most vectors of a set that one team should hold. Large blocks have the least latency, but overlap worst.
    fn team_capacity(self) -> u64 {
        let Self { request, .. } = self;
        let most = capacity(request, self.width);
        let can_cluster = request.gpu.max_cluster() > 1 && request.measures();
        match self.shifts_two_weights() {
            // Every tensor may then be out of step with the anchor.
            _ if self.peeled && !request.aligned => most.min(BLOCK_VECTORS / 2),
            _ if request.is_constrained() || !can_cluster || !request.aligned || request.is_decode() => most,
            true => most.min(BLOCK_VECTORS / 4),
            false => most.min(BLOCK_VECTORS / 2),
        }
    }
}

/// The most vectors of this width that a block holds in registers alone.
pub(super) fn capacity(request: Request, width: u64) -> u64 {
    let full = if request.problem.spec.is_backward() { BLOCK_VECTORS / 2 } else { BLOCK_VECTORS };
    let team = request.problem.block.map_or(max_team(request), u64::from).min(max_team(request));
    (full * request.widest() / width).min(team * request.thread_vectors())
}

/// Going backward, a thread needs more than the 64 registers that a block of 1024 leaves it.
fn max_team(request: Request) -> u64 {
    request.limits.threads.min(if request.problem.spec.is_backward() { 512 } else { 1024 })
}

/// The vectors' width, and whether the set is peeled.
fn vectorization(request: Request, may_peel: bool) -> (u64, bool) {
    let Request { problem, len, .. } = request;
    let (reduced, widest) = (&problem.geometry.reduced, request.widest());
    // A vector has whole runs of a rotation, or lies in one half of a run.
    let distances = problem.spec.graph.distances();
    let suits = |width: u64| distances.iter().all(|&it| it.is_multiple_of(width) || width.is_multiple_of(2 * it));
    let mut whole_vectors = request.widths().filter(|&width| len.divides(width, volume(reduced)) && suits(width));
    if problem.spec.batch_invariant || request.follows_last_axis() {
        // Peeling would make the order of summation, and the places of blocks and runs, depend on the address.
        return (whole_vectors.next().unwrap_or(1), false);
    }
    let trial = |width| request.schedule(Tiling::Rows { team: 1, teams: 1, path: Path::Direct }, width, 1);
    let contiguous = |tensor| is_contiguous(reduced, tensor);
    let off_grid = |&(tensor, access): &(Operand, Access)| access == Access::Gather && contiguous(tensor);
    let on_grid = len.divides(widest, volume(reduced)) && !request.accesses(trial(widest)).iter().any(off_grid);
    if !on_grid
        && may_peel
        && contiguous(request.lead())
        && contiguous(problem.spec.anchor())
        && request.size(request.set_len()) >= 12 * widest
    {
        return (widest, true);
    }
    (whole_vectors.find(|&width| request.streams_by_vector(trial(width))).unwrap_or(1), false)
}
