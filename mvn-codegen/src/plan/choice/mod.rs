//! Chooses the few strategies that between them serve every call of a problem.
//!
//! Calls fall into *classes* by what a kernel may assume of them: aligned tensors, and a `len` that is a multiple of a
//! vector. For each class, every candidate is estimated in every [cell](cells), and a [portfolio] of them is picked.

mod cells;
mod contest;
mod invariant;
mod portfolio;

pub(super) use cells::Cell;
pub(super) use contest::Contest;

use self::contest::Candidate;
use self::invariant::Order;
use super::candidates::{Menu, Request};
use super::task::Tasks;
use super::{Calls, Strategy};
use crate::geometry::volume;
use crate::{LenRange, Problem, Role, Schedule, Step, Symbols, Tiling};

/// What a kernel must gain on average to be worth compiling, as a part of the time.
const PRICE: f64 = 0.003;

/// The same for sets of an open length: if a call waits for each kernel that it is the first to need, if all are
/// compiled beforehand, and if lengths seldom repeat.
const OPEN_PRICE: f64 = 0.005;
const PREPARED_PRICE: f64 = 0.02;
const STRAY_PRICE: f64 = 0.04;

/// The same for rare calls.
const RARE_PRICE: f64 = 1.0;

/// The microseconds that the host takes for a call. No CUDA graph replays a length that seldom repeats, so a quicker
/// kernel gains that nothing.
const HOST_TIME: f64 = 10.0;

/// A call can go without a workspace if a cluster keeps this part of a set on chip.
const KEPT_WITHOUT_WORKSPACE: f64 = 1.0 / 3.0;

pub(super) struct Choice {
    /// In the order in which a call tries them, each with the calls that it is for.
    pub strategies: Vec<(Calls, Strategy)>,
    /// Whether the last strategy for each call leaves no partials.
    pub workspace_is_optional: bool,
}

#[derive(Clone, Copy)]
struct Class<'a> {
    request: Request<'a>,
    /// Whether most calls belong to an earlier class.
    is_rare: bool,
    /// Whether its calls must not fall through to a later class.
    takes_every_call: bool,
    workspace_is_optional: bool,
}

pub(super) fn choose(tasks: &Tasks) -> Choice {
    let any = Request::of(&tasks.whole);
    if matches!(any.spec().step, Step::Merge(_)) {
        return Choice {
            strategies: vec![(Calls::ALL, any.one_thread_for_each_set().into())],
            workspace_is_optional: false,
        };
    }
    let (mut strategies, mut workspace_is_optional, mut orders) = (Vec::new(), None, None);
    for mut class in any.classes() {
        let (cells, mut contest) = (class.request.cells(), class.contest(tasks));
        if class.takes_every_call {
            contest = contest.always_within_budget(&cells[cells.len() - 1]);
        }
        class.workspace_is_optional =
            *workspace_is_optional.get_or_insert_with(|| class.request.workspace_is_optional(&contest));
        // Unaligned calls keep the order of aligned ones, unless they are the only ones of their lengths.
        if strategies.is_empty()
            || (any.has_open_sets() && (class.request.aligned || class.request.len == LenRange::ALL))
        {
            orders = class.orders(tasks, &contest, &cells);
        }
        strategies.extend(class.strategies(&contest, &cells, orders.as_deref()));
        if class.request.len == LenRange::ALL && strategies.iter().all(|(_, it)| any.takes_any_address(it)) {
            break;
        }
    }
    Choice { strategies, workspace_is_optional: workspace_is_optional == Some(true) }
}

impl<'a> Request<'a> {
    /// In the order in which a call tries them.
    pub(super) fn aligned_classes(self) -> Vec<Self> {
        let Problem { geometry, open_len, .. } = &self.task.problem;
        let len = match geometry.reduced.iter().find(|dim| dim.size.symbols.meets(Symbols::LEN)) {
            // Even single elements gain from a bound, since it lets them divide in 32 bits.
            Some(dim) => {
                let (min, max) = (self.widest().div_ceil(dim.size.factor), LenRange::NARROW / self.set_len().factor);
                LenRange { min, max, multiple: 1 }
            }
            None if volume(&geometry.kept).symbols.is_empty() => return vec![self],
            None => LenRange { max: LenRange::NARROW, ..LenRange::ALL },
        };
        let [whole, any] = [self.widest(), 1].map(|multiple| Self { len: LenRange { multiple, ..len }, ..self });
        // The rows of an opened problem already have a round size in their constant factor.
        let may_gain = *open_len || self.interleave().is_some();
        let classes = (may_gain && whole.movement() != any.movement()).then_some(whole).into_iter().chain([any]);
        classes.filter(|_| len.min <= len.max).collect()
    }

    fn classes(self) -> Vec<Class<'a>> {
        let class = |request, is_rare, takes_every_call| Class {
            request,
            is_rare,
            takes_every_call,
            workspace_is_optional: false,
        };
        let (aligned, unaligned) = (self.aligned_classes(), Self { aligned: false, ..self });
        let last = class(unaligned, !aligned.is_empty(), true);
        // Batch-invariant sets keep their order at any alignment, and for an open length that depends on the class.
        let has_copies = self.spec().batch_invariant && self.has_open_sets();
        let with_copy = |request| {
            let copy = has_copies.then(|| class(Self { aligned: false, ..request }, true, true));
            [class(request, false, false)].into_iter().chain(copy)
        };
        aligned.into_iter().flat_map(with_copy).chain([last]).collect()
    }

    /// What a call is taken to last whose kernels take this `time`.
    fn as_felt(self, time: f64) -> f64 {
        if self.task.problem.has_stray_lengths { time.max(HOST_TIME) } else { time }
    }

    /// A pass that only sums has vectors of its own.
    fn takes_any_address(self, Strategy { schedule, totals }: &Strategy) -> bool {
        totals.is_none() && !self.task.whole_kernel(*schedule).accesses.iter().any(|it| it.1.needs_alignment())
    }

    /// Whether calls must be able to go without a workspace, as the manual promises.
    fn workspace_is_optional(self, contest: &Contest) -> bool {
        let (problem, mut candidates) =
            (&self.task.problem, contest.candidates.iter().filter(|it| !it.leaves_partials()));
        let has_row_scale = self.spec().roles().any(|(role, _)| role == Role::RowScale);
        // The order of a batch-invariant set may depend on the groups, but on no other sets.
        let may_count = problem.is_grouped() || !self.spec().batch_invariant;
        let has_many_sets = may_count && volume(&problem.geometry.kept).factor >= self.task.gpu.multiprocessors.into();
        match self.has_open_sets() {
            _ if problem.block.is_some() => true,
            true => problem.open_len && candidates.any(|it| matches!(it.schedule.tiling, Tiling::Rows { .. })),
            false => has_row_scale || has_many_sets || candidates.any(|it| it.kept_on_chip() >= KEPT_WITHOUT_WORKSPACE),
        }
    }
}

impl<'a> Class<'a> {
    fn contest(self, tasks: &'a Tasks) -> Contest<'a> {
        let is_sparse = self.is_rare && !self.request.spec().batch_invariant;
        Contest::new(tasks, self.request, if is_sparse { Menu::Sparse } else { Menu::Usual }, self.request.as_probed())
    }

    fn price(self) -> f64 {
        match self.request.has_open_sets() {
            _ if self.is_rare => RARE_PRICE,
            true if self.request.task.problem.has_stray_lengths => STRAY_PRICE,
            true if self.request.task.problem.open_len => PREPARED_PRICE,
            true => OPEN_PRICE,
            false => PRICE,
        }
    }

    /// The last cell of a length takes the calls that have no workspace. Going backward, it also keeps the partials
    /// from growing with the batch.
    fn times(self, contest: &Contest, cell: &Cell) -> Vec<f64> {
        let spec = self.request.spec();
        let stops_growing = spec.is_backward() && !self.request.has_open_sets() && !spec.batch_invariant;
        let bans_partials = (cell.is_endless && stops_growing) || (cell.is_last && self.workspace_is_optional);
        let time = contest.timer(cell);
        let allowed = |it: &Candidate| {
            if bans_partials && it.leaves_partials() { f64::INFINITY } else { self.request.as_felt(time(it)) }
        };
        contest.candidates.iter().map(allowed).collect()
    }

    fn strategies(self, contest: &Contest, cells: &[Cell], orders: Option<&[Order]>) -> Vec<(Calls, Strategy)> {
        let lengths: Vec<_> = cells.chunk_by(|a, b| a.lengths == b.lengths).collect();
        let losses = |at: usize, cell| {
            let Some(orders) = orders else { return portfolio::losses(&self.times(contest, cell)) };
            let time = contest.timer(cell);
            let is_in_order = |it: &Candidate| Order::of(&it.schedule, self.request) == orders[at];
            let times: Vec<_> =
                contest.candidates.iter().map(|it| if is_in_order(it) { time(it) } else { f64::INFINITY }).collect();
            let is_left_over = self.takes_every_call && times.iter().all(|time| time.is_infinite());
            portfolio::losses(&if is_left_over { self.times(contest, cell) } else { times })
        };
        let losses: Vec<_> =
            (0..lengths.len()).flat_map(|at| lengths[at].iter().map(move |cell| losses(at, cell))).collect();
        let mut picked = portfolio::pick(&losses, self.price()).into_iter();

        let mut routes = Vec::<(Calls, Strategy)>::new();
        for cells in lengths {
            for (calls, strategy) in self.tiers(contest, cells, &mut picked) {
                let continues = |(known, same): &&mut (Calls, Strategy)| {
                    known.lengths.end() + 1 == *calls.lengths.start()
                        && known.samples == calls.samples
                        && *same == strategy
                };
                match routes.iter_mut().filter(|it| it.0.lengths != calls.lengths).find(continues) {
                    Some((known, _)) => known.lengths = *known.lengths.start()..=*calls.lengths.end(),
                    None => routes.push((calls, strategy)),
                }
            }
        }
        routes.sort_by_key(|(calls, _)| *calls.samples.end());
        // Open sizes can make more sets than any cell has.
        let last = &cells[cells.len() - 1];
        if self.request.len == LenRange::ALL && *last.samples.end() < u64::MAX {
            let takes_all = |schedule: &Schedule| self.request.takes_all(schedule);
            let known = routes.iter().map(|(_, strategy)| strategy).find(|it| takes_all(&it.schedule)).cloned();
            let new = || contest.candidates.iter().find(|it| takes_all(&it.schedule));
            routes
                .extend(known.or_else(|| Some(contest.strategy(new()?, last))).map(|strategy| (Calls::ALL, strategy)));
        }
        routes
    }

    /// The strategies for the `cells` of one length, which get the next of the `picked` candidates.
    fn tiers(
        self,
        contest: &Contest,
        cells: &[Cell],
        picked: impl Iterator<Item = Option<usize>>,
    ) -> Vec<(Calls, Strategy)> {
        let mut tiers = Vec::<(Calls, Strategy)>::new();
        for (cell, candidate) in
            cells.iter().zip(picked).filter_map(|(cell, it)| Some((cell, &contest.candidates[it?])))
        {
            // A final class sums as its most samples need, which serves for fewer too.
            let strategy =
                contest.strategy(candidate, if self.takes_every_call { &cells[cells.len() - 1] } else { cell });
            match tiers.last_mut() {
                Some((calls, same)) if *same == strategy => {
                    calls.samples = *calls.samples.start()..=*cell.samples.end()
                }
                _ => {
                    // A call that an earlier strategy refuses may take a later one, but needs no partials for that.
                    let fewest = if candidate.leaves_partials() { *cell.samples.start() } else { 0 };
                    let (samples, lengths) = (fewest..=*cell.samples.end(), cell.lengths.clone());
                    tiers.push((
                        Calls { samples, lengths, limits_sums: strategy.totals.is_some() && !self.takes_every_call },
                        strategy,
                    ));
                }
            }
        }
        tiers
    }
}
