//! Threads that reduce together. A team owns its scratch and its barriers, and every member gets the same bits.

use super::sums::combine;
use super::{Context, Coordinate, SetAccumulator, Sums, tree};
use crate::graph::Reducer;
use crate::ptx::{F32, Index, Op, Pred, WARP, Word};

const LANES: u64 = WARP as u64;

/// Up to this many warps, each thread reading all their results is quicker than more shuffles.
const FEW_WARPS: u64 = 8;

/// Partials that a thread has in flight.
const BATCH: u64 = 8;

/// So many batches add up to within a quarter of what the statistics may be off by.
const PLAIN_BATCHES: u64 = 32;

/// The first guess finds the mean to a few ulps, and the second to the nearest f32.
const ROUNDS: u64 = 3;

/// Consecutive threads: a power of two up to a warp, or whole warps. Teams fill the block.
#[derive(Clone, Copy)]
pub(crate) struct Team<'k> {
    pub cx: &'k Context<'k>,
    pub size: u64,
}

impl<'k> Team<'k> {
    /// The team's place in the block.
    pub fn number(self) -> Index<'k> {
        self.cx.thread / self.size
    }

    /// The thread's place in the team.
    pub fn member(self) -> Index<'k> {
        self.cx.thread % self.size
    }

    /// Reduces each of `values` over the team. `combine` is commutative, and 0 is its identity.
    pub fn reduce(self, values: &mut [F32<'k>], combine: impl Fn(F32<'k>, F32<'k>) -> F32<'k>) {
        let mut values: Vec<_> = values.iter_mut().filter(|value| value.constant() != Some(0.0)).collect();
        let butterfly = |values: &mut [&mut F32<'k>], lanes: u64| {
            for bit in (0..lanes.ilog2()).rev() {
                values.iter_mut().for_each(|value| **value = combine(**value, value.of_other_lane(1 << bit)));
            }
        };
        butterfly(&mut values, self.size.min(LANES));
        if self.size <= LANES || values.is_empty() {
            return;
        }

        let (k, warps) = (self.cx.k, self.size / LANES);
        let (lane, slots) = (self.cx.thread % LANES, warps.next_power_of_two());
        let teams = u64::from(k.threads()) / self.size;
        let scratch: Vec<_> =
            values.iter().map(|_| k.shared(teams * slots * 4) + self.number() * (slots * 4)).collect();
        for (value, &scratch) in values.iter().zip(&scratch) {
            (scratch + self.member() / LANES * 4).store(4, &[value.bits()], lane.is_zero());
        }
        k.emit(Op::Barrier);
        for (value, scratch) in values.iter_mut().zip(scratch) {
            **value = if warps <= FEW_WARPS {
                let widths = [8, 4, 2, 1].into_iter().filter(|width| warps & width != 0);
                let read = |width: u64| (scratch + (warps & !(2 * width - 1)) * 4).load(width * 4, k.constant(true));
                tree(&widths.flat_map(read).map(Word::as_f32).collect::<Vec<_>>(), &combine)
            } else {
                (scratch + lane % slots * 4).load(4, (lane % slots).less_than(warps))[0].as_f32()
            };
        }
        if warps > FEW_WARPS {
            butterfly(&mut values, slots);
        }
    }

    /// Merges the members' sums about a pivot that is close enough to their mean. `count` saves counting.
    ///
    /// `own` gives a thread's sums about a guess. The first guess is 0, which suits most sets. While the mean turns
    /// out to be far from the guess, so that the variance would cancel, the guess moves there and the sums are redone.
    pub fn settle(self, reducer: Reducer, count: Option<F32<'k>>, own: impl Fn(F32<'k>) -> Sums<'k>) -> Sums<'k> {
        let (k, count) = (self.cx.k, count.filter(|_| matches!(reducer, Reducer::Moments { .. })));
        let merge = |pivot| {
            let own = own(pivot).trimmed();
            let counts = count.is_none() && reducer != Reducer::Moments { centered: false, spread: true };
            let mut values = [if counts { own.count } else { k.constant(0.0) }, own.sum, own.squares];
            self.reduce(&mut values, |a, b| combine(reducer, a, b));
            Sums { reducer, count: count.unwrap_or(values[0]), pivot, sum: values[1], squares: values[2] }
        };
        if !reducer.moves_pivots() {
            return merge(k.constant(0.0));
        }
        let (guess, round) = (k.constant(0.0).variable(), k.index(1).counter(ROUNDS));
        k.repeat(|exit| {
            let sums = merge(guess);
            let unsettled = if reducer.has_squares() { self.would_cancel(sums) } else { k.constant(true) };
            self.continue_while(reducer, unsettled & round.less_than(ROUNDS), |again| exit.unless(again));
            guess.assign(unsettled.select(guess + sums.offset(), guess));
            round.assign(round + 1);
            sums
        })
    }

    /// Whether (mean − pivot)² exceeds the variance by more than the outputs' precision can spare, or has overflowed.
    fn would_cancel(self, sums: Sums<'k>) -> Pred<'k> {
        let ratio: f32 = if self.cx.spec.has_coarse_results() { 15.0 } else { 1.5 };
        let margin = (sums.offset() * -(1.0 + ratio.recip())).mul_add(sums.sum, sums.squares);
        margin.bits().is_not_below(f32::INFINITY.to_bits())
    }

    /// Threads that shuffle or wait together must go round a loop together, and not overtake each other in scratch.
    fn continue_while(self, reducer: Reducer, wanted: Pred<'k>, exit_unless: impl FnOnce(Pred<'k>)) {
        let (k, same_everywhere) = (self.cx.k, !reducer.has_squares());
        match self.size {
            // In a cooperative launch, a warp's threads poll for their partials together.
            1 if !self.cx.schedule.is_cooperative() => exit_unless(wanted),
            LANES => exit_unless(wanted),
            ..LANES => exit_unless(if same_everywhere { wanted } else { wanted.in_any_lane() }),
            size if size < k.threads().into() => exit_unless(wanted.in_any_thread()),
            _ => {
                exit_unless(wanted);
                k.emit(Op::Barrier);
            }
        }
    }

    /// Shares out `partials` sums, which `load` reads by position, and [settles](Self::settle) them.
    pub fn gather(
        self,
        reducer: Reducer,
        count: Option<F32<'k>>,
        partials: Index<'k>,
        load: impl Fn(Index<'k>, Pred<'k>) -> Sums<'k>,
    ) -> Sums<'k> {
        self.gather_batches(reducer, count, partials, |batch| batch.iter().map(|it| load(it.index, it.live)).collect())
    }

    /// The same, where `load` reads all that a member has in flight.
    pub fn gather_batches(
        self,
        reducer: Reducer,
        count: Option<F32<'k>>,
        partials: Index<'k>,
        load: impl Fn(&[Coordinate<'k>]) -> Vec<Sums<'k>>,
    ) -> Sums<'k> {
        let (k, per_member) = (self.cx.k, partials.div_ceil(self.size));
        let batch = |first: Index<'k>| -> Vec<_> {
            let positions = (0..per_member.max().min(BATCH)).map(|nth| first + self.member() + nth * self.size);
            let positions: Vec<_> = positions.map(|position| Coordinate::below(position, partials)).collect();
            load(&positions).into_iter().map(Sums::trimmed).collect()
        };
        let add = |batch: &[Sums<'k>], pivot| {
            let batch: Vec<_> = batch.iter().map(|sums| sums.about(pivot)).collect();
            if self.cx.spec.batch_invariant { as_a_butterfly(batch) } else { tree(&batch, &Sums::plus) }
        };
        if per_member.max() <= BATCH {
            let batch = batch(k.index(0));
            return self.settle(reducer, count, |pivot| add(&batch, pivot));
        }
        self.settle(reducer, count, |pivot| {
            let total = SetAccumulator::new(k, reducer, per_member.max().div_ceil(BATCH), PLAIN_BATCHES);
            k.count_to(per_member.div_ceil(BATCH), |nth| total.add(add(&batch(nth * (BATCH * self.size)), pivot)))
        })
    }
}

/// Adds a member's sums up as the lanes of a larger team would, so that the team's size plays no part in the order.
fn as_a_butterfly(mut sums: Vec<Sums>) -> Sums {
    while sums.len() > 1 {
        let upper = sums.split_off(sums.len().next_power_of_two() / 2);
        sums.iter_mut().zip(upper).for_each(|(lower, upper)| *lower = lower.plus(upper));
    }
    sums[0]
}
