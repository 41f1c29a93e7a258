//! The heuristics. Thresholds come from sweeps on an H100; `docs/performance.md` says how to repeat them.

mod interleaved;
mod rows;
mod totals;

use super::{LEAST_PIECE_BYTES, Split, Strategy};
use crate::geometry::volume;
use crate::schedule::{Access, Frame, Interleave, VECTOR_BYTES};
use crate::{DType, Extent, Gpu, Hints, LenRange, Problem, Role, Schedule, Sink, Source, Spec, Step, Tiling, Variant};

/// Past this count, no rule changes its answer.
const MANY: u64 = 1 << 16;

/// Stands in for an open `len` that has no bound.
const LONG: u64 = 1 << 24;

/// The calls that one strategy is wanted for.
#[derive(Clone, Copy)]
struct Request<'a> {
    problem: &'a Problem,
    gpu: &'a Gpu,
    count: u64,
    len: LenRange,
    aligned: bool,
}

/// The strategies in the order in which a call tries them, each with its first and last count.
pub(super) fn strategies(problem: &Problem, gpu: &Gpu) -> Vec<((u64, u64), Strategy)> {
    let any = Request { problem, gpu, count: MANY, len: LenRange::ALL, aligned: true };
    let every_count = |request: Request| ((0, u64::MAX), request.strategy());
    if matches!(problem.spec.flags.step, Step::Merge(_)) {
        let schedule = any.schedule(Tiling::Rows { team: 1, teams: problem.block.unwrap_or(128), peeled: false }, 1, 1);
        return vec![((0, u64::MAX), schedule.into())];
    }
    if problem.open_len {
        return any.ladder().into_iter().map(every_count).collect();
    }
    let mut tiers = any.tiers();
    if tiers.iter().any(|(_, strategy)| any.has_vector_access(strategy.schedule)) {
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

impl Request<'_> {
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
        let (width, invariant) = (self.widest(), self.problem.spec.flags.batch_invariant);
        let set_len = volume(&self.problem.geometry.reduced);
        let grows = set_len.times_len && self.interleave().is_none();
        // Interleaved sets are split, unless they are too short for that.
        let unsplit = (set_len.times_len && !grows && self.measures())
            .then(|| (LEAST_PIECE_BYTES - 1) / self.problem.set_bytes().factor);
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

    fn strategy(self) -> Strategy {
        let interleaved = self.interleave().and_then(|sets| interleaved::strategy(self, sets));
        let (strategy, apart) = interleaved.unwrap_or_else(|| rows::strategy(self));
        Strategy { totals: totals::totals(self, strategy, apart), ..strategy }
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

    fn schedule(self, tiling: Tiling, width: u64, vectors: u64) -> Schedule {
        let (width, vectors, Self { aligned, len, .. }) = (width as u32, vectors as u32, self);
        // Left alone, ptxas is leanest, which the common kernels need. In these it then spills.
        let (sm, backward) = (self.gpu.sm, self.problem.spec.is_backward());
        let spare_registers = match tiling {
            Tiling::Rows { peeled, .. } => !aligned || peeled || (backward && sm < 90),
            Tiling::Interleaved { .. } => !aligned || sm < 90 || (backward && sm >= 120),
        };
        Schedule {
            tiling,
            width,
            vectors,
            cluster: 1,
            stash: 0,
            aligned,
            len,
            hints: Hints { spare_registers, ..Hints::default() },
        }
    }

    /// Spreads the sets over this many blocks for each multiprocessor: to measure, and to apply.
    fn split(self, schedule: Schedule, [measure, apply]: [u32; 2]) -> Strategy {
        let (measure_blocks, apply_blocks) = (measure * self.gpu.multiprocessors, apply * self.gpu.multiprocessors);
        let affordable = !self.measures() || self.size(self.problem.set_bytes()) >= LEAST_PIECE_BYTES;
        // Each split set leaves a partial. Going backward the workspace must stop growing, once sets fill the GPU unsplit.
        let blocks = self.sets() / Frame::new(&self.problem.geometry, &schedule).grid.sets_per_block();
        let plentiful =
            self.problem.spec.is_backward() && !self.problem.open_len && blocks >= 4 * u64::from(measure_blocks);
        Strategy {
            split: (affordable && !plentiful).then_some(Split { measure_blocks, apply_blocks }),
            ..self.overlapped(schedule).into()
        }
    }

    /// Hides the gap between launches, which saves up to 11% on a tensor of a few megabytes.
    fn overlapped(self, schedule: Schedule) -> Schedule {
        // Going backward, the trigger was measured to cost up to 10%, and the prefetch to cost clusters up to 5%.
        let (possible, backward) = (self.gpu.sm >= 90, self.problem.spec.is_backward());
        let (prefetch, early_trigger) = (possible && !(backward && schedule.cluster > 1), possible && !backward);
        Schedule { hints: Hints { prefetch, early_trigger, ..schedule.hints }, ..schedule }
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

    /// Whether the call is aligned, and has nothing that would take more registers than a bare norm's.
    fn is_plain(self) -> bool {
        let Spec { flags, dtypes, .. } = self.problem.spec;
        let extra =
            [Role::Residual, Role::Dsum, Role::OutScale, Role::RowScale].iter().any(|&role| dtypes[role].is_some());
        let one_type =
            [Role::Y, Role::Dy, Role::Dx].iter().all(|&role| dtypes[role].is_none() || dtypes[role] == dtypes[Role::X]);
        self.aligned
            && one_type
            && !extra
            && flags.activation.is_none()
            && !flags.round_before_scale
            && !flags.epsilon_outside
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

    /// Whether a second launch finds x still in L2. That holds about 200 KB for each multiprocessor.
    fn fits_l2(self) -> bool {
        let set_bytes = self.vector_bytes(self.size(volume(&self.problem.geometry.reduced)));
        self.sets().saturating_mul(set_bytes) <= u64::from(self.gpu.multiprocessors) * (200 << 10)
    }

    /// Whether this many blocks leave hardly a multiprocessor idle.
    fn fills_gpu(self, blocks: u64) -> bool {
        blocks.saturating_mul(8) >= u64::from(self.gpu.multiprocessors) * 7
    }

    /// Keeps as many of a block's `steps` in shared memory as fit in `bytes`, and beside its other `scratch`.
    fn stashing(self, schedule: Schedule, steps: u64, bytes: u64, scratch: u64) -> Schedule {
        // A thread also has an element of the ends of a peeled set.
        let elements = schedule.vectors * schedule.width + u32::from(schedule.is_peeled());
        let chunk_bytes = self.vector_bytes((schedule.threads() * elements).into());
        let room = u64::from(self.gpu.shared_bytes).saturating_sub(scratch);
        Schedule { stash: (steps - 1).min(bytes.min(room) / chunk_bytes) as u32, ..schedule }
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

    fn has_vector_access(self, schedule: Schedule) -> bool {
        self.accesses(schedule).iter().any(|&(_, access)| access == Access::Vector)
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
