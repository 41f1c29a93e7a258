//! The few strategies that between them serve every count, `len` and alignment of a problem's calls.

use super::{Demand, LIMITS, MANY, Request, Rung};
use crate::geometry::volume;
use crate::plan::{Calls, Strategy};
use crate::{Gpu, LenRange, Path, Problem, Step, Tiling};

/// The strategies in the order in which a call tries them, each with the calls that it is for.
pub(in crate::plan) fn strategies(problem: &Problem, gpu: &Gpu) -> Vec<(Calls, Strategy)> {
    let any = Request::any(problem, gpu);
    if matches!(problem.spec.step, Step::Merge(_)) {
        return vec![(Calls::ALL, one_thread_for_each_set(problem, gpu))];
    }
    if any.has_open_sets() {
        return any.ladder();
    }
    let mut tiers: Vec<_> = match any.kept_symbols().is_empty() {
        true => any.tiers(),
        false => {
            let classes = any.aligned_classes(LenRange { max: LenRange::NARROW, ..LenRange::ALL });
            classes.into_iter().flat_map(Request::tiers).collect()
        }
    };
    if tiers.iter().any(|(_, strategy)| strategy.schedule.len != LenRange::ALL || any.has_vector_access(strategy)) {
        // Unaligned tensors are rare, so they get one strategy for the counts that need a split, and one for the rest.
        let unaligned = |count| Request { aligned: false, count, ..any }.strategy();
        match tiers
            .iter()
            .rfind(|(_, strategy)| strategy.schedule.meets_in_workspace())
            .map(|(calls, _)| *calls.samples.end())
        {
            Some(last) if problem.spec.is_backward() && last < MANY => {
                tiers
                    .extend([(Calls { samples: 0..=last, ..Calls::ALL }, unaligned(1)), (Calls::ALL, unaligned(MANY))]);
            }
            last => tiers.push((Calls::ALL, unaligned(if last.is_some() { 1 } else { MANY }))),
        }
    }
    tiers
}

/// For a kernel that reads no elements.
pub(in crate::plan) fn one_thread_for_each_set(problem: &Problem, gpu: &Gpu) -> Strategy {
    let tiling = Tiling::Rows { team: 1, teams: problem.block.unwrap_or(128), path: Path::Direct };
    Request::any(problem, gpu).schedule(tiling, 1, 1).into()
}

impl<'a> Request<'a> {
    pub fn any(problem: &'a Problem, gpu: &'a Gpu) -> Self {
        let (demand, limits) = (Demand::of(problem), LIMITS[0]);
        Self {
            problem,
            demand,
            limits,
            gpu,
            count: MANY,
            len: LenRange::ALL,
            aligned: true,
            rung: None,
            limits_subtotals: false,
        }
    }

    /// Whether the number of sets can differ from call to call.
    pub fn has_many_counts(self) -> bool {
        self.problem.batch.is_some() || !self.kept_symbols().is_empty()
    }

    /// Those that the request's kernels can take.
    pub fn calls(self) -> Calls {
        let is_narrow = self.len.max <= LenRange::NARROW && !self.kept_symbols().is_empty();
        let most = if is_narrow { LenRange::NARROW / volume(&self.problem.geometry.kept).factor } else { u64::MAX };
        Calls { samples: 0..=most, ..Calls::ALL }
    }

    /// The ranges of counts that get the same strategy. They change at powers of two.
    fn tiers(self) -> Vec<(Calls, Strategy)> {
        let (mut tiers, most) = (Vec::<(Calls, Strategy)>::new(), *self.calls().samples.end());
        let last = if self.has_many_counts() { MANY } else { 1 };
        for count in (0..=last.ilog2()).map(|power| 1 << power) {
            let (strategy, end) =
                (Self { count, ..self }.strategy(), if count == last { most } else { count.min(most) });
            match tiers.last_mut() {
                Some((calls, same)) if *same == strategy => calls.samples = *calls.samples.start()..=end,
                before => {
                    let start = before.map_or(0, |(calls, _)| calls.samples.end() + 1);
                    tiers.push((Calls { samples: start..=end, ..Calls::ALL }, strategy));
                }
            }
        }
        tiers
    }

    /// The requests for aligned tensors within this range of `len`: for a multiple of a vector, if that gains anything,
    /// and for any. Even single elements gain from the range, since it lets them divide in 32 bits.
    pub fn aligned_classes(self, len: LenRange) -> Vec<Self> {
        let [whole, any] = [self.widest(), 1].map(|multiple| Self { len: LenRange { multiple, ..len }, ..self });
        let ways = |request: Self| {
            let schedule = Self { rung: self.has_open_sets().then_some(Rung::WithTrips), ..request }.preferred();
            (schedule.tiling, schedule.width, request.accesses(schedule))
        };
        let (of_whole, of_any) = (ways(whole), ways(any));
        // Planes have passes of their own for their sums either way, and then peeling costs them little.
        let is_peeled = matches!(of_any.0, Tiling::Rows { path: Path::Peeled, .. });
        let sums_apart = is_peeled && self.problem.is_grouped() && !self.problem.spec.summed().is_empty();
        (of_whole != of_any && !sums_apart).then_some(whole).into_iter().chain([any]).collect()
    }

    fn has_vector_access(self, Strategy { schedule, totals, .. }: &Strategy) -> bool {
        // A pass that only sums has vectors of its own.
        totals.iter().any(|totals| !totals.apart.is_empty())
            || self.accesses(*schedule).iter().any(|&(_, access)| access.needs_alignment())
    }
}
