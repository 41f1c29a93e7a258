//! The few strategies that between them serve every count, `len` and alignment of a problem's calls.

use super::{Demand, LIMITS, MANY, Request, rows};
use crate::plan::Strategy;
use crate::schedule::Access;
use crate::{Gpu, LenRange, Problem, Step, Tiling};

/// The strategies in the order in which a call tries them, each with its first and last count.
pub(in crate::plan) fn strategies(problem: &Problem, gpu: &Gpu) -> Vec<((u64, u64), Strategy)> {
    let any = Request::any(problem, gpu);
    let every_count = |request: Request| ((0, u64::MAX), request.strategy());
    if matches!(problem.spec.step, Step::Merge(_)) {
        return vec![((0, u64::MAX), one_thread_for_each_set(problem, gpu))];
    }
    if problem.open_len {
        return any.ladder().into_iter().map(every_count).collect();
    }
    let mut tiers = any.tiers();
    if tiers.iter().any(|(_, strategy)| any.has_vector_access(strategy)) {
        // Unaligned tensors are rare, so they get one strategy for the counts that need a split, and one for the rest.
        let unaligned = |count| Request { aligned: false, count, ..any }.strategy();
        match tiers.iter().rfind(|(_, strategy)| strategy.split.is_some()).map(|(counts, _)| counts.1) {
            Some(last) if problem.spec.is_backward() && last < u64::MAX => {
                tiers.extend([((0, last), unaligned(1)), ((0, u64::MAX), unaligned(MANY))]);
            }
            last => tiers.push(((0, u64::MAX), unaligned(if last.is_some() { 1 } else { MANY }))),
        }
    }
    tiers
}

/// For a kernel that reads no elements.
pub(in crate::plan) fn one_thread_for_each_set(problem: &Problem, gpu: &Gpu) -> Strategy {
    let tiling = Tiling::Rows { team: 1, teams: problem.block.unwrap_or(128), peeled: false };
    Request::any(problem, gpu).schedule(tiling, 1, 1).into()
}

impl<'a> Request<'a> {
    pub fn any(problem: &'a Problem, gpu: &'a Gpu) -> Self {
        let (demand, limits) = (Demand::of(&problem.spec), LIMITS[0]);
        Self { problem, demand, limits, gpu, count: MANY, len: LenRange::ALL, aligned: true }
    }

    /// The ranges of counts that get the same strategy. They change at powers of two.
    fn tiers(self) -> Vec<((u64, u64), Strategy)> {
        let mut tiers: Vec<((u64, u64), Strategy)> = Vec::new();
        let last = if self.problem.batch.is_some() { MANY } else { 1 };
        for count in (0..=last.ilog2()).map(|power| 1 << power) {
            let (strategy, end) = (Self { count, ..self }.strategy(), if count == last { u64::MAX } else { count });
            match tiers.last_mut() {
                Some((counts, same)) if *same == strategy => counts.1 = end,
                before => {
                    let start = before.map_or(0, |(counts, _)| counts.1 + 1);
                    tiers.push(((start, end), strategy));
                }
            }
        }
        tiers
    }

    /// The few requests that between them cover every `len`.
    fn ladder(self) -> Vec<Self> {
        let (width, invariant) = (self.widest(), self.problem.spec.batch_invariant);
        let set_len = self.set_len();
        let grows = set_len.times_len && self.interleave().is_none();
        // Interleaved sets are split, unless they are too short for that.
        let unsplit = (set_len.times_len && !grows && self.measures())
            .then(|| (self.problem.least_piece_bytes() - 1) / self.problem.set_bytes().factor);
        let rungs = |vectors: &[u64], multiple| -> Vec<_> {
            let bounded = vectors.iter().filter(|_| grows).map(|vectors| vectors * width / set_len.factor);
            let mut maxima: Vec<_> =
                bounded.chain(unsplit).filter(|&max| max >= multiple).chain([LenRange::ALL.max]).collect();
            maxima.sort_unstable();
            maxima.dedup();
            maxima.into_iter().map(|max| LenRange { multiple, max }).collect()
        };
        let mut ladder = Vec::new();
        for len in rungs(&[32, 128, 512, rows::capacity(self, width)], width) {
            ladder.push(Self { len, ..self });
            ladder.extend(invariant.then_some(Self { len, aligned: false, ..self }));
        }
        ladder.extend(rungs(&[128], 1).into_iter().map(|len| Self { len, aligned: false, ..self }));
        ladder.sort_by_key(|rung| rung.len.max);
        ladder
    }

    fn has_vector_access(self, Strategy { schedule, totals, .. }: &Strategy) -> bool {
        // A pass that only sums has vectors of its own.
        totals.iter().flat_map(|totals| &totals.apart).any(|pass| pass.width > 1)
            || self.accesses(*schedule).iter().any(|&(_, access)| matches!(access, Access::Vector | Access::Staged))
    }
}
