//! The strategies that can carry out a call whose sets have a known length, whether or not the rules would choose them.
//!
//! A candidate is a [`Breadth`], which says what a block takes of several sets, and a way to share out the length of
//! those sets.

use super::interleaved::Strips;
use super::rows::Rows;
use super::{Request, Rung, totals};
use crate::plan::Strategy;
use crate::ptx::WARP;
use crate::{Gpu, Hints, Path, Problem, Schedule, Sharing, Tiling};

const CLUSTERS: [u64; 8] = [1, 2, 3, 4, 6, 8, 12, 16];

/// The vectors of a thread that holds its whole share, and of one that takes trips.
const HELD_VECTORS: [u64; 6] = [1, 2, 3, 4, 6, 8];
const TRIP_VECTORS: [u64; 3] = [2, 4, 8];

/// Threads in a block that takes trips.
const TRIP_THREADS: [u64; 3] = [128, 256, 512];

const MAX_THREADS: u64 = 1024;

/// The part by which a thread's registers may seem too few, since their estimate is rough.
const MOST_LACK: f64 = 0.1;

/// Smaller blocks spend longer meeting their cluster than reading.
const LEAST_CLUSTERED_THREADS: u32 = 96;

/// The threads of a cooperative block, and how many of them a multiprocessor has.
const COOPERATIVE_BLOCKS: [(u64, u32); 3] = [(256, 1), (256, 2), (512, 1)];

/// The blocks for each multiprocessor of a split's launches: those that reduce, and the one that writes.
const SPLIT_WAVES: [[u32; 2]; 2] = [[2, 2], [4, 16]];

/// A set of fewer chunks gains nothing from the workspace.
const LEAST_SPREAD_CHUNKS: u64 = 8;

/// What a block takes of several sets. Any number of threads, its *depth*, can lie along them.
#[derive(Clone, Copy)]
enum Breadth<'a> {
    /// As many rows as make a block of about this many threads.
    Rows(Rows<'a>, Path, u64),
    /// This many columns.
    Strip(Strips<'a>, u64),
}

/// For a call with this `count`, and with aligned tensors.
pub(in crate::plan) fn candidates(problem: &Problem, gpu: &Gpu, count: u64) -> Vec<Strategy> {
    // The rung lets a cooperative launch be made at any size.
    let request = Request { count, rung: Some(Rung::Cooperative), ..Request::any(problem, gpu) };
    let mut schedules = Vec::new();
    for breadth in request.breadths() {
        let on_chip = breadth.resident().chain(breadth.with_trips()).filter(|_| request.measures());
        let on_chip = on_chip.flat_map(|it| [it, request.looking_ahead(it)]).map(|it| request.overlapped(it));
        let all = on_chip.chain(breadth.cooperative()).chain(breadth.split());
        for schedule in all.filter_map(|it| request.within_registers(it)) {
            if !schedules.contains(&schedule) && request.lack_of_registers(schedule) <= MOST_LACK {
                schedules.push(schedule);
            }
        }
    }
    totals::completed(Request { rung: None, ..request }, schedules)
}

impl<'a> Request<'a> {
    fn breadths(self) -> Vec<Breadth<'a>> {
        if let Some(strips) = self.interleave().map(|sets| Strips::of(self, sets)) {
            let mut columns = [32, 64, 128, 256].map(|bytes| strips.columns(bytes)).to_vec();
            columns.push(strips.whole_lines());
            columns.retain(|&columns| columns <= MAX_THREADS / 2);
            columns.sort_unstable();
            columns.dedup();
            if !columns.is_empty() {
                return columns.into_iter().map(|columns| Breadth::Strip(strips, columns)).collect();
            }
        }
        let rows = Rows::of(self, true);
        let ways = [Some((rows, rows.path())), rows.for_staging().map(|rows| (rows, Path::Staged))];
        let with_blocks = |(rows, path)| [64, 128, 256].map(|threads| Breadth::Rows(rows, path, threads));
        ways.into_iter().flatten().flat_map(with_blocks).collect()
    }
}

impl<'a> Breadth<'a> {
    /// The request, the elements in a vector, and the vectors that lie along a set.
    fn parts(self) -> (Request<'a>, u64, u64) {
        match self {
            Self::Rows(rows, ..) => (rows.request, rows.width, rows.vectors),
            Self::Strip(strips, _) => (strips.request, strips.width, strips.pixels),
        }
    }

    /// The depth of a block with this many `threads`.
    fn depth_in(self, threads: u64) -> u64 {
        match self {
            Self::Rows(..) => threads,
            Self::Strip(_, columns) => threads / columns,
        }
    }

    /// Narrow vectors come in larger numbers, to keep as many bytes in flight.
    fn vector_counts<const N: usize>(self, counts: [u64; N]) -> [u64; N] {
        let (request, width, _) = self.parts();
        counts.map(|count| count * (request.widest() / width).min(4))
    }

    /// A block of at least this `depth`, whose threads hold a `share` of vectors between them.
    fn block(self, depth: u64, share: u64, cluster: u64) -> Option<Schedule> {
        let ((request, width, _), lanes) = (self.parts(), u64::from(WARP));
        let (depth, tiling) = match self {
            Self::Rows(_, path, threads) => {
                // The ends of a peeled set need lanes of their own.
                let depth = depth.max(if path == Path::Peeled { 8 } else { 1 });
                let team = if depth < lanes { depth.next_power_of_two() } else { depth.next_multiple_of(lanes) };
                let teams = if cluster > 1 { 1 } else { (threads / team).max(1) };
                (team, Tiling::Rows { team: team.try_into().ok()?, teams: teams as u32, path })
            }
            Self::Strip(strips, columns) => {
                // A block needs a thread for each of its groups.
                let threads = depth.saturating_mul(columns).max(strips.groups(columns)).next_multiple_of(lanes);
                let rows = strips.in_whole_runs(threads.min(2 * MAX_THREADS) / columns);
                (rows, Tiling::Interleaved { columns: columns as u32, rows: rows as u32, fold: strips.fold as u32 })
            }
        };
        let block = request.schedule(tiling, width, share.div_ceil(depth.max(1)));
        let schedule = Schedule { sharing: Sharing::among(cluster as u32), ..block };
        let threads = u64::from(schedule.threads());
        let has_owners = threads >= request.frame(&schedule).grid.groups.each;
        let fits = (lanes..=MAX_THREADS).contains(&threads)
            && has_owners
            && (cluster == 1 || schedule.threads() >= LEAST_CLUSTERED_THREADS)
            && request.problem.block.is_none_or(|block| block == schedule.threads())
            && schedule.holds_blocks_and_runs(&request.problem.spec)
            && (!schedule.is_staged() || (cluster == 1 && depth <= lanes && request.stages(schedule)))
            && self.scratch(schedule) <= request.gpu.shared_bytes.into();
        fits.then_some(schedule)
    }

    fn scratch(self, schedule: Schedule) -> u64 {
        match self {
            Self::Rows(rows, ..) => rows.scratch(),
            Self::Strip(strips, columns) => strips.scratch_of(schedule, columns),
        }
    }

    fn clusters(self) -> impl Iterator<Item = u64> {
        let most = self.parts().0.gpu.max_cluster();
        CLUSTERS.into_iter().filter(move |&cluster| cluster <= most)
    }

    /// The sets stay in the registers of a block or a cluster.
    fn resident(self) -> impl Iterator<Item = Schedule> {
        let (request, width, length) = self.parts();
        let held = move |cluster: u64, vectors: u64| {
            let share = length.div_ceil(cluster);
            let schedule = self.block(share.div_ceil(vectors), share, cluster)?;
            let has_registers = u64::from(schedule.vectors) * width <= 4 * request.widest();
            let early_inputs = has_registers && (!request.problem.spec.is_backward() || request.is_rich_backward());
            Some(Schedule { hints: Hints { early_inputs, ..schedule.hints }, ..schedule })
        };
        let counts = self.vector_counts(HELD_VECTORS);
        self.clusters().flat_map(move |cluster| counts.into_iter().filter_map(move |vectors| held(cluster, vectors)))
    }

    /// The blocks of this many `threads` that take trips, each with the chunks of a set.
    fn looping(self, threads: u64, cluster: u64) -> impl Iterator<Item = (Schedule, u64)> {
        let (request, depth) = (self.parts().0, self.depth_in(threads));
        let is_one_row = !matches!(self, Self::Rows(_, path, least) if path == Path::Staged || least > depth);
        let block = move |vectors| self.block(depth, depth * vectors, cluster).filter(|_| is_one_row && depth > 0);
        let blocks = self.vector_counts(TRIP_VECTORS).into_iter().filter_map(block);
        blocks.map(move |block| (block, request.frame(&block).grid.chunks(1)))
    }

    /// A block or a cluster takes a set in trips, and keeps at least half of them in its stash.
    fn with_trips(self) -> impl Iterator<Item = Schedule> {
        let request = self.parts().0;
        let stashed = move |cluster: u64, (block, chunks): (Schedule, u64)| {
            let trips = chunks.div_ceil(cluster);
            let hints = Hints { trips_ahead: request.trips_ahead(), ..block.hints };
            let schedule = Schedule { sharing: Sharing::among(chunks.div_ceil(trips) as u32), hints, ..block };
            let schedule = request.stashing(schedule, trips, u64::MAX, self.scratch(block));
            (trips > 1 && trips <= 2 * u64::from(schedule.stash + 1)).then_some(schedule)
        };
        let blocks = move |cluster| TRIP_THREADS.into_iter().flat_map(move |threads| self.looping(threads, cluster));
        self.clusters().flat_map(move |cluster| blocks(cluster).filter_map(move |block| stashed(cluster, block)))
    }

    /// The blocks that a set has enough chunks for, to be spread over the whole GPU.
    fn spreading(self, threads: u64) -> impl Iterator<Item = Schedule> {
        let is_long = move |chunks| chunks >= LEAST_SPREAD_CHUNKS || !self.parts().0.measures();
        self.looping(threads, 1).filter_map(move |(block, chunks)| is_long(chunks).then_some(block))
    }

    fn cooperative(self) -> impl Iterator<Item = Schedule> {
        let request = self.parts().0;
        let launch = move |block: Schedule, blocks: u32| {
            let grid = request.frame(&block).grid;
            let has_pieces =
                2 * grid.blocks(grid.units(request.count, 1), 1) <= u64::from(blocks * request.gpu.multiprocessors);
            request.cooperative(block, blocks, self.scratch(block)).filter(|_| has_pieces)
        };
        let each = move |(threads, blocks)| self.spreading(threads).filter_map(move |block| launch(block, blocks));
        COOPERATIVE_BLOCKS.into_iter().flat_map(each)
    }

    fn split(self) -> impl Iterator<Item = Schedule> {
        let request = self.parts().0;
        let blocks = TRIP_THREADS[1..].iter().flat_map(move |&threads| self.spreading(threads));
        blocks.flat_map(move |block| SPLIT_WAVES.map(|waves| request.split(block, waves)))
    }
}
