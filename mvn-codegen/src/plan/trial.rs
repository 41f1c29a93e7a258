//! The strategies that could carry out one call, and what each is estimated to take. The tuners choose among these.

use super::calls::Measures;
use super::candidates::{Menu, Request};
use super::choice::{Cell, Contest, choose};
use super::cost::Profile;
use super::task::Tasks;
use super::{Call, Calls, Load, Machine, Plan, Strategy};
use crate::{ANY, Extent, Gpu, Problem, Schedule, Sizes, SpecError, Step};

/// A call with a layout's own sizes and with aligned tensors.
#[doc(hidden)]
pub struct Trial {
    tasks: Tasks,
    /// The values of the symbols, if the problem is [opened](Problem::opened).
    values: Option<Vec<u64>>,
    sizes: Sizes,
}

impl Problem {
    /// The sizes of a call with the layout's own; `None` if the layout leaves any open.
    pub fn own_sizes(&self) -> Option<Sizes> {
        (!self.open_len && self.batch != Some(ANY)).then(|| self.sizes(self.batch.unwrap_or(1), 1))
    }
}

impl Trial {
    /// With the kernels for exact sizes, or those of the `opened` problem. `None` if there is no such call, or if it
    /// reads no elements.
    pub fn new(problem: &Problem, gpu: &Gpu, opened: bool) -> Option<Self> {
        let reads_elements = problem.has_work() && !matches!(problem.spec.step, Step::Merge(_));
        let sizes = problem.own_sizes().filter(|sizes| reads_elements && sizes.count > 0)?;
        let (problem, values) = match opened.then(|| problem.opened()).flatten() {
            Some((open, values)) => (open, Some(values)),
            None => (problem.clone(), None),
        };
        Some(Self { tasks: Tasks::of(&problem, gpu), values, sizes })
    }

    /// Estimates by other constants than the GPU's own, as a fit does.
    pub fn estimate_by(&mut self, machine: Machine) {
        self.tasks.machine = machine;
    }

    /// Those that can take the call, the one with the least estimate first: the planner's, or with `wide` many more.
    /// They take no heed of batch invariance.
    pub fn candidates(&self, wide: bool) -> Vec<Strategy> {
        let (any, len) = (Request::of(&self.tasks.whole), self.values.as_ref().map_or(1, |values| values[0]));
        let length = self.length();
        let mut classes = any.aligned_classes().into_iter().filter(|it| it.len.contains(len) && length <= it.len.max);
        let request = classes.next().unwrap_or(Request { aligned: false, ..any });
        let contest =
            Contest::new(&self.tasks, request, if wide { Menu::Wide } else { Menu::Usual }, |size| self.size(size));

        let cell = Cell::of_call(self.sizes, length);
        let time = contest.timer(&cell);
        let mut timed: Vec<_> =
            contest.candidates.iter().map(|it| (time(it), it)).filter(|it| it.0.is_finite()).collect();
        timed.sort_by(|a, b| a.0.total_cmp(&b.0));
        timed.into_iter().map(|(_, candidate)| contest.strategy(candidate, &cell)).collect()
    }

    /// The planner's choice.
    pub fn planned(&self) -> Result<Strategy, SpecError> {
        let call = Call { addresses: Default::default(), sizes: self.sizes, epsilon: 0.0, alpha: 0.0 };
        let length = self.length();
        for (calls, strategy) in choose(&self.tasks).strategies.into_iter().filter(|it| it.0.lengths.contains(&length))
        {
            if self.route(calls, &strategy)?.admits(&call) {
                return Ok(strategy);
            }
        }
        unreachable!("a plan takes every call")
    }

    /// A plan with only this `strategy`.
    pub fn plan(&self, strategy: &Strategy) -> Result<Plan, SpecError> {
        self.route(Calls::ALL, strategy)
    }

    /// What the launches of this `strategy` ask of the GPU.
    pub fn loads(&self, strategy: &Strategy) -> Vec<Load> {
        let profiles: Vec<_> =
            self.tasks.drafts(strategy).iter().map(|it| Profile::of(it, |size| self.size(size))).collect();
        Load::of(&profiles, self.sizes).collect()
    }

    /// The hint that makes the blocks of a `schedule` look this many `bytes` ahead.
    pub fn blocks_ahead(&self, schedule: &Schedule, bytes: u64) -> u32 {
        Request::of(&self.tasks.whole).blocks_ahead(schedule, bytes)
    }

    /// The problem's own `plan`, but with one of the candidates for the calls of these sizes.
    pub fn preferring(&self, mut plan: Plan, candidate: &Strategy) -> Plan {
        let calls = Calls { samples: self.sizes.count..=self.sizes.count, ..Calls::ALL };
        plan.add_route(&self.tasks, calls, candidate);
        plan.routes.rotate_right(1);
        plan
    }

    /// As [`Calls`] has it.
    fn length(&self) -> u64 {
        self.size(Measures::of(&self.tasks.whole.problem.geometry).length).factor
    }

    fn size(&self, size: Extent) -> Extent {
        self.values.as_ref().map_or(size, |values| size.given(values))
    }

    fn route(&self, calls: Calls, strategy: &Strategy) -> Result<Plan, SpecError> {
        let mut plan = Plan::without_routes(&self.tasks.whole.problem, &self.tasks.whole.gpu)?;
        plan.add_route(&self.tasks, calls, strategy);
        Ok(self.values.as_ref().map(|values| plan.given(values)).unwrap_or(plan))
    }
}
