//! What a block takes of several sets, its *breadth*. Any number of threads, its *depth*, can lie along them.

use super::Request;
use crate::geometry::volume;
use crate::ptx::WARP;
use crate::schedule::{Interleave, LINE_BYTES, gcd};
use crate::{Extent, Path, Schedule, Tiling};

const LANES: u64 = WARP as u64;

/// A larger strip's block has too few registers for its many sums.
const MOST_STRIP_THREADS: u64 = 544;

/// Larger blocks wait longer for their slowest row. Strided rows make up for that, since they share their sectors.
const MOST_THREADS_OF_TEAMS: u64 = 256;

/// The ends of a peeled set need lanes of their own.
const LEAST_PEELED_TEAM: u64 = 8;

/// The largest odd number of warps that a block is given to suit a set.
const MOST_ODD_WARPS: u64 = 15;

#[derive(Clone, Copy)]
pub(super) struct Breadth<'a> {
    pub request: Request<'a>,
    pub width: u64,
    form: Form,
}

#[derive(Clone, Copy, PartialEq)]
enum Form {
    /// A row for each team.
    Rows(Path),
    /// This many `columns`, which have so many `groups` of a set with these `pixels`.
    Strip { columns: u64, fold: u64, groups: u64, pixels: Extent },
}

impl PartialEq for Breadth<'_> {
    fn eq(&self, other: &Self) -> bool {
        (self.width, self.form) == (other.width, other.form)
    }
}

impl<'a> Breadth<'a> {
    pub fn rows(request: Request<'a>, (width, path): (u64, Path)) -> Self {
        Self { request, width, form: Form::Rows(path) }
    }

    /// A strip of whole groups that has about these `bytes` or more, unless a pixel has fewer.
    pub fn strip(request: Request<'a>, sets: Interleave, (width, fold): (u64, u64), bytes: u64) -> Self {
        let (group_len, vector_bytes) = (sets.group_len(), width * request.spec().element_bytes());
        let all = sets.channels().constant().map_or(u64::MAX, |channels| (channels * fold).div_ceil(width));
        let mut step = if fold > 1 { all } else { group_len / gcd(group_len, width) };
        // Blocks that share a cache line each fetch it from memory, which a wide strip can avoid.
        if bytes > 2 * LINE_BYTES {
            step *= LINE_BYTES / gcd(LINE_BYTES, step * vector_bytes);
        }
        let columns = (bytes / vector_bytes).max(1).next_multiple_of(step).min(all);
        let groups = columns * width / (fold * group_len);
        Self { request, width, form: Form::Strip { columns, fold, groups, pixels: volume(sets.pixels) } }
    }

    pub fn is_rows(self) -> bool {
        matches!(self.form, Form::Rows(_))
    }

    /// Whether its kernels [measure shifted vectors](crate::Variant::measures_shifted).
    pub fn is_shifted(self) -> bool {
        self.form == Form::Rows(Path::Peeled) && self.request.spec().batch_invariant
    }

    /// The vectors that lie along a set, unless its length is open.
    pub fn length(self) -> Option<u64> {
        Some(match self.form {
            Form::Rows(Path::Peeled) => self.request.set_len().constant()? / self.width,
            Form::Rows(_) => self.request.set_len().constant()?.div_ceil(self.width),
            Form::Strip { pixels, fold, .. } => pixels.constant()? / fold,
        })
    }

    /// The vectors that stand for this many `full` ones. It takes more narrow ones to keep as many bytes in flight.
    pub fn vectors(self, full: u64) -> u64 {
        let vectors = full * (self.request.widest() / self.width).min(4);
        vectors.next_multiple_of(self.request.spec().graph.bundle(self.width))
    }

    /// The depth of a block with about this many `threads`.
    pub fn depth(self, threads: u64) -> u64 {
        (self.request.task.problem.block.map_or(threads, u64::from) / self.columns()).max(1)
    }

    fn columns(self) -> u64 {
        if let Form::Strip { columns, .. } = self.form { columns } else { 1 }
    }

    /// A depth near this one whose chunks divide a set if its open length is a power of two, as an image's mostly is.
    pub fn even_depth(self, depth: u64) -> u64 {
        if self.request.task.problem.block.is_some() {
            return depth;
        }
        let factor = if let Form::Strip { pixels, .. } = self.form { pixels } else { self.request.set_len() }.factor;
        let nearest = |odd: u64| (depth * 3).div_ceil(4 * odd).next_power_of_two() * odd;
        let odd = factor >> factor.trailing_zeros();
        let suits = odd <= MOST_ODD_WARPS && (nearest(odd) * self.columns()).is_multiple_of(LANES);
        nearest(if suits { odd } else { 1 })
    }

    /// A block of at least this `depth`, whose threads hold a `share` of a set's vectors between them. Further rows
    /// bring it to about this many `threads`. `None` if there is no such block.
    pub fn block(self, depth: u64, share: u64, threads: u64) -> Option<Schedule> {
        let (request, fixed) = (self.request, self.request.task.problem.block.map(u64::from));
        let (depth, tiling) = match self.form {
            Form::Rows(path) => {
                // The threads that share a block of `amax` meet by shuffles.
                let least = request.spec().graph.lanes_in_block(self.width);
                let depth = depth.max(least).max(if path == Path::Peeled { LEAST_PEELED_TEAM } else { 1 });
                let sizes = (0..LANES.ilog2()).map(|power| 1 << power).chain((1..=LANES).map(|warps| warps * LANES));
                let mut sizes = sizes.filter(|&team| fixed.is_none_or(|block| block.is_multiple_of(team)));
                let team = sizes.find(|&team| team >= depth).filter(|&team| path != Path::Staged || team <= LANES)?;
                let inner = request.task.problem.geometry.reduced.last();
                let is_strided = inner.is_some_and(|dim| dim.strides[request.spec().lead()] != Extent::ONE);
                let most = if is_strided { u64::MAX } else { MOST_THREADS_OF_TEAMS };
                let teams = (fixed.unwrap_or(threads.clamp(LANES, most)) / team).max(1);
                (team, Tiling::Rows { team: team as u32, teams: teams as u32, path })
            }
            Form::Strip { columns, fold, groups, .. } => {
                // A block needs a thread for each of its groups.
                let threads = fixed.unwrap_or(depth.saturating_mul(columns).max(groups).next_multiple_of(LANES));
                let mut rows = threads / columns;
                // A chunk of whole runs of pixels lets a transposed tensor go by vectors.
                if request.task.problem.geometry.guide.is_some() && fixed.is_none() && rows >= 8 {
                    rows = rows.next_multiple_of(4);
                }
                let threads = (columns * rows).next_multiple_of(LANES);
                if rows == 0 || threads < groups || fixed.map_or(threads > MOST_STRIP_THREADS, |it| it != threads) {
                    return None;
                }
                (rows, Tiling::Interleaved { columns: columns as u32, rows: rows as u32, fold: fold as u32 })
            }
        };
        Some(request.schedule(tiling, self.width, share.div_ceil(depth).max(1)))
    }
}
