//! From a strategy to the launches that carry it out.

use std::sync::Arc;

use super::sizing::{Pieces, Sizing};
use super::task::{Draft, Tasks};
use super::{Calls, Plan, Strategy};
use crate::problem::Columns;
use crate::schedule::{Access, Slot, VECTOR_BYTES};
use crate::{Geometry, Gpu, LenRange, Operand, Operands, Problem, Schedule, Sink, Variant};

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
    pub work: Work,
    /// The columns of the subtotals that it leaves or adds up.
    pub columns: Columns,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(clippy::large_enum_variant, reason = "most launches are the large one, and a call reads it")]
pub(super) enum Work {
    Elements(Sizing),
    /// Each block adds up this many `columns` of the subtotals, for one of these `outputs`.
    Totals {
        columns: u32,
        outputs: u32,
    },
}

impl Plan {
    pub(super) fn add_route(&mut self, tasks: &Tasks, calls: Calls, strategy: &Strategy) {
        let (len, drafts) = (strategy.schedule.len, tasks.drafts(strategy));
        let workspace_per_set = 4 * u64::from(drafts[0].kernel.variant.spec.workspace_fields());
        let mut route =
            Route { calls, len, alignments: Vec::new(), workspace_per_set, has_workspace: false, launches: Vec::new() };
        let mut adding = strategy.totals.iter().flat_map(|totals| &totals.adding);
        for draft in drafts {
            let (problem, only_sums) = (&draft.kernel.task.problem, draft.kernel.variant.sink == Sink::Subtotals);
            self.add_launch(&mut route, draft);
            for &schedule in adding.by_ref().take(only_sums.into()) {
                self.add_totals(&mut route, problem, problem.spec.summed(), schedule);
            }
        }
        for (&schedule, outputs) in adding.zip(tasks.whole.problem.summed_alike()) {
            self.add_totals(&mut route, &tasks.whole.problem, outputs, schedule);
        }
        self.has_workspace |= route.has_workspace;
        self.routes.push(route);
    }

    fn add_launch(&mut self, route: &mut Route, Draft { kernel, sizing }: Draft) {
        let (variant, schedule) = (&kernel.variant, &kernel.variant.schedule);
        // A launch aligns the workspace itself.
        for &(tensor, access) in kernel.accesses.iter().filter(|it| schedule.aligned && it.0 != Operand::WORKSPACE) {
            let size = variant.spec.dtype(tensor).bytes() as u64;
            let bytes = match access {
                Access::Vector => (u64::from(schedule.width) * size).min(VECTOR_BYTES),
                Access::Transposed(run) => run * size,
                Access::Staged => VECTOR_BYTES,
                _ => continue,
            };
            if !route.alignments.contains(&(tensor, bytes)) {
                route.alignments.push((tensor, bytes));
            }
        }
        route.has_workspace |= sizing.leaves_partials || sizing.subtotals.is_some();
        let columns = variant.finest_summed().map(|output| variant.geometry.columns(output)).unwrap_or_default();
        route.launches.push(self.launch(kernel.variant, Work::Elements(sizing), columns));
    }

    /// Adds the launch that adds up the subtotals of some `outputs` which are summed alike.
    fn add_totals(&mut self, route: &mut Route, problem: &Problem, outputs: Operands, schedule: Schedule) {
        // One kernel serves any shape.
        let (spec, geometry) = (Arc::new(problem.spec.totals(outputs)), Geometry::default());
        let variant = Variant { spec, geometry, schedule, measured: 0..0, sink: Sink::Totals, sm: self.sm };
        let columns = schedule.threads() / variant.frame().grid.units.each as u32;
        let work = Work::Totals { columns, outputs: outputs.count() as u32 };
        let columns = outputs.first().map(|output| problem.geometry.columns(output)).unwrap_or_default();
        route.launches.push(self.launch(variant, work, columns));
    }

    fn launch(&mut self, variant: Variant, work: Work, columns: Columns) -> Launch {
        let slots = variant.slots();
        let variant = self.variants.iter().position(|known| *known == variant).unwrap_or_else(|| {
            Arc::make_mut(&mut self.variants).push(variant);
            self.variants.len() - 1
        });
        Launch { variant, slots, work, columns }
    }

    /// A cooperative launch must be resident all at once on the GPU that runs it, which may not be the `planned` one.
    pub(super) fn resize_cooperative(&mut self, planned: &Gpu, actual: &Gpu) {
        for launch in self.routes.iter_mut().flat_map(|route| &mut route.launches) {
            if let Work::Elements(Sizing { pieces: Pieces::InWaves { blocks, .. }, .. }) = &mut launch.work {
                *blocks = *blocks / planned.multiprocessors * actual.multiprocessors;
            }
        }
    }
}

impl Route {
    /// Those of the launches that reach elements.
    #[inline]
    pub fn sizings(&self) -> impl Iterator<Item = &Sizing> {
        self.launches.iter().filter_map(|it| if let Work::Elements(sizing) = &it.work { Some(sizing) } else { None })
    }

    /// For symbols that have these `values`, and that the route admits.
    pub fn given(&self, values: &[u64]) -> Self {
        let mut route = Self { len: LenRange::ALL, ..self.clone() };
        for Launch { work, columns, .. } in &mut route.launches {
            *columns = columns.map(|size| size.given(values));
            if let Work::Elements(sizing) = work {
                *sizing = sizing.map(|size| size.given(values));
            }
        }
        route
    }
}
