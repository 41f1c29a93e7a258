//! How the gradients of scale and bias are summed.

use super::{MANY, Request};
use crate::plan::{Strategy, Totals};
use crate::schedule::{Subtotals, Turns};
use crate::{Hints, LenRange, Role, Schedule, Sink, Source, Tiling};

/// The most that the subtotals of a kernel with no turns may take.
const MAX_BYTES: u64 = 16 << 20;

/// The bytes of x that a multiprocessor's seats hold between them. More hide more latency, and leave more subtotals.
const SEATED_BYTES: u64 = 16 << 10;

/// `apart` is a schedule for a pass that does nothing else.
pub(super) fn totals(request: Request, strategy: Strategy, apart: Schedule) -> Option<Totals> {
    let Request { problem, gpu, count, .. } = request;
    let (columns, per_count) = problem.gradient_columns(problem.spec.summed().next()?);
    let (team, teams) = match request.size(columns).saturating_mul(if per_count { count } else { 1 }) {
        ..2048 => (8, 32),
        2048..32768 => (16, 16),
        _ => (64, 4),
    };
    let plain = Request { aligned: true, len: LenRange::ALL, ..request };
    let schedule = plain.schedule(Tiling::Rows { team, teams, peeled: false }, 1, 8);
    let schedule = Schedule { hints: Hints { early_trigger: gpu.sm >= 90, ..schedule.hints }, ..schedule };

    // Left alone, ptxas spills a few of the sums that last from turn to turn.
    let apart = Schedule { hints: Hints { resident_blocks: 1, ..apart.hints }, ..apart };
    let apart = (!is_fused(request, strategy, apart)).then_some(apart);
    let seated = apart.unwrap_or(strategy.schedule);
    let block_bytes = u64::from(seated.threads() * seated.vectors * seated.width) * 16 / request.widest();
    let blocks = gpu.multiprocessors * (SEATED_BYTES / block_bytes).clamp(1, 16) as u32;
    Some(Totals { apart, blocks, schedule })
}

/// Whether the kernel that works dx out also sums the gradients, which saves reading x and dy again.
fn is_fused(request: Request, strategy: Strategy, apart: Schedule) -> bool {
    let Request { problem, count, .. } = request;
    let takes_turns = |schedule, source, sink| {
        let variant = request.variant(schedule, source, sink);
        Turns::of(&variant, &variant.frame()).is_some()
    };
    if !problem.spec.has(Role::Dx) || !problem.gradients_are_alike() {
        return false;
    }
    if !takes_turns(apart, Source::Given, Sink::Subtotals)
        || (strategy.split.is_none() && takes_turns(strategy.schedule, Source::Measure, Sink::Normalize))
    {
        return true;
    }
    // With no turns, each unit leaves its own subtotals. They must be few beside its elements, and the count bounded.
    let variant = request.variant(strategy.schedule, Source::Measure, Sink::Normalize);
    let frame = variant.frame();
    let values = Subtotals::of(&variant, &frame).map_or(0, |subtotals| subtotals.values(1) * subtotals.planes);
    let (units, sizes) = (frame.grid.units(count, 1), problem.sizes(1, 1));
    let elements = problem.set_len(sizes) * frame.grid.groups.all.factor;
    let bounded = request.aligned && !problem.open_len && count < MANY;
    bounded && values * 8 <= elements && values.saturating_mul(units * 4) <= MAX_BYTES
}
