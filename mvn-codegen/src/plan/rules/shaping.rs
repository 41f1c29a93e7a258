//! What every family can make of a block: a split, a cooperative launch, a stash, and hints.

use std::ops::Range;

use super::{Request, Rung};
use crate::gpu::PORTABLE_CLUSTER;
use crate::ptx::WARP;
use crate::{Hints, LenRange, Path, Schedule, Sharing, Tiling};

/// How far blocks look ahead: enough to cover the latency of memory, and little of L2.
const LOOKAHEAD_BYTES: u64 = 3 << 20;

/// The sizes of x, for each multiprocessor, at which one cooperative launch beats two.
pub(super) const COOPERATIVE_BYTES: Range<u64> = 64 << 10..2 << 20;

/// A stash that leaves room for as many blocks as the registers do.
const ELASTIC_STASH_BYTES: u64 = 52 << 10;

/// What the driver keeps of each block's shared memory.
pub(super) const RESERVED_SHARED_BYTES: u64 = 1 << 10;

impl Request<'_> {
    pub(super) fn schedule(self, tiling: Tiling, width: u64, vectors: u64) -> Schedule {
        let vectors = vectors.next_multiple_of(self.bundle(width));
        let (width, vectors, Self { aligned, len, .. }) = (width as u32, vectors as u32, self);
        // Left alone, ptxas is leanest, which the common kernels need. In these it then spills.
        let (sm, backward) = (self.gpu.sm, self.problem.spec.is_backward());
        let spare_registers = match tiling {
            Tiling::Rows { path, team, .. } => {
                let is_crowded = self.demand.is_costly && team < WARP;
                !aligned || path == Path::Peeled || (backward && (is_crowded || !(90..120).contains(&sm)))
            }
            Tiling::Interleaved { .. } => !aligned || sm < 90 || (backward && (self.has_open_sets() || sm >= 120)),
        };
        Schedule {
            tiling,
            width,
            vectors,
            sharing: Sharing::Alone,
            laps: false,
            stash: 0,
            aligned,
            len,
            hints: Hints { resident_blocks: spare_registers.into(), ..Hints::default() },
        }
    }

    /// Spreads the sets over this many blocks for each multiprocessor: to measure, and to apply.
    pub(super) fn split(self, schedule: Schedule, [measure, apply]: [u32; 2]) -> Schedule {
        let (measure_blocks, apply_blocks) = (measure * self.gpu.multiprocessors, apply * self.gpu.multiprocessors);
        let affordable = !self.measures() || self.size(self.problem.set_bytes()) >= self.problem.least_piece_bytes();
        // Each split set leaves a partial. Going backward the workspace must stop growing, once sets fill the GPU unsplit.
        let blocks = self.sets() / self.frame(&schedule).grid.sets_per_block();
        let plentiful =
            self.problem.spec.is_backward() && !self.has_open_sets() && blocks >= 4 * u64::from(measure_blocks);
        let sharing =
            if affordable && !plentiful { Sharing::Split { measure_blocks, apply_blocks } } else { Sharing::Alone };
        self.overlapped(Schedule { sharing, ..schedule })
    }

    pub(super) fn can_cooperate(self) -> bool {
        // With the least in a thread, there may still be registers for only one block.
        let has_registers = self.limits.vectors > 1;
        let is_allowed = self.gpu.cooperates() && self.problem.may_cooperate;
        is_allowed && self.aligned && self.measures() && self.problem.spec.has_last_pass() && has_registers
    }

    /// For sets of an open length: a cluster of such blocks whose size the launch chooses. It aims for this many
    /// `blocks`, each of which has a `scratch`.
    pub(super) fn elastic(self, block: Schedule, blocks: u32, scratch: u64) -> Schedule {
        let most = if matches!(self.rung, Some(Rung::Resident(_))) { 1 } else { self.gpu.max_cluster() as u32 };
        let sharing = if most > 1 { Sharing::Elastic { most, blocks } } else { Sharing::Alone };
        let schedule = Schedule { sharing, ..block };
        if matches!(self.rung, Some(Rung::Resident(_) | Rung::Cluster(_))) {
            let len = LenRange { max: self.longest_on_chip(&schedule).min(self.len.max), ..self.len };
            return Schedule { len, ..schedule };
        }
        let schedule = Schedule { hints: Hints { trips_ahead: self.trips_ahead(), ..schedule.hints }, ..schedule };
        self.stashing(schedule, u64::MAX, ELASTIC_STASH_BYTES, scratch)
    }

    /// One launch of `blocks` for each multiprocessor, whose shared memory is all stash but for their `scratch`.
    /// `None` if that is impossible, or no quicker than two launches.
    pub(super) fn cooperative(self, schedule: Schedule, blocks: u32, scratch: u64) -> Option<Schedule> {
        let gpu = self.gpu;
        let (resident, grid) = (blocks * gpu.multiprocessors, self.frame(&schedule).grid);
        let bytes_each = self.held_total_bytes() / u64::from(gpu.multiprocessors);
        // With fewer pieces in a set, too many multiprocessors can be left over.
        let divides_well = grid.blocks(grid.units(self.count, 1), 1) <= u64::from(resident) / 4;
        let pays = !self.is_constrained() && divides_well && COOPERATIVE_BYTES.contains(&bytes_each);
        if !self.can_cooperate() || !(pays || self.rung == Some(Rung::Cooperative)) {
            return None;
        }
        let share = (u64::from(gpu.shared_bytes) + RESERVED_SHARED_BYTES) / u64::from(blocks);
        let room = share.checked_sub(RESERVED_SHARED_BYTES + scratch)?;
        let hints = Hints { trips_ahead: 1, resident_blocks: blocks, ..schedule.hints };
        let schedule = Schedule { sharing: Sharing::Cooperative { blocks: resident }, hints, ..schedule };
        Some(self.overlapped(Schedule { stash: self.chunks_in(room, schedule) as u32, ..schedule }))
    }

    /// How far a block with a small stash asks L2 for its own chunks.
    pub(super) fn trips_ahead(self) -> u32 {
        if self.gpu.sm >= 90 { 2 } else { 0 }
    }

    /// Keeps as many of a block's `trips` in shared memory as fit in `bytes`, and beside its other `scratch`.
    pub(super) fn stashing(self, schedule: Schedule, trips: u64, bytes: u64, scratch: u64) -> Schedule {
        let room = u64::from(self.gpu.shared_bytes).saturating_sub(scratch);
        Schedule { stash: (trips - 1).min(self.chunks_in(bytes.min(room), schedule)) as u32, ..schedule }
    }

    fn chunks_in(self, bytes: u64, schedule: Schedule) -> u64 {
        bytes / self.chunk_bytes(schedule)
    }

    /// What a chunk takes of a stash.
    pub(super) fn chunk_bytes(self, schedule: Schedule) -> u64 {
        // A thread also has an element of the ends of a peeled set.
        let elements = schedule.vectors * schedule.width + u32::from(schedule.is_peeled());
        self.vector_bytes((schedule.threads() * elements).into())
    }

    /// Hides the gap between launches, which saves up to 11% on a tensor of a few megabytes.
    pub(super) fn overlapped(self, schedule: Schedule) -> Schedule {
        // Going backward, the trigger costs large blocks up to 10%, and the prefetch costs clusters up to 5%.
        let (possible, backward) = (self.gpu.sm >= 90, self.problem.spec.is_backward());
        let (prefetch, early_trigger) = (possible && !(backward && schedule.cluster() > 1), possible && !backward);
        Schedule { hints: Hints { prefetch, early_trigger, ..schedule.hints }, ..schedule }
    }

    /// Keeps memory busy whatever the resident blocks are doing, which saves up to 10%.
    pub(super) fn looking_ahead(self, schedule: Schedule) -> Schedule {
        let grid = self.frame(&schedule).grid;
        let set_bytes = self.set_len().factor.saturating_mul(self.demand.streamed_bytes);
        let bytes = set_bytes.saturating_mul(grid.units.each * grid.groups.all.factor);
        let is_slow = self.demand.is_costly && self.demand.streamed_bytes <= self.problem.spec.element_bytes();
        let reach = match u64::from(schedule.cluster()) {
            // Blocks with much to compute for one stream are slower to come round, and more of them are waiting.
            _ if schedule.is_staged() || (is_slow && schedule.stash == 0) => 2 * LOOKAHEAD_BYTES,
            ..=PORTABLE_CLUSTER => LOOKAHEAD_BYTES,
            _ => LOOKAHEAD_BYTES * 2 / 3,
        };
        let blocks_ahead = if self.gpu.sm >= 90 && self.aligned && (self.measures() || self.follows_last_axis()) {
            (reach / bytes) as u32
        } else {
            0
        };
        Schedule { hints: Hints { blocks_ahead, ..schedule.hints }, ..schedule }
    }
}
