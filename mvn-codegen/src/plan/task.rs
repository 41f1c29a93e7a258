//! The tasks that a problem's launches carry out: all of it, or a part where outputs are summed apart.

use std::ops::Range;
use std::sync::OnceLock;

use super::demand::Demand;
use super::footprint::Footprint;
use super::sizing::Sizing;
use super::{Machine, Strategy, Totals};
use crate::graph::Scope;
use crate::schedule::Interleave;
use crate::{Apart, Gpu, Problem, Schedule, Sharing, Sink, Tiling, Variant};

/// A problem or a part of one, on a GPU.
pub(super) struct Task {
    pub problem: Problem,
    pub demand: Demand,
    /// The whole problem's tensors that have more than one value for a set, whether streams or weights.
    pub long_tensors: u64,
    pub gpu: Gpu,
}

/// A problem's tasks. Its parts are worked out once, and only if they are asked for.
pub(super) struct Tasks {
    pub whole: Task,
    pub machine: Machine,
    parts: OnceLock<Parts>,
}

/// The tasks of [`Problem::apart`].
pub(super) struct Parts {
    pub stored: Option<Task>,
    pub passes: Vec<Pass>,
}

/// A pass that only sums, with its elements arranged for each family.
pub(super) struct Pass {
    pub in_rows: Task,
    pub interleaved: Task,
}

/// One launch of a strategy, before it has a place in a plan.
pub(super) struct Draft<'a> {
    pub kernel: Footprint<'a>,
    pub sizing: Sizing,
}

impl Tasks {
    pub fn of(problem: &Problem, gpu: &Gpu) -> Self {
        let gpu = if problem.portable { gpu.portable() } else { *gpu }.plausible();
        let long_tensors =
            problem.spec.tensors().filter(|&it| problem.spec.tensor(it).scope > Scope::Set).count() as u64;
        Self {
            whole: Task { demand: Demand::of(problem), problem: problem.clone(), long_tensors, gpu },
            machine: Machine::of(&gpu),
            parts: OnceLock::new(),
        }
    }

    /// The launches of a strategy that reach elements, in order.
    pub fn drafts(&self, &Strategy { schedule, ref totals }: &Strategy) -> Vec<Draft<'_>> {
        match totals {
            Some(Totals { apart, blocks, .. }) if !apart.is_empty() => {
                let Parts { stored, passes } = self.parts();
                let passes = passes.iter().zip(apart).map(|(pass, &schedule)| pass.draft(schedule, *blocks));
                stored.iter().flat_map(|stored| stored.drafts(schedule, 0)).chain(passes).collect()
            }
            _ => self.whole.drafts(schedule, totals.as_ref().map_or(0, |totals| totals.blocks)),
        }
    }

    pub fn parts(&self) -> &Parts {
        self.parts.get_or_init(|| {
            let (Apart { stored, summing }, task) = (self.whole.problem.apart(), |it| self.whole.part(it));
            let pass =
                |it: &Problem| Pass { in_rows: task(it.regrouped()), interleaved: task(it.interleaved_for_summing()) };
            Parts { stored: stored.map(task), passes: summing.iter().map(pass).collect() }
        })
    }
}

impl Pass {
    /// The launch of this `schedule`, which aims for so many `blocks`.
    pub fn draft(&self, schedule: Schedule, blocks: u32) -> Draft<'_> {
        let task = if matches!(schedule.tiling, Tiling::Rows { .. }) { &self.in_rows } else { &self.interleaved };
        task.draft(task.kernel(schedule, 0..0, Sink::Subtotals), Sharing::Alone, blocks)
    }
}

impl Task {
    fn part(&self, problem: Problem) -> Self {
        Self { demand: Demand::of(&problem), problem, ..*self }
    }

    /// The launches that reduce over each set, or use the result. Where teams take turns, they aim for `seated` blocks.
    pub fn drafts(&self, schedule: Schedule, seated: u32) -> Vec<Draft<'_>> {
        let (depth, sharing) = (self.problem.spec.phases.depth(), schedule.sharing);
        let Sharing::Split { .. } = sharing else {
            return vec![self.draft(self.whole_kernel(schedule), sharing, seated)];
        };
        // The kernels of a split do not depend on its grids.
        let kernel = |measured, sink| self.kernel(Schedule { sharing: Sharing::Alone, ..schedule }, measured, sink);
        let measuring = (0..depth).map(|level| kernel(level..level + 1, Sink::Partials));
        measuring.chain([kernel(depth..depth, Sink::Outputs)]).map(|it| self.draft(it, sharing, seated)).collect()
    }

    fn draft<'a>(&self, kernel: Footprint<'a>, sharing: Sharing, seated: u32) -> Draft<'a> {
        Draft { sizing: Sizing::of(&self.problem, &kernel.variant, &kernel.frame, sharing, seated), kernel }
    }

    /// The kernel that measures every level, and writes the outputs.
    pub fn whole_kernel(&self, schedule: Schedule) -> Footprint<'_> {
        self.kernel(schedule, 0..self.problem.spec.phases.depth(), Sink::Outputs)
    }

    pub fn kernel(&self, schedule: Schedule, measured: Range<usize>, sink: Sink) -> Footprint<'_> {
        let (spec, geometry) = (self.problem.spec.clone(), self.problem.geometry.clone());
        Footprint::of(self, Variant { spec, geometry, schedule, measured, sink, sm: self.gpu.architecture() })
    }

    /// The sets, if they alternate in memory.
    pub fn interleave(&self) -> Option<Interleave<'_>> {
        Interleave::of(&self.problem.geometry, self.problem.spec.lead())
    }
}
