//! The heuristics. Thresholds come from sweeps on an H100; `docs/performance.md` says how to repeat them.

mod interleaved;
mod rows;
mod shaping;
mod tiers;
mod totals;

pub(super) use tiers::strategies;

use super::Strategy;
use crate::geometry::volume;
use crate::schedule::{Access, Interleave, VECTOR_BYTES};
use crate::{DType, Extent, Gpu, LenRange, Problem, Role, Schedule, Sink, Source, Spec, Step, Variant};

/// Past this count, no rule changes its answer.
const MANY: u64 = 1 << 22;

/// Stands in for an open `len` that has no bound.
const LONG: u64 = 1 << 24;

/// Up to this much of x for each multiprocessor, a call is a decoding model's: all latency, and in L2 already.
const DECODE_BYTES: u64 = 16 << 10;

/// Full vectors in a cache line. A prefetch of less costs as much as one of all.
const LINE_VECTORS: u64 = 8;

/// The calls that one strategy is wanted for.
#[derive(Clone, Copy)]
struct Request<'a> {
    problem: &'a Problem,
    gpu: &'a Gpu,
    count: u64,
    len: LenRange,
    aligned: bool,
}

impl Request<'_> {
    fn strategy(self) -> Strategy {
        let interleaved = self.interleave().and_then(|sets| interleaved::strategy(self, sets));
        let (strategy, apart) = interleaved.unzip();
        totals::with_totals(self, strategy.unwrap_or_else(|| rows::strategy(self)), apart)
    }

    /// Interleaved sets add up in an order that depends on their neighbours. With groups those are part of the
    /// operation, but with axes they are other sets, on which batch-invariant results must not depend.
    fn interleave(&self) -> Option<Interleave<'_>> {
        let allowed = self.problem.grouped || !self.problem.spec.flags.batch_invariant;
        Interleave::of(&self.problem.geometry).filter(|_| allowed)
    }

    /// Elements in a full vector of x.
    fn widest(self) -> u64 {
        VECTOR_BYTES / self.problem.spec.dtypes[Role::X].map_or(4, |dtype| dtype.bytes() as u64)
    }

    /// The largest value of `extent` among the calls.
    fn size(self, extent: Extent) -> u64 {
        extent.at(self.len.max.min(LONG))
    }

    fn measures(self) -> bool {
        matches!(self.problem.spec.flags.step, Step::Normalize | Step::Moments | Step::Backward)
    }

    /// The number of sets that decides a schedule. Batch-invariant bits may depend on the groups, which are part of the
    /// operation, and on no other number of sets.
    fn sets(self) -> u64 {
        match (self.problem.spec.flags.batch_invariant, self.problem.grouped) {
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
        let Spec { flags, dtypes, .. } = self.problem.spec;
        let extra =
            [Role::Residual, Role::Dsum, Role::OutScale, Role::RowScale].iter().any(|&role| dtypes[role].is_some());
        let one_type =
            [Role::Y, Role::Dy, Role::Dx].iter().all(|&role| dtypes[role].is_none() || dtypes[role] == dtypes[Role::X]);
        self.aligned
            && !flags.batch_invariant
            && one_type
            && !extra
            && flags.activation.is_none()
            && !flags.round_before_scale
            && !flags.epsilon_outside
    }

    /// Whether the operation fixes the block, leaves the len open, or wants one order of summation for all counts.
    fn is_constrained(self) -> bool {
        self.problem.block.is_some() || self.problem.open_len || self.problem.spec.flags.batch_invariant
    }

    /// The most vectors that a thread holds. Going backward, each takes several times the registers.
    fn thread_vectors(self) -> u64 {
        if self.problem.spec.is_backward() { 4 } else { 8 }
    }

    /// The bytes of a thread's vector while it is held.
    fn vector_bytes(self, width: u64) -> u64 {
        let spec = &self.problem.spec;
        width * (spec.value_dtype.bytes() + spec.dtypes[Role::Dy].map_or(0, DType::bytes)) as u64
    }

    /// The bytes of a set while it is held.
    fn held_set_bytes(self) -> u64 {
        self.vector_bytes(self.size(self.set_len()))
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
        self.sets().saturating_mul(self.held_set_bytes()) <= u64::from(self.gpu.multiprocessors) * (200 << 10)
    }

    /// Whether this many blocks leave hardly a multiprocessor idle.
    fn fills_gpu(self, blocks: u64) -> bool {
        blocks.saturating_mul(8) >= u64::from(self.gpu.multiprocessors) * 7
    }

    fn variant(self, schedule: Schedule, source: Source, sink: Sink) -> Variant {
        let Problem { spec, ref geometry, open_len, .. } = *self.problem;
        Variant { spec, geometry: geometry.clone(), open_len, schedule, source, sink, sm: self.gpu.sm }
    }

    /// How each elementwise tensor would be reached.
    fn accesses(self, schedule: Schedule) -> Vec<(Role, Access)> {
        let sink = if self.problem.spec.flags.step == Step::Moments { Sink::Moments } else { Sink::Normalize };
        let variant = self.variant(schedule, Source::Measure, sink);
        let frame = variant.frame();
        Role::ALL.iter().filter_map(|&role| Some((role, variant.access(role, &frame)?))).collect()
    }

    /// Whether x and y, or dx, go by whole vectors.
    fn streams_by_vector(self, schedule: Schedule) -> bool {
        let accesses = self.accesses(schedule);
        accesses
            .into_iter()
            .all(|(role, access)| access == Access::Vector || !matches!(role, Role::X | Role::Y | Role::Dx))
    }

    /// Vector widths to try, widest first.
    fn widths(self) -> impl Iterator<Item = u64> {
        (1..=self.widest().ilog2()).rev().map(|power| 1 << power)
    }
}
