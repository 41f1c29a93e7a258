//! A schedule's hints: how it prefetches, and the registers that ptxas is told to leave it.

use super::Request;
use crate::geometry::is_contiguous;
use crate::plan::footprint::available_registers;
use crate::ptx::WARP;
use crate::{Hints, Path, Schedule, Sharing, Tiling};

/// The most full vectors of a thread that has registers to read its inputs early.
const MOST_EARLY_VECTORS: u64 = 4;

/// How far blocks look ahead: enough to cover the latency of memory, and little of L2.
const LOOKAHEAD_BYTES: u64 = 3 << 20;

/// Blocks with more than this would together ask for more than L2 holds if they looked ahead.
const LOOKAHEAD_SHARE_BYTES: u64 = 32 << 10;

/// Past this, the estimate of a backward kernel's registers can be a quarter too low.
const MOST_BACKWARD_REGISTERS: u64 = 200;

/// Left alone, ptxas spills to fit one more block of this size.
const CROWDED_THREADS: u32 = 3 * WARP;

/// It also spills in a strip's thread that has more vectors than this, and a costly function.
const MOST_LEAN_VECTORS: u32 = 6;

/// The most threads and blocks that every GPU's multiprocessor can hold.
const RESIDENT_THREADS: u64 = 1024;
const RESIDENT_BLOCKS: u64 = 16;

impl Request<'_> {
    /// The schedule with the hints that mostly pay, and then again looking ahead, where that may pay.
    pub(super) fn hinted(self, schedule: Schedule) -> impl Iterator<Item = Schedule> {
        let (demand, is_backward, cluster) = (&self.task.demand, self.spec().is_backward(), schedule.cluster());
        let (chunks, is_split) =
            (self.grid(&schedule).chunks(schedule.len.max), matches!(schedule.sharing, Sharing::Split { .. }));
        let keeps = |chunks_each: u32| !schedule.meets_in_workspace() && chunks <= u64::from(cluster * chunks_each);
        let (elements, takes_trips) = (u64::from(schedule.vectors * schedule.width), !keeps(1) && !is_split);
        let has_registers = elements <= MOST_EARLY_VECTORS * self.widest() && self.aligned;
        let prefetches = self.task.gpu.sm >= 90 && self.aligned;
        let hints = Hints {
            // A plain backward block that takes turns reads its weights early anyway.
            early_inputs: keeps(1) && has_registers && !(is_backward && demand.is_light && cluster == 1),
            // Going backward, it costs large blocks up to 10%.
            early_trigger: prefetches && (is_split || !is_backward),
            // It pays where a block is among the first, and stays long.
            prefetch: prefetches && !is_split && if is_backward { cluster == 1 } else { takes_trips },
            trips_ahead: (prefetches && takes_trips).into(),
            ..schedule.hints
        };
        let share = u64::from(schedule.threads() * (schedule.stash + 1)) * elements * demand.held_bytes;
        let is_brief = keeps(schedule.stash + 1) && share <= LOOKAHEAD_SHARE_BYTES;
        // The addresses of a later set in segments take as long to find as the block's own.
        let is_a_run = is_contiguous(&self.task.problem.geometry.reduced, self.spec().lead());
        let is_a_whole_strip = matches!(schedule.tiling, Tiling::Interleaved { .. }) && cluster == 1 && keeps(1);
        let may_look_ahead = prefetches && is_brief && !is_backward && (is_a_run || is_a_whole_strip);
        let blocks_ahead = if may_look_ahead { self.blocks_ahead(&schedule, LOOKAHEAD_BYTES) } else { 0 };
        let looking_ahead = (blocks_ahead > 0).then_some(Hints { blocks_ahead, ..hints });
        [hints].into_iter().chain(looking_ahead).map(move |hints| Schedule { hints, ..schedule })
    }

    /// The hint that makes a block look this many `bytes` ahead.
    pub(in crate::plan) fn blocks_ahead(self, schedule: &Schedule, bytes: u64) -> u32 {
        let (grid, streamed) = (self.grid(schedule), self.task.demand.streamed_bytes);
        let sets = grid.units.each * grid.groups.all.factor;
        (bytes / self.set_len().factor.saturating_mul(streamed).saturating_mul(sets)) as u32
    }

    /// Left alone, ptxas is leanest, which the common kernels need. In these it then spills.
    pub(super) fn spills_if_left_alone(self, tiling: Tiling) -> bool {
        let (sm, backward) = (self.task.gpu.sm, self.spec().is_backward());
        match tiling {
            _ if !self.aligned => true,
            Tiling::Rows { path, team, .. } => {
                let is_crowded = self.task.demand.is_costly && team < WARP;
                let is_tight = sm >= if self.has_open_sets() { 100 } else { 120 };
                path == Path::Peeled || is_tight || (backward && (is_crowded || sm < 90))
            }
            Tiling::Interleaved { .. } => sm < 90 || (backward && (self.has_open_sets() || sm >= 120)),
        }
    }

    /// The schedule with hints that leave ptxas enough registers; `None` if there are no such hints.
    pub(super) fn within_registers(self, given @ Schedule { hints, .. }: Schedule) -> Option<Schedule> {
        let (demand, is_backward) = (&self.task.demand, self.spec().is_backward());
        let (kernel, promised) = (self.task.whole_kernel(given), hints.resident_blocks.into());
        if kernel.scratch_bytes() > self.task.gpu.shared_bytes.into() {
            return None;
        }
        // The estimate is least certain for deep backward threads that do more than take whole vectors of a row.
        let is_simple = matches!(given.tiling, Tiling::Rows { path: Path::Direct, .. }) && !given.is_cooperative();
        let is_uncertain = is_backward && given.vectors > 2 && !is_simple;
        // If those are peeled, take trips and have a costly function, they spill even with every register.
        if is_uncertain && demand.is_costly && given.is_peeled() && !kernel.has_one_chunk() {
            return None;
        }
        let fits = |needed: u64, eighths: u64, blocks| {
            needed * (eighths + u64::from(is_uncertain) * (1 + u64::from(demand.is_costly))) / 8
                <= available_registers(&given, blocks)
        };
        let holds_shifted = kernel.shifts_much() && !given.is_cooperative();
        let is_demanding = if is_backward { given.is_peeled() } else { demand.has_wide_weights || holds_shifted };
        // The estimate is high for a plain norm, and would cost that resident blocks.
        let is_plain = demand.is_light && !is_demanding;
        let is_deep_strip = matches!(given.tiling, Tiling::Interleaved { .. }) && given.vectors > MOST_LEAN_VECTORS;
        if is_plain && given.threads() != CROWDED_THREADS && !(is_deep_strip && demand.is_costly) {
            return fits(kernel.registers(), if is_uncertain { 8 } else { 7 }, promised).then_some(given);
        }
        // Reading early saves a block's latency, which a second block hides as well.
        let (mut schedule, mut needed) = (given, kernel.registers());
        if hints.early_inputs && needed > available_registers(&given, if given.threads() <= 256 { 2 } else { 1 }) {
            schedule.hints.early_inputs = false;
            needed = self.task.whole_kernel(schedule).registers();
        }
        let most = (RESIDENT_THREADS / u64::from(schedule.threads())).min(RESIDENT_BLOCKS);
        let blocks = match schedule.is_cooperative() {
            _ if is_backward && needed > MOST_BACKWARD_REGISTERS => None,
            true => Some(promised).filter(|&blocks| fits(needed, 8, blocks)),
            false => (1..=most).rfind(|&blocks| fits(needed, if blocks > 1 { 9 } else { 8 }, blocks)),
        }?;
        Some(Schedule { hints: Hints { resident_blocks: blocks as u32, ..schedule.hints }, ..schedule })
    }

    /// The last resort, which may yet spill. Only a row has nothing leaner to make way for.
    pub(super) fn with_every_register(self, schedule: Schedule) -> Option<Schedule> {
        let schedule =
            Schedule { hints: Hints { early_inputs: false, resident_blocks: 1, ..schedule.hints }, ..schedule };
        let is_plain_row = matches!(schedule.tiling, Tiling::Rows { .. }) && !schedule.is_staged();
        (is_plain_row || self.task.whole_kernel(schedule).scratch_bytes() <= self.task.gpu.shared_bytes.into())
            .then_some(schedule)
    }
}
