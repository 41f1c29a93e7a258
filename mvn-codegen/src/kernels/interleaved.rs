//! A block takes a strip of whole groups, and each thread keeps one vector's channels from pixel to pixel.
//!
//! A thread thus sums for several sets, and a set is spread over many threads. They meet in shared memory, where one
//! team for each group gathers the sums and leaves the result.

use super::Family;
use crate::geometry::volume;
use crate::parts::{Context, Coordinate, Owner, Seat, Spot, Sums, Team, Tile};
use crate::ptx::{F32, Index, Op, Pointer};
use crate::schedule::{PARTIAL_BYTES, gcd};

pub(super) struct Interleaved<'k> {
    cx: &'k Context<'k>,
    columns: u64,
    rows: u64,
    fold: u64,
    /// Groups in a strip.
    groups: u64,
    run: u64,
    unit: Coordinate<'k>,
    strip: Index<'k>,
}

impl<'k> Interleaved<'k> {
    pub fn new(cx: &'k Context<'k>, Seat { unit, strip, .. }: Seat<'k>, columns: u64, rows: u64, fold: u64) -> Self {
        let groups = cx.frame.grid.groups.each;
        let run = gcd(cx.frame.group_len, cx.schedule.width.into());
        Self { cx, columns, rows, fold, groups, run, unit, strip }
    }

    fn runs_per_thread(&self) -> u64 {
        u64::from(self.cx.schedule.width) / self.run
    }

    fn runs_per_group(&self) -> u64 {
        self.cx.frame.group_len / self.run
    }

    /// The block's sums for one group.
    fn partials(&self) -> u64 {
        self.rows * self.fold * self.runs_per_group()
    }
}

impl<'k> Family<'k> for Interleaved<'k> {
    fn tile(&self, chunk: Index<'k>) -> Tile<'k> {
        let Self { cx, columns, rows, .. } = *self;
        let (width, vectors) = (u64::from(cx.schedule.width), u64::from(cx.schedule.vectors));
        let (row, column) = (cx.thread / columns, cx.thread % columns);
        let track = Coordinate::below((self.strip * columns + column) * width, cx.extent(volume(&cx.frame.tracks)));
        let (first, pixels) =
            (chunk * (rows * vectors) + row.known_at_most(rows - 1), cx.extent(cx.frame.grid.length.all));
        let spot = |number: u64| {
            let index = first + number * rows;
            let live = row.less_than(rows) & index.less_than(pixels / self.fold);
            Spot { pixel: Coordinate { index, live }, track, width, counted: live }
        };
        let corner = [chunk * (rows * vectors), self.strip * (columns * width)];
        Tile { cx, unit: self.unit, corner, spots: (0..vectors).map(spot).collect(), is_shifted: false }
    }

    fn run(&self) -> usize {
        self.run as usize
    }

    fn owner(&self) -> Owner<'k> {
        let threads = u64::from(self.cx.k.threads());
        let team = Team { cx: self.cx, size: 1 << (threads / self.groups).ilog2().min(threads.trailing_zeros()) };
        let group = self.strip * self.groups + team.number().known_at_most(self.groups - 1);
        Owner { team, unit: self.unit, group: Coordinate::below(group, self.cx.extent(self.cx.frame.grid.groups.all)) }
    }

    fn collect(&self, runs: &[Sums<'k>], count: Option<F32<'k>>) -> Sums<'k> {
        let (cx, k, owner) = (self.cx, self.cx.k, self.owner());
        let (per_thread, per_group) = (self.runs_per_thread(), self.runs_per_group());
        // An odd pitch keeps neighbouring threads on different banks.
        let pitch = per_thread | 1;
        let table = k.shared(u64::from(k.threads()) * pitch * PARTIAL_BYTES);
        for (position, sums) in (0..).zip(runs) {
            sums.store(table + (cx.thread * pitch + position) * PARTIAL_BYTES, k.constant(true));
        }
        k.emit(Op::Barrier);
        // Spare teams repeat the first one's work, which is cheaper than a guard on every load.
        let group = owner.team.number().if_else(owner.has_set(), 0);
        owner.team.gather(runs[0].reducer, count, k.index(self.partials()), |partial, live| {
            let run = group * per_group + partial % per_group + partial / per_group * (self.groups * per_group);
            let place = run + run / per_thread * (pitch - per_thread);
            Sums::load(runs[0].reducer, table + place * PARTIAL_BYTES, live)
        })
    }

    fn distribute(&self, own: &[F32<'k>]) -> Vec<Vec<F32<'k>>> {
        let (k, owner) = (self.cx.k, self.owner());
        let writes = owner.has_set() & owner.team.member().is_zero();
        let leave = |value: &F32<'k>| {
            let table = k.shared(self.groups * 4);
            (table + owner.team.number() * 4).store(4, &[value.bits()], writes);
            table
        };
        let tables: Vec<_> = own.iter().map(leave).collect();
        if !tables.is_empty() {
            k.emit(Op::Barrier);
        }
        let first_run = self.cx.thread % self.columns * self.runs_per_thread();
        let group = |position: u64| (first_run + position) / self.runs_per_group() % self.groups;
        let read = |table: Pointer<'k>, position| (table + group(position) * 4).load(4, k.constant(true))[0].as_f32();
        tables
            .into_iter()
            .map(|table| (0..self.runs_per_thread()).map(|position| read(table, position)).collect())
            .collect()
    }
}
