//! The schedules that can carry out a task, with no regard to how many sets a call has.
//!
//! Each follows a recipe of a [`Menu`] at some [`Breadth`]. Those that lack registers or shared memory are left out.

mod breadth;
mod common_order;
mod hints;
mod menu;
mod totals;
mod vectors;
mod ways;

pub(super) use menu::Menu;

use self::breadth::Breadth;
use self::menu::Way;
use super::footprint::available_registers;
use super::task::Task;
use crate::geometry::volume;
use crate::schedule::{Access, Grid, Interleave, VECTOR_BYTES};
use crate::{Extent, Hints, LenRange, Path, Schedule, Sharing, Spec, Tiling};

/// The most vectors in a thread of a rich formula, along a row and in a strip. More gain nothing, may spill, and take
/// the driver twice as long to compile.
const MOST_RICH_VECTORS: [u64; 2] = [6, 4];

/// What a batch-invariant thread is taken to need besides its elements.
const INVARIANT_REGISTERS: u64 = 32;

/// Up to this size, a block's threads can have every register.
const LEAN_THREADS: u32 = 256;

/// A group that has this many adjacent bytes in each pixel may be as quick as a row.
const WIDE_GROUP_BYTES: u64 = 256;

/// A thread can have a set of this many elements to itself, which spares a strip its trips through shared memory.
const TINY_SET: u64 = 8;

/// The threads of a block that reads no elements.
const THREADS_FOR_SETS: u32 = 128;

/// A task, and what its kernels may assume of a call.
#[derive(Clone, Copy)]
pub(super) struct Request<'a> {
    pub task: &'a Task,
    pub len: LenRange,
    pub aligned: bool,
}

impl<'a> Request<'a> {
    /// For all calls with aligned tensors.
    pub fn of(task: &'a Task) -> Self {
        Self { task, len: LenRange::ALL, aligned: true }
    }

    /// One of them takes every call, with no workspace.
    pub fn schedules(self, menu: Menu) -> Vec<Schedule> {
        if let Some(schedule) = self.in_common_order() {
            return vec![schedule];
        }
        let sets = self.interleave();
        let mut schedules = sets.map_or_else(Vec::new, |sets| self.fitting(menu, Some(sets)));
        let is_wide = sets.is_none_or(|sets| sets.group_len() * self.spec().element_bytes() >= WIDE_GROUP_BYTES);
        let is_tiny = self.set_len().constant().is_some_and(|len| len <= TINY_SET);
        if ((is_wide || is_tiny) && !self.spec().batch_invariant) || !schedules.iter().any(|it| self.takes_all(it)) {
            schedules.extend(self.fitting(menu, None));
        }
        // Asking the driver for its largest cluster costs a compilation, which rare calls do not repay.
        let is_simple = |it: &Schedule| it.sharing == Sharing::Alone && self.task.whole_kernel(*it).has_one_chunk();
        if menu == Menu::Sparse && !self.has_open_sets() && schedules.iter().any(is_simple) {
            schedules.retain(is_simple);
        }
        schedules
    }

    /// Whether it takes any length, and needs no workspace.
    pub fn takes_all(self, schedule: &Schedule) -> bool {
        schedule.len == self.len && !(schedule.meets_in_workspace() && self.measures())
    }

    /// Those of one family that have enough registers, or else those that lack the fewest.
    fn fitting(self, menu: Menu, sets: Option<Interleave>) -> Vec<Schedule> {
        let forced = |schedule| self.within_registers(schedule).or_else(|| self.with_every_register(schedule));
        // The estimate of registers depends on the other sets, and the order of batch-invariant ones may not.
        let keeps_all = self.spec().batch_invariant && self.spec().summed().is_empty();
        let fitted = |schedule| if keeps_all { forced(schedule) } else { self.within_registers(schedule) };
        let mut schedules: Vec<_> = self.following(menu, sets).filter_map(fitted).collect();
        if !schedules.iter().any(|schedule| self.takes_all(schedule)) {
            schedules.extend(self.following(Menu::Lean, sets).filter_map(forced));
        }
        schedules
    }

    /// For the interleaved family if there are such `sets`, and else for rows.
    fn following(self, menu: Menu, sets: Option<Interleave>) -> impl Iterator<Item = Schedule> {
        let across = sets.iter().flat_map(|&sets| self.ways_across(sets).into_iter().map(move |way| (sets, way)));
        let across: Vec<_> = across.collect();
        let along =
            sets.is_none().then(|| [Some(self.along_rows(true)), self.through_window().map(|it| (it, Path::Staged))]);
        let breadths = |way: Way| -> Vec<_> {
            let strips = across.iter().flat_map(|&(sets, vectors)| {
                menu.strip_bytes(way).iter().map(move |&bytes| Breadth::strip(self, sets, vectors, bytes))
            });
            strips.chain(along.into_iter().flatten().flatten().map(|vectors| Breadth::rows(self, vectors))).collect()
        };
        let shifts_much = along.is_some_and(|[first, _]| first.is_some_and(|it| self.shifts_much(it)));
        let mut schedules = Vec::new();
        for recipe in menu.recipes(self.has_open_sets(), shifts_much) {
            let mut breadths = breadths(recipe.2);
            breadths.dedup();
            for schedule in breadths.into_iter().flat_map(|breadth| breadth.follow(recipe)) {
                if !schedules.contains(&schedule) && self.is_worthwhile(schedule) {
                    schedules.push(schedule);
                }
            }
        }
        schedules.into_iter().flat_map(move |schedule| self.hinted(schedule))
    }

    fn is_worthwhile(self, schedule: Schedule) -> bool {
        let (spec, is_interleaved) = (self.spec(), matches!(schedule.tiling, Tiling::Interleaved { .. }));
        let elements = u64::from(schedule.vectors * schedule.width);
        // A strip's backward step is as demanding as a rich formula.
        let is_rich = !self.task.demand.is_light || (spec.is_backward() && is_interleaved);
        let is_shallow = match spec.batch_invariant {
            // At worst, each value of each tensor takes a register.
            true => INVARIANT_REGISTERS + elements * self.task.long_tensors <= available_registers(&schedule, 1),
            false => !is_rich || elements <= MOST_RICH_VECTORS[usize::from(is_interleaved)] * self.widest(),
        };
        let is_least = elements <= spec.graph.bundle(schedule.width.into()) * self.widest()
            && schedule.threads() <= self.task.problem.block.unwrap_or(LEAN_THREADS);
        let stages = || self.task.whole_kernel(schedule).accesses.contains(&(spec.lead(), Access::Staged));
        (is_shallow || is_least) && (!schedule.is_staged() || stages())
    }

    /// For a kernel that reads no elements.
    pub fn one_thread_for_each_set(self) -> Schedule {
        let teams = self.task.problem.block.unwrap_or(THREADS_FOR_SETS);
        self.schedule(Tiling::Rows { team: 1, teams, path: Path::Direct }, 1, 1)
    }

    /// How the usual kernels reach each tensor. Requests that agree in this can share their kernels.
    pub fn movement(self) -> (Tiling, u32, Vec<Access>) {
        let trial = match self.interleave().map(|sets| self.across(sets)) {
            Some((width, fold)) => {
                self.schedule(Tiling::Interleaved { columns: 1, rows: 8, fold: fold as u32 }, width, 1)
            }
            None => self.trial_row(self.along_rows(true)),
        };
        (trial.tiling, trial.width, self.task.whole_kernel(trial).accesses.iter().map(|it| it.1).collect())
    }

    /// A block that has its sets to itself.
    fn schedule(self, tiling: Tiling, width: u64, vectors: u64) -> Schedule {
        Schedule {
            tiling,
            width: width as u32,
            vectors: vectors.next_multiple_of(self.spec().graph.bundle(width)) as u32,
            sharing: Sharing::Alone,
            laps: false,
            stash: 0,
            aligned: self.aligned,
            len: self.len,
            hints: Hints { resident_blocks: self.spills_if_left_alone(tiling).into(), ..Hints::default() },
        }
    }

    /// Interleaved sets add up in an order that depends on their neighbours. With groups those are part of the
    /// operation, but with axes they are other sets, on which batch-invariant results must not depend. Those
    /// are interleaved only [in a common order](Self::in_common_order).
    pub fn interleave(self) -> Option<Interleave<'a>> {
        let is_allowed = self.task.problem.is_grouped() || !self.spec().batch_invariant;
        // Only a row's threads hold whole blocks and runs.
        self.task.interleave().filter(|_| is_allowed && !self.follows_last_axis())
    }

    fn may_cooperate(self) -> bool {
        let (Task { problem, gpu, .. }, spec) = (self.task, self.spec());
        let is_allowed = gpu.cooperates() && problem.may_cooperate && problem.block.is_none() && !spec.batch_invariant;
        is_allowed && self.aligned && spec.has_last_pass()
    }

    pub fn spec(self) -> &'a Spec {
        &self.task.problem.spec
    }

    /// Whether there are blocks or rotations.
    fn follows_last_axis(self) -> bool {
        self.task.demand.follows_last_axis
    }

    /// Elements in a full vector of the lead input.
    pub fn widest(self) -> u64 {
        VECTOR_BYTES / self.spec().element_bytes()
    }

    pub fn set_len(self) -> Extent {
        volume(&self.task.problem.geometry.reduced)
    }

    pub fn has_open_sets(self) -> bool {
        self.set_len().constant().is_none()
    }

    pub fn measures(self) -> bool {
        self.spec().phases.depth() > 0
    }

    pub fn grid(self, schedule: &Schedule) -> Grid {
        Grid::new(&self.task.problem.geometry, self.spec().lead(), schedule)
    }
}
