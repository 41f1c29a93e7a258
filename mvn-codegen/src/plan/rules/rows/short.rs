//! Sets that one team holds in registers.

use super::{LANES, Rows, max_team};
use crate::plan::rules::LINE_VECTORS;
use crate::{Hints, Path, Schedule, Tiling};

/// Registers are shared out among four schedulers, so whole multiples of this waste none.
const FOUR_WARPS: u64 = 4 * LANES;

/// The most full vectors of a set that is staged. Longer ones are quicker peeled.
const STAGED_VECTORS: u64 = 48;

/// The most bytes of a staged set that a thread takes.
const STAGED_THREAD_BYTES: u64 = 48;

impl Rows<'_> {
    pub fn short(self) -> Schedule {
        self.staged()
            .unwrap_or_else(|| self.hinted(self.resident(self.vectors, self.preferred(), max_team(self.request))))
    }

    /// The full vectors that a thread does best with.
    fn preferred(self) -> u64 {
        let (request, spec) = (self.request, &self.request.problem.spec);
        let has_little_setup = !self.peeled && !spec.is_backward();
        match self.vectors {
            ..=32 if has_little_setup => 1,
            // One vector is 9% quicker for a few rows, and batch-invariant calls have one shape for few and many.
            ..=128 if has_little_setup && (request.is_decode() || spec.batch_invariant) => 1,
            ..=128 => 2,
            // Its subtotals leave a multiprocessor one or two sets at a time, so these need all the threads they can get.
            ..=512 if request.is_rich_backward() => 1,
            // Unaligned tensors are rare, and their kernels are kept small.
            ..=1024 if !self.peeled || !request.aligned => 2,
            _ => 4,
        }
    }

    fn hinted(self, schedule: Schedule) -> Schedule {
        let Self { request, .. } = self;
        let Tiling::Rows { team, .. } = schedule.tiling else { return schedule };
        // Overlap with the launch before costs a decoding model's rows up to 16%.
        if request.is_decode() || !request.aligned {
            return schedule;
        }
        let (mut schedule, team, threads) = (request.overlapped(schedule), u64::from(team), schedule.threads());
        if request.problem.spec.is_backward() {
            // Large blocks are then placed unevenly beside the next launch's, which costs up to 10%.
            schedule.hints.early_trigger = schedule.hints.prefetch && team >= LANES && threads <= 192;
            return schedule;
        }
        // Blocks of under 2 KB cannot be started fast enough then, which costs up to 15%.
        schedule.hints.early_trigger &= u64::from(threads * schedule.vectors) * self.width >= 128 * request.widest();
        let asks_for_lines = if self.peeled { team >= LANES } else { team >= LINE_VECTORS || schedule.vectors == 1 };
        if asks_for_lines { request.looking_ahead(schedule) } else { schedule }
    }

    /// Holds `vectors` with least waste, at about `preferred` full vectors in a thread.
    pub fn resident(self, vectors: u64, preferred: u64, max_team: u64) -> Schedule {
        let Self { request, width, peeled, .. } = self;
        let (block, narrowness) = (request.problem.block.map(u64::from), request.widest() / width);
        let team = self.team(vectors, (preferred * narrowness).min(request.thread_vectors()), max_team);
        let enough = (self.least_block_vectors() * narrowness).div_ceil(vectors).next_power_of_two();
        let teams = block.map_or(enough.min(256 / team).max(LANES.div_ceil(team)), |block| block / team);
        let (tiling, each) = (self.tiling(team as u32, teams as u32), vectors.div_ceil(team));
        let mut schedule = request.schedule(tiling, width, each);
        let most = if request.aligned && schedule.threads() <= 512 { 5 } else { 3 };
        let has_registers = each <= most * narrowness && (request.aligned || !peeled);
        schedule.hints.early_inputs =
            has_registers && (!request.problem.spec.is_backward() || request.is_rich_backward());
        schedule
    }

    fn team(self, vectors: u64, preferred: u64, max_team: u64) -> u64 {
        let request = self.request;
        // Narrow teams touch a part of many lines at once, and the ends of a peeled set need lanes of their own.
        let least = match (vectors * request.vector_bytes(self.width)).div_ceil(16) {
            _ if self.peeled => 16,
            ..=1 => 1,
            2..=6 => 2,
            _ => 4,
        };
        // The threads that share a block meet by shuffles.
        let (least, bundle) =
            (least.max(request.problem.spec.graph.lanes_in_block(self.width)), request.bundle(self.width));
        let sizes = (0..LANES.ilog2()).map(|power| 1 << power).chain((1..=LANES).map(|warps| warps * LANES));
        let fills_block =
            |team| request.problem.block.map_or(team <= max_team, |block| u64::from(block).is_multiple_of(team));
        // The kernel for unaligned tensors is the longest, so a first call waits for it to compile.
        let most =
            if self.peeled && !request.aligned && request.is_rich() { preferred } else { request.thread_vectors() };
        let cost = |&team: &u64| {
            let each = vectors.div_ceil(team).next_multiple_of(bundle);
            let waste = (team * each) as f64 / vectors as f64;
            let unevenness = f64::from(team > FOUR_WARPS && !team.is_multiple_of(FOUR_WARPS));
            let strain = if each > most { each as f64 } else { 0.0 };
            ((waste + 0.15 * ((each as f64 / preferred as f64).log2().abs() + unevenness) + strain) * 1e6) as u64
        };
        sizes.filter(|&team| team >= least && fills_block(team)).min_by_key(cost).unwrap_or(LANES)
    }

    /// Smaller blocks cannot be started fast enough, and larger ones wait longer for their slowest set.
    fn least_block_vectors(self) -> u64 {
        match self.request {
            request if request.problem.spec.is_backward() => 192,
            request if self.peeled || request.is_decode() || !request.aligned => 96,
            _ => 256,
        }
    }

    /// With the vectors of a staged set, if it is so short, and of such a length, that a team's own accesses would be
    /// scattered or narrow.
    pub fn for_staging(self) -> Option<Self> {
        let (request, widest) = (self.request, self.request.widest());
        let len = request.set_len().constant()?;
        let is_awkward = match len.is_multiple_of(widest) {
            true => matches!(len / widest, 5..=7 | 9..=11),
            false => len <= STAGED_VECTORS * widest,
        };
        let is_possible = request.aligned && !request.problem.spec.is_backward() && !request.follows_last_axis();
        let width = widest.min(1 << len.trailing_zeros());
        (is_awkward && is_possible).then_some(Self { width, peeled: false, vectors: len / width, ..self })
    }

    fn staged(self) -> Option<Schedule> {
        let Self { request, width, vectors, .. } = self.for_staging()?;
        // A few rows would only wait for a thread's many elements.
        if request.limits.vectors < 4 || request.is_decode() || request.is_constrained() {
            return None;
        }
        let team = request.held_set_bytes().div_ceil(STAGED_THREAD_BYTES).next_power_of_two().min(LANES);
        // Bank conflicts end with a warp for each thread of a team, but more than four warps cost more than they save.
        let (teams, each) = (LANES * team.clamp(2, 4) / team, vectors.div_ceil(team));
        let schedule =
            request.schedule(Tiling::Rows { team: team as u32, teams: teams as u32, path: Path::Staged }, width, each);
        let schedule = Schedule { hints: Hints { early_inputs: true, ..schedule.hints }, ..schedule };
        request.stages(schedule).then(|| request.looking_ahead(schedule))
    }
}
