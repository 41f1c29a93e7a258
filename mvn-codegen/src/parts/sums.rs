//! Sums about a pivot: the one form that a reduction takes in a thread, a block, a cluster and the workspace.
//!
//! Deviations from a pivot near the mean are small and exact, so f32 loses nothing to the size of the mean. Moving the
//! pivot needs no second look at the elements, and sums about one pivot merge by addition. Plain sums and largest
//! magnitudes travel in the same fields, about a pivot of 0.

use super::function::larger_magnitude;
use crate::graph::Reducer;
use crate::ptx::{Builder, F32, Pointer, Pred, Word};
use crate::schedule::PARTIAL_BYTES;

#[derive(Clone, Copy)]
pub(crate) struct Sums<'k> {
    pub reducer: Reducer,
    pub count: F32<'k>,
    pub pivot: F32<'k>,
    /// Σ(s − pivot)
    pub sum: F32<'k>,
    /// Σ(s − pivot)²
    pub squares: F32<'k>,
}

/// How two of a reduction's totals become one. It is commutative, and 0 is its identity.
pub(super) fn combine<'k>(reducer: Reducer, a: F32<'k>, b: F32<'k>) -> F32<'k> {
    if reducer == Reducer::Largest { larger_magnitude(a, b) } else { a + b }
}

impl<'k> Sums<'k> {
    fn new(reducer: Reducer, [count, pivot, sum, squares]: [F32<'k>; 4]) -> Self {
        Self { reducer, count, pivot, sum, squares }
    }

    pub fn empty(k: &'k Builder, reducer: Reducer) -> Self {
        Self::of_totals(k, reducer, &[])
    }

    /// From the first few of its [`totals`](Self::totals).
    pub fn of_totals(k: &'k Builder, reducer: Reducer, totals: &[F32<'k>]) -> Self {
        let total = |position: usize| totals.get(position).copied().unwrap_or(k.constant(0.0));
        Self { reducer, count: total(2), pivot: k.constant(0.0), sum: total(0), squares: total(1) }
    }

    /// The fields that merge by [`combine`]. A reduction that is not of moments has one for each of its values.
    pub fn totals(self) -> [F32<'k>; 3] {
        [self.sum, self.squares, self.count]
    }

    fn fields(self) -> [F32<'k>; 4] {
        [self.count, self.pivot, self.sum, self.squares]
    }

    pub fn words(self) -> [Word<'k>; 4] {
        self.fields().map(F32::bits)
    }

    /// Makes constants of the fields that the reduction has no use for.
    pub fn trimmed(self) -> Self {
        let (reducer, k) = (self.reducer, self.sum.k);
        let keep = |used: bool, value: F32<'k>| if used { value } else { k.constant(0.0) };
        match reducer {
            Reducer::Moments { centered, spread } => Self {
                pivot: keep(centered, self.pivot),
                sum: keep(centered, self.sum),
                squares: keep(spread, self.squares),
                ..self
            },
            Reducer::Largest => Self::of_totals(k, reducer, &self.totals()[..1]),
            Reducer::Sums(count) => Self::of_totals(k, reducer, &self.totals()[..count]),
        }
    }

    pub fn load(reducer: Reducer, from: Pointer<'k>, live: Pred<'k>) -> Self {
        Self::of_words(reducer, &from.load(PARTIAL_BYTES, live))
    }

    pub fn of_words(reducer: Reducer, words: &[Word<'k>]) -> Self {
        Self::new(reducer, std::array::from_fn(|field| words[field].as_f32()))
    }

    pub fn store(self, to: Pointer<'k>, live: Pred<'k>) {
        to.store(PARTIAL_BYTES, &self.words(), live);
    }

    /// The sums of the same elements about another pivot.
    pub fn about(self, pivot: F32<'k>) -> Self {
        let shift = self.pivot - pivot;
        let sum = self.count.mul_add(shift, self.sum);
        Self { pivot, sum, squares: shift.mul_add(self.sum + sum, self.squares), ..self }
    }

    /// Merges sums about the same pivot.
    pub fn plus(self, other: Self) -> Self {
        let both = |field: fn(Self) -> F32<'k>| combine(self.reducer, field(self), field(other));
        Self { count: both(|it| it.count), sum: both(|it| it.sum), squares: both(|it| it.squares), ..other }
    }

    /// The mean less the pivot; 0 if there are no elements.
    pub fn offset(self) -> F32<'k> {
        self.sum * self.count.at_least(1.0).recip()
    }

    pub fn variable(self) -> Self {
        Self::new(self.reducer, self.fields().map(F32::variable))
    }

    pub fn assign(self, value: Self) {
        self.fields().into_iter().zip(value.fields()).for_each(|(field, value)| field.assign(value));
    }
}
