//! Schedules for sets that vectors run along.

use super::Request;
use crate::geometry::{is_contiguous, volume};
use crate::plan::Strategy;
use crate::ptx::WARP;
use crate::schedule::Access;
use crate::{Extent, Role, Schedule, Tiling};

const LANES: u64 = WARP as u64;

/// The most vectors that a block holds in registers alone, going forward.
const BLOCK_VECTORS: u64 = 2048;

/// Blocks do best with about this many full vectors: smaller ones cannot be started fast enough, and each further set
/// in a block costs up to 3%.
const LEAST_BLOCK_VECTORS: u64 = 96;

/// With this much in each block, three or four share a multiprocessor and hide each other's reductions.
const SMALL_SHARE_BYTES: u64 = 64 << 10;

#[derive(Clone, Copy)]
struct Rows<'a> {
    request: Request<'a>,
    width: u64,
    peeled: bool,
    /// In a set.
    vectors: u64,
}

/// Also gives a schedule for a pass that sums dscale and dbias alone.
pub(super) fn strategy(request: Request) -> (Strategy, Schedule) {
    let (width, peeled) = vectorization(request);
    let vectors = request.size(volume(&request.problem.geometry.reduced)).div_ceil(width);
    let rows = Rows { request, width, peeled, vectors };
    let whole = Strategy::from;
    let strategy = if vectors <= capacity(request, width) {
        whole(rows.short())
    } else if !request.measures() {
        rows.split()
    } else if request.problem.spec.has(Role::RowScale) || request.problem.open_len {
        // The one needs a whole set's results in a block, and the other promises to need no workspace.
        whole(rows.spread(1, SMALL_SHARE_BYTES))
    } else {
        rows.long().map_or_else(|| rows.split(), whole)
    };
    (strategy, request.overlapped(if vectors <= 512 { rows.resident(vectors, 2, 256) } else { rows.streaming(256, 2) }))
}

/// The most vectors of this width that a block holds in registers alone.
pub(super) fn capacity(request: Request, width: u64) -> u64 {
    let full = BLOCK_VECTORS * request.thread_vectors() / 8;
    let most = (full * request.widest() / width).min(max_team(request) * request.thread_vectors());
    request.problem.block.map_or(most, |block| (u64::from(block) * request.thread_vectors()).min(most))
}

/// Going backward, a thread needs more than the 64 registers that a block of 1024 leaves it.
fn max_team(request: Request) -> u64 {
    if request.problem.spec.is_backward() { 512 } else { 1024 }
}

impl Rows<'_> {
    /// Whether scale or bias is as long as a set, so that each block reads as much of it as of x.
    fn has_long_weights(self) -> bool {
        let inner = self.request.problem.geometry.reduced.last();
        inner.is_some_and(|dim| [Role::Scale, Role::Bias].iter().any(|&role| dim.strides[role] != Extent::ZERO))
    }

    /// A set in the registers of one team.
    fn short(self) -> Schedule {
        let Self { request, vectors, .. } = self;
        let preferred = match vectors {
            ..=128 if !self.peeled && !request.problem.spec.is_backward() => 1,
            ..=1024 => 2,
            _ => 4,
        };
        let mut schedule = self.resident(vectors, preferred, max_team(request));
        // Hints change no bits, so they follow the count in batch-invariant mode too.
        let sets = request.all_sets();
        let bytes_each =
            sets.saturating_mul(vectors * request.vector_bytes(self.width)) / u64::from(request.gpu.multiprocessors);
        // A decoding model's few rows are in L2 already, and overlap costs them up to 16%.
        if bytes_each > 16 << 10 && request.aligned && !request.problem.open_len {
            schedule = request.overlapped(schedule);
            // The trigger saves about a microsecond, but costs small blocks up to 13% and long runs 2%.
            schedule.hints.early_trigger &= vectors >= 256 && bytes_each <= 384 << 10;
        }
        schedule
    }

    /// `None` if two launches are quicker.
    fn long(self) -> Option<Schedule> {
        let Self { request, vectors, .. } = self;
        let (max_cluster, most_bytes) = (request.gpu.max_cluster().into(), u64::from(request.gpu.shared_bytes));
        let cluster_for = |share: u64| vectors.div_ceil(share).next_power_of_two().min(max_cluster);
        let few = request.sets().saturating_mul(cluster_for(512)) <= request.gpu.multiprocessors.into();
        // Long weights take registers in the second pass, and so do 16-bit values once they are unpacked.
        let (target, in_registers, team) = match (self.has_long_weights(), request.widest()) {
            _ if few => (512, BLOCK_VECTORS, 512),
            _ if request.problem.spec.is_backward() => (768, 1024, 384),
            _ if self.peeled => (BLOCK_VECTORS, 1024, 256),
            (true, _) => (BLOCK_VECTORS, 1536, 384),
            (false, 4) => (1024, BLOCK_VECTORS, 256),
            (false, _) => (1024, 1280, 256),
        };
        let mut cluster = cluster_for(target);
        // With long weights, 8 blocks of 64 KB were 4% quicker than 16 of 32 KB.
        if !few && self.has_long_weights() && request.vector_bytes(self.width) * vectors <= 8 * SMALL_SHARE_BYTES {
            cluster = cluster.min(8);
        }
        let share = vectors.div_ceil(cluster);
        let share_bytes = share * request.vector_bytes(self.width);
        let schedule = if share <= in_registers.min(capacity(request, self.width)) {
            Schedule {
                cluster: cluster as u32,
                ..self.resident(share, if few || request.problem.spec.is_backward() { 2 } else { 4 }, team)
            }
        } else if share_bytes <= SMALL_SHARE_BYTES {
            self.spread(cluster, SMALL_SHARE_BYTES)
        } else if share_bytes <= 2 * most_bytes && !request.fits_l2() && request.fills_gpu(request.sets() * cluster) {
            self.spread(cluster, most_bytes)
        } else {
            return None;
        };
        Some(request.overlapped(schedule))
    }

    fn split(self) -> Strategy {
        // Long weights are read only once the partials are merged, so then it pays to merge them just once.
        let (vectors, waves) = if self.has_long_weights() { (8, [2, 2]) } else { (4, [4, 16]) };
        self.request.split(self.streaming(256, vectors), waves)
    }

    /// Holds `vectors` with least waste, at about `preferred` full vectors in a thread.
    fn resident(self, vectors: u64, preferred: u64, max_team: u64) -> Schedule {
        let Self { request, width, peeled, .. } = self;
        let (block, narrowness) = (request.problem.block.map(u64::from), request.widest() / width);
        let preferred = (preferred * narrowness).min(request.thread_vectors());
        // A lone thread uses half of each sector that it touches, and the ends of a peeled set need lanes of their own.
        let least = if peeled { 16 } else { (vectors * request.vector_bytes(width)).div_ceil(16).min(2) };
        let sizes = (0..LANES.ilog2()).map(|power| 1 << power).chain((1..=LANES).map(|warps| warps * LANES));
        let sizes =
            sizes.filter(|&team| team >= least && block.map_or(team <= max_team, |block| block.is_multiple_of(team)));
        let cost = |&(team, each): &(u64, u64)| {
            let waste = (team * each) as f64 / vectors as f64;
            let strain = if each > request.thread_vectors() { each as f64 } else { 0.0 };
            ((waste + 0.15 * (each as f64 / preferred as f64).log2().abs() + strain) * 1e6) as u64
        };
        let (team, each) =
            sizes.map(|team| (team, vectors.div_ceil(team))).min_by_key(cost).unwrap_or((LANES, vectors));
        let enough = (LEAST_BLOCK_VECTORS * narrowness).div_ceil(vectors).next_power_of_two();
        let teams = block.map_or(enough.min(256 / team).max(LANES.div_ceil(team)), |block| block / team);
        let mut schedule =
            request.schedule(Tiling::Rows { team: team as u32, teams: teams as u32, peeled }, width, each);
        schedule.hints.early_affine =
            each <= 3 * narrowness && !request.problem.spec.is_backward() && (request.aligned || !peeled);
        schedule
    }

    fn streaming(self, team: u32, vectors: u64) -> Schedule {
        let Self { request, width, peeled, .. } = self;
        let vectors = if peeled {
            vectors.min(if request.aligned { 4 } else { 2 })
        } else {
            vectors * (request.widest() / width)
        };
        let tiling = Tiling::Rows { team: request.problem.block.unwrap_or(team), teams: 1, peeled };
        request.schedule(tiling, width, vectors.min(request.thread_vectors()))
    }

    /// Each block of a cluster takes its share in steps, and keeps up to `bytes` of it on chip.
    fn spread(self, cluster: u64, bytes: u64) -> Schedule {
        let request = self.request;
        let share_bytes = self.vectors.div_ceil(cluster).saturating_mul(request.vector_bytes(self.width)).min(bytes);
        let shape = match share_bytes >> 10 {
            ..=32 if self.peeled => self.streaming(128, 4),
            ..=64 => self.streaming(256, 4),
            65..=128 => self.streaming(256, 8),
            // A block of 1024 has 64 registers a thread, which only the plainest kernels fit in.
            _ if self.width == 4 && !self.peeled && request.is_plain() && max_team(request) == 1024 => {
                self.streaming(1024, 4)
            }
            _ => self.streaming(512, 8),
        };
        let per_thread = cluster * u64::from(shape.vectors);
        let steps = self.vectors.div_ceil(per_thread * u64::from(shape.threads()));
        // The smallest team that takes no more steps, so that the last is not mostly idle.
        let team = self.vectors.div_ceil(per_thread * steps).next_multiple_of(LANES) as u32;
        let schedule = Schedule { cluster: cluster as u32, ..shape };
        let tiling = Tiling::Rows { team: request.problem.block.unwrap_or(team), teams: 1, peeled: self.peeled };
        request.stashing(Schedule { tiling, ..schedule }, steps, bytes, 1 << 10)
    }
}

/// The vectors' width, and whether the set is peeled.
fn vectorization(request: Request) -> (u64, bool) {
    let Request { problem, len, .. } = request;
    let (reduced, widest) = (&problem.geometry.reduced, request.widest());
    let mut whole_vectors = request.widths().filter(|&width| len.divides(width, volume(reduced)));
    if problem.spec.flags.batch_invariant {
        // Peeling would make the order of summation depend on the address.
        return (whole_vectors.next().unwrap_or(1), false);
    }
    let trial = |width| request.schedule(Tiling::Rows { team: 1, teams: 1, peeled: false }, width, 1);
    let contiguous = |role| is_contiguous(reduced, role);
    let off_grid = |&(role, access): &(Role, Access)| access == Access::Gather && contiguous(role);
    let on_grid = len.divides(widest, volume(reduced)) && !request.accesses(trial(widest)).iter().any(off_grid);
    // Going backward a thread keeps its columns from set to set, and peeling would move them.
    if !on_grid
        && !problem.spec.is_backward()
        && contiguous(Role::X)
        && contiguous(problem.spec.anchor())
        && request.size(volume(reduced)) >= 12 * widest
    {
        return (widest, true);
    }
    (whole_vectors.find(|&width| request.streams_by_vector(trial(width))).unwrap_or(1), false)
}
