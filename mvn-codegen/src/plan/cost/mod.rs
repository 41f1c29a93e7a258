//! An estimate of the time that a launch takes, from its [`Profile`], a call's sizes and a GPU's constants.
//!
//! A launch runs in *waves*, each of as many blocks as are resident at once. A wave takes the longest of three
//! times, and a little more if another is nearly as long:
//!
//! - what memory takes to move its bytes;
//! - what a multiprocessor takes to start its blocks;
//! - a block's own waits, plus the work of all the blocks on its multiprocessor, plus the *exposed* part of the
//!   memory's time, which other blocks do not hide.

mod machine;
mod profile;
mod tables;

pub use machine::Machine;
pub(super) use profile::Profile;

use self::profile::{Block, Steps, Traffic};
use crate::Sizes;
use crate::schedule::LINE_BYTES;

/// A cluster lies within one group of up to this many multiprocessors.
const CLUSTER_GROUP: u64 = 18;

/// A cluster starts only when all its blocks have room, so about one place in this many is empty.
const PLACES_FOR_A_GAP: u64 = 10;

/// The rows of subtotals that the constant `totals` pays for.
const USUAL_ROWS: f64 = 2048.0;

/// After this many trips, half of the blocks that share a cache line no longer reach it at the same time.
const DRIFTING_TRIPS: f64 = 20.0;

/// What one launch asks of a GPU. It has none of the [`Machine`]'s constants, so a fit works it out only once.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    block: Block,
    traffic: Traffic,
    steps: Steps,
    /// In all, in a full wave, and as many as could be resident at once.
    blocks: u64,
    in_wave: u64,
    resident: u64,
    /// Those of one block.
    elements: f64,
    turns: f64,
    trips: f64,
    subtotal_bytes: f64,
    /// The part of its strips that share a cache line with a strip of another wave.
    parted: f64,
    /// The rows of subtotals beyond the usual, which the few threads for a column must add up.
    further_rows: f64,
    /// The chunks that a block reads again, and the part of its elements that those are.
    rereads: f64,
    reread_part: f64,
    /// The partials that a thread merges in a turn, and the times that it writes its subtotals.
    partials: f64,
    subtotal_writes: f64,
}

impl Load {
    /// Those of a call's `launches`, in their order.
    pub(super) fn of(launches: &[Profile], sizes: Sizes) -> impl Iterator<Item = Self> {
        launches.iter().scan(0, move |left, &Profile { ref sizing, elements, columns, block, traffic, steps }| {
            let (shape, chunks) = (sizing.shape(sizes), sizing.grid.chunks(sizes.len));
            let (blocks, pieces) = (shape.blocks.saturating_mul(shape.pieces).max(1), shape.pieces as f64);
            let (share, trips) = (chunks as f64 / pieces, chunks.div_ceil(shape.pieces) as f64);
            let rereads = (share - block.on_chip).max(0.0) * (block.passes - 1.0);
            let merged = std::mem::replace(left, shape.pieces) as f64 * f64::from(block.gathers)
                + pieces * block.levels * f64::from(block.is_cooperative || steps.merges_cluster);
            let all = elements.iter().fold(sizes.count as f64, |all, it| all * it.at(sizes.len) as f64);
            let planes = sizing.subtotals.map_or(0, |it| it.planes) as f64;
            let columns = columns.map_or(1, |it| it.at(sizes)) as f64;
            let parts_lines = shape.launched < sizing.grid.blocks(1, sizes.len)
                && !(shape.launched * block.strip_bytes).is_multiple_of(LINE_BYTES);
            let resident = block.resident(if block.is_clustered { shape.pieces } else { 1 });
            Some(Self {
                block,
                traffic,
                steps,
                blocks,
                in_wave: shape.launched.saturating_mul(shape.pieces).clamp(1, resident),
                resident,
                elements: all / blocks as f64,
                turns: shape.turns as f64,
                trips,
                subtotal_bytes: shape.subtotals as f64 * planes * 4.0 / blocks as f64,
                parted: f64::from(parts_lines) / shape.launched.max(1) as f64,
                further_rows: (shape.subtotals as f64 / columns - USUAL_ROWS).max(0.0),
                rereads,
                reread_part: rereads / share,
                partials: (merged * steps.merged_sets).ceil(),
                subtotal_writes: if sizing.subtotals.is_some_and(|it| it.over_piece) { 1.0 } else { trips },
            })
        })
    }
}

impl Block {
    /// How many are resident on the whole GPU, in clusters of this size.
    fn resident(&self, cluster: u64) -> u64 {
        if cluster == 1 {
            return self.multiprocessors * self.occupancy;
        }
        let clusters = |group: u64| if group >= cluster { group * self.occupancy / cluster } else { 0 };
        let (groups, rest) = (self.multiprocessors / CLUSTER_GROUP, self.multiprocessors % CLUSTER_GROUP);
        let places = groups * clusters(CLUSTER_GROUP) + clusters(rest);
        (places - places.div_ceil(PLACES_FOR_A_GAP)).max(1) * cluster
    }
}

impl Machine {
    /// Microseconds for the launches of one call.
    pub fn time(&self, launches: &[Load]) -> f64 {
        self.call + self.added_by(launches.iter().copied())
    }

    /// What some launches add to a call.
    pub(super) fn added_by(&self, launches: impl Iterator<Item = Load>) -> f64 {
        launches.map(|load| self.launch(&load)).sum()
    }

    fn launch(&self, load @ &Load { block, blocks, in_wave, resident, .. }: &Load) -> f64 {
        let (memory, (instructions, code)) = (self.memory_bytes(load) / self.bandwidth, self.instructions(load));
        let work = (block.warps * instructions / self.issue_rate).max(self.cache_bytes(load) / self.cache_bandwidth);
        let work = work * (1.0 + f64::from(block.is_backward) * block.vectors * self.backward_vector);
        let work = work / (1.0 + self.overlap * (1.0 - (load.trips * load.turns).recip()));
        let latency = instructions * self.instruction + self.waits(load);
        // The blocks of a cooperative launch keep in step, so those on a multiprocessor act as one.
        let as_one = if block.is_cooperative { block.occupancy as f64 } else { 1.0 };
        let unhidden = as_one * (self.exposed_alone / block.occupancy as f64 + block.warps * self.exposed_by_warp)
            + block.vectors * self.exposed_by_vector
            + f64::from(block.has_teams) * self.exposed_by_teams
            + f64::from(block.shifts_much && block.is_clustered) * self.exposed_by_shifts / load.trips
            + f64::from(load.trips > 1.0 && !block.prefetches) * self.exposed_in_trips;
        let wave = |count: u64, exposed: f64| {
            let (memory, on_one) = (memory * count as f64, (count * block.occupancy).div_ceil(resident) as f64);
            about_the_longest([
                memory,
                on_one * self.block_start,
                latency + on_one * work + (exposed + unhidden) * memory,
            ])
        };

        // The blocks of the first wave all read at one time, and then all write. Later ones drift apart.
        let exposed = match block.looks_ahead {
            _ if block.is_cooperative => self.exposed_in_step,
            true => self.exposed_looking_ahead,
            false => self.exposed,
        };
        let rest = blocks.saturating_sub(in_wave);
        let (full, last) = (rest / in_wave, rest % in_wave);
        wave(in_wave, self.exposed_at_first)
            + if full > 0 { full as f64 * wave(in_wave, exposed) } else { 0.0 }
            + if last > 0 { wave(last, exposed) } else { 0.0 }
            + self.launch
            + code * self.fetch
            + f64::from(load.steps.subtotals > 0.0) * self.totals
            + load.further_rows * self.further_row
            + f64::from(block.is_cooperative) * block.levels * self.grid_meeting * blocks.div_ceil(in_wave) as f64
    }

    /// As many bytes as take memory the same time as a block's, if they lie in long stretches.
    fn memory_bytes(&self, load: &Load) -> f64 {
        let Load { block, traffic, blocks, in_wave, elements, reread_part, subtotal_bytes, .. } = *load;
        // A launch that merges partials reads again what the one before has read.
        let (first, again, between) = match block.gathers {
            true => (0.0, traffic.read, blocks as f64),
            false => (traffic.read, 0.0, in_wave as f64 * reread_part.min(1.0)),
        };
        let between = between * elements * traffic.read;
        let missed = (again + traffic.reread * reread_part) * between / (between + self.l2_bytes);
        let drifted = 1.0 - DRIFTING_TRIPS / (DRIFTING_TRIPS + load.turns * load.trips);
        let shared_line = drifted * self.shared_line + load.parted * self.parted_line;
        let wasted = traffic.stretches * self.memory_stretch
            + traffic.shared_lines * shared_line
            + traffic.partial_reads * self.partial_read
            + traffic.partial_writes * self.partial_write;
        elements * (first + missed + traffic.written + wasted) + subtotal_bytes * self.subtotal_byte
    }

    /// The same for the path between L2 and the block's multiprocessor.
    fn cache_bytes(&self, &Load { traffic, elements, reread_part, .. }: &Load) -> f64 {
        let streams = traffic.read + traffic.reread * reread_part + traffic.written;
        elements * (streams + traffic.stretches * self.stretch)
    }

    /// Those that one thread carries out, and those of the kernel's code.
    fn instructions(&self, load @ Load { steps, .. }: &Load) -> (f64, f64) {
        let chunk = steps.operations * self.operation
            + steps.costly_operations * self.costly_operation
            + steps.deviations * self.deviation
            + steps.gathers * self.gather
            + steps.masks * self.mask
            + steps.shifts * self.shift
            + steps.transposed_runs * self.transposed_run
            + steps.stashed * self.stashing
            + steps.looks_ahead * self.looking_ahead;
        let reducing =
            steps.strip_values * (self.strip_value + steps.runs * self.strip_sum) + load.partials * self.partial;
        let subtotals = load.subtotal_writes * steps.subtotals * self.subtotal;
        (load.turns * (load.trips * (chunk + self.trip) + reducing) + subtotals, chunk + reducing)
    }

    /// The time that a block waits for, other than for its own instructions.
    fn waits(&self, &Load { block, turns, trips, rereads, .. }: &Load) -> f64 {
        let meeting = f64::from(block.has_barrier) * block.warps * self.warp_at_barrier
            + f64::from(block.is_clustered) * self.cluster_meeting;
        let trip = self.chunk + f64::from(block.reads_late) * self.late_input;
        turns * (trips * trip + block.levels * meeting)
            + rereads * self.chunk
            + f64::from(block.is_staged) * self.staging
    }
}

/// Their 8-norm, which is at most 15% above their maximum. Unlike that, it tells apart launches that memory limits.
fn about_the_longest(times: [f64; 3]) -> f64 {
    let squared = |time: f64| time * time;
    times.into_iter().map(|time| squared(squared(squared(time)))).sum::<f64>().sqrt().sqrt().sqrt()
}
