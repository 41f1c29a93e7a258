//! The registers that a thread needs, estimated from the formula, and how a schedule is made to fit them.

use super::Request;
use crate::graph::Pass;
use crate::ptx::WARP;
use crate::schedule::{Access, Frame, Subtotals, Turns};
use crate::{Hints, Operand, Operands, Schedule, Sink, Tiling, Variant};

/// The registers of each of a multiprocessor's four schedulers, and the most that a thread can have.
const SCHEDULER_REGISTERS: u64 = 16384;
const THREAD_REGISTERS: u64 = 255;

/// Past this, the estimate of a backward kernel can be a quarter too low.
const MOST_BACKWARD_REGISTERS: u64 = 200;

/// A thread's registers come in multiples of this.
const GRANULE: u64 = 8;

/// What every kernel needs for its indices and masks.
const BASE_REGISTERS: u64 = 20;

/// The addresses and masks of the runs that a thread has in flight.
const TRANSPOSING_REGISTERS: u64 = 16;

/// A thread's sums for one reduction of one set.
const SUMS_REGISTERS: u64 = 3;

/// The most threads and blocks that every GPU's multiprocessor can hold.
const RESIDENT_THREADS: u64 = 1024;
const RESIDENT_BLOCKS: u64 = 16;

/// What a kernel may be at most. The rules shape it within that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Limits {
    /// In a thread at once.
    pub vectors: u64,
    /// In a block.
    pub threads: u64,
}

/// From the most that is held to the least. What a block cannot hold, it stashes or reads again.
pub(super) const LIMITS: [Limits; 7] = [
    Limits { vectors: 8, threads: 1024 },
    Limits { vectors: 8, threads: 512 },
    Limits { vectors: 4, threads: 512 },
    Limits { vectors: 2, threads: 512 },
    Limits { vectors: 4, threads: 256 },
    Limits { vectors: 2, threads: 256 },
    Limits { vectors: 1, threads: 256 },
];

/// The registers that each thread can have with this many `blocks` on a multiprocessor.
fn available(schedule: &Schedule, blocks: u64) -> u64 {
    let warps = (u64::from(schedule.threads() / WARP) * blocks).div_ceil(4);
    (SCHEDULER_REGISTERS / (warps * u64::from(WARP)) / GRANULE * GRANULE).min(THREAD_REGISTERS)
}

impl Request<'_> {
    /// The schedule with hints that leave ptxas enough registers; `None` if there are no such hints.
    pub(super) fn within_registers(self, given @ Schedule { hints, .. }: Schedule) -> Option<Schedule> {
        // The rules' own hints were measured on these.
        let is_usual = if self.problem.spec.is_backward() { !given.is_peeled() } else { !self.demand.has_wide_weights };
        if self.demand.is_light && is_usual {
            return Some(given);
        }
        let lean = Schedule { hints: Hints { early_inputs: false, ..hints }, ..given };
        // Reading early saves a block's latency, which a second block hides as well.
        let blocks = if given.threads() <= 256 && !self.is_decode() { 2 } else { 1 };
        let schedule = if self.registers(given) <= available(&given, blocks) { given } else { lean };
        let needed = self.registers(schedule);
        if self.problem.spec.is_backward() && needed > MOST_BACKWARD_REGISTERS {
            return None;
        }
        let resident_blocks = match schedule.is_cooperative() {
            true => Some(hints.resident_blocks.into()).filter(|&blocks| needed <= available(&schedule, blocks)),
            false => {
                let most = (RESIDENT_THREADS / u64::from(schedule.threads())).min(RESIDENT_BLOCKS);
                (1..=most)
                    .rfind(|&blocks| needed + if blocks > 1 { needed / 8 } else { 0 } <= available(&schedule, blocks))
            }
        }?;
        let hints = Hints { resident_blocks: resident_blocks as u32, ..schedule.hints };
        Some(Schedule { hints, ..schedule })
    }

    /// What ptxas most likely gives a thread, if it has them.
    fn likely_registers(self, schedule: Schedule) -> u64 {
        self.registers(schedule) * 7 / 8
    }

    /// By what part a thread's likely registers exceed those that its hints leave it.
    pub(super) fn lack_of_registers(self, schedule: Schedule) -> f64 {
        let available = available(&schedule, schedule.hints.resident_blocks.max(1).into());
        self.likely_registers(schedule).saturating_sub(available) as f64 / available as f64
    }

    /// The blocks that a multiprocessor likely has registers for.
    pub(super) fn blocks_in_registers(self, schedule: Schedule) -> u64 {
        let each = self.likely_registers(schedule).next_multiple_of(GRANULE).min(THREAD_REGISTERS + 1);
        let warps = 4 * (SCHEDULER_REGISTERS / (each * u64::from(WARP)));
        (warps / u64::from(schedule.threads() / WARP)).max(schedule.hints.resident_blocks.into())
    }

    /// The last resort, which may yet spill.
    pub(super) fn with_every_register(self, schedule: Schedule) -> Schedule {
        Schedule { hints: Hints { early_inputs: false, resident_blocks: 1, ..schedule.hints }, ..schedule }
    }

    /// What a thread has alive at the worst moment. It is an upper estimate, which the tests hold against ptxas.
    pub fn registers(self, schedule: Schedule) -> u64 {
        let (spec, demand) = (&self.problem.spec, self.demand);
        let (thread, phases) = (Thread::new(self.variant(schedule, Sink::Outputs)), &spec.phases);
        let has_one_chunk = thread.frame.grid.chunks(schedule.len.max) <= schedule.cluster().into();
        let early = thread.variant.early_inputs(&thread.frame, has_one_chunk);

        let (held, stored) = (thread.packed(demand.held_bytes), thread.packed(demand.stored_bytes));
        let in_pass = |(level, pass): (usize, &Pass)| {
            // Moments take two looks at each value: one for the pivot, and one for the deviations.
            let looked_at_twice = phases.level(level).filter(|(_, reduction)| reduction.reducer.moves_pivots()).count();
            let (inputs, reduced) = (thread.inputs(pass.inputs - early), thread.packed(4) * looked_at_twice as u64);
            match (has_one_chunk, level) {
                (true, _) => {
                    (thread.packed(demand.carried_bytes[usize::from(!early.is_empty())]) + inputs).max(reduced)
                }
                (false, 0) => held + inputs.max(reduced),
                (false, _) if level == phases.depth() => held + inputs + stored / 2,
                // The last chunk waits beside the one in hand.
                (false, _) => 2 * held + inputs.max(reduced),
            }
        };
        let passes = phases.passes.iter().enumerate().map(in_pass);
        let elements = passes.chain([thread.inputs(phases.load.inputs - early), stored]).max().unwrap_or(0);

        let (tallies, subtotals) = (thread.sets() * SUMS_REGISTERS * demand.reductions_at_once, thread.subtotals());
        let are_at_once = phases.summing < phases.depth() || Turns::of(&thread.variant, &thread.frame).is_some();
        let sums = if are_at_once { tallies + subtotals } else { tallies.max(subtotals) };
        let sets = thread.sets() * demand.shared_values + sums;
        // ptxas works on about half a vector at a time.
        let temporaries = demand.temporaries * (thread.width * self.bundle(thread.width)).div_ceil(2);
        let addresses = thread.variant.tiled().count() as u64;
        BASE_REGISTERS + addresses + thread.inputs(early) + elements + sets + temporaries
    }
}

/// A thread's share of a chunk.
struct Thread {
    variant: Variant,
    frame: Frame,
    width: u64,
    vectors: u64,
}

impl Thread {
    fn new(variant: Variant) -> Self {
        let Schedule { width, vectors, .. } = variant.schedule;
        Self { frame: variant.frame(), variant, width: width.into(), vectors: vectors.into() }
    }

    /// The sets that it has elements of.
    fn sets(&self) -> u64 {
        match self.variant.schedule.tiling {
            Tiling::Rows { .. } => 1,
            Tiling::Interleaved { .. } => self.frame.runs(self.width),
        }
    }

    /// Its sums for the summed outputs.
    fn subtotals(&self) -> u64 {
        let subtotals = Subtotals::of(&self.variant, &self.frame);
        subtotals.map_or(0, |it| it.planes * it.kept(&self.variant.schedule).sum::<u64>())
    }

    /// The registers for so many `bytes` of each of its elements, and of one at the end of a peeled set.
    fn packed(&self, bytes: u64) -> u64 {
        (self.width * bytes).div_ceil(4) * self.vectors
            + u64::from(self.variant.schedule.is_peeled()) * bytes.div_ceil(2)
    }

    /// The registers that these take once they have been read.
    fn inputs(&self, inputs: Operands) -> u64 {
        let of_input = |input: Operand| {
            let packed = self.packed(self.variant.spec.dtype(input).bytes() as u64);
            match (Access::of(input, &self.variant, &self.frame), self.variant.is_invariant(input, &self.frame)) {
                (Access::Splat, true) => 1,
                // It is unpacked once for all the vectors.
                (_, true) if !self.variant.spec.is_backward() => self.width,
                (Access::Vector, true) => packed / self.vectors,
                (Access::Splat, _) => self.vectors,
                (Access::Straddle(_), _) => 3 * self.vectors,
                (Access::Gather, _) => self.packed(4),
                (Access::Shifted, _) => packed + 4 * self.vectors,
                (Access::Vector | Access::Staged, _) => packed,
                (Access::Transposed(_), _) => packed + TRANSPOSING_REGISTERS,
            }
        };
        inputs.map(of_input).sum()
    }
}
