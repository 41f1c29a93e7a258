//! Schedules for sets that alternate in memory.

use super::{Depth, LINE_VECTORS, LONG, Limits, Request, Rung, SMALL_SHARE_BYTES};
use crate::geometry::volume;
use crate::gpu::PORTABLE_CLUSTER;
use crate::ptx::WARP;
use crate::schedule::{Access, Interleave, PARTIAL_BYTES, gcd};
use crate::{Extent, Hints, Schedule, Sharing, Sink, Tiling};

/// The most of x that a block keeps on chip.
const SHARE_BYTES: u64 = 128 << 10;

/// Up to this much for each multiprocessor, clusters beat a cooperative launch on a rich formula.
const MODEST_BYTES: u64 = 96 << 10;

/// A tensor is small up to this many vectors for each multiprocessor.
const SMALL_VECTORS: u64 = 1280;

#[derive(Clone, Copy)]
pub(super) struct Strips<'a> {
    pub request: Request<'a>,
    pub width: u64,
    pub fold: u64,
    group_len: u64,
    /// After folding.
    pub pixels: u64,
    /// Vectors in the narrowest strip, and in a whole pixel.
    least: u64,
    pub all: u64,
}

/// `None` if a group is too wide for a block, and so long enough for the row kernels.
pub(super) fn schedule(request: Request, sets: Interleave) -> Option<Schedule> {
    let strips = Strips::of(request, sets);
    let in_one_launch = match request.rung {
        None => strips.on_chip(),
        Some(Rung::Split) => None,
        Some(Rung::Cooperative) => strips.cooperative(),
        Some(rung) => return strips.elastic(rung).map(|schedule| request.overlapped(schedule)),
    };
    in_one_launch.or_else(|| strips.split())
}

/// Whether each of a vector's elements belongs to another set.
pub(super) fn has_many_runs(request: Request, sets: Interleave) -> bool {
    Strips::of(request, sets).has_many_runs()
}

/// The schedule of a pass that only sums outputs.
pub(super) fn apart(request: Request, sets: Interleave) -> Option<Schedule> {
    let strips = Strips::of(request, sets);
    let block = |columns| strips.block(columns, 256, strips.pixels, 4, 1);
    block(strips.columns(128)).or_else(|| block(strips.least)).map(|schedule| request.overlapped(schedule))
}

impl<'a> Strips<'a> {
    pub fn of(request: Request<'a>, sets: Interleave) -> Self {
        let (width, fold) = vectorization(request, sets);
        Self::with(request, sets, width, fold)
    }

    pub fn with(request: Request<'a>, sets: Interleave, width: u64, fold: u64) -> Self {
        let group_len = sets.group_len();
        // Deeper threads gain a rich formula nothing, and take the driver twice as long to compile.
        let vectors = request.limits.vectors.min(if request.is_rich() && width > 1 { 4 } else { u64::MAX });
        let request = Request { limits: Limits { vectors, ..request.limits }, ..request };
        let all = (sets.channels().at(LONG) * fold).div_ceil(width);
        let least = if fold > 1 { all } else { group_len / gcd(group_len, width) };
        Self { request, width, fold, group_len, pixels: request.size(volume(sets.pixels)) / fold, least, all }
    }

    fn columns_in(self, bytes: u64) -> u64 {
        bytes / 16 * self.request.widest() / self.width
    }

    /// The columns of a strip of about `bytes`, or more.
    pub fn columns(self, bytes: u64) -> u64 {
        self.columns_in(bytes).min(self.all).next_multiple_of(self.least)
    }

    pub fn groups(self, columns: u64) -> u64 {
        columns * self.width / (self.fold * self.group_len)
    }

    /// The sets that a thread sums for.
    fn runs(self) -> u64 {
        self.width / gcd(self.group_len, self.width)
    }

    fn has_many_runs(self) -> bool {
        self.runs() >= 8
    }

    /// A bound on the shared memory in which a block's sums meet.
    fn sums_bytes(self, threads: u64, columns: u64, cluster: u64) -> u64 {
        let subtotals = threads * self.width * 4 * self.request.problem.spec.phases.summed.len() as u64;
        let partials = (threads * (self.runs() | 1) + self.groups(columns) * cluster + 64) * self.request.reductions();
        let shared =
            (self.request.demand.shared_values * 4).max(PARTIAL_BYTES) * self.groups(columns).next_multiple_of(4);
        partials * PARTIAL_BYTES + shared + subtotals
    }

    /// That and the windows, for a block whose threads hold the most that the rules give them.
    fn scratch(self, threads: u64, columns: u64, cluster: u64) -> u64 {
        self.sums_bytes(threads, columns, cluster) + self.windows(threads, columns)
    }

    /// The same for any block.
    pub fn scratch_of(self, block: Schedule, columns: u64) -> u64 {
        self.sums_bytes(block.threads().into(), columns, block.cluster().into()) + self.windows_of(block)
    }

    /// A chunk of whole runs of pixels lets a transposed tensor go by vectors.
    pub fn in_whole_runs(self, rows: u64) -> u64 {
        if self.request.problem.geometry.guide.is_some() && rows >= 8 { rows - rows % 4 } else { rows }
    }

    /// A bound on the shared memory that chunks of transposed tensors pass through.
    fn windows(self, threads: u64, columns: u64) -> u64 {
        let Self { request, .. } = self;
        if request.problem.geometry.guide.is_none() {
            return 0;
        }
        let tiling =
            Tiling::Interleaved { columns: columns as u32, rows: (threads / columns) as u32, fold: self.fold as u32 };
        self.windows_of(request.schedule(tiling, self.width, request.thread_vectors().min(request.limits.vectors)))
    }

    fn windows_of(self, schedule: Schedule) -> u64 {
        let Self { request, .. } = self;
        let transposed = request.accesses(schedule).into_iter().filter(|it| matches!(it.1, Access::Transposed(_)));
        transposed
            .map(|(tensor, _)| request.variant(schedule, Sink::Outputs).transposition(tensor, 1).bytes() + 16)
            .sum()
    }

    /// A block of at most `threads`, with no more rows than cover `pixels`. `None` if there is no such block.
    fn block(self, columns: u64, threads: u64, pixels: u64, vectors: u64, cluster: u64) -> Option<Schedule> {
        let Self { request, .. } = self;
        let (threads, vectors) = (threads.min(request.limits.threads), vectors.min(request.limits.vectors));
        let rows = match request.problem.block {
            Some(block) => u64::from(block) / columns,
            None => {
                let needed =
                    (pixels.div_ceil(vectors) * columns).max(self.groups(columns)).next_multiple_of(WARP.into());
                self.in_whole_runs(needed.min(threads) / columns)
            }
        };
        let tiling = Tiling::Interleaved { columns: columns as u32, rows: rows as u32, fold: self.fold as u32 };
        let schedule = request.schedule(tiling, self.width, pixels.div_ceil(rows.max(1)).min(vectors));
        let threads = u64::from(schedule.threads());
        let fits = rows > 0
            && self.groups(columns) <= threads
            && request.problem.block.is_none_or(|block| block == schedule.threads())
            && self.scratch(threads, columns, cluster) <= request.gpu.shared_bytes.into();
        fits.then_some(Schedule { sharing: Sharing::among(cluster as u32), ..schedule })
    }

    /// One launch; `None` if two are quicker.
    fn on_chip(self) -> Option<Schedule> {
        // A strip of 64 bytes is as quick as a wider one, and leaves more pixels to a block. Whole sectors come first.
        let narrow = self.columns(if self.pixels <= 128 { 128 } else { 64 });
        let even = self.in_whole_sectors(narrow);
        let whole = |schedule| self.request.overlapped(schedule);
        let usual = |columns| self.in_registers(columns, 256, self.request.thread_vectors());
        // The largest clusters leave multiprocessors idle, and narrow strips share their lines with other blocks.
        self.thin(even)
            .or_else(|| usual(even).filter(|schedule| u64::from(schedule.cluster()) <= PORTABLE_CLUSTER))
            .or_else(|| usual(even).or_else(|| self.shallow(even)).filter(|_| self.is_rich_and_modest()))
            .map(whole)
            .or_else(|| self.cooperative())
            .or_else(|| usual(even).or_else(|| usual(narrow)).or_else(|| self.deep(narrow)).map(whole))
            .or_else(|| self.shallow(even).map(whole))
            .or_else(|| self.stashed(even).map(whole))
    }

    fn in_whole_sectors(self, columns: u64) -> u64 {
        if columns % 2 == 1 && columns < self.all { 2 * columns } else { columns }
    }

    /// For a number of pixels that is open.
    fn elastic(self, rung: Rung) -> Option<Schedule> {
        let Self { request, .. } = self;
        let (threads, vectors) = match rung {
            Rung::Resident(Depth::Thin) => (320, 2),
            Rung::Cluster(Depth::Thin) => (160, 2),
            Rung::Resident(Depth::Deep) | Rung::Cluster(Depth::Deep) => (160, request.thread_vectors()),
            _ if request.is_rich() || request.problem.spec.is_backward() => (256, 2),
            _ => (256, 4),
        };
        // Each piece of a strip costs a trip through shared memory, so there are no more than fill the GPU.
        let (cluster, blocks) = (request.gpu.max_cluster(), 2 * request.gpu.multiprocessors);
        [self.in_whole_sectors(self.columns(64)), self.least].into_iter().find_map(|columns| {
            let block = self.block(columns, threads, self.pixels, vectors, cluster)?;
            let schedule = request.elastic(block, blocks, self.scratch(block.threads().into(), columns, cluster));
            let looks_ahead =
                columns > LINE_VECTORS && matches!(rung, Rung::Resident(Depth::Deep) | Rung::Cluster(Depth::Deep));
            Some(if looks_ahead { request.looking_ahead(schedule) } else { schedule })
        })
    }

    fn is_rich_and_modest(self) -> bool {
        let Self { request, .. } = self;
        request.is_rich() && request.held_total_bytes() <= u64::from(request.gpu.multiprocessors) * MODEST_BYTES
    }

    /// The blocks along x.
    fn strips(self, columns: u64) -> u64 {
        self.request.sets().div_ceil(self.groups(columns))
    }

    /// The cluster whose blocks take about this many `vectors` each, or the largest.
    fn cluster_for(self, columns: u64, vectors: u64) -> u64 {
        let most = if self.request.measures() { self.request.gpu.max_cluster() } else { 1 };
        (self.pixels * columns).div_ceil(vectors).next_power_of_two().min(most)
    }

    fn resident(self, columns: u64, cluster: u64, threads: u64, vectors: u64) -> Option<Schedule> {
        let schedule = self.block(columns, threads, self.pixels.div_ceil(cluster), vectors, cluster)?;
        (self.trips(&schedule) == 1).then_some(schedule)
    }

    /// A small tensor is all latency, so it is spread thinly.
    fn thin(self, columns: u64) -> Option<Schedule> {
        let vectors = self.strips(columns).saturating_mul(self.pixels * columns);
        let is_small = vectors <= u64::from(self.request.gpu.multiprocessors) * SMALL_VECTORS;
        let cluster = self.cluster_for(columns, if self.pixels <= 64 { 640 } else { 320 });
        self.resident(columns, cluster, 320, 2).filter(|_| is_small)
    }

    /// Deep threads of a rich formula take so many registers that a tensor of a few megabytes needs a second wave of
    /// blocks. Shallow ones, which keep the rest of their share in shared memory, all run at once.
    fn shallow(self, columns: u64) -> Option<Schedule> {
        let (request, vectors) = (self.request, self.pixels * columns);
        if !request.is_rich() || !request.measures() || self.has_many_runs() {
            return None;
        }
        // Large clusters cannot reach every multiprocessor.
        let in_one_wave = u64::from(request.gpu.multiprocessors) * 3 / 2 / self.strips(columns).max(1);
        let most = vectors.div_ceil(1280).min(in_one_wave.max(PORTABLE_CLUSTER)).min(request.gpu.max_cluster());
        let threads = if vectors <= 1280 * most { 160 } else { 320 };
        let block = self.block(columns, threads, self.pixels.div_ceil(most), 2, most)?;
        let trips = self.trips(&block);
        let cluster = self.trips(&Schedule { sharing: Sharing::Alone, ..block }).div_ceil(trips) as u32;
        let hints = Hints { trips_ahead: request.trips_ahead(), ..block.hints };
        let scratch = self.scratch(block.threads().into(), columns, most);
        let schedule = request.stashing(
            Schedule { sharing: Sharing::among(cluster), hints, ..block },
            trips,
            SMALL_SHARE_BYTES,
            scratch,
        );
        let is_on_chip = trips > 1 && u64::from(schedule.stash) + 1 == trips;
        is_on_chip.then_some(schedule)
    }

    fn in_registers(self, columns: u64, threads: u64, vectors: u64) -> Option<Schedule> {
        // Each run of a thread costs a trip through shared memory, which a large cluster's few pixels do not repay.
        let cluster = self.cluster_for(columns, 1536).min(if self.has_many_runs() { 4 } else { u64::MAX });
        let schedule = self.resident(columns, cluster, threads, vectors)?;
        Some(if columns > LINE_VECTORS { self.request.looking_ahead(schedule) } else { schedule })
    }

    /// A plain backward kernel has the registers for twice the vectors, and five warps leave room for a second block.
    fn deep(self, columns: u64) -> Option<Schedule> {
        let has_registers = self.request.gpu.sm == 90 && self.request.is_plain() && !self.has_many_runs();
        self.in_registers(columns, 160, 8).filter(|_| has_registers)
    }

    /// Blocks this large have a multiprocessor each, and only small clusters of them fill the GPU.
    fn stashed(self, columns: u64) -> Option<Schedule> {
        let request = self.request;
        let cluster = self.cluster_for(columns, SHARE_BYTES / request.vector_bytes(self.width)).min(2);
        let schedule = self.block(columns, 256, self.pixels, 4, cluster)?;
        let (trips, scratch) = (self.trips(&schedule), self.scratch(schedule.threads().into(), columns, cluster));
        let schedule = request.stashing(schedule, trips, SHARE_BYTES, scratch);
        let worthwhile = request.measures() && request.fills_gpu(self.strips(columns).saturating_mul(cluster));
        (worthwhile && u64::from(schedule.stash) + 1 == trips).then_some(schedule)
    }

    /// The columns of a strip of at least two whole cache lines. Blocks that share a line each fetch it from memory.
    pub fn whole_lines(self) -> u64 {
        let line = self.columns_in(128);
        (2 * line).next_multiple_of(line / gcd(line, self.least) * self.least).min(self.all)
    }

    fn cooperative(self) -> Option<Schedule> {
        let (request, wide) = (self.request, self.whole_lines());
        // Two blocks overlap better, but each has its own scratch and gathers the partials of all its groups.
        let (columns, threads, vectors, blocks) = match self.groups(wide) {
            _ if request.is_rich_backward() && self.has_many_runs() => (self.columns(128), 256, 8, 1),
            _ if request.is_rich_backward() && request.limits.threads > 256 => (self.columns(128), 256, 4, 2),
            _ if self.has_many_runs() && request.is_rich() => (wide, 256, 8, 1),
            _ if self.has_many_runs() => (self.columns(64), 256, 8, 1),
            ..=16 => (wide, 256, 4, 2),
            _ => (wide, 512, 4, 1),
        };
        // A second stream keeps as many bytes in flight with half the vectors.
        let has_two_streams = request.demand.streamed_bytes > request.problem.spec.element_bytes();
        let vectors = if has_two_streams || request.problem.spec.is_backward() { vectors / 2 } else { vectors };
        let schedule = self.block(columns, threads, self.pixels, vectors, 1)?;
        request.cooperative(schedule, blocks, self.scratch(schedule.threads().into(), columns, 1))
    }

    fn trips(self, schedule: &Schedule) -> u64 {
        let Tiling::Interleaved { rows, .. } = schedule.tiling else { return 1 };
        self.pixels.div_ceil(u64::from(rows * schedule.vectors * schedule.cluster()))
    }

    fn split(self) -> Option<Schedule> {
        let (request, narrowness) = (self.request, (self.request.widest() / self.width) as u32);
        let in_l2 = request.fits_l2();
        let columns = match self.whole_lines() {
            _ if in_l2 => self.columns(128),
            whole @ ..=128 if !request.problem.spec.is_backward() => whole,
            _ => self.columns(256),
        };
        let block = |columns, threads, vectors| self.block(columns, threads, self.pixels, vectors, 1);
        // Every applying block gathers the partials of all its groups, so with many groups there should be few blocks.
        if let Some(large) =
            block(columns, 512, request.thread_vectors()).filter(|_| self.groups(columns) > 16 || narrowness > 1)
        {
            return Some(request.split(large, [narrowness.min(4); 2]));
        }
        let (vectors, waves) = match (in_l2, self.runs()) {
            _ if request.problem.spec.is_backward() => (request.thread_vectors(), [4, 2]),
            (true, 1) => (4, [4, 16]),
            (true, _) => (request.thread_vectors(), [2, 2]),
            (false, _) => (request.thread_vectors(), [2, 8]),
        };
        Some(request.split(block(columns, 256, vectors).or_else(|| block(self.least, 256, vectors))?, waves))
    }
}

/// The vectors' width, and the pixels to fold so that they fill whole vectors.
fn vectorization(request: Request, sets: Interleave) -> (u64, u64) {
    let invariant = request.problem.spec.batch_invariant;
    // Batch-invariant calls take the same shape at any alignment.
    let request = Request { aligned: request.aligned || invariant, ..request };
    let (channels, len) = (sets.channels(), request.len);
    let foldable = |fold| {
        matches!(sets.pixels, [only] if only.strides[request.lead()] == channels && len.divides(fold, only.size))
            && channels.constant().is_some_and(|channels| channels * fold <= 1024)
    };
    let fitted = |width| {
        let fold = if len.divides(width, channels) { 1 } else { width / gcd(width, channels.factor) };
        let trial = request.schedule(Tiling::Interleaved { columns: 1, rows: 1, fold: fold as u32 }, width, 1);
        let whole_vectors = len.divides(width, channels.times(Extent::fixed(fold))) && (fold == 1 || foldable(fold));
        (whole_vectors && (invariant || request.streams_by_vector(trial))).then_some((width, fold))
    };
    request.widths().find_map(fitted).unwrap_or((1, 1))
}
