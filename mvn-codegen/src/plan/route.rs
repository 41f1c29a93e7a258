//! From a strategy to the launches that carry it out.

use std::ops::Range;
use std::sync::Arc;

use super::{Calls, Plan, Strategy, Totals};
use crate::schedule::{Access, Grid, Slot, Subtotals, Turns, VECTOR_BYTES};
use crate::{
    Apart, Extent, Geometry, Gpu, LenRange, Operand, Operands, Problem, Schedule, Sharing, Sink, Spec, Tiling, Variant,
};

/// The launches for the calls that meet some conditions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Route {
    pub calls: Calls,
    pub len: LenRange,
    /// The tensors that must be aligned, and to how many bytes.
    pub alignments: Vec<(Operand, u64)>,
    /// What the first launches leave in the workspace for each set, for the passes that only sum.
    pub workspace_per_set: u64,
    pub has_workspace: bool,
    pub launches: Vec<Launch>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Launch {
    pub variant: usize,
    pub slots: Vec<Slot>,
    pub sink: Sink,
    pub leaves_partials: bool,
    pub grid: Grid,
    pub pieces: Pieces,
    pub subtotal_sizes: Option<SubtotalSizes>,
    /// The columns of the subtotals that it leaves or adds up, and whether they are to be multiplied by the count.
    pub columns: (Extent, bool),
}

/// How many blocks share a set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pieces {
    Fixed(u32),
    /// As [`Sharing::Elastic`] says.
    Elastic(u32),
    /// As many as bring the whole launch to about this number of blocks.
    Filling(u32),
}

/// What sizes the subtotals that a launch leaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct SubtotalSizes {
    pub subtotals: Subtotals,
    /// The turns, and the blocks that the launch aims for.
    pub turns: Option<(Turns, u32)>,
}

/// One launch before it has a kernel.
struct Draft {
    spec: Arc<Spec>,
    geometry: Geometry,
    schedule: Schedule,
    measured: Range<usize>,
    sink: Sink,
    pieces: Pieces,
}

impl Plan {
    pub(super) fn add_route(&mut self, problem: &Problem, calls: Calls, strategy: &Strategy) {
        let (len, drafts) = (strategy.schedule.len, drafts(problem, strategy));
        let workspace_per_set = 4 * u64::from(drafts[0].spec.workspace_fields());
        let mut route =
            Route { calls, len, alignments: Vec::new(), workspace_per_set, has_workspace: false, launches: Vec::new() };
        for Draft { spec, geometry, schedule, measured, sink, pieces } in drafts {
            let variant = Variant { spec, geometry, schedule, measured, sink, sm: self.sm };
            let frame = variant.frame();
            // A launch aligns the workspace itself.
            for tensor in (variant.tiled() - Operand::WORKSPACE).filter(|_| schedule.aligned) {
                let bytes = match variant.access(tensor, &frame) {
                    Some(Access::Vector) => {
                        (u64::from(schedule.width) * variant.spec.dtype(tensor).bytes() as u64).min(VECTOR_BYTES)
                    }
                    Some(Access::Transposed(run)) => run * variant.spec.dtype(tensor).bytes() as u64,
                    Some(Access::Staged) => VECTOR_BYTES,
                    _ => continue,
                };
                if !route.alignments.contains(&(tensor, bytes)) {
                    route.alignments.push((tensor, bytes));
                }
            }
            let subtotal_sizes = Subtotals::of(&variant, &frame).map(|subtotals| SubtotalSizes {
                subtotals,
                turns: Turns::of(&variant, &frame).zip(strategy.totals.as_ref().map(|totals| totals.blocks)),
            });
            let summed = if sink == Sink::Totals { variant.spec.summed().first() } else { variant.finest_summed() };
            let columns = summed.map(|output| problem.geometry.columns(output)).unwrap_or_default();
            let (slots, grid, leaves_partials) = (variant.slots(), frame.grid, variant.leaves_partials());
            route.has_workspace |= leaves_partials || subtotal_sizes.is_some();
            route.launches.push(Launch {
                variant: self.intern(variant),
                slots,
                sink,
                leaves_partials,
                grid,
                pieces,
                subtotal_sizes,
                columns,
            });
        }
        self.has_workspace |= route.has_workspace;
        self.routes.push(route);
    }

    /// A cooperative launch must be resident all at once on the GPU that runs it, which may not be the `planned` one.
    pub(super) fn resize_cooperative(&mut self, planned: &Gpu, actual: &Gpu) {
        for launch in self.routes.iter_mut().flat_map(|route| &mut route.launches) {
            if let (Pieces::Filling(blocks), true) =
                (&mut launch.pieces, self.variants[launch.variant].schedule.is_cooperative())
            {
                *blocks = *blocks / planned.multiprocessors * actual.multiprocessors;
            }
        }
    }

    fn intern(&mut self, variant: Variant) -> usize {
        self.variants.iter().position(|known| *known == variant).unwrap_or_else(|| {
            Arc::make_mut(&mut self.variants).push(variant);
            self.variants.len() - 1
        })
    }
}

fn drafts(problem: &Problem, strategy: &Strategy) -> Vec<Draft> {
    let Some(Totals { apart, blocks, adding }) = &strategy.totals else { return over_sets(problem, strategy.schedule) };
    let total = |problem: &Problem, outputs: Operands, schedule| {
        // One kernel serves any shape.
        let (spec, geometry) = (Arc::new(problem.spec.totals(outputs)), Geometry::default());
        Draft {
            spec,
            geometry,
            schedule,
            measured: 0..0,
            sink: Sink::Totals,
            pieces: Pieces::Fixed(outputs.count() as u32),
        }
    };
    if apart.is_empty() {
        let totals = problem.summed_alike().into_iter().zip(adding).map(|(outputs, &it)| total(problem, outputs, it));
        return over_sets(problem, strategy.schedule).into_iter().chain(totals).collect();
    }
    let Apart { stored, summing } = problem.apart();
    let pass = |(problem, (&schedule, &adding)): (&Problem, (&Schedule, _))| {
        let regrouped = match schedule.tiling {
            Tiling::Rows { .. } => problem.regrouped(),
            Tiling::Interleaved { .. } => problem.interleaved_for_summing(),
        };
        let sum = Draft::of(&regrouped, schedule, 0..0, Sink::Subtotals, Pieces::Filling(*blocks));
        [sum, total(problem, problem.spec.summed(), adding)]
    };
    let passes = summing.iter().zip(apart.iter().zip(adding)).flat_map(pass);
    stored.iter().flat_map(|stored| over_sets(stored, strategy.schedule)).chain(passes).collect()
}

/// The launches that reduce over each set, or use the result.
fn over_sets(problem: &Problem, schedule: Schedule) -> Vec<Draft> {
    let depth = problem.spec.phases.depth();
    // The kernels of a split do not depend on its grids.
    let sharing = if matches!(schedule.sharing, Sharing::Split { .. }) { Sharing::Alone } else { schedule.sharing };
    let draft = |measured, sink, pieces| Draft::of(problem, Schedule { sharing, ..schedule }, measured, sink, pieces);
    let applying = |blocks| if problem.spec.has_last_pass() { Pieces::Filling(blocks) } else { Pieces::Fixed(1) };
    let whole = |pieces| vec![draft(0..depth, Sink::Outputs, pieces)];
    match schedule.sharing {
        Sharing::Split { measure_blocks, apply_blocks } => {
            let measure = |level| draft(level..level + 1, Sink::Partials, Pieces::Filling(measure_blocks));
            (0..depth).map(measure).chain([draft(depth..depth, Sink::Outputs, applying(apply_blocks))]).collect()
        }
        _ if depth == 0 => whole(applying(1)),
        Sharing::Alone | Sharing::Cluster(_) => whole(Pieces::Fixed(schedule.cluster())),
        Sharing::Elastic { blocks, .. } => whole(Pieces::Elastic(blocks)),
        Sharing::Cooperative { blocks } => whole(Pieces::Filling(blocks)),
    }
}

impl Route {
    /// For symbols that have these `values`, and that the route admits.
    pub fn given(&self, values: &[u64]) -> Self {
        let sizes = |SubtotalSizes { subtotals, turns }| SubtotalSizes {
            subtotals: subtotals.given(values),
            turns: turns.map(|(turns, blocks)| (turns.given(values), blocks)),
        };
        let mut route = Self { len: LenRange::ALL, ..self.clone() };
        for Launch { grid, subtotal_sizes, columns: (columns, _), .. } in &mut route.launches {
            (*grid, *subtotal_sizes, *columns) = (grid.given(values), subtotal_sizes.map(sizes), columns.given(values));
        }
        route
    }
}

impl Draft {
    fn of(problem: &Problem, schedule: Schedule, measured: Range<usize>, sink: Sink, pieces: Pieces) -> Self {
        Self { spec: problem.spec.clone(), geometry: problem.geometry.clone(), schedule, measured, sink, pieces }
    }
}
