//! The *candidates* for some calls, each with all its launches, and what each is estimated to take in a cell.

use super::cells::Cell;
use crate::geometry::volume;
use crate::plan::budget::Budget;
use crate::plan::candidates::{Menu, Request};
use crate::plan::cost::{Load, Machine, Profile};
use crate::plan::task::{Draft, Tasks};
use crate::plan::{Strategy, Totals};
use crate::problem::Columns;
use crate::schedule::VECTOR_BYTES;
use crate::{Extent, Operands, Schedule, Sharing, Sizes};

/// The candidates of one class of calls.
pub(in crate::plan) struct Contest<'a> {
    request: Request<'a>,
    machine: Machine,
    budget: Budget,
    pub candidates: Vec<Candidate>,
    /// The ways to sum outputs apart. The last fits any call.
    passes: Vec<Passes>,
    /// The columns of each launch that adds subtotals up, if outputs are summed along with the rest, and if apart.
    columns: [Vec<Columns>; 2],
}

pub(in crate::plan) struct Candidate {
    pub schedule: Schedule,
    summing: Summing,
    /// Those that reduce over sets or use the result.
    launches: Vec<Profile>,
}

#[derive(Clone, Copy, PartialEq)]
enum Summing {
    Nothing,
    /// In a launch that aims for this many blocks.
    Along(u32),
    Apart,
}

struct Passes {
    schedules: Vec<Schedule>,
    blocks: u32,
    launches: Vec<Profile>,
}

impl<'a> Contest<'a> {
    /// `size` turns the problem's sizes into those of the cells.
    pub fn new(tasks: &'a Tasks, request: Request<'a>, menu: Menu, size: impl Fn(Extent) -> Extent + Copy) -> Self {
        let (problem, gpu) = (&tasks.whole.problem, &tasks.whole.gpu);
        let profiles = |drafts: Vec<Draft>| drafts.iter().map(|draft| Profile::of(draft, size)).collect();
        let listed = |request: Request<'a>, menu, summing: &dyn Fn(Schedule) -> Summing| -> Vec<_> {
            let candidate = |schedule| {
                let summing = summing(schedule);
                let seated = if let Summing::Along(blocks) = summing { blocks } else { 0 };
                Candidate { schedule, summing, launches: profiles(request.task.drafts(schedule, seated)) }
            };
            request.schedules(menu).into_iter().map(candidate).collect()
        };
        let (machine, budget) = (tasks.machine, Budget::of(problem, gpu).map(size));
        let (candidates, passes, columns) = Default::default();
        let mut contest = Self { request, machine, budget, candidates, passes, columns };
        if problem.spec.summed().is_empty() {
            contest.candidates = listed(request, menu, &|_| Summing::Nothing);
            return contest;
        }
        let parts = tasks.parts();
        if request.sums_along() {
            contest.candidates = listed(request, menu, &|schedule| Summing::Along(request.seated_along(schedule)));
        }
        // Blocks that each sum a whole piece leave so few subtotals that passes of their own are only a last resort.
        let sums_pieces =
            |it: &Candidate| it.launches.iter().any(|it| it.sizing.subtotals.is_some_and(|it| it.over_piece));
        let is_last_resort = contest.candidates.iter().any(sums_pieces) && !problem.spec.batch_invariant;
        let menu = if is_last_resort { Menu::Sparse } else { menu };
        contest.candidates.extend(match &parts.stored {
            Some(task) => listed(Request { task, ..request }, menu, &|_| Summing::Apart),
            // With nothing to launch, a schedule only says which calls a strategy takes.
            None => vec![Candidate {
                schedule: request.one_thread_for_each_set(),
                summing: Summing::Apart,
                launches: vec![],
            }],
        });
        for way in request.ways_of_summing(&parts.passes) {
            let (schedules, blocks): (Vec<_>, Vec<_>) = parts.passes.iter().map(|it| request.summing(it, way)).unzip();
            if contest.passes.last().is_some_and(|last| last.schedules == schedules) {
                continue;
            }
            let blocks = blocks.into_iter().min().unwrap_or(1);
            let launches =
                profiles(parts.passes.iter().zip(&schedules).map(|(it, &own)| it.draft(own, blocks)).collect());
            contest.passes.push(Passes { schedules, blocks, launches });
        }
        let columns = |outputs: Operands| outputs.take(1).map(|it| problem.geometry.columns(it).map(size));
        let apart = parts.passes.iter().map(|pass| pass.in_rows.problem.spec.summed()).collect();
        contest.columns =
            [problem.summed_alike(), apart].map(|all: Vec<_>| all.into_iter().flat_map(columns).collect());
        contest
    }

    /// Keeps the ways to sum outputs that fit the budget in every call up to the `last` cell, whatever its open sizes.
    pub fn always_within_budget(mut self, last: &Cell) -> Self {
        let geometry = &self.request.task.problem.geometry;
        let is_closed = (volume(&geometry.kept).symbols | volume(&geometry.reduced).symbols).is_empty();
        // Peeled sets take up to a vector's width of seats, whose subtotals may fit only once the budget has grown.
        let few = (1..=VECTOR_BYTES.min(last.sizes.count)).map(|count| Sizes { count, ..last.sizes });
        let fits = |launch: &Profile| {
            (is_closed || launch.sizing.has_bounded_subtotals)
                && launch.sizing.most_subtotal_bytes(last.sizes) <= self.budget.least_bytes(last.sizes)
                && few.clone().all(|sizes| launch.sizing.most_subtotal_bytes(sizes) <= self.budget.bytes(sizes))
        };
        self.candidates.retain(|candidate| candidate.launches.iter().all(fits));
        let thrifty = self.passes.pop();
        self.passes.retain(|quick| quick.launches.iter().all(fits));
        self.passes.extend(thrifty);
        self
    }

    /// Gives the microseconds of a candidate in the `cell`; infinite if it cannot take all its calls.
    pub fn timer(&self, cell: &Cell) -> impl Fn(&Candidate) -> f64 {
        let (budget, apart) = (self.budget.bytes(cell.sizes), self.quickest_passes(cell).map_or(0.0, |it| it.1));
        let (empty, admits) = (self.machine.time(&[]), self.admission(cell));
        move |candidate| match candidate.summing {
            _ if !admits(candidate) => f64::INFINITY,
            Summing::Apart => empty + self.time(&candidate.launches, cell, budget) + apart,
            _ => empty + self.time(&candidate.launches, cell, budget),
        }
    }

    /// Tells whether a candidate suits the lengths of the `cell`.
    pub fn admission(&self, cell: &Cell) -> impl Fn(&Candidate) -> bool + Copy {
        let (problem, has_open_sets) = (&self.request.task.problem, self.request.has_open_sets());
        let has_long_sets = problem.set_bytes().with_product(*cell.lengths.start()) >= problem.least_piece_bytes();
        move |Candidate { schedule, launches, .. }| {
            let can_spread = || match schedule.sharing {
                Sharing::Cooperative { .. } => {
                    has_long_sets && !cell.is_endless && launches[0].sizing.shape(cell.sizes).pieces > 1
                }
                Sharing::Split { .. } => has_long_sets || !self.request.measures(),
                _ => true,
            };
            (!has_open_sets || *cell.lengths.end() <= schedule.len.max) && can_spread()
        }
    }

    /// Infinite if the subtotals exceed the `budget`.
    fn time(&self, launches: &[Profile], &Cell { sizes, .. }: &Cell, budget: u64) -> f64 {
        match launches.iter().all(|launch| launch.sizing.most_subtotal_bytes(sizes) <= budget) {
            true => self.machine.added_by(Load::of(launches, sizes)),
            false => f64::INFINITY,
        }
    }

    fn quickest_passes(&self, cell: &Cell) -> Option<(&Passes, f64)> {
        let budget = |at: usize| if at + 1 == self.passes.len() { u64::MAX } else { self.budget.bytes(cell.sizes) };
        let timed = self.passes.iter().enumerate().map(|(at, it)| (it, self.time(&it.launches, cell, budget(at))));
        timed.min_by(|a, b| self.request.as_felt(a.1).total_cmp(&self.request.as_felt(b.1)))
    }

    /// A candidate, with the way in which it sums outputs in this `cell`.
    pub fn strategy(&self, Candidate { schedule, summing, launches }: &Candidate, cell: &Cell) -> Strategy {
        let adding = |columns: &[Columns]| {
            let len = if self.request.has_open_sets() { cell.sizes.len } else { 1 };
            columns.iter().map(|it| self.request.adding_up(it.at(cell.sizes), it.own.at(len))).collect()
        };
        let totals = match *summing {
            Summing::Nothing => None,
            Summing::Along(blocks) => Some(Totals { apart: Vec::new(), blocks, adding: adding(&self.columns[0]) }),
            Summing::Apart => self.quickest_passes(cell).map(|(Passes { schedules, blocks, .. }, _)| Totals {
                apart: schedules.clone(),
                blocks: *blocks,
                adding: adding(&self.columns[1]),
            }),
        };
        let laps = launches.iter().any(|launch| launch.sizing.needs_laps(&launch.sizing.shape(cell.sizes)));
        Strategy { schedule: Schedule { laps, ..*schedule }, totals }
    }
}

impl Candidate {
    pub fn sums_along(&self) -> bool {
        matches!(self.summing, Summing::Along(_))
    }

    pub fn leaves_partials(&self) -> bool {
        self.launches.iter().any(|launch| launch.sizing.leaves_partials)
    }

    /// The part of a set that its blocks keep on chip, if its length is known.
    pub fn kept_on_chip(&self) -> f64 {
        let chunks = self.launches.first().map_or(1, |launch| launch.sizing.grid.chunks(1));
        f64::from(self.schedule.cluster() * (self.schedule.stash + 1)) / chunks as f64
    }
}
