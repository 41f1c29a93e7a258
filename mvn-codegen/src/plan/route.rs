//! From a strategy to the launches that carry it out.

use super::{Plan, Split, Strategy};
use crate::geometry::merged;
use crate::schedule::{Access, Grid, Slot, Subtotals, Turns, VECTOR_BYTES};
use crate::{
    Dim, Extent, Geometry, Gpu, LenRange, PerRole, Problem, Role, Schedule, Sink, Source, Spec, Step, Tiling, Variant,
    volume,
};

/// The launches for the calls that meet some conditions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Route {
    /// The first and the last count.
    pub counts: (u64, u64),
    pub len: LenRange,
    /// The tensors that must be aligned, and to how many bytes.
    pub alignments: Vec<(Role, u64)>,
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
struct Stage {
    spec: Spec,
    schedule: Schedule,
    source: Source,
    sink: Sink,
    pieces: Pieces,
}

impl Plan {
    pub(super) fn add_route(&mut self, problem: &Problem, counts: (u64, u64), strategy: Strategy) {
        let mut route = Route { counts, len: strategy.schedule.len, alignments: Vec::new(), launches: Vec::new() };
        for Stage { spec, schedule, source, sink, pieces } in stages(problem, strategy) {
            let geometry = match (sink, schedule.tiling, spec.summed().next()) {
                (Sink::Subtotals, Tiling::Rows { .. }, Some(role)) => problem.geometry.regrouped(role),
                _ => problem.geometry.clone(),
            };
            let open_len = problem.open_len;
            let variant = Variant { spec, geometry, open_len, schedule, source, sink, sm: self.sm };
            let frame = variant.frame();
            for (role, dtype) in spec.tensors().filter(|_| schedule.aligned) {
                let bytes = match variant.access(role, &frame) {
                    Some(Access::Vector) => (u64::from(schedule.width) * dtype.bytes() as u64).min(VECTOR_BYTES),
                    Some(Access::Staged) => VECTOR_BYTES,
                    _ => continue,
                };
                if !route.alignments.contains(&(role, bytes)) {
                    route.alignments.push((role, bytes));
                }
            }
            let subtotal_sizes = Subtotals::of(&variant, &frame).map(|subtotals| SubtotalSizes {
                subtotals,
                turns: Turns::of(&variant, &frame).zip(strategy.totals.map(|totals| totals.blocks)),
                columns: problem.gradient_columns(subtotals.role),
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

fn stages(problem: &Problem, Strategy { schedule, split, totals }: Strategy) -> Vec<Stage> {
    let spec = problem.spec;
    let Some(totals) = totals else { return over_sets(spec, schedule, split) };
    let total = |mut spec: Spec| {
        let pieces = Pieces::Fixed(spec.summed().count() as u32);
        // One kernel serves all that leave the same gradients' subtotals.
        spec.dtypes = PerRole::from_fn(|role| spec.dtypes[role].filter(|_| role.summed_for().is_some()));
        Stage { spec, schedule: totals.schedule, source: Source::Partials, sink: Sink::Totals, pieces }
    };
    let Some(apart) = totals.apart else {
        return over_sets(spec, schedule, split).into_iter().chain([total(spec)]).collect();
    };
    let dx = spec.has(Role::Dx).then(|| over_sets(without(spec, &[Role::Dscale, Role::Dbias]), schedule, split));
    let pieces = Pieces::Filling(totals.blocks);
    let pass = |(spec, schedule)| {
        [Stage { spec, schedule, source: Source::Given, sink: Sink::Subtotals, pieces }, total(spec)]
    };
    dx.into_iter().flatten().chain(problem.passes_apart().into_iter().zip(apart).flat_map(pass)).collect()
}

fn without(mut spec: Spec, roles: &[Role]) -> Spec {
    roles.iter().for_each(|&role| spec.dtypes[role] = None);
    spec
}

/// The launches that reduce over each set, or use the result.
fn over_sets(spec: Spec, schedule: Schedule, split: Option<Split>) -> Vec<Stage> {
    let stage = |source, sink, pieces| Stage { spec, schedule, source, sink, pieces };
    let (whole, single) = (Pieces::Fixed(schedule.cluster), Pieces::Fixed(1));
    let measure = |split: Split| stage(Source::Measure, Sink::Partials, Pieces::Filling(split.measure_blocks));
    let filling = |source| stage(source, Sink::Normalize, Pieces::Filling(split.map_or(1, |split| split.apply_blocks)));
    match (spec.flags.step, split) {
        (Step::Normalize | Step::Backward, None) => vec![stage(Source::Measure, Sink::Normalize, whole)],
        (Step::Normalize | Step::Backward, Some(_)) if schedule.cooperative => vec![filling(Source::Measure)],
        (Step::Normalize | Step::Backward, Some(split)) => vec![measure(split), filling(Source::Partials)],
        (Step::Moments, None) => vec![stage(Source::Measure, Sink::Moments, whole)],
        (Step::Moments, Some(split)) => vec![measure(split), stage(Source::Partials, Sink::Moments, single)],
        (Step::Merge(_), _) => vec![stage(Source::Given, Sink::Moments, single)],
        (Step::Apply | Step::ApplyStored, _) => vec![filling(Source::Given)],
    }
}

impl Geometry {
    /// The same elements for a pass that only sums `gradient`, and so has no use for the sets.
    ///
    /// A row is the innermost dimensions, as far as the gradient is broadcast over all of them or over none. The others
    /// that it is broadcast over come first, where teams take them in turns. Thus every term meets a sum in a register.
    pub(super) fn regrouped(&self, gradient: Role) -> Self {
        let is_summed = |dim: &Dim| dim.strides[gradient] == Extent::ZERO;
        let mut kept = [&self.kept[..], &self.reduced].concat();
        // What x is broadcast over goes outermost.
        kept.sort_by_key(|dim| std::cmp::Reverse(dim.strides[Role::X].at(2).wrapping_sub(1)));
        let row = kept.chunk_by(|outer, inner| is_summed(outer) == is_summed(inner)).next_back().map_or(0, <[_]>::len);
        let reduced = kept.split_off(kept.len() - row);
        kept.sort_by_key(|dim| !is_summed(dim));
        Self { outer: self.outer, kept, reduced }
    }
}

impl Problem {
    /// What each pass computes, where dscale and dbias are summed apart from dx.
    pub(super) fn passes_apart(&self) -> Vec<Spec> {
        let both = without(self.spec, &[Role::Dx, Role::Dsum]);
        match self.gradients_are_alike() {
            true => vec![both],
            false => [Role::Dbias, Role::Dscale].map(|other| without(both, &[other])).to_vec(),
        }
    }

    /// Whether dscale and dbias, if there are both, are sums over the same dimensions.
    pub(super) fn gradients_are_alike(&self) -> bool {
        let dims = self.geometry.kept.iter().chain(&self.geometry.reduced);
        let mut strides = dims.map(|dim| &dim.strides).chain([&self.geometry.outer]);
        self.spec.summed().count() < 2 || strides.all(|strides| strides[Role::Dscale] == strides[Role::Dbias])
    }

    /// The elements of dscale or dbias, and whether that is for each step of the outer dimension.
    pub(super) fn gradient_columns(&self, role: Role) -> (Extent, bool) {
        let dims = [&self.geometry.kept, &self.geometry.reduced].into_iter().flat_map(|dims| merged(dims, &[role]));
        let own: Vec<Dim> = dims.filter(|dim| dim.strides[role] != Extent::ZERO).collect();
        (volume(&own), self.geometry.outer[role] != Extent::ZERO)
    }
}
