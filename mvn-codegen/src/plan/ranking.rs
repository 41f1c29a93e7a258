//! The strategies that could carry out one call, and what each is estimated to take. The tuners choose among these.

use super::{Call, Calls, Load, Machine, Plan, Strategy, rules};
use crate::{ANY, Gpu, Problem, Sizes, SpecError, Step};

impl Problem {
    /// The sizes of a call with the layout's own; `None` if the layout leaves any open.
    pub fn own_sizes(&self) -> Option<Sizes> {
        (!self.open_len && self.batch != Some(ANY)).then(|| self.sizes(self.batch.unwrap_or(1), 1))
    }
}

#[doc(hidden)]
impl Plan {
    /// The strategies that can carry out a call with the layout's own sizes and with aligned tensors. They take no heed
    /// of batch invariance.
    pub fn candidates(problem: &Problem, gpu: &Gpu) -> Vec<Strategy> {
        let reads_elements = problem.has_work() && !matches!(problem.spec.step, Step::Merge(_));
        let sizes = problem.own_sizes().filter(|sizes| reads_elements && sizes.count > 0);
        sizes.map_or_else(Vec::new, |sizes| rules::candidates(problem, &problem.allowed(gpu), sizes.count))
    }

    /// What the launches of such a call ask of `gpu`.
    pub fn loads(problem: &Problem, gpu: &Gpu, strategy: &Strategy) -> Result<Vec<Load>, SpecError> {
        let (plan, mut loads, mut merged) = (Self::with_strategy(problem, gpu, strategy.clone())?, Vec::new(), 0);
        if let Some(sizes) = problem.own_sizes() {
            let call = Call { addresses: Default::default(), sizes, epsilon: 0.0, alpha: 0.0 };
            plan.dispatch::<SpecError>(&call, |variant, grid, _| {
                loads.push(rules::load(problem, &gpu.plausible(), &plan.variants[variant], sizes, grid, merged));
                merged = grid[1];
                Ok(())
            })?;
        }
        Ok(loads)
    }

    /// The [candidates](Self::candidates), those with the least estimate first.
    pub fn ranked(problem: &Problem, gpu: &Gpu, machine: &Machine) -> Vec<Strategy> {
        let estimate = |strategy| Some((machine.time(&Self::loads(problem, gpu, &strategy).ok()?), strategy));
        let mut ranked: Vec<_> = Self::candidates(problem, gpu).into_iter().filter_map(estimate).collect();
        ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
        ranked.into_iter().map(|(_, strategy)| strategy).collect()
    }

    /// The problem's own plan, but with one of the candidates for the calls that it was listed for.
    pub fn preferring(mut self, problem: &Problem, candidate: &Strategy) -> Self {
        let count = problem.own_sizes().map_or(0, |sizes| sizes.count);
        self.add_route(problem, Calls { samples: count..=count, ..Calls::ALL }, candidate);
        self.routes.rotate_right(1);
        self
    }
}
