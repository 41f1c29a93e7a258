//! Holds a call's outputs against the oracle.

use std::ops::Range;

use mvn_runtime::{Role, Step};
use rayon::prelude::*;

use crate::number::{QUANTIZED, largest};
use crate::oracle::{Exact, FINE, Moments, PIECE, adder, normalizer};
use crate::{Buffers, Case, Walks, gradient};

/// Success, or the first thing that is wrong.
pub type Verdict = Result<(), String>;

/// What f64 arithmetic may lose, relative to its operands.
const WIDE: f64 = 16.0 * f64::EPSILON;

/// Judges every output, and that nothing else was written.
pub fn judge(case: &Case, before: &Buffers, after: &Buffers) -> Verdict {
    let walks = case.walks();
    if let Some((role, byte)) = after.stray_write(before, &walks) {
        return Err(format!("byte {byte} of {role} was written, and is no element of an output"));
    }
    let buffer = |&role: &Role| if role.is_output() { after } else { before }.0.get(&case.holder(role));
    let buffers: Vec<_> = Role::ALL.iter().map(buffer).collect();
    let read = |role: Role, offset| buffers[role as usize].map(|buffer| buffer.value(offset));
    if case.step == Step::Backward {
        gradient::judge(case, &walks, &read)?;
    }
    let sets = walks.values().next().map_or(0, |walk| walk.sets);
    (0..sets).into_par_iter().with_min_len(64).try_for_each(|set| judge_set(case, &walks, set, 0..usize::MAX, &read))
}

/// Gives an input's element as it was, and an output's as it is; `None` for what the call has not or did not compute.
pub type Read<'a> = &'a (dyn Fn(Role, usize) -> Option<f64> + Sync);

/// Judges one set's statistics, and its elements at those of `members` that it has.
pub fn judge_set(case: &Case, walks: &Walks, set: usize, members: Range<usize>, read: Read) -> Verdict {
    let set = Set { case, walks, set, members, read };
    match case.step {
        Step::Merge(shards) => {
            let shards: Vec<_> = (0..shards).map(|shard| set.moments(Role::Shards, shard)).collect();
            set.check_moments(Moments::merge(&shards), WIDE)
        }
        Step::Moments => set.check_moments(set.measure().0, FINE),
        Step::Backward => set.check_stated(),
        _ if walks[&Role::X].len == 0 => set.check(Role::RowScale, |_| Exact::within(1.0, 0.0)),
        _ => {
            let (moments, overflows) = set.statistics();
            set.check_sum()?;
            let verdict = set.check_statistics(moments).and_then(|()| set.check_y(moments));
            let spoiled = || set.check_y(Moments { mean: f64::NAN, ..moments });
            verdict.or_else(|wrong| if overflows { spoiled().or(Err(wrong)) } else { Err(wrong) })?;
            set.check_stated()
        }
    }
}

struct Set<'a> {
    case: &'a Case,
    walks: &'a Walks,
    set: usize,
    members: Range<usize>,
    read: Read<'a>,
}

impl Set<'_> {
    /// The set's elements of a tensor, by position.
    fn of(&self, role: Role) -> impl Fn(usize) -> Option<f64> + Sync {
        let place = self.walks.get(&role).map(|walk| walk.set(self.set));
        move |member| (self.read)(role, place.as_ref()?(member).offset)
    }

    fn s(&self) -> impl Fn(usize) -> f64 + Sync {
        let (x, residual, add) = (self.of(Role::X), self.of(Role::Residual), adder(self.case));
        move |member| add(x(member).expect("x is an input"), residual(member))
    }

    fn members(&self, role: Role) -> impl IndexedParallelIterator<Item = usize> {
        let len = self.walks.get(&role).map_or(0, |walk| walk.len);
        let chosen = if role.is_elementwise() { self.members.start..self.members.end.min(len) } else { 0..len };
        chosen.into_par_iter().with_min_len(PIECE)
    }

    fn moments(&self, role: Role, shard: usize) -> Moments {
        let [count, mean, m2] = [0, 1, 2].map(|field| self.of(role)(3 * shard + field).expect("they are an input"));
        Moments { count, mean, m2 }
    }

    fn measure(&self) -> (Moments, bool) {
        Moments::measure(self.case, self.walks[&Role::X].len, self.s())
    }

    fn statistics(&self) -> (Moments, bool) {
        let stored = |role| self.of(role)(0).unwrap_or(0.0);
        match self.case.step {
            Step::Apply if self.case.mean => (self.moments(Role::GivenMoments, 0), false),
            Step::Apply => (self.moments(Role::GivenMoments, 0).about_zero(), false),
            Step::ApplyStored => {
                (Moments { count: 1.0, mean: stored(Role::GivenMean), m2: stored(Role::GivenVariance) }, false)
            }
            _ => self.measure(),
        }
    }

    /// `fault` says what a member should have been, if it is not that.
    fn require(&self, role: Role, fault: impl Fn(usize, f64) -> Option<(f64, f64)> + Sync) -> Verdict {
        let output = self.of(role);
        let complaint = self.members(role).find_map_first(|member| {
            let got = output(member)?;
            let (wanted, bound) = fault(member, got)?;
            Some(format!("{role} of set {} at {member} is {got:e}, not {wanted:.8e} ± {bound:.1e}", self.set))
        });
        complaint.map_or(Ok(()), Err)
    }

    fn check(&self, role: Role, exact: impl Fn(usize) -> Exact + Sync) -> Verdict {
        let Some(walk) = self.walks.get(&role) else { return Ok(()) };
        self.require(role, |member, got| {
            let exact = exact(member);
            (!exact.admits(walk.dtype, got)).then(|| (exact.value, exact.bound(walk.dtype)))
        })
    }

    fn check_sum(&self) -> Verdict {
        let s = self.s();
        self.require(Role::Sum, |member, got| {
            Some((s(member), 0.0)).filter(|&(s, _)| got != s && !(got.is_nan() && s.is_nan()))
        })
    }

    fn check_stated(&self) -> Verdict {
        self.case.stated.iter().try_for_each(|&(role, ref data, [absolute, relative])| {
            let place = self.walks[&role].set(self.set);
            self.require(role, |member, got| {
                let stated = data.at(place(member));
                let bound = absolute + relative * stated.abs();
                let agrees = (got - stated).abs() <= bound || (got.is_nan() && stated.is_nan());
                (!agrees).then_some((stated, bound))
            })
        })
    }

    /// Statistics may be off by what would move z by `t`, and by the rounding of the mean in f64.
    fn check_moments(&self, moments: Moments, t: f64) -> Verdict {
        let drift = t * moments.deviation() + WIDE * moments.mean.abs();
        let m2_drift = 2.0 * moments.count * moments.deviation() * drift;
        let fields = [(moments.count, 0.0), (moments.mean, drift.max(0.0)), (moments.m2, m2_drift)];
        self.check(Role::Moments, |field| Exact::within(fields[field].0, fields[field].1))
    }

    fn check_statistics(&self, moments: Moments) -> Verdict {
        let rstd = moments.rstd(self.case);
        self.check(Role::Mean, |_| Exact::within(moments.mean, FINE * moments.deviation().max(0.0)))?;
        self.check(Role::Rstd, |_| Exact::within(rstd, FINE * rstd))
    }

    fn check_y(&self, moments: Moments) -> Verdict {
        let (s, scale, bias) = (self.s(), self.of(Role::Scale), self.of(Role::Bias));
        let (normalize, dtype) = (normalizer(self.case, moments), self.case.dtype(Role::Y));
        let y = |member| normalize(s(member), scale(member).unwrap_or(1.0), bias(member).unwrap_or(0.0));
        if !QUANTIZED.contains(&dtype) {
            return self.check(Role::Y, y);
        }
        self.check(Role::RowScale, |_| {
            // Without its sign, NaN is the largest in the total order.
            let most = |of: fn(Exact) -> f64| self.members(Role::Y).map(|at| of(y(at)).abs()).max_by(f64::total_cmp);
            match most(|y| y.value).zip(most(|y| y.slack)) {
                None | Some((0.0, _)) => Exact::within(1.0, 0.0),
                Some((value, slack)) => Exact::within(value / largest(dtype), slack / largest(dtype)),
            }
        })?;
        let out_scale = self.of(Role::OutScale)(0).or(self.of(Role::RowScale)(0)).expect("a quantized y has a scale");
        self.check(Role::Y, |member| y(member).quantized(dtype, out_scale))
    }
}
