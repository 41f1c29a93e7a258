//! Sets that are shared out over several blocks, or several trips of one.

use super::{Rows, capacity, max_team};
use crate::gpu::PORTABLE_CLUSTER;
use crate::plan::rules::{Request, Rung, SMALL_SHARE_BYTES};
use crate::{Hints, Schedule, Sharing};

/// Blocks with more than this would together ask for more than L2 holds if they looked ahead.
const LOOKAHEAD_SHARE_BYTES: u64 = 32 << 10;

/// The vectors of a block that holds its share in registers, and is small enough to come and go quickly.
const BRIEF_SHARE: u64 = 512;

/// The instructions that take a multiprocessor about as long as a cluster takes to meet.
const BRIEF_INSTRUCTIONS: u64 = 40_000;

/// So few sets make only a wave or two of the largest clusters.
const FEW_SETS: u64 = 32;

/// What a block needs of shared memory for each reduction.
const SCRATCH_BYTES: u64 = 1 << 10;

impl Rows<'_> {
    pub fn long(self) -> Schedule {
        let request = self.request;
        if !request.measures() {
            return self.split();
        }
        let whole = |schedule| request.overlapped(schedule);
        // Rows beside an open len promise to need no workspace.
        if request.problem.open_len {
            let largest = || self.with_trips(self.max_cluster(), SMALL_SHARE_BYTES);
            return whole(self.thin().or_else(|| self.small_shares()).unwrap_or_else(largest));
        }
        // Large clusters leave multiprocessors idle, which matters most with long weights to read or a further pass.
        let has_more_to_read = self.long_weights() > 0 || request.problem.spec.phases.depth() > 1;
        let are_few_and_heavy = has_more_to_read && request.sets() <= FEW_SETS;
        self.thin()
            .or_else(|| self.small_shares())
            .map(whole)
            .or_else(|| self.cooperative().filter(|_| are_few_and_heavy))
            .or_else(|| self.large_shares().map(whole))
            .or_else(|| self.cooperative())
            .unwrap_or_else(|| self.split())
    }

    pub fn of_open_length(self) -> Schedule {
        let request = self.request;
        let (threads, vectors) = match request.rung {
            _ if !request.measures() => return self.split(),
            Some(Rung::Split) => return self.split(),
            Some(Rung::Cooperative) => {
                return Self { request: Request { count: 1, ..request }, ..self }
                    .cooperative()
                    .unwrap_or_else(|| self.split());
            }
            Some(Rung::Cluster(_)) if request.problem.spec.is_backward() => (160, 2),
            Some(Rung::Cluster(_)) => (128, 4),
            _ if self.shifts_two_weights() || request.problem.spec.is_backward() => (256, 2),
            _ => (256, 4),
        };
        // Small shares hide each other's reductions, however many the sets.
        let mut schedule =
            request.overlapped(request.elastic(self.streaming(threads, vectors), u32::MAX, self.scratch()));
        if matches!(request.rung, Some(Rung::Cluster(_))) {
            schedule.hints.early_inputs =
                !request.problem.spec.is_backward() && request.aligned && !self.shifts_two_weights();
            schedule = request.looking_ahead(schedule);
        }
        schedule
    }

    pub fn scratch(self) -> u64 {
        SCRATCH_BYTES * self.request.reductions()
    }

    fn max_cluster(self) -> u64 {
        self.request.gpu.max_cluster()
    }

    fn share_bytes(self, cluster: u64) -> u64 {
        self.vectors.div_ceil(cluster).saturating_mul(self.request.vector_bytes(self.width))
    }

    /// `None` if a block's registers do not hold its share.
    fn in_registers(self, cluster: u64, preferred: u64, max_team: u64) -> Option<Schedule> {
        let (request, max_team) = (self.request, max_team.min(self.request.limits.threads));
        let most = capacity(request, self.width).min(max_team * request.limits.vectors);
        let share = Some(self.vectors.div_ceil(cluster)).filter(|&share| share <= most)?;
        Some(Schedule { sharing: Sharing::among(cluster as u32), ..self.resident(share, preferred, max_team) })
    }

    /// A few sets are all latency, so they are spread over as many multiprocessors as they can reach.
    fn thin(self) -> Option<Schedule> {
        let cluster = self.vectors.div_ceil(BRIEF_SHARE).next_power_of_two().min(self.max_cluster());
        let are_few = self.request.sets().saturating_mul(cluster) <= self.request.gpu.multiprocessors.into();
        self.in_registers(cluster, 2, 512).filter(|_| are_few)
    }

    /// A few sets with much to compute are spread too, although one block could hold each.
    pub fn spread(self) -> Option<Schedule> {
        let request = self.request;
        let instructions = self.vectors * self.width * request.demand.instructions;
        let idle = u64::from(request.gpu.multiprocessors) / request.sets().max(1);
        let cluster = (instructions / BRIEF_INSTRUCTIONS).min(idle).min(self.max_cluster()).min(PORTABLE_CLUSTER);
        let is_possible = request.measures() && request.aligned && !request.is_constrained() && !request.demand.is_bare;
        self.in_registers(cluster.max(1), 1, 512).filter(|_| is_possible && cluster > 1)
    }

    /// Many blocks on each multiprocessor, which reduce and write at different times.
    fn small_shares(self) -> Option<Schedule> {
        let schedule = self.small_in_registers().or_else(|| self.small_in_trips())?;
        let looks_ahead = self.share_bytes(schedule.cluster().into()) <= LOOKAHEAD_SHARE_BYTES;
        Some(if looks_ahead { self.request.looking_ahead(schedule) } else { schedule })
    }

    fn small_in_registers(self) -> Option<Schedule> {
        let (most, is_backward) = (self.max_cluster(), self.request.problem.spec.is_backward());
        // Long weights take registers in the second pass, and so do 16-bit values once they are unpacked.
        let (most, largest_share) = match self.long_weights() {
            _ if is_backward => (most, 2 * BRIEF_SHARE),
            _ if self.shifts_two_weights() => return None,
            0 if self.request.widest() == 4 => (most, 4 * BRIEF_SHARE),
            0 => (most, 5 * BRIEF_SHARE / 2),
            _ => (most.min(PORTABLE_CLUSTER), BRIEF_SHARE),
        };
        let (share, preferred, team) = if is_backward { (BRIEF_SHARE / 2, 2, 384) } else { (BRIEF_SHARE, 4, 256) };
        let fitting = |share| Some(self.vectors.div_ceil(share)).filter(|&cluster| cluster <= most);
        let cluster = fitting(share).or(fitting(2 * BRIEF_SHARE).filter(|_| !is_backward)).unwrap_or(most);
        self.in_registers(cluster, preferred, team).filter(|_| self.vectors.div_ceil(cluster) <= largest_share)
    }

    /// Two trips do best, or three of the shallower chunks that two shifted weights need.
    fn small_in_trips(self) -> Option<Schedule> {
        let (most, least_share) = (self.max_cluster(), if self.shifts_two_weights() { 12 << 10 } else { 16 << 10 });
        // With 16-bit weights to unpack as well, more small blocks beat fewer large ones, even past the portable size.
        let small_limit = if self.shifts_two_weights() && self.width > 4 { 12 } else { PORTABLE_CLUSTER };
        let choices = [(least_share, small_limit), (2 * least_share, PORTABLE_CLUSTER), (2 * least_share, most)];
        let fitting = |(share, limit): (u64, u64)| {
            Some(self.share_bytes(1).div_ceil(share)).filter(|&cluster| cluster <= limit.min(most))
        };
        let cluster = choices.into_iter().find_map(fitting).unwrap_or(most);
        (self.share_bytes(cluster) <= SMALL_SHARE_BYTES).then(|| self.with_trips(cluster, SMALL_SHARE_BYTES))
    }

    /// A block or two on each multiprocessor, which keep much of a set on chip. `None` if two launches are quicker.
    fn large_shares(self) -> Option<Schedule> {
        let (request, cluster) = (self.request, self.max_cluster());
        // Shifting keeps a block so busy that a second must hide its waits.
        let blocks = if self.shifts_two_weights() { 2 } else { 1 };
        let kept = (u64::from(request.gpu.shared_bytes) / blocks).saturating_sub(SCRATCH_BYTES + self.scratch());
        let is_worthwhile = !request.fits_l2() && request.fills_gpu(request.sets().saturating_mul(cluster));
        (is_worthwhile && self.share_bytes(cluster) <= (1 + blocks) * kept).then(|| self.with_trips(cluster, kept))
    }

    fn cooperative(self) -> Option<Schedule> {
        // More sets than this mostly stay off chip, and two launches then do as well.
        if self.request.sets() > 2 * FEW_SETS {
            return None;
        }
        let (threads, vectors, blocks) = match self.request {
            request if request.problem.spec.is_backward() => (512, 2, 1),
            request if request.widest() == 4 && !self.peeled && request.is_plain() => (512, 8, 1),
            _ => (256, 4, 2),
        };
        let schedule = self.sharing_weights(self.streaming(threads, vectors));
        self.request.cooperative(schedule, blocks, self.scratch())
    }

    /// Puts up to four sets in a block, so that they find their long weights in L1.
    fn sharing_weights(self, schedule: Schedule) -> Schedule {
        let Self { request, .. } = self;
        let may_share =
            self.long_weights() > 0 && request.problem.block.is_none() && !request.problem.spec.is_backward();
        let teams = if may_share { 1 << (request.sets() / 4).clamp(1, 4).ilog2() } else { 1 };
        Schedule { tiling: self.tiling(schedule.threads() / teams, teams), ..schedule }
    }

    fn split(self) -> Schedule {
        // Long weights are read only once the partials are merged, so then it pays to merge them few times.
        let (vectors, waves) = match self.long_weights() {
            0 => (4, [4, 16]),
            _ if self.peeled => (4, [4, 4]),
            _ => (8, [2, 2]),
        };
        self.request.split(self.streaming(256, vectors), waves)
    }

    pub fn streaming(self, team: u32, vectors: u64) -> Schedule {
        let Self { request, width, peeled, .. } = self;
        let vectors = if peeled {
            vectors.min(if request.aligned { 4 } else { 2 })
        } else {
            vectors * (request.widest() / width)
        };
        let team = request.problem.block.unwrap_or(team.min(request.limits.threads as u32));
        request.schedule(self.tiling(team, 1), width, vectors.min(request.thread_vectors()))
    }

    /// The block for a share of this many bytes.
    fn block_for(self, bytes: u64) -> Schedule {
        let (threads, vectors) = match (bytes >> 10, self.shifts_two_weights()) {
            (..=16, true) => (128, 2),
            (..=48, true) => (256, 2),
            (_, true) => (512, 2),
            (..=16, _) => (128, 4),
            (..=64, _) => (256, 4),
            (..=128, _) if !self.peeled => (256, 8),
            // A block of 1024 has 64 registers a thread, which only the plainest kernels fit in.
            _ if self.width == 4 && !self.peeled && self.request.is_plain() && max_team(self.request) == 1024 => {
                (1024, 4)
            }
            _ => (512, 8),
        };
        self.streaming(threads, vectors)
    }

    /// Each block of a cluster takes its share in trips, and keeps up to `bytes` of it on chip.
    fn with_trips(self, cluster: u64, bytes: u64) -> Schedule {
        let (request, share) = (self.request, self.share_bytes(cluster).min(bytes));
        let block = self.block_for(share);
        let chunks = self.vectors.div_ceil((block.threads() * block.vectors).into());
        let trips = chunks.div_ceil(cluster);
        let schedule = Schedule { sharing: Sharing::among(chunks.div_ceil(trips) as u32), ..block };
        let schedule = request.stashing(schedule, trips, bytes, self.scratch());
        Schedule { hints: self.looping_hints(schedule, share), ..schedule }
    }

    fn looping_hints(self, schedule: Schedule, share_bytes: u64) -> Hints {
        let (request, mut hints) = (self.request, schedule.hints);
        if request.gpu.sm < 90 {
            return hints;
        }
        hints.trips_ahead = if share_bytes <= SMALL_SHARE_BYTES { 2 } else { 1 };
        if request.is_plain() && !self.peeled && !request.problem.spec.is_backward() && request.problem.block.is_none()
        {
            // Left alone, ptxas takes too few registers for one weight, and told of one block, too many for two.
            let is_deep = schedule.vectors > 4;
            hints.resident_blocks = (if is_deep { 512 } else { 768 } / schedule.threads()).max(1);
            hints.early_inputs = self.long_weights() > 0 && !is_deep && schedule.threads() <= 256;
        }
        hints
    }
}
