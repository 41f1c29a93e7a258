//! How outputs are summed.

use std::sync::Arc;

use super::{Demand, MANY, Request, rows};
use crate::plan::{Strategy, Totals};
use crate::schedule::{Grid, Subtotals, Turns, most_plain_terms};
use crate::{Hints, LenRange, MAX_SPAN, Operand, Problem, Schedule, Sink, Sizes, Spec, Tiling, Variant};

/// The subtotals that any call may have for each multiprocessor: two f32 for each 16-bit element of [`SEATED_BYTES`].
const FREE_BYTES: u64 = 4 * SEATED_BYTES;

/// Larger calls may add a hundredth of x, up to this much in all.
const MAX_BYTES: u64 = 16 << 20;

/// The bytes of x that a multiprocessor's seats hold between them. More hide more latency, and leave more subtotals.
const SEATED_BYTES: u64 = 16 << 10;

/// Adds the launches for the summed outputs, if there are any. `interleaved` is that family's schedule for a pass that
/// does nothing else.
pub(super) fn with_totals(request: Request, strategy: Strategy, interleaved: Option<Schedule>) -> Strategy {
    let problem = request.problem;
    let Some(output) = problem.spec.summed().first() else { return strategy };
    let schedule = adding_up(request, output);
    if let Some(fused) = fused(request, strategy) {
        let totals = Some(Totals { apart: None, blocks: fused.blocks(), schedule });
        return Strategy { schedule: Schedule { laps: fused.needs_laps(), ..strategy.schedule }, totals, ..strategy };
    }
    let passes: Vec<_> = problem.passes_apart().into_iter().map(|spec| apart(request, spec, interleaved)).collect();
    let [first, last] = [&passes[0], &passes[passes.len() - 1]];
    let apart = Some([first, last].map(|pass| pass.variant.schedule));
    Strategy { totals: Some(Totals { apart, blocks: first.blocks().min(last.blocks()), schedule }), ..strategy }
}

/// The schedule of the launch that adds the subtotals up.
fn adding_up(request: Request, output: Operand) -> Schedule {
    let Request { problem, gpu, count, .. } = request;
    let (columns, per_count) = problem.gradient_columns(output);
    let (team, teams) = match request.size(columns).saturating_mul(if per_count { count } else { 1 }) {
        ..2048 => (8, 32),
        2048..32768 => (16, 16),
        _ => (64, 4),
    };
    let plain = Request { aligned: true, len: LenRange::ALL, ..request };
    let schedule = plain.schedule(Tiling::Rows { team, teams, peeled: false }, 1, 8);
    Schedule { hints: Hints { early_trigger: gpu.sm >= 90, ..schedule.hints }, ..schedule }
}

/// The kernel that works dx out, if it should also sum the gradients. That saves reading x and dy again.
fn fused(request: Request, strategy: Strategy) -> Option<Summing> {
    let problem = request.problem;
    if problem.spec.outputs() == problem.spec.summed() || problem.summed_alike().len() > 1 {
        return None;
    }
    let sink = if strategy.split.is_some() && request.measures() { Sink::Partials } else { Sink::Outputs };
    let summing = Summing::new(request, request.variant(strategy.schedule, sink));
    // With no turns, each unit leaves its own subtotals. They must be few beside its elements, or hardly need adding.
    let Summing { subtotals, grid, largest: Sizes { len, .. }, .. } = summing;
    let elements = request.set_len().times(grid.groups.all).at(len);
    let are_few = subtotals.values(len, 1) <= elements / (8 * subtotals.planes) || summing.excess_bytes() == 0;
    ((summing.turns.is_some() || are_few) && summing.is_affordable()).then_some(summing)
}

/// A pass that only sums. Rows of the regrouped geometry are always affordable: one seat's subtotals are the gradient.
fn apart(request: Request, spec: Arc<Spec>, interleaved: Option<Schedule>) -> Summing {
    let pass = |within: Request, schedule: Schedule| {
        // Left alone, ptxas spills a few of the sums that last from turn to turn.
        let schedule = Schedule { hints: Hints { resident_blocks: 1, ..schedule.hints }, ..schedule };
        Summing::new(
            request,
            Variant { spec: spec.clone(), measured: 0..0, ..within.variant(schedule, Sink::Subtotals) },
        )
    };
    interleaved.map(|schedule| pass(request, schedule)).filter(Summing::is_affordable).unwrap_or_else(|| {
        let output = spec.summed().first().expect("a pass has a gradient");
        let mut problem: Problem = request.problem.clone();
        (problem.spec, problem.geometry) = (spec.clone(), problem.geometry.regrouped(output, spec.lead()));
        let regrouped = Request { problem: &problem, demand: Demand::of(&spec), ..request };
        pass(regrouped, rows::apart(regrouped))
    })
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
        let (first, last) = match problem.batch {
            None => (1, 1),
            Some(_) if !request.aligned || problem.open_len => (1, MAX_SPAN),
            Some(_) => (count / 2 + 1, if count < MANY { count } else { MAX_SPAN }),
        };
        Self {
            subtotals: Subtotals::of(&variant, &frame).expect("the kernel has a gradient"),
            turns: Turns::of(&variant, &frame),
            smallest: Sizes { count: first, len: 1 },
            largest: Sizes { count: last, len: if problem.open_len { request.len.max } else { 1 } },
            grid: frame.grid,
            request,
            variant,
        }
    }

    /// The blocks that a launch aims for.
    fn blocks(&self) -> u32 {
        let (schedule, multiprocessors) = (&self.variant.schedule, u64::from(self.request.gpu.multiprocessors));
        let held = u64::from(schedule.threads() * schedule.vectors * schedule.width) * 16 / self.request.widest();
        let sums = u64::from(schedule.threads()) * self.subtotals.kept(schedule).iter().product::<u64>();
        let affordable = multiprocessors * FREE_BYTES / (sums * self.subtotals.planes * 4);
        (multiprocessors * (SEATED_BYTES / held).clamp(1, 16)).min(affordable).max(1) as u32
    }

    /// The most by which the subtotals of one seat and one piece exceed twice the gradients. More seats or pieces only
    /// come with launches of fewer [`blocks`](Self::blocks) than are affordable.
    fn excess_bytes(&self) -> u128 {
        let (Sizes { count, len }, Self { subtotals, .. }) = (self.largest, self);
        // No call has more elements than a span.
        let one = Sizes { count: 1, len: 1 };
        let len = len
            .min(MAX_SPAN / self.request.problem.sets(one).saturating_mul(self.request.problem.set_len(one)).max(1))
            .max(1);
        let step = Sizes { count: 1, len };
        let (units, grows) = match self.turns {
            Some(turns) => (turns.sizes(step).1, turns.outside.is_some()),
            None => (self.grid.units(1, len), true),
        };
        let all = |each: u64, grows: bool| u128::from(each) * u128::from(if grows { count } else { 1 });
        let (columns, per_count) = self.request.problem.gradient_columns(subtotals.output);
        let values = all(units.saturating_mul(subtotals.values(len, 1)), grows);
        values.saturating_sub(2 * all(columns.at(len), per_count)) * u128::from(subtotals.planes * 4)
    }

    fn is_affordable(&self) -> bool {
        let Request { problem, gpu, .. } = self.request;
        let x_bytes = problem.sets(self.smallest).saturating_mul(problem.set_bytes().at(self.smallest.len));
        let free = u64::from(gpu.multiprocessors) * FREE_BYTES;
        self.excess_bytes() <= (free + x_bytes / 100).min(MAX_BYTES.max(free)).into()
    }

    /// Whether a thread's sums may get too many terms to add up plainly.
    fn needs_laps(&self) -> bool {
        let Some(turns) = self.turns else { return false };
        let (Variant { spec, schedule, .. }, (size, others)) = (&self.variant, turns.sizes(self.largest));
        let seats = self.grid.seats(self.blocks(), others, self.largest.len).max(1);
        let terms =
            u64::from(schedule.vectors * schedule.width) / self.subtotals.kept(schedule).iter().product::<u64>();
        spec.summed().any(|output| size.div_ceil(seats) > most_plain_terms(spec.dtype(output)) / terms)
    }
}
