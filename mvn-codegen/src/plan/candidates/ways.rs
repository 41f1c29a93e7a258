//! The schedules that follow a recipe at some breadth.

use super::Request;
use super::breadth::Breadth;
use super::menu::{Recipe, Way};
use crate::gpu::RESERVED_SHARED_BYTES;
use crate::plan::budget::FREE_PARTIAL_BYTES;
use crate::schedule::PLACES_FOR_WAVES;
use crate::{LenRange, Schedule, Sharing};

/// Smaller blocks spend longer meeting their cluster than reading.
const LEAST_CLUSTERED_THREADS: u64 = 128;

/// The threads of a block whose teams are too small for one.
const TEAMS_THREADS: u64 = 128;

impl Breadth<'_> {
    /// They have no hints yet, and may lack registers.
    pub fn follow(self, (threads, full, way): Recipe) -> Vec<Schedule> {
        let (depth, vectors, measures) = (self.depth(threads), self.vectors(full), self.request.measures());
        let looping = self.block(depth, depth * vectors, 0).filter(|block| !block.is_staged());
        let schedules = match (way, self.length()) {
            (Way::Held, Some(length)) => vec![self.held(length, depth, vectors, threads)],
            (Way::Held, None) => {
                let depth = self.even_depth(depth);
                let [alone, shared] = [TEAMS_THREADS, 0].map(|threads| self.block(depth, depth * vectors, threads));
                let elastic = shared.filter(|_| threads >= LEAST_CLUSTERED_THREADS).and_then(|it| self.elastic(it));
                vec![alone.and_then(|it| self.bounded(it)), elastic.and_then(|it| self.bounded(it))]
            }
            // Each pass reads its own vectors, so there is nothing to keep. Such short sets must need no workspace.
            _ if measures && self.is_shifted() => vec![looping],
            (Way::Split(measure, apply), _) => vec![looping.and_then(|block| self.split(block, [measure, apply]))],
            _ if !measures => Vec::new(),
            (Way::Stashed(kilobytes), _) => vec![looping.and_then(|block| self.stashed(block, kilobytes << 10))],
            (Way::Cooperative(blocks), _) => vec![looping.and_then(|block| self.cooperative(block, blocks))],
        };
        schedules.into_iter().flatten().collect()
    }

    /// The largest cluster. With nothing to reduce, its blocks would have nothing to tell each other.
    fn most_blocks(self) -> u64 {
        if self.request.measures() && !self.is_shifted() { self.request.task.gpu.max_cluster() } else { 1 }
    }

    fn held(self, length: u64, depth: u64, vectors: u64, threads: u64) -> Option<Schedule> {
        let cluster = length.div_ceil(depth * vectors).max(1);
        let most = if threads >= LEAST_CLUSTERED_THREADS { self.most_blocks() } else { 1 };
        let share = Some(length.div_ceil(cluster)).filter(|_| cluster <= most)?;
        let block = match cluster {
            1 => self.block(share.div_ceil(vectors), share, threads)?,
            _ if self.request.task.problem.block.is_some() => self.block(depth, share, 0)?,
            _ => self.block(share.div_ceil(vectors), share, 0)?,
        };
        (cluster == 1 || !block.is_staged()).then_some(Schedule { sharing: Sharing::among(cluster as u32), ..block })
    }

    fn elastic(self, block: Schedule) -> Option<Schedule> {
        // Small shares of rows hide each other's reductions. Each piece of a strip costs a trip through shared memory,
        // so there are no more than fill the GPU.
        let blocks = if self.is_rows() { u32::MAX } else { 2 * self.request.task.gpu.multiprocessors };
        let most = self.most_blocks() as u32;
        (most > 1).then_some(Schedule { sharing: Sharing::Elastic { most, blocks }, ..block })
    }

    /// For only the lengths that its registers hold, if there are any.
    fn bounded(self, schedule: Schedule) -> Option<Schedule> {
        let (length, len) = (self.request.grid(&schedule).length, schedule.len);
        let max = (length.each * u64::from(schedule.cluster()) / length.all.factor).min(len.max);
        (max >= len.min.max(len.multiple)).then_some(Schedule { len: LenRange { max, ..len }, ..schedule })
    }

    /// Each block keeps up to these `bytes` on chip. The largest cluster reads again what it cannot keep.
    fn stashed(self, block: Schedule, bytes: u64) -> Option<Schedule> {
        let Some(length) = self.length().map(|_| self.request.grid(&block).chunks(1)) else {
            return Some(self.request.stashing(self.elastic(block).unwrap_or(block), u64::MAX, bytes));
        };
        let widest = Schedule { sharing: Sharing::among(self.most_blocks() as u32), ..block };
        let on_chip = match self.request.spec() {
            // What a thread holds depends on the other sets, and the cluster of batch-invariant ones may not.
            spec if spec.batch_invariant => {
                let streams = 1 + u64::from(spec.is_backward());
                (bytes.min(self.request.task.gpu.shared_bytes.into())
                    / (u64::from(block.threads() * block.vectors * block.width) * spec.element_bytes() * streams))
                    .max(1)
            }
            _ => self.request.room(widest, bytes) + 1,
        };
        let trips = length.div_ceil(length.div_ceil(on_chip).min(self.most_blocks()));
        let schedule = Schedule { sharing: Sharing::among(length.div_ceil(trips) as u32), ..block };
        (trips > 1).then(|| self.request.stashing(schedule, trips, bytes))
    }

    fn cooperative(self, block: Schedule, blocks: u32) -> Option<Schedule> {
        let (request, gpu) = (self.request, &self.request.task.gpu);
        let resident = blocks * gpu.multiprocessors;
        if !request.may_cooperate() || !self.affords(block, PLACES_FOR_WAVES as u32 * resident) {
            return None;
        }
        let mut schedule = Schedule { sharing: Sharing::Cooperative { blocks: resident }, ..block };
        schedule.hints.resident_blocks = blocks;
        let share = (u64::from(gpu.shared_bytes) + RESERVED_SHARED_BYTES) / u64::from(blocks);
        Some(request.stashing(schedule, u64::MAX, share.saturating_sub(RESERVED_SHARED_BYTES)))
            .filter(|it| it.stash > 0)
    }

    fn split(self, block: Schedule, blocks_each: [u32; 2]) -> Option<Schedule> {
        let [measure_blocks, apply_blocks] = blocks_each.map(|blocks| blocks * self.request.task.gpu.multiprocessors);
        let schedule = Schedule { sharing: Sharing::Split { measure_blocks, apply_blocks }, ..block };
        (!self.request.measures() || self.affords(block, measure_blocks)).then_some(schedule)
    }

    /// Whether sets may be spread over this many `blocks`: they are long enough, and the partials fit any workspace.
    fn affords(self, block: Schedule, blocks: u32) -> bool {
        let (problem, sets) = (&self.request.task.problem, self.request.grid(&block).sets_per_block());
        problem.set_bytes().constant().is_none_or(|bytes| bytes >= problem.least_piece_bytes())
            && u64::from(blocks) * sets * problem.piece_bytes() <= FREE_PARTIAL_BYTES
    }
}

impl Request<'_> {
    /// Keeps as many of a block's `trips` in shared memory as there is room for.
    pub(super) fn stashing(self, schedule: Schedule, trips: u64, bytes: u64) -> Schedule {
        let spec = self.spec();
        let revisits = spec.has_last_pass() || spec.phases.depth() > 1;
        Schedule { stash: if revisits { self.room(schedule, bytes).min(trips - 1) as u32 } else { 0 }, ..schedule }
    }

    /// The chunks that fit beside a block's scratch, if it may have these `bytes` of shared memory.
    fn room(self, schedule: Schedule, bytes: u64) -> u64 {
        let (task, kernel) = (self.task, self.task.whole_kernel(schedule));
        bytes.min(task.gpu.shared_bytes.into()).saturating_sub(kernel.scratch_bytes()) / kernel.chunk_bytes()
    }
}
