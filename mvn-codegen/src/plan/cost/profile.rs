//! What a kernel does for each element and for each vector, counted from its schedule with no kernel generated.

use crate::geometry::volume;
use crate::graph::{Node, Usage};
use crate::plan::footprint::Footprint;
use crate::plan::sizing::Sizing;
use crate::plan::task::Draft;
use crate::problem::Columns;
use crate::ptx::WARP;
use crate::schedule::{Access, LINE_BYTES, VECTOR_BYTES};
use crate::{Extent, Operand, Sink, Spec, Tiling};

/// The least that L2 moves.
const SECTOR_BYTES: u64 = 32;

/// All that the estimate knows of a launch before it has a call's sizes.
#[derive(Clone, Copy, Debug)]
pub(in crate::plan) struct Profile {
    pub sizing: Sizing,
    /// The elements of a sample, as its sets and those of a set.
    pub(super) elements: [Extent; 2],
    /// Those of the smallest output that it sums.
    pub(super) columns: Option<Columns>,
    pub(super) block: Block,
    pub(super) traffic: Traffic,
    pub(super) steps: Steps,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Block {
    pub multiprocessors: u64,
    /// How many are resident on each.
    pub occupancy: u64,
    pub warps: f64,
    /// The chunks that it keeps from pass to pass.
    pub on_chip: f64,
    pub passes: f64,
    /// The levels that it reduces, and whether it merges the partials of an earlier launch.
    pub levels: f64,
    pub gathers: bool,
    /// For each level, whether it waits for its own warps, for its cluster, and for the whole grid.
    pub has_barrier: bool,
    pub is_clustered: bool,
    pub is_cooperative: bool,
    /// Whether it asks L2 for the sets of later blocks, and for its own next chunk.
    pub looks_ahead: bool,
    pub prefetches: bool,
    /// Whether it asks for some input only after a reduction.
    pub reads_late: bool,
    pub shifts_much: bool,
    pub is_staged: bool,
    pub is_backward: bool,
    /// Those of the lead input in one pixel.
    pub strip_bytes: u64,
    /// Whether it has several rows.
    pub has_teams: bool,
    /// The full vectors of a thread.
    pub vectors: f64,
}

/// For each element.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Traffic {
    /// The bytes of the streams, of those among them that each pass needs, and of the outputs.
    pub read: f64,
    pub reread: f64,
    pub written: f64,
    /// The *stretches* of adjacent bytes that a block reaches at a time.
    pub stretches: f64,
    /// Those that end within a cache line, and those that read or write only a part of a sector.
    pub shared_lines: f64,
    pub partial_reads: f64,
    pub partial_writes: f64,
}

/// What a thread does.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Steps {
    /// In each chunk: for its elements, and for its vectors.
    pub operations: f64,
    pub costly_operations: f64,
    pub deviations: f64,
    pub gathers: f64,
    pub masks: f64,
    pub shifts: f64,
    pub transposed_runs: f64,
    pub stashed: f64,
    pub looks_ahead: f64,
    /// In each turn: the values that it reduces over a strip, and the runs of a vector that have a sum for each.
    pub strip_values: f64,
    pub runs: f64,
    /// The sets whose partials it merges, which may be a fraction, and whether a cluster's blocks send it such.
    pub merged_sets: f64,
    pub merges_cluster: bool,
    /// Those that it writes.
    pub subtotals: f64,
}

impl Profile {
    /// `size` turns the kernel's sizes into those of the calls to estimate.
    pub fn of(Draft { kernel, sizing }: &Draft, size: impl Fn(Extent) -> Extent + Copy) -> Self {
        let (geometry, block) = (&kernel.variant.geometry, Block::of(kernel));
        let columns = kernel.variant.spec.summed().map(|it| geometry.columns(it).map(size));
        Self {
            sizing: sizing.map(size),
            elements: [&geometry.kept, &geometry.reduced].map(|dims| size(volume(dims))),
            columns: columns.min_by_key(|it| (it.is_per_count, it.own.factor)),
            traffic: Traffic::of(kernel),
            steps: Steps::of(kernel, sizing, &block),
            block,
        }
    }
}

impl Block {
    fn of(kernel @ Footprint { variant, frame, .. }: &Footprint) -> Self {
        let (spec, schedule, levels) = (&variant.spec, &variant.schedule, variant.measured.len() as f64);
        let bytes = u64::from(schedule.vectors * schedule.width) * spec.element_bytes();
        let early = variant.early_inputs(frame, kernel.has_one_chunk());
        Self {
            multiprocessors: kernel.task.gpu.multiprocessors.into(),
            occupancy: kernel.occupancy(),
            warps: (schedule.threads() / WARP).into(),
            on_chip: (schedule.stash + 1).into(),
            passes: levels + f64::from(variant.sink != Sink::Partials),
            levels,
            gathers: variant.gathers(),
            has_barrier: !matches!(schedule.tiling, Tiling::Rows { team: ..=WARP, .. }),
            is_clustered: schedule.cluster() > 1,
            is_cooperative: schedule.is_cooperative(),
            looks_ahead: schedule.hints.blocks_ahead > 0,
            prefetches: schedule.hints.trips_ahead > 0,
            reads_late: kernel.changing().any(|(it, _)| !(spec.phases.load.inputs | spec.outputs() | early).has(it)),
            shifts_much: kernel.shifts_much(),
            is_staged: schedule.is_staged(),
            strip_bytes: frame.grid.groups.each * frame.group_len * spec.element_bytes(),
            is_backward: spec.is_backward(),
            has_teams: matches!(schedule.tiling, Tiling::Rows { teams: 2.., .. }),
            vectors: bytes as f64 / VECTOR_BYTES as f64,
        }
    }
}

impl Traffic {
    fn of(kernel: &Footprint) -> Self {
        let (spec, mut traffic) = (&kernel.variant.spec, Self::default());
        for &(tensor, access) in kernel.accesses.iter().filter(|it| spec.tensor(it.0).usage != Usage::Weight) {
            let (bytes, is_stream) = (spec.dtype(tensor).bytes() as u64, spec.tensor(tensor).usage == Usage::Stream);
            *if is_stream { &mut traffic.read } else { &mut traffic.written } += bytes as f64;
            traffic.reread += f64::from(spec.phases.load.inputs.has(tensor)) * bytes as f64;
            let is_strided = kernel.is_strided(tensor, access);
            if let Some(elements) = kernel.stretch(access, is_strided) {
                // A team soon takes the rest of a row's lines, which another block must take for a strip.
                let cuts = |unit| (kernel.is_interleaved() || is_strided) && !(elements * bytes).is_multiple_of(unit);
                traffic.shared_lines += f64::from(cuts(LINE_BYTES)) / elements as f64;
                // The blocks of a cooperative launch keep in step, so their stretches join up.
                traffic.stretches += f64::from(!kernel.variant.schedule.is_cooperative()) / elements as f64;
                traffic.partial_reads += f64::from(is_stream && is_strided && cuts(SECTOR_BYTES)) / elements as f64;
                traffic.partial_writes += f64::from(!is_stream && cuts(SECTOR_BYTES)) / elements as f64;
            }
        }
        traffic
    }
}

impl Steps {
    fn of(kernel: &Footprint, sizing: &Sizing, block: &Block) -> Self {
        let (Spec { graph, phases, .. }, schedule) = (&*kernel.variant.spec, &kernel.variant.schedule);
        let (vectors, elements) = (f64::from(schedule.vectors), f64::from(schedule.vectors * schedule.width));
        let (passes, reductions) =
            (kernel.variant.passes(), || kernel.variant.measured.clone().flat_map(|it| phases.level(it)));
        let nodes = || passes.clone().flat_map(|pass| &pass.nodes).map(|&id| &graph[id]);
        let costly = nodes().filter(|node| matches!(node, Node::Apply(function, _) if !function.is_cheap())).count();
        let values: usize = reductions().map(|(_, reduction)| reduction.values.len()).sum();
        let mut steps = Self {
            operations: elements * (nodes().count() - costly) as f64,
            costly_operations: elements * costly as f64,
            deviations: elements * reductions().filter(|(_, it)| it.reducer.moves_pivots()).count() as f64,
            masks: vectors * f64::from(volume(&kernel.variant.geometry.reduced).constant().is_none()),
            stashed: vectors * f64::from(schedule.stash > 0),
            looks_ahead: vectors * f64::from(block.looks_ahead),
            strip_values: f64::from(kernel.is_interleaved()) * values as f64,
            runs: kernel.frame.runs(schedule.width.into()) as f64,
            merged_sets: sizing.grid.sets_per_block() as f64 / f64::from(schedule.threads()),
            merges_cluster: kernel.is_interleaved() && block.is_clustered,
            subtotals: sizing.subtotals.map_or(0, |it| it.planes * it.kept(schedule).sum::<u64>()) as f64,
            ..Self::default()
        };
        for (_, access) in kernel.changing() {
            match access {
                Access::Gather if schedule.width > 1 => steps.gathers += elements,
                Access::Shifted | Access::Straddle(_) => steps.shifts += vectors,
                Access::Vector if kernel.variant.measures_shifted() => steps.shifts += vectors,
                Access::Transposed(run) => steps.transposed_runs += elements / run as f64,
                Access::Vector | Access::Splat | Access::Staged | Access::Gather => {}
            }
        }
        steps
    }
}

impl Footprint<'_> {
    fn is_interleaved(&self) -> bool {
        matches!(self.variant.schedule.tiling, Tiling::Interleaved { .. })
    }

    /// The tensors that it reaches anew for each chunk.
    fn changing(&self) -> impl Iterator<Item = (Operand, Access)> {
        self.accesses.iter().copied().filter(|&(tensor, _)| !self.variant.is_invariant(tensor, &self.frame))
    }

    /// Whether neighbouring threads reach a stream or an output at places that lie apart.
    fn is_strided(&self, tensor: Operand, access: Access) -> bool {
        let stride = self.frame.tracks.iter().rfind(|dim| dim.size != Extent::ONE).map(|dim| dim.strides[tensor]);
        access == Access::Gather && stride.is_some_and(|stride| stride != Extent::ONE && stride != Extent::ZERO)
    }

    /// The adjacent elements of a stream or an output that a block reaches at a time; `None` if it has them all.
    fn stretch(&self, access: Access, is_strided: bool) -> Option<u64> {
        let (schedule, groups) = (&self.variant.schedule, self.frame.grid.groups);
        let elements = match (schedule.tiling, access) {
            // A block's rows then mostly lie side by side.
            (Tiling::Rows { teams: rows, .. } | Tiling::Interleaved { rows, .. }, _) if is_strided => rows,
            (Tiling::Interleaved { rows, .. }, Access::Transposed(_)) => rows * schedule.vectors,
            (Tiling::Interleaved { .. }, _) if groups.all.constant().is_some_and(|all| all <= groups.each) => {
                return None;
            }
            (Tiling::Interleaved { columns, .. }, _) => columns * schedule.width,
            (_, Access::Staged) => return None,
            (Tiling::Rows { team, .. }, Access::Gather) => team,
            (Tiling::Rows { team, .. }, _) => team * schedule.width,
        };
        Some(elements.into())
    }
}
