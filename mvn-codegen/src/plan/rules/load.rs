//! What a launch asks of a GPU, counted from its schedule with no kernel generated.

use super::Request;
use super::interleaved::Strips;
use super::shaping::RESERVED_SHARED_BYTES;
use crate::graph::Usage;
use crate::plan::cost::{Bytes, Load, Waits};
use crate::ptx::WARP;
use crate::schedule::{Access, Frame, Subtotals, Turns};
use crate::{Gpu, Operand, Problem, Sink, Sizes, Tiling, Variant};

const SECTOR_BYTES: u64 = 32;
const LINE_BYTES: f64 = 128.0;

/// A cluster lies within one group of up to this many multiprocessors.
const CLUSTER_GROUP: u64 = 18;

/// The most that a multiprocessor holds.
const RESIDENT_WARPS: u64 = 64;
const RESIDENT_BLOCKS: u64 = 32;

/// The barriers of a reduction in the interleaved family: to collect, within a team, and to hand the result out.
const INTERLEAVED_BARRIERS: f64 = 3.0;

/// The part of a weight's reads that L1 does not serve.
const WEIGHTS_FROM_L2: f64 = 0.2;

/// The instructions of a thread. They follow from the generator, and so are the same on every GPU.
mod instructions {
    pub const SETUP: f64 = 30.0;
    /// For each element: in each pass, for each of the formula's operations, and where it is reached on its own.
    pub const PASS: f64 = 2.8;
    pub const OPERATION: f64 = 0.33;
    pub const GATHER: f64 = 48.0;
    /// For each access to memory, and for each to the window of a transposed tensor.
    pub const ACCESS: f64 = 3.0;
    pub const TRANSPOSE: f64 = 5.0;
    /// For each vector.
    pub const SHIFT: f64 = 30.0;
    pub const LOOK_AHEAD: f64 = 7.0;
    /// For each set that an interleaved thread sums for, each partial that it merges, and each subtotal that it writes.
    pub const RUN: f64 = 50.0;
    pub const PARTIAL: f64 = 38.0;
    pub const SUBTOTAL: f64 = 25.0;
    /// How many times slower a kernel gets for each time that it exceeds its registers.
    pub const SPILLING: f64 = 2.0;
}

/// One launch of a kernel.
struct Launch<'a> {
    request: Request<'a>,
    variant: &'a Variant,
    frame: Frame,
    sizes: Sizes,
    /// Blocks along x, and those that share a set.
    blocks: u64,
    pieces: u64,
}

/// `merged` is the number of pieces in the launch before.
pub(in crate::plan) fn load(
    problem: &Problem,
    gpu: &Gpu,
    variant: &Variant,
    sizes: Sizes,
    [blocks, pieces]: [u32; 2],
    merged: u32,
) -> Load {
    if variant.sink == Sink::Totals {
        // The launch that leaves the subtotals pays for them.
        return Load::default();
    }
    let part = &problem.of_kernel(variant);
    let (blocks, pieces, request) = (blocks.into(), pieces.into(), Request::any(part, gpu));
    let launch = Launch { request, variant, frame: variant.frame(), sizes, blocks, pieces };
    let (schedule, (occupancy, resident)) = (&variant.schedule, launch.residents());
    let partials = if schedule.is_cooperative() { pieces } else { u64::from(merged) * u64::from(variant.gathers()) };
    Load {
        blocks: blocks * pieces,
        resident,
        occupancy,
        warps: (schedule.threads() / WARP).into(),
        looks_ahead: schedule.hints.blocks_ahead > 0,
        bytes: launch.bytes(resident),
        instructions: launch.instructions(partials),
        waits: launch.waits(),
    }
}

impl Launch<'_> {
    /// The resident blocks of a multiprocessor, and those of the GPU.
    fn residents(&self) -> (u64, u64) {
        let (Request { gpu, .. }, schedule) = (self.request, self.variant.schedule);
        let (multiprocessors, cluster) = (u64::from(gpu.multiprocessors), u64::from(schedule.cluster()));
        if schedule.is_cooperative() {
            let each = u64::from(schedule.hints.resident_blocks.max(1));
            return (each, each * multiprocessors);
        }
        let room =
            (u64::from(gpu.shared_bytes) + RESERVED_SHARED_BYTES) / (self.shared_bytes() + RESERVED_SHARED_BYTES);
        let most = (RESIDENT_WARPS / u64::from(schedule.threads() / WARP)).min(RESIDENT_BLOCKS);
        let each = self.request.blocks_in_registers(schedule).min(room).min(most).max(1);
        let clusters = |group: u64| if group >= cluster { group * each / cluster } else { 0 };
        let all = multiprocessors / CLUSTER_GROUP * clusters(CLUSTER_GROUP) + clusters(multiprocessors % CLUSTER_GROUP);
        (each, all.max(1) * cluster)
    }

    fn shared_bytes(&self) -> u64 {
        let (request, schedule) = (self.request, self.variant.schedule);
        let scratch = match (schedule.tiling, request.interleave()) {
            (Tiling::Interleaved { columns, .. }, Some(sets)) => {
                Strips::of(request, sets).scratch_of(schedule, columns.into())
            }
            _ => 0,
        };
        scratch + u64::from(schedule.stash) * request.chunk_bytes(schedule)
    }

    fn trips(&self) -> f64 {
        self.frame.grid.chunks(1).div_ceil(self.pieces) as f64
    }

    fn turns(&self) -> f64 {
        let grid = &self.frame.grid;
        let all = grid.blocks(grid.units(self.sizes.count, 1), 1);
        Turns::of(self.variant, &self.frame).map_or(1, |_| all.div_ceil(self.blocks)) as f64
    }

    fn levels(&self) -> f64 {
        self.variant.measured.len() as f64
    }

    fn passes(&self) -> f64 {
        self.levels() + f64::from(self.variant.sink != Sink::Partials)
    }

    /// The chunks that a block reads again, in all its later passes.
    fn reread_chunks(&self) -> f64 {
        let on_chip = f64::from(self.variant.schedule.stash + 1);
        (self.frame.grid.chunks(1) as f64 / self.pieces as f64 - on_chip).max(0.0) * (self.passes() - 1.0)
    }

    /// The threads that look after one set.
    fn team(&self) -> u64 {
        (u64::from(self.variant.schedule.threads()) / self.frame.grid.sets_per_block()).max(1)
    }

    fn access(&self, tensor: Operand) -> Access {
        Access::of(tensor, self.variant, &self.frame)
    }

    /// The tensors that it reaches anew for each chunk.
    fn changing(&self) -> impl Iterator<Item = Operand> {
        self.variant.tiled().filter(|&tensor| !self.variant.is_invariant(tensor, &self.frame))
    }

    /// The adjacent bytes of a stream or an output that a block reaches at a time; `None` if it has them all.
    fn stretch(&self, tensor: Operand) -> Option<u64> {
        let (schedule, groups) = (&self.variant.schedule, self.frame.grid.groups);
        let elements = match (schedule.tiling, self.access(tensor)) {
            (Tiling::Interleaved { rows, .. }, Access::Transposed(_)) => Some(rows * schedule.vectors),
            (Tiling::Interleaved { columns, .. }, _) => {
                (groups.each < groups.all.factor).then_some(columns * schedule.width)
            }
            (_, Access::Staged) => None,
            (_, Access::Gather) if schedule.width > 1 => Some(1),
            (Tiling::Rows { team, .. }, _) => Some(team * schedule.width),
        };
        elements.map(|elements| u64::from(elements) * self.variant.spec.dtype(tensor).bytes() as u64)
    }

    fn bytes(&self, resident: u64) -> Bytes {
        let (Request { problem, .. }, spec) = (self.request, &self.variant.spec);
        let elements = problem.sets(self.sizes) as f64 * problem.set_len(self.sizes) as f64;
        let rereads = self.reread_chunks() * self.pieces as f64 / self.frame.grid.chunks(1) as f64;
        let is_interleaved = matches!(self.variant.schedule.tiling, Tiling::Interleaved { .. });
        let mut bytes = Bytes { scattered: self.subtotal_bytes(), ..Bytes::default() };
        for tensor in self.variant.tiled() {
            let (size, usage) = (spec.dtype(tensor).bytes() as f64, spec.tensor(tensor).usage);
            if usage == Usage::Weight {
                let is_dense = matches!(self.access(tensor), Access::Vector | Access::Shifted | Access::Gather);
                let changes = is_dense && !self.variant.is_invariant(tensor, &self.frame);
                bytes.once += problem.span(tensor, self.sizes) as f64 * size;
                bytes.through_l2 += f64::from(changes) * elements * size * WEIGHTS_FROM_L2;
                continue;
            }
            let (all, is_stream) = (elements * size, usage == Usage::Stream);
            let again = if is_stream && spec.phases.load.inputs.has(tensor) { all * rereads } else { 0.0 };
            // An earlier launch has read it, if this one merges what that left.
            *if is_stream && self.variant.gathers() { &mut bytes.again } else { &mut bytes.once } += all;
            bytes.again += again;
            bytes.through_l2 += all + again;
            bytes.between += if is_stream { all } else { 0.0 };
            if let Some(stretch) = self.stretch(tensor) {
                let (count, is_ragged) = (all / stretch as f64, is_interleaved && stretch % SECTOR_BYTES > 0);
                // A team soon takes the rest of a row's lines, which another block must fetch for a strip.
                bytes.in_lines += count * if is_interleaved { LINE_BYTES } else { LINE_BYTES / 2.0 };
                bytes.ragged += if is_ragged { count * SECTOR_BYTES as f64 } else { 0.0 };
            }
        }
        if !self.variant.gathers() {
            bytes.between *= (resident as f64 / (self.blocks * self.pieces) as f64).min(1.0);
        }
        bytes
    }

    fn subtotal_bytes(&self) -> f64 {
        let grid = &self.frame.grid;
        let units = self.blocks / grid.blocks(1, 1) * grid.units.each;
        let subtotals = Subtotals::of(self.variant, &self.frame);
        subtotals.map_or(0.0, |it| (units / it.teams * it.planes * 4) as f64 * it.values(1, self.pieces) as f64)
    }

    /// For a block that merges this many `partials` of each set.
    fn instructions(&self, partials: u64) -> f64 {
        use instructions::*;

        let (Request { demand, .. }, schedule) = (self.request, self.variant.schedule);
        let width = f64::from(schedule.width);
        let reach = |tensor| match self.access(tensor) {
            Access::Gather if schedule.width > 1 => width * GATHER,
            Access::Shifted => SHIFT,
            Access::Transposed(run) => (1.0 + width / 2.0 + width / run as f64) * TRANSPOSE,
            _ => ACCESS,
        };
        let vector = width * (self.passes() * PASS + demand.instructions as f64 * OPERATION)
            + self.changing().map(reach).sum::<f64>()
            + f64::from(schedule.hints.blocks_ahead > 0) * LOOK_AHEAD;
        let chunk = f64::from(schedule.vectors) * vector * (1.0 + self.request.lack_of_registers(schedule) * SPILLING);
        let runs = match schedule.tiling {
            Tiling::Interleaved { .. } => self.frame.runs(schedule.width.into()) as f64,
            Tiling::Rows { .. } => 0.0,
        };
        let reducing = self.levels() * runs * RUN + partials.div_ceil(self.team()) as f64 * PARTIAL;
        let subtotals = Subtotals::of(self.variant, &self.frame).map_or(0.0, |it| {
            (it.planes * it.kept(&schedule).sum::<u64>()) as f64 * if it.over_piece { 1.0 } else { self.trips() }
        });
        SETUP + self.turns() * (self.trips() * chunk + reducing) + subtotals * SUBTOTAL
    }

    fn waits(&self) -> Waits {
        let (Variant { spec, schedule, .. }, turns) = (self.variant, self.turns());
        let is_late = |tensor| !spec.phases.load.inputs.has(tensor) && !spec.outputs().has(tensor);
        let reads_late = self.changing().any(is_late) && !(schedule.hints.early_inputs && self.trips() == 1.0);
        let barriers = match schedule.tiling {
            Tiling::Interleaved { .. } => INTERLEAVED_BARRIERS,
            Tiling::Rows { team, .. } => f64::from(team > WARP),
        };
        Waits {
            chunks: turns * self.trips() + self.reread_chunks(),
            late_inputs: f64::from(reads_late) * turns * self.trips(),
            barriers: turns * self.levels() * barriers,
            cluster: f64::from(schedule.cluster() > 1) * self.levels(),
            grid: f64::from(schedule.is_cooperative()) * self.levels(),
        }
    }
}
