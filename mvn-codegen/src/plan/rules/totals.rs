//! How outputs are summed.

use super::{MANY, Request, interleaved, rows};
use crate::geometry::volume;
use crate::plan::{Strategy, Totals};
use crate::schedule::{Grid, Subtotals, Turns, most_plain_terms};
use crate::{
    Apart, Extent, Gpu, Hints, LenRange, MAX_SPAN, Operands, Path, Problem, Schedule, Sink, Sizes, Tiling, Variant,
};

/// The subtotals that any call may have for each multiprocessor: two f32 for each 16-bit element of [`SEATED_BYTES`].
const FREE_BYTES: u64 = 4 * SEATED_BYTES;

/// Larger calls may add a hundredth of x, up to this much in all.
const MAX_BYTES: u64 = 16 << 20;

/// The bytes of x that a multiprocessor's seats hold between them. More hide more latency, and leave more subtotals.
const SEATED_BYTES: u64 = 16 << 10;

/// The threads of a rich formula that a multiprocessor has registers for.
const RICH_THREADS: u32 = 512;

/// The least columns that give the launch which adds them up enough blocks for any number of rows.
const ENOUGH_COLUMNS: u64 = 64;

pub(super) fn free_bytes(gpu: &Gpu) -> u64 {
    u64::from(gpu.multiprocessors) * FREE_BYTES
}

/// The strategy of a problem that has summed outputs.
pub(super) fn strategy(request: Request) -> Strategy {
    let whole = request.fitted();
    whole.and_then(|whole| along_with(request, whole)).unwrap_or_else(|| {
        let Apart { stored, summing } = request.problem.apart();
        // A light formula keeps its schedule, and so its bits, whichever way its outputs are summed.
        let stored = stored.filter(|_| !request.demand.is_light).map(|stored| request.for_part(&stored).over_sets());
        let schedule = stored.or(whole).unwrap_or_else(|| request.over_sets());
        Strategy { schedule, totals: Some(in_passes(request, &summing)) }
    })
}

/// A strategy for each of some `schedules`, with the way in which it sums any outputs.
pub(super) fn completed(request: Request, schedules: Vec<Schedule>) -> Vec<Strategy> {
    if request.problem.spec.summed().is_empty() {
        return schedules.into_iter().map(Strategy::from).collect();
    }
    let totals = Some(in_passes(request, &request.problem.apart().summing));
    let complete = |schedule| along_with(request, schedule).unwrap_or(Strategy { schedule, totals: totals.clone() });
    schedules.into_iter().map(complete).collect()
}

/// The strategy in which the kernel of this `schedule` also sums the outputs, if it should.
fn along_with(request: Request, schedule: Schedule) -> Option<Strategy> {
    let fused = fused(request, schedule)?;
    let adding = request.problem.summed_alike().into_iter().map(|outputs| adding_up(request, outputs)).collect();
    let totals = Some(Totals { apart: Vec::new(), blocks: fused.blocks(), adding });
    Some(Strategy { schedule: Schedule { laps: fused.needs_laps(), ..schedule }, totals })
}

/// A pass for each of the `parts` that only sum.
fn in_passes(request: Request, parts: &[Problem]) -> Totals {
    let passes: Vec<_> = parts.iter().map(|part| apart(request.for_part(part))).collect();
    Totals {
        apart: passes.iter().map(|&(schedule, _)| schedule).collect(),
        blocks: passes.iter().map(|&(_, blocks)| blocks).min().unwrap_or(1),
        adding: parts.iter().map(|part| adding_up(request, part.spec.summed())).collect(),
    }
}

/// The elements of each of some outputs that are summed alike.
fn columns(request: Request, outputs: Operands) -> u64 {
    let (columns, per_count) = outputs.first().map(|it| request.problem.geometry.columns(it)).unwrap_or_default();
    let grows = per_count || columns.symbols.meets(request.kept_symbols());
    request.size(columns).saturating_mul(if grows { request.count } else { 1 })
}

/// The schedule of the launch that adds the subtotals up.
fn adding_up(request: Request, outputs: Operands) -> Schedule {
    let (team, teams) = match columns(request, outputs) {
        ..2048 => (8, 32),
        2048..32768 => (16, 16),
        // Narrower blocks could not be started fast enough. A count may stand for tokens, which make no columns.
        _ if columns(Request { count: 1, ..request }, outputs) >= 1 << 18 => (256, 1),
        _ => (64, 4),
    };
    let plain = Request { aligned: true, len: LenRange::ALL, ..request };
    let schedule = Schedule { vectors: 8, ..plain.schedule(Tiling::Rows { team, teams, path: Path::Direct }, 1, 1) };
    Schedule { hints: Hints { early_trigger: request.gpu.sm >= 90, ..schedule.hints }, ..schedule }
}

/// The kernel that does the rest, if it should also sum the outputs. That saves reading the streams again.
fn fused<'a>(request: Request<'a>, schedule: Schedule) -> Option<Summing<'a>> {
    let (Problem { spec, geometry, .. }, alike) = (request.problem, request.problem.summed_alike());
    let is_wide = |&outputs: &Operands| columns(Request { count: 1, ..request }, outputs) >= ENOUGH_COLUMNS;
    geometry.finest(spec.summed()).filter(|_| alike.len() == 1 || alike.iter().all(is_wide))?;
    if spec.outputs() == spec.summed() && !request.measures() {
        return None;
    }
    let is_measuring = schedule.meets_in_workspace() && spec.phases.summing < spec.phases.depth();
    let sink = if is_measuring { Sink::Partials } else { Sink::Outputs };
    let summing = Summing::new(request, request.variant(schedule, sink));
    // With no turns, each unit leaves its own subtotals. They must be few beside its elements, or hardly need adding.
    let Summing { subtotals, grid, largest: Sizes { len, .. }, .. } = summing;
    let elements = request.set_len().times(grid.groups.all).at(len);
    let are_few = summing.values(len) <= elements / (8 * subtotals.planes) || summing.excess_bytes() == 0;
    ((summing.turns.is_some() || are_few) && (request.limits_subtotals || summing.is_affordable())).then_some(summing)
}

/// The schedule of a pass that only sums, and its blocks. Regrouped rows that are not peeled are always
/// affordable, since one seat's subtotals are the gradient.
fn apart(request: Request) -> (Schedule, u32) {
    fn pass(request: Request, schedule: Schedule) -> Summing {
        // Left alone, ptxas spills a few of the sums that last from turn to turn.
        let schedule = Schedule { hints: Hints { resident_blocks: 1, ..schedule.hints }, ..schedule };
        Summing::new(request, request.variant(schedule, Sink::Subtotals))
    }
    let problems = [request.problem.interleaved_for_summing(), request.problem.regrouped()];
    let [across, along] = problems.each_ref().map(|problem| regrouped(request, problem));
    let interleaved = across.interleave().and_then(|sets| interleaved::apart(across, sets));
    let summing = interleaved.map(|schedule| pass(across, schedule)).filter(Summing::is_affordable);
    let summing = summing.or_else(|| Some(pass(along, rows::apart(along, true))).filter(Summing::is_affordable));
    let summing = summing.unwrap_or_else(|| pass(along, rows::apart(along, false)));
    (summing.variant.schedule, summing.blocks())
}

/// The same calls, for a `problem` that has other sets. Their open sizes are bounded only if the calls' own sets have
/// them all, or none.
fn regrouped<'a>(request: Request<'a>, problem: &'a Problem) -> Request<'a> {
    let (own, regrouped) = (request.set_len(), Request { problem, ..request });
    let max = match regrouped.set_len().symbols {
        _ if request.len.max > LenRange::NARROW || !request.aligned => MAX_SPAN,
        // One kernel serves the passes of all rungs.
        open if request.has_open_sets() && own.symbols.includes(open) => LenRange::NARROW / own.factor,
        open if request.kept_symbols().includes(open) => LenRange::NARROW,
        _ => MAX_SPAN,
    };
    Request { len: LenRange { max, ..request.len }, ..regrouped }
}

/// A kernel that leaves subtotals, and the calls that it may get.
struct Summing<'a> {
    request: Request<'a>,
    variant: Variant,
    grid: Grid,
    subtotals: Subtotals,
    turns: Option<Turns>,
    smallest: Sizes,
    largest: Sizes,
}

impl<'a> Summing<'a> {
    fn new(request: Request<'a>, variant: Variant) -> Self {
        let (Request { problem, count, .. }, frame) = (request, variant.frame());
        let has_one_way = problem.spec.batch_invariant && !request.demand.is_light;
        let (first, last) = match request.has_many_counts() {
            false => (1, 1),
            true if !request.aligned || request.has_open_sets() || has_one_way => (1, MAX_SPAN),
            true => (count / 2 + 1, if count < MANY { count } else { MAX_SPAN }),
        };
        Self {
            subtotals: Subtotals::of(&variant, &frame).expect("the kernel has a gradient"),
            turns: Turns::of(&variant, &frame),
            smallest: Sizes { count: first, len: 1 },
            largest: Sizes { count: last, len: if request.has_open_sets() { request.len.max } else { 1 } },
            grid: frame.grid,
            request,
            variant,
        }
    }

    /// The values that a unit or a seat leaves in a plane, with as many pieces as even a full launch has.
    fn values(&self, len: u64) -> u64 {
        let Variant { spec, schedule, sink, .. } = &self.variant;
        let is_always_split = spec.batch_invariant && *sink == Sink::Partials;
        self.subtotals.values(len, if is_always_split { self.grid.chunks(len) } else { schedule.cluster().into() })
    }

    /// The blocks that a launch aims for.
    fn blocks(&self) -> u32 {
        let (schedule, multiprocessors) = (&self.variant.schedule, u64::from(self.request.gpu.multiprocessors));
        let held = u64::from(schedule.threads() * schedule.vectors * schedule.width) * 16 / self.request.widest();
        let sums = u64::from(schedule.threads()) * self.subtotals.kept(schedule).sum::<u64>();
        let affordable = multiprocessors * FREE_BYTES / (sums * self.subtotals.planes * 4);
        // Blocks last for the whole launch, so a multiprocessor with one more than the others would hold it up.
        let even = if affordable < multiprocessors { affordable } else { affordable - affordable % multiprocessors };
        let most = if self.request.demand.is_light { 16 } else { (RICH_THREADS / schedule.threads()).max(1).into() };
        (multiprocessors * (SEATED_BYTES / held).clamp(1, most)).min(even).max(1) as u32
    }

    /// The most by which the subtotals of one seat and one piece exceed twice the gradients. More seats or pieces only
    /// come with launches of fewer [`blocks`](Self::blocks) than are affordable.
    fn excess_bytes(&self) -> u128 {
        let (Sizes { count, len }, Self { subtotals, .. }) = (self.largest, self);
        let (Problem { spec, geometry, .. }, kept) = (self.request.problem, self.request.kept_symbols());
        // No call has more elements than a span.
        let elements = volume(&geometry.kept).times(self.request.set_len()).factor;
        let len = len.min(MAX_SPAN / elements.max(1)).max(1);
        let (units, has_count) = match self.turns {
            Some(Turns { outside, stride, period, .. }) => {
                (outside.unwrap_or(Extent::ONE).times(stride).times(Extent::fixed(period)), outside.is_some())
            }
            None => (self.grid.units.all, true),
        };
        let open = units.symbols | subtotals.symbols();
        let grown = |each: u64, grows: bool| u128::from(each) * u128::from(if grows { count } else { 1 });
        let values = grown(units.factor.saturating_mul(self.values(len)), has_count || open.meets(kept));
        // A gradient makes up for their growth only if it grows in all the same ways.
        let gradient = |(columns, per_count): (Extent, bool)| {
            let keeps_up = (per_count || !has_count) && columns.symbols.includes(open);
            grown(columns.at(len), keeps_up && (per_count || columns.symbols.meets(kept)))
        };
        let gradients: u128 = spec.summed().map(|output| gradient(geometry.columns(output))).sum();
        (values * u128::from(subtotals.planes)).saturating_sub(2 * gradients) * 4
    }

    fn is_affordable(&self) -> bool {
        let Request { problem, gpu, .. } = self.request;
        let x_bytes = problem.sets(self.smallest).saturating_mul(problem.set_bytes().at(self.smallest.len));
        let free = free_bytes(gpu);
        self.excess_bytes() <= (free + x_bytes / 100).min(MAX_BYTES.max(free)).into()
    }

    /// Whether a thread's sums may get too many terms to add up plainly.
    fn needs_laps(&self) -> bool {
        let Some(turns) = self.turns else { return false };
        let Variant { spec, schedule, .. } = &self.variant;
        // The count stands in for the open sizes too, and the turns may have all of it.
        let has_open_size = turns.size.symbols.meets(self.request.kept_symbols());
        let (size, others) = if has_open_size { Turns { outside: None, ..turns } } else { turns }.sizes(self.largest);
        let seats = turns.seats(size, self.grid.seats(self.blocks(), others, self.largest.len)).max(1);
        let terms = u64::from(schedule.vectors * schedule.width).div_ceil(self.subtotals.kept(schedule).sum());
        spec.summed().any(|output| size.div_ceil(seats) > most_plain_terms(spec.dtype(output)) / terms)
    }
}
