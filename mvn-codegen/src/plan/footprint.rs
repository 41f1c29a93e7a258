//! What a kernel takes of a multiprocessor: registers and shared memory, estimated with no kernel generated.

use super::task::Task;
use crate::geometry::volume;
use crate::gpu::RESERVED_SHARED_BYTES;
use crate::graph::Pass;
use crate::ptx::WARP;
use crate::schedule::{Access, Frame, PARTIAL_BYTES, Subtotals, Turns};
use crate::{Operand, Operands, Schedule, Sink, Tiling, Variant};

/// The registers of each of a multiprocessor's four schedulers, and the most that a thread can have.
const SCHEDULER_REGISTERS: u64 = 16384;
const THREAD_REGISTERS: u64 = 255;

/// A thread's registers come in multiples of this.
const GRANULE: u64 = 8;

/// What every kernel needs for its indices and masks.
const BASE_REGISTERS: u64 = 20;

/// The addresses and masks of the runs that a thread has in flight.
const TRANSPOSING_REGISTERS: u64 = 16;

/// Past this many vectors, predicates run out, and each further one's bounds take a register.
const UNMASKED_VECTORS: u64 = 8;

/// A thread's sums for one reduction of one set.
const SUMS_REGISTERS: u64 = 3;

/// The shared memory in which the warps and the blocks of a row meet, for each reduction.
const ROW_SCRATCH_BYTES: u64 = 1 << 10;

/// A kernel of a task, with what follows from its schedule.
pub(super) struct Footprint<'a> {
    pub task: &'a Task,
    pub variant: Variant,
    pub frame: Frame,
    /// How it reaches each tensor that goes element by element.
    pub accesses: Vec<(Operand, Access)>,
}

/// The registers that each thread can have with this many `blocks` on a multiprocessor.
pub(super) fn available_registers(schedule: &Schedule, blocks: u64) -> u64 {
    let warps = (u64::from(schedule.threads() / WARP) * blocks.max(1)).div_ceil(4);
    (SCHEDULER_REGISTERS / (warps * u64::from(WARP)) / GRANULE * GRANULE).min(THREAD_REGISTERS)
}

impl<'a> Footprint<'a> {
    pub fn of(task: &'a Task, variant: Variant) -> Self {
        let frame = variant.frame();
        let accesses = variant.tiled().map(|tensor| (tensor, Access::of(tensor, &variant, &frame))).collect();
        Self { task, variant, frame, accesses }
    }

    /// The blocks that are likely to be resident on a multiprocessor.
    pub fn occupancy(&self) -> u64 {
        let (gpu, schedule) = (&self.task.gpu, &self.variant.schedule);
        let (warps, promised) = (u64::from(schedule.threads() / WARP), u64::from(schedule.hints.resident_blocks));
        if schedule.is_cooperative() {
            return promised.max(1);
        }
        let each = self.likely_registers().next_multiple_of(GRANULE).min(THREAD_REGISTERS + 1);
        let in_registers = (4 * (SCHEDULER_REGISTERS / (each * u64::from(WARP))) / warps).max(promised);
        let shared_bytes = self.scratch_bytes() + u64::from(schedule.stash) * self.chunk_bytes();
        let in_shared = (u64::from(gpu.shared_bytes) + RESERVED_SHARED_BYTES) / (shared_bytes + RESERVED_SHARED_BYTES);
        in_registers.min(in_shared).min(gpu.most_resident_blocks(warps)).max(1)
    }

    /// What a chunk takes of a stash.
    pub fn chunk_bytes(&self) -> u64 {
        let schedule = &self.variant.schedule;
        // A thread also has an element of the ends of a peeled set.
        let elements = schedule.vectors * schedule.width + u32::from(schedule.is_peeled());
        u64::from(schedule.threads() * elements) * self.task.demand.held_bytes
    }

    /// A bound on the shared memory that it needs besides a stash: for its sums, and for the tensors that pass through.
    pub fn scratch_bytes(&self) -> u64 {
        let (Variant { spec, schedule, .. }, groups) = (&self.variant, self.frame.grid.groups.each);
        let (threads, reductions) = (u64::from(schedule.threads()), spec.phases.reductions.len().max(1) as u64);
        let (cluster, planes) = (u64::from(schedule.cluster()), spec.phases.summed.len() as u64);
        let sums = match schedule.tiling {
            Tiling::Rows { teams, .. } => {
                let are_teams_summed = Subtotals::of(&self.variant, &self.frame).is_some_and(|it| it.teams > 1);
                let table = threads * u64::from(schedule.vectors * schedule.width) * planes * 4;
                let meeting = ROW_SCRATCH_BYTES + u64::from(teams - 1) * (cluster - 1) * PARTIAL_BYTES;
                meeting * reductions + if are_teams_summed { table } else { 0 }
            }
            Tiling::Interleaved { .. } => {
                let partials = (threads * (self.sets() | 1) + groups * cluster + 64) * reductions;
                let results = (self.task.demand.shared_values * 4).max(PARTIAL_BYTES) * groups.next_multiple_of(4);
                partials * PARTIAL_BYTES + results + threads * u64::from(schedule.width) * planes * 4
            }
        };
        let window = |&(tensor, access): &(Operand, Access)| match access {
            Access::Transposed(_) => self.variant.transposition(tensor, 1).bytes() + 16,
            Access::Staged => self.variant.window_bytes(tensor, &self.frame),
            _ => 0,
        };
        sums + self.accesses.iter().map(window).sum::<u64>()
    }

    /// What ptxas most likely gives a thread, if it has them. The parts of the estimate come from a regression over
    /// thousands of kernels.
    fn likely_registers(&self) -> u64 {
        let (Variant { spec, geometry, schedule, sink, .. }, is_left_alone) =
            (&self.variant, self.variant.schedule.hints.resident_blocks == 0);
        let parts = [
            (true, 0.8 + 0.03 * f64::from(schedule.vectors.min(8))),
            (is_left_alone, if spec.is_backward() { 0.7 } else { 0.86 }),
            (self.shifts_much() && schedule.hints.early_inputs && spec.element_bytes() < 4, 1.1),
            (self.shifts_much() && !schedule.hints.early_inputs && schedule.vectors <= 4, 0.87),
            (*sink == Sink::Partials || self.variant.gathers(), 0.73),
            (self.variant.finest_summed().is_some(), 1.28),
            (volume(&geometry.reduced).constant().is_none(), 1.13),
        ];
        let applying = parts.into_iter().filter(|&(applies, _)| applies);
        (applying.fold(self.registers() as f64, |registers, (_, part)| registers * part) as u64).max(BASE_REGISTERS)
    }

    /// Whether shifting takes most of its registers, as it does for a scale and a bias beside rows of an odd length.
    pub fn shifts_much(&self) -> bool {
        !self.variant.spec.is_backward() && self.accesses.iter().filter(|it| it.1 == Access::Shifted).count() > 1
    }

    /// Whether registers hold all of a block's piece.
    pub fn has_one_chunk(&self) -> bool {
        let schedule = &self.variant.schedule;
        self.frame.grid.chunks(schedule.len.max) <= schedule.cluster().into()
    }

    /// What a thread has alive at the worst moment. It is an upper estimate, which the tests hold against ptxas.
    pub fn registers(&self) -> u64 {
        let (Variant { spec, schedule, .. }, demand) = (&self.variant, &self.task.demand);
        let (phases, width) = (&spec.phases, u64::from(schedule.width));
        let has_one_chunk = self.has_one_chunk();
        let early = self.variant.early_inputs(&self.frame, has_one_chunk);

        let (held, stored) = (self.packed(demand.held_bytes), self.packed(demand.stored_bytes));
        let in_pass = |(level, pass): (usize, &Pass)| {
            // Moments take two looks at each value: one for the pivot, and one for the deviations.
            let looked_at_twice = phases.level(level).filter(|(_, reduction)| reduction.reducer.moves_pivots()).count();
            let (inputs, reduced) = (self.inputs(pass.inputs - early), self.packed(4) * looked_at_twice as u64);
            match (has_one_chunk, level) {
                (true, _) => (self.packed(demand.carried_bytes[usize::from(!early.is_empty())]) + inputs).max(reduced),
                (false, 0) => held + inputs.max(reduced),
                (false, _) if level == phases.depth() => held + inputs + stored / 2,
                // The last chunk waits beside the one in hand.
                (false, _) => 2 * held + inputs.max(reduced),
            }
        };
        let passes = phases.passes.iter().enumerate().map(in_pass);
        let elements = passes.chain([self.inputs(phases.load.inputs - early), stored]).max().unwrap_or(0);

        let subtotals = Subtotals::of(&self.variant, &self.frame);
        let subtotals = subtotals.map_or(0, |it| it.planes * it.kept(schedule).sum::<u64>());
        let tallies = self.sets() * SUMS_REGISTERS * demand.reductions_at_once;
        let are_at_once = phases.summing < phases.depth() || Turns::of(&self.variant, &self.frame).is_some();
        let sums = if are_at_once { tallies + subtotals } else { tallies.max(subtotals) };
        let sets = self.sets() * demand.shared_values + sums;
        // ptxas works on about half a vector at a time.
        let temporaries = demand.temporaries * (width * spec.graph.bundle(width)).div_ceil(2);
        let addresses = self.accesses.len() as u64 + u64::from(schedule.vectors).saturating_sub(UNMASKED_VECTORS);
        BASE_REGISTERS + addresses + self.inputs(early) + elements + sets + temporaries
    }

    /// The sets that a thread has elements of.
    fn sets(&self) -> u64 {
        match self.variant.schedule.tiling {
            Tiling::Rows { .. } => 1,
            Tiling::Interleaved { .. } => self.frame.runs(self.variant.schedule.width.into()),
        }
    }

    /// The registers for so many `bytes` of each of a thread's elements, and of one at the end of a peeled set.
    fn packed(&self, bytes: u64) -> u64 {
        let schedule = &self.variant.schedule;
        (u64::from(schedule.width) * bytes).div_ceil(4) * u64::from(schedule.vectors)
            + u64::from(schedule.is_peeled()) * bytes.div_ceil(2)
    }

    /// The registers that these take once they have been read.
    fn inputs(&self, inputs: Operands) -> u64 {
        let Variant { spec, schedule, .. } = &self.variant;
        let (width, vectors) = (u64::from(schedule.width), u64::from(schedule.vectors));
        let of_input = |&(input, access): &(Operand, Access)| {
            let packed = self.packed(spec.dtype(input).bytes() as u64);
            match (access, self.variant.is_invariant(input, &self.frame)) {
                (Access::Splat, true) => 1,
                // It is unpacked once for all the vectors.
                (_, true) if !spec.is_backward() => width,
                (Access::Vector, true) => packed / vectors,
                (Access::Splat, _) => vectors,
                (Access::Straddle(_), _) => 3 * vectors,
                (Access::Gather, _) => self.packed(4),
                (Access::Shifted, _) => packed + 4 * vectors,
                (Access::Vector, _) if self.variant.measures_shifted() => packed + 4 * vectors,
                (Access::Vector | Access::Staged, _) => packed,
                (Access::Transposed(_), _) => packed + TRANSPOSING_REGISTERS.max(vectors),
            }
        };
        self.accesses.iter().filter(|(tensor, _)| inputs.has(*tensor)).map(of_input).sum()
    }
}
