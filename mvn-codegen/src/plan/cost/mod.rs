//! An estimate of the time that a strategy takes, from what it asks of a GPU and from that GPU's constants.
//!
//! A launch runs in *waves*, each of as many blocks as are resident at once. A wave takes the longest of three times:
//!
//! - what memory takes to move its bytes;
//! - what a multiprocessor takes to start its blocks;
//! - a block's own waits, plus the work of all the blocks on its multiprocessor, plus the *exposed* part of the
//!   memory's time, which other blocks do not hide.

mod machine;

pub use machine::Machine;

/// What one launch asks of a GPU. It has none of the [`Machine`]'s constants, so a fit works it out only once.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    pub(super) blocks: u64,
    /// How many are resident at once: on the GPU, and on a multiprocessor.
    pub(super) resident: u64,
    pub(super) occupancy: u64,
    pub(super) warps: u64,
    pub(super) looks_ahead: bool,
    pub(super) bytes: Bytes,
    /// Those of one thread.
    pub(super) instructions: f64,
    pub(super) waits: Waits,
}

/// What a whole launch moves.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Bytes {
    /// To and from memory, whatever L2 has.
    pub once: f64,
    /// Read again, from L2 if they are still there.
    pub again: f64,
    /// Those that were read in between.
    pub between: f64,
    /// What the tensors would have if each of their stretches of adjacent bytes were a cache line's worth.
    pub in_lines: f64,
    /// Of the sectors that stretches share with those of other blocks.
    pub ragged: f64,
    /// Of subtotals.
    pub scattered: f64,
    /// All that passes from L2 to the multiprocessors and back.
    pub through_l2: f64,
}

/// How often a block waits for each thing.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Waits {
    pub chunks: f64,
    /// For an input that it asks for only after a reduction.
    pub late_inputs: f64,
    pub barriers: f64,
    pub cluster: f64,
    pub grid: f64,
}

impl Machine {
    /// Microseconds for the launches of one call.
    pub fn time(&self, launches: &[Load]) -> f64 {
        let later = launches.len().saturating_sub(1) as f64;
        self.first_launch + later * self.later_launch + launches.iter().map(|load| self.waves(load)).sum::<f64>()
    }

    fn waves(&self, load: &Load) -> f64 {
        let Load { blocks, resident, occupancy, waits, .. } = *load;
        if blocks == 0 {
            return 0.0;
        }
        let memory = self.memory_bytes(&load.bytes) / self.bandwidth / blocks as f64;
        let issuing = load.warps as f64 * load.instructions / self.issue_rate;
        let work = issuing.max(load.bytes.through_l2 / self.multiprocessor_bandwidth / blocks as f64);
        let latency = load.instructions * self.instruction
            + waits.chunks * self.chunk
            + waits.late_inputs * self.late_input
            + waits.barriers * self.barrier
            + waits.cluster * self.cluster_meeting;
        let wave = |count: u64, exposed: f64| {
            let (memory, on_one) = (memory * count as f64, (count * occupancy).div_ceil(resident) as f64);
            memory.max(on_one * self.block_start).max(latency + on_one * work + exposed * memory)
        };

        // The blocks of the first wave all read at one time, and then all write. Later ones drift apart.
        let exposed = if load.looks_ahead { self.exposed_looking_ahead } else { self.exposed };
        let exposed = exposed + self.exposed_alone / occupancy as f64;
        let (first, rest) = (blocks.min(resident), blocks.saturating_sub(resident));
        let last = if rest % resident > 0 { wave(rest % resident, exposed) } else { 0.0 };
        wave(first, self.exposed_at_first)
            + (rest / resident) as f64 * wave(resident, exposed)
            + last
            + waits.grid * self.grid_barrier
    }

    /// As many bytes as take memory the same time, if they lie in long stretches.
    fn memory_bytes(&self, bytes: &Bytes) -> f64 {
        let missed = bytes.between / (bytes.between + self.l2_bytes);
        let waste = bytes.in_lines * self.short_stretch + bytes.ragged * self.ragged_sector;
        bytes.once + bytes.again * missed + waste + bytes.scattered * self.subtotal_byte
    }
}
