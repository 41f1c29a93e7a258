//! From a strategy to the launches that carry it out.

use std::ops::Range;
use std::sync::Arc;

use super::{Plan, Split, Strategy};
use crate::geometry::merged;
use crate::schedule::{Access, Grid, Slot, Subtotals, Turns, VECTOR_BYTES};
use crate::{
    Dim, Extent, Geometry, Gpu, LenRange, Operand, Operands, Problem, Schedule, Sink, Spec, Tiling, Variant, volume,
};

/// The launches for the calls that meet some conditions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Route {
    /// The first and the last count.
    pub counts: (u64, u64),
    pub len: LenRange,
    /// The tensors that must be aligned, and to how many bytes.
    pub alignments: Vec<(Operand, u64)>,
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
}

/// How many blocks share a set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pieces {
    Fixed(u32),
    /// As many as bring the whole launch to about this number of blocks.
    Filling(u32),
}

/// What sizes the subtotals that a launch leaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct SubtotalSizes {
    pub subtotals: Subtotals,
    /// The turns, and the blocks that the launch aims for.
    pub turns: Option<(Turns, u32)>,
    /// A gradient's elements, and whether that is for each step of the outer dimension.
    pub columns: (Extent, bool),
}

/// One launch before it has a kernel.
struct Draft {
    spec: Arc<Spec>,
    schedule: Schedule,
    measured: Range<usize>,
    sink: Sink,
    pieces: Pieces,
}

impl Plan {
    pub(super) fn add_route(&mut self, problem: &Problem, counts: (u64, u64), strategy: Strategy) {
        let mut route = Route { counts, len: strategy.schedule.len, alignments: Vec::new(), launches: Vec::new() };
        for Draft { spec, schedule, measured, sink, pieces } in drafts(problem, strategy) {
            let geometry = match (sink, schedule.tiling, spec.summed().first()) {
                (Sink::Subtotals, Tiling::Rows { .. }, Some(tensor)) => problem.geometry.regrouped(tensor, spec.lead()),
                _ => problem.geometry.clone(),
            };
            let open_len = problem.open_len;
            let variant = Variant { spec, geometry, open_len, schedule, measured, sink, sm: self.sm };
            let frame = variant.frame();
            for tensor in variant.tiled().filter(|_| schedule.aligned) {
                let bytes = match variant.access(tensor, &frame) {
                    Some(Access::Vector) => {
                        (u64::from(schedule.width) * variant.spec.dtype(tensor).bytes() as u64).min(VECTOR_BYTES)
                    }
                    Some(Access::Staged) => VECTOR_BYTES,
                    _ => continue,
                };
                if !route.alignments.contains(&(tensor, bytes)) {
                    route.alignments.push((tensor, bytes));
                }
            }
            let subtotal_sizes = Subtotals::of(&variant, &frame).map(|subtotals| SubtotalSizes {
                subtotals,
                turns: Turns::of(&variant, &frame).zip(strategy.totals.map(|totals| totals.blocks)),
                columns: problem.gradient_columns(subtotals.output),
            });
            let (slots, grid, leaves_partials) = (variant.slots(), frame.grid, variant.leaves_partials());
            self.needs_workspace |= leaves_partials || subtotal_sizes.is_some();
            route.launches.push(Launch {
                variant: self.intern(variant),
                slots,
                sink,
                leaves_partials,
                grid,
                pieces,
                subtotal_sizes,
            });
        }
        self.routes.push(route);
    }

    /// A cooperative launch must be resident all at once on the GPU that runs it, which may not be the `planned` one.
    pub(super) fn resize_cooperative(&mut self, planned: &Gpu, actual: &Gpu) {
        for launch in self.routes.iter_mut().flat_map(|route| &mut route.launches) {
            if let (Pieces::Filling(blocks), true) =
                (&mut launch.pieces, self.variants[launch.variant].schedule.cooperative)
            {
                *blocks = *blocks / planned.multiprocessors * actual.multiprocessors;
            }
        }
    }

    fn intern(&mut self, variant: Variant) -> usize {
        self.variants.iter().position(|known| *known == variant).unwrap_or_else(|| {
            self.variants.push(variant);
            self.variants.len() - 1
        })
    }
}

fn drafts(problem: &Problem, Strategy { schedule, split, totals }: Strategy) -> Vec<Draft> {
    let spec = &problem.spec;
    let Some(totals) = totals else { return over_sets(spec, schedule, split) };
    // One kernel serves all that leave the same outputs' subtotals.
    let total = |spec: &Spec| Draft {
        spec: Arc::new(spec.totals()),
        schedule: totals.schedule,
        measured: 0..0,
        sink: Sink::Totals,
        pieces: Pieces::Fixed(spec.summed().count() as u32),
    };
    let Some(apart) = totals.apart else {
        return over_sets(spec, schedule, split).into_iter().chain([total(spec)]).collect();
    };
    let stores = spec.outputs() != spec.summed();
    let stored = stores.then(|| over_sets(&Arc::new(spec.without(spec.summed())), schedule, split));
    let pass = |(spec, schedule): (Arc<Spec>, Schedule)| {
        let (total, pieces) = (total(&spec), Pieces::Filling(totals.blocks));
        [Draft { spec, schedule, measured: 0..0, sink: Sink::Subtotals, pieces }, total]
    };
    stored.into_iter().flatten().chain(problem.passes_apart().into_iter().zip(apart).flat_map(pass)).collect()
}

/// The launches that reduce over each set, or use the result.
fn over_sets(spec: &Arc<Spec>, schedule: Schedule, split: Option<Split>) -> Vec<Draft> {
    let draft = |measured, sink, pieces| Draft { spec: spec.clone(), schedule, measured, sink, pieces };
    let applying = match spec.stored_by_element().is_empty() {
        true => Pieces::Fixed(1),
        false => Pieces::Filling(split.map_or(1, |split| split.apply_blocks)),
    };
    match (spec.phases.depth(), split) {
        (0, _) => vec![draft(0..0, Sink::Outputs, applying)],
        (depth, None) => vec![draft(0..depth, Sink::Outputs, Pieces::Fixed(schedule.cluster))],
        (depth, Some(split)) if schedule.cooperative => {
            vec![draft(0..depth, Sink::Outputs, Pieces::Filling(split.apply_blocks))]
        }
        (depth, Some(split)) => {
            let measure = |stage| draft(stage..stage + 1, Sink::Partials, Pieces::Filling(split.measure_blocks));
            (0..depth).map(measure).chain([draft(depth..depth, Sink::Outputs, applying)]).collect()
        }
    }
}

impl Geometry {
    /// The same elements for a pass that only sums `gradient`, and so has no use for the sets.
    ///
    /// A row is the innermost dimensions, as far as the gradient is broadcast over all of them or over none. The others
    /// that it is broadcast over come first, where teams take them in turns. Thus every term meets a sum in a register.
    pub(super) fn regrouped(&self, gradient: Operand, lead: Operand) -> Self {
        let is_summed = |dim: &Dim| dim.strides[gradient] == Extent::ZERO;
        let mut kept = [&self.kept[..], &self.reduced].concat();
        // What the lead input is broadcast over goes outermost.
        kept.sort_by_key(|dim| std::cmp::Reverse(dim.strides[lead].at(2).wrapping_sub(1)));
        let row = kept.chunk_by(|outer, inner| is_summed(outer) == is_summed(inner)).next_back().map_or(0, <[_]>::len);
        let reduced = kept.split_off(kept.len() - row);
        kept.sort_by_key(|dim| !is_summed(dim));
        Self { outer: self.outer, kept, reduced }
    }
}

impl Problem {
    /// What each pass computes, where outputs are summed apart from those that are stored.
    pub(super) fn passes_apart(&self) -> Vec<Arc<Spec>> {
        self.summed_alike().into_iter().map(|group| Arc::new(self.spec.without(self.spec.outputs() - group))).collect()
    }

    /// The summed outputs, in groups that are sums over the same dimensions.
    pub fn summed_alike(&self) -> Vec<Operands> {
        let (Geometry { outer, kept, reduced }, summed) = (&self.geometry, self.spec.summed());
        let strides = || kept.iter().chain(reduced).map(|dim| &dim.strides).chain([outer]);
        let like = |output| summed.such_that(|other| strides().all(|strides| strides[other] == strides[output]));
        summed
            .map(|output| (output, like(output)))
            .filter(|(output, group)| group.first() == Some(*output))
            .map(|it| it.1)
            .collect()
    }

    /// The elements of a summed output, and whether that is for each step of the outer dimension.
    pub(super) fn gradient_columns(&self, tensor: Operand) -> (Extent, bool) {
        let dims = [&self.geometry.kept, &self.geometry.reduced].into_iter().flat_map(|dims| merged(dims, tensor));
        let own: Vec<Dim> = dims.filter(|dim| dim.strides[tensor] != Extent::ZERO).collect();
        (volume(&own), self.geometry.outer[tensor] != Extent::ZERO)
    }
}
