//! How outputs are summed: along with the rest or in passes of their own, and then by a launch that adds subtotals up.

use super::Request;
use super::breadth::Breadth;
use crate::geometry::volume;
use crate::plan::budget::free_subtotal_bytes;
use crate::plan::footprint::Footprint;
use crate::plan::task::{Pass, Task};
use crate::schedule::Subtotals;
use crate::{Hints, LenRange, MAX_SPAN, Path, Schedule, Sink, Tiling};

/// The bytes of x that a multiprocessor's seats hold between them. More hide more latency, and leave more subtotals.
const SEATED_BYTES: u64 = 16 << 10;

/// The most that a multiprocessor seats: blocks of a light formula, and threads of a rich one.
const LIGHT_BLOCKS: u64 = 16;
const RICH_THREADS: u32 = 512;

/// The block of a pass that only sums: its threads, the most vectors of each, and the bytes of a strip.
const PASS_THREADS: u64 = 256;
const PASS_VECTORS: u64 = 4;
const PASS_STRIP_BYTES: u64 = 128;

/// The teams that suit short rows of such a pass, if their length is open.
const SMALL_TEAM: u64 = 32;
const TINY_TEAM: u64 = 8;

/// How a pass that only sums lays its threads out.
#[derive(Clone, Copy)]
pub(in crate::plan) struct PassWay {
    /// The most threads along a row.
    team: u64,
    form: PassForm,
}

#[derive(Clone, Copy, PartialEq)]
enum PassForm {
    /// Strips if its sets alternate in memory, and else rows.
    Strips,
    Rows,
    /// Rows that are never peeled. They fit the budget of any call, since one seat's subtotals are the gradient.
    Thrifty,
}

impl<'a> Request<'a> {
    /// Whether the kernels that do the rest can also sum the outputs, which saves reading the streams again.
    pub(in crate::plan) fn sums_along(self) -> bool {
        let (problem, spec) = (&self.task.problem, self.spec());
        let has_more_to_do = spec.outputs() != spec.summed() || self.measures();
        problem.geometry.finest(spec.summed()).is_some() && has_more_to_do
    }

    /// The blocks that a launch aims for, if this `schedule` sums outputs along with the rest.
    pub(in crate::plan) fn seated_along(self, schedule: Schedule) -> u32 {
        seated(&self.task.whole_kernel(schedule))
    }

    /// The ways that are worth estimating. The last is thrifty.
    pub(in crate::plan) fn ways_of_summing(self, passes: &[Pass]) -> impl Iterator<Item = PassWay> {
        let has_open_rows = passes.iter().any(|pass| self.regrouped(&pass.in_rows).has_open_sets());
        let teams: &[u64] = match (has_open_rows && self.aligned, self.has_open_sets()) {
            (false, _) => &[PASS_THREADS],
            (true, true) => &[PASS_THREADS, SMALL_TEAM, TINY_TEAM],
            // A cell then does not tell how long the rows are, and a warp does well enough at any length.
            (true, false) => &[SMALL_TEAM],
        };
        let usual = |form| PassWay { team: teams[0], form };
        let in_rows = teams.iter().map(|&team| PassWay { team, form: PassForm::Rows });
        [usual(PassForm::Strips)].into_iter().chain(in_rows).chain([usual(PassForm::Thrifty)])
    }

    /// The schedule of a pass that only sums, and the blocks that it aims for.
    pub(in crate::plan) fn summing(self, pass: &'a Pass, way: PassWay) -> (Schedule, u32) {
        let (across, along) = (self.regrouped(&pass.interleaved), self.regrouped(&pass.in_rows));
        let sets = across.interleave().filter(|_| way.form == PassForm::Strips);
        let strip = |sets, bytes| Breadth::strip(across, sets, across.across(sets), bytes);
        let strips = sets.into_iter().flat_map(|sets| [PASS_STRIP_BYTES, 0].map(|bytes| strip(sets, bytes)));
        let block = |breadth: Breadth<'a>| {
            let (threads, full) =
                if breadth.is_rows() { (way.team, PASS_VECTORS / 2) } else { (PASS_THREADS, PASS_VECTORS) };
            let (depth, vectors) = (breadth.depth(threads), breadth.vectors(full).min(PASS_VECTORS));
            let share = breadth.length().unwrap_or(u64::MAX).min(depth * vectors);
            let mut schedule = breadth.block(share.div_ceil(vectors), share, PASS_THREADS)?;
            // Left alone, ptxas spills a few of the sums that last from turn to turn.
            schedule.hints = Hints { resident_blocks: 1, prefetch: self.task.gpu.sm >= 90, ..Hints::default() };
            let kernel = breadth.request.task.kernel(schedule, 0..0, Sink::Subtotals);
            (kernel.scratch_bytes() <= self.task.gpu.shared_bytes.into() || breadth.is_rows())
                .then(|| (schedule, seated(&kernel)))
        };
        let mut breadths = strips.chain([Breadth::rows(along, along.along_rows(way.form != PassForm::Thrifty))]);
        breadths.find_map(block).expect("rows have a block of any size")
    }

    /// The same calls, for a `task` that has other sets. Their open sizes are bounded only if the calls' own sets have
    /// them all, or none.
    fn regrouped(self, task: &'a Task) -> Self {
        let (own, kept) = (self.set_len(), volume(&self.task.problem.geometry.kept));
        let max = match volume(&task.problem.geometry.reduced).symbols {
            _ if self.len.max > LenRange::NARROW || !self.aligned => MAX_SPAN,
            open if self.has_open_sets() && own.symbols.includes(open) => LenRange::NARROW / own.factor,
            open if kept.symbols.includes(open) => LenRange::NARROW,
            _ => MAX_SPAN,
        };
        Self { task, len: LenRange { max, ..self.len }, ..self }
    }

    /// The schedule of the launch that adds up subtotals with this many `columns`, of which a sample has its `own`.
    pub(in crate::plan) fn adding_up(self, columns: u64, own: u64) -> Schedule {
        let (team, teams) = match columns {
            ..2048 => (8, 32),
            2048..32768 => (16, 16),
            // Narrower blocks could not be started fast enough. Samples may be tokens, which make no columns.
            _ if own >= 1 << 18 => (256, 1),
            _ => (64, 4),
        };
        let plain = Request::of(self.task).schedule(Tiling::Rows { team, teams, path: Path::Direct }, 1, 1);
        Schedule { vectors: 8, hints: Hints { early_trigger: self.task.gpu.sm >= 90, ..plain.hints }, ..plain }
    }
}

/// The blocks that a launch aims for, where the teams of this `kernel` take turns.
fn seated(kernel: &Footprint) -> u32 {
    let (Task { problem, demand, gpu, .. }, schedule) = (kernel.task, &kernel.variant.schedule);
    let (threads, multiprocessors) = (u64::from(schedule.threads()), u64::from(gpu.multiprocessors));
    let subtotals = Subtotals::of(&kernel.variant, &kernel.frame);
    let sums = threads * subtotals.map_or(1, |it| it.planes * it.kept(schedule).sum::<u64>());
    let affordable = free_subtotal_bytes(gpu) / (sums * 4);
    // Blocks last for the whole launch, so a multiprocessor with one more than the others would hold it up.
    let even = if affordable < multiprocessors { affordable } else { affordable - affordable % multiprocessors };
    let held = threads * u64::from(schedule.vectors * schedule.width) * problem.spec.element_bytes();
    let most = if demand.is_light { LIGHT_BLOCKS } else { (RICH_THREADS / schedule.threads()).max(1).into() };
    // A pass that only sums has nothing but a second block to hide its waits.
    let least = if kernel.variant.sink == Sink::Subtotals { 2 } else { 1 };
    (multiprocessors * (SEATED_BYTES / held).min(most).max(least)).min(even).max(1) as u32
}
