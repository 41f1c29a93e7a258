//! The heuristics. Thresholds come from sweeps on an H100; `docs/performance.md` says how to repeat them.

mod candidates;
mod common_order;
mod demand;
mod interleaved;
mod ladder;
mod load;
mod registers;
mod rows;
mod shaping;
mod tiers;
mod totals;

pub(super) use candidates::candidates;
pub(super) use load::load;
pub(super) use tiers::{one_thread_for_each_set, strategies};

use self::demand::Demand;
use self::ladder::{Depth, Rung};
use self::registers::{LIMITS, Limits};
use super::Strategy;
use crate::geometry::volume;
use crate::graph::Usage;
use crate::schedule::{Access, Frame, Interleave, VECTOR_BYTES};
use crate::{Extent, Gpu, LenRange, Operand, Problem, Schedule, Sink, Symbols, Variant};

/// Past this count, no rule changes its answer.
const MANY: u64 = 1 << 22;

/// Stands in for an open `len` that has no bound.
const LONG: u64 = 1 << 24;

/// Up to this much of x for each multiprocessor, a call is a decoding model's: all latency, and in L2 already.
const DECODE_BYTES: u64 = 16 << 10;

/// With this much in each block, three or four share a multiprocessor and hide each other's reductions.
const SMALL_SHARE_BYTES: u64 = 64 << 10;

/// Full vectors in a cache line. A prefetch of less costs as much as one of all.
const LINE_VECTORS: u64 = 8;

/// The calls that one strategy is wanted for.
#[derive(Clone, Copy)]
pub(super) struct Request<'a> {
    problem: &'a Problem,
    demand: Demand,
    limits: Limits,
    gpu: &'a Gpu,
    /// It also stands in for the open sizes that tell sets apart.
    count: u64,
    len: LenRange,
    aligned: bool,
    /// Set if the length of the sets is open.
    rung: Option<Rung>,
    /// Whether a call whose subtotals would be too many takes another strategy.
    limits_subtotals: bool,
}

impl<'a> Request<'a> {
    fn strategy(self) -> Strategy {
        if self.problem.spec.summed().is_empty() { self.over_sets().into() } else { totals::strategy(self) }
    }

    /// The schedule for all but the summed outputs.
    fn over_sets(self) -> Schedule {
        self.fitted().unwrap_or_else(|| {
            let least = Self { limits: LIMITS[LIMITS.len() - 1], ..self };
            least.with_every_register(least.preferred())
        })
    }

    /// The rules' choice within the widest limits at which a thread has enough registers, if there are such.
    fn fitted(self) -> Option<Schedule> {
        if let common @ Some(_) = self.in_common_order() {
            return common;
        }
        // Batch-invariant calls have one shape, so the neediest of them sets the limits for all.
        let invariant = self.problem.spec.batch_invariant;
        let neediest = if invariant { Self { aligned: false, count: 1, ..self } } else { self };
        let fitted = |request: Self| request.within_registers(request.preferred());
        let (limits, schedule) =
            LIMITS.into_iter().find_map(|limits| Some((limits, fitted(Self { limits, ..neediest })?)))?;
        let request = Self { limits, ..self };
        Some(if invariant {
            fitted(request).unwrap_or_else(|| request.with_every_register(request.preferred()))
        } else {
            schedule
        })
    }

    fn preferred(self) -> Schedule {
        let interleaved = || self.interleave().and_then(|sets| interleaved::schedule(self, sets));
        self.in_common_order().or_else(interleaved).unwrap_or_else(|| rows::schedule(self))
    }

    /// The same calls, for a part of the problem.
    fn for_part(self, problem: &'a Problem) -> Self {
        Self { problem, demand: Demand::of(problem), ..self }
    }

    /// Interleaved sets add up in an order that depends on their neighbours. With groups those are part of the
    /// operation, but with axes they are other sets, on which batch-invariant results must not depend. Those
    /// are interleaved only [in a common order](Self::in_common_order).
    fn interleave(self) -> Option<Interleave<'a>> {
        let allowed = self.problem.is_grouped() || !self.problem.spec.batch_invariant;
        // Only a row's threads hold whole blocks and runs.
        Interleave::of(&self.problem.geometry, self.lead()).filter(|_| allowed && !self.follows_last_axis())
    }

    fn lead(self) -> Operand {
        self.problem.spec.lead()
    }

    /// Whether there are blocks or rotations.
    fn follows_last_axis(self) -> bool {
        self.problem.spec.graph.period() > 1
    }

    /// The vectors of this width that a thread must hold together, since they have each other's rotation partners.
    fn bundle(self, width: u64) -> u64 {
        self.problem.spec.graph.bundle(width)
    }

    /// The number of reductions, each of which has its own scratch.
    fn reductions(self) -> u64 {
        self.problem.spec.phases.reductions.len().max(1) as u64
    }

    /// Elements in a full vector of the lead input.
    fn widest(self) -> u64 {
        VECTOR_BYTES / self.problem.spec.element_bytes()
    }

    /// The largest value of `extent` among the calls, but for the open sizes that tell sets apart.
    fn size(self, extent: Extent) -> u64 {
        extent.with_product(if extent.symbols.meets(self.set_len().symbols) { self.len.max.min(LONG) } else { 1 })
    }

    fn has_open_sets(self) -> bool {
        self.set_len().constant().is_none()
    }

    /// The open sizes that tell sets apart.
    fn kept_symbols(self) -> Symbols {
        volume(&self.problem.geometry.kept).symbols
    }

    fn measures(self) -> bool {
        self.problem.spec.phases.depth() > 0
    }

    /// The number of sets that decides a schedule. Batch-invariant bits may depend on the groups, which are part of the
    /// operation, and on no other number of sets.
    fn sets(self) -> u64 {
        match (self.problem.spec.batch_invariant, self.problem.is_grouped()) {
            (false, _) => self.all_sets(),
            (true, true) => Self { count: 1, ..self }.all_sets(),
            (true, false) => 1,
        }
    }

    fn all_sets(self) -> u64 {
        self.count.saturating_mul(self.size(volume(&self.problem.geometry.kept)))
    }

    /// Whether the call has nothing that would take more registers than a bare norm's. Misalignment would, and
    /// batch-invariant calls must have the same shape with it as without.
    fn is_plain(self) -> bool {
        self.demand.is_bare && self.aligned && !self.problem.spec.batch_invariant
    }

    /// Whether it goes forward with more than a light formula, so that each of a thread's vectors costs much.
    fn is_rich(self) -> bool {
        !self.demand.is_light && !self.problem.spec.is_backward()
    }

    /// Whether it goes backward with more than a light formula.
    fn is_rich_backward(self) -> bool {
        !self.demand.is_light && self.problem.spec.is_backward()
    }

    /// Whether the operation fixes the block, leaves the length of its sets open, or wants one order of summation for all counts.
    fn is_constrained(self) -> bool {
        self.problem.block.is_some() || self.has_open_sets() || self.problem.spec.batch_invariant
    }

    /// The most vectors that a thread holds. Going backward, each takes several times the registers.
    fn thread_vectors(self) -> u64 {
        self.limits.vectors.min(if self.problem.spec.is_backward() { 4 } else { 8 })
    }

    /// The bytes of a thread's vector while it is held.
    fn vector_bytes(self, width: u64) -> u64 {
        width.saturating_mul(self.demand.held_bytes)
    }

    /// The bytes of a set while it is held.
    fn held_set_bytes(self) -> u64 {
        self.vector_bytes(self.size(self.set_len()))
    }

    /// The same for all the sets that decide a schedule.
    fn held_total_bytes(self) -> u64 {
        self.sets().saturating_mul(self.held_set_bytes())
    }

    fn set_len(self) -> Extent {
        volume(&self.problem.geometry.reduced)
    }

    /// Batch-invariant calls may base only hints, and the sets in a block, on this.
    fn is_decode(self) -> bool {
        self.all_sets().saturating_mul(self.held_set_bytes()) <= DECODE_BYTES * u64::from(self.gpu.multiprocessors)
    }

    /// Whether a second launch finds x still in L2. That holds about 200 KB for each multiprocessor.
    fn fits_l2(self) -> bool {
        self.held_total_bytes() <= u64::from(self.gpu.multiprocessors) * (200 << 10)
    }

    /// Whether this many blocks leave hardly a multiprocessor idle.
    fn fills_gpu(self, blocks: u64) -> bool {
        blocks.saturating_mul(8) >= u64::from(self.gpu.multiprocessors) * 7
    }

    fn frame(self, schedule: &Schedule) -> Frame {
        Frame::new(&self.problem.geometry, self.lead(), schedule)
    }

    /// The kernel that measures every level.
    fn variant(self, schedule: Schedule, sink: Sink) -> Variant {
        let Problem { spec, geometry, .. } = self.problem;
        let (measured, sm) = (0..spec.phases.depth(), self.gpu.sm);
        Variant { spec: spec.clone(), geometry: geometry.clone(), schedule, measured, sink, sm }
    }

    /// How each tensor would be reached, of those that go element by element.
    fn accesses(self, schedule: Schedule) -> Vec<(Operand, Access)> {
        let variant = self.variant(schedule, Sink::Outputs);
        let frame = variant.frame();
        variant.tiled().map(|tensor| (tensor, Access::of(tensor, &variant, &frame))).collect()
    }

    /// Whether the lead input, the anchor and the guide go by whole vectors, or through shared memory.
    fn streams_by_vector(self, schedule: Schedule) -> bool {
        let spec = &self.problem.spec;
        let matters =
            |tensor| tensor == spec.anchor() || (tensor == spec.lead() && spec.tensor(tensor).usage == Usage::Stream);
        let is_quick = |(tensor, access)| {
            let matters = matters(tensor) || Some(tensor) == self.problem.geometry.guide;
            matches!(access, Access::Vector | Access::Transposed(_)) || !matters
        };
        self.accesses(schedule).into_iter().all(is_quick)
    }

    /// Whether the lead input passes through a window.
    fn stages(self, schedule: Schedule) -> bool {
        self.accesses(schedule).contains(&(self.lead(), Access::Staged))
    }

    /// Vector widths to try, widest first.
    fn widths(self) -> impl Iterator<Item = u64> {
        (1..=self.widest().ilog2()).rev().map(|power| 1 << power)
    }
}
