//! Sums whose error does not grow with the number of their terms.

use super::Sums;
use super::sums::combine;
use crate::graph::Reducer;
use crate::ptx::{Builder, F32};

/// `sum + term`, and what rounding dropped from it (Kahan). An infinite sum drops nothing, and so stays infinite.
pub(super) fn add_with_rest<'k>(sum: F32<'k>, term: F32<'k>) -> (F32<'k>, F32<'k>) {
    let after = sum + term;
    let rest = term - (after - sum);
    (after, rest.abs().less_than(f32::INFINITY).select(rest, 0.0))
}

/// A sum that lasts from one round of a loop to the next.
#[derive(Clone, Copy)]
pub(crate) struct Accumulator<'k> {
    sum: F32<'k>,
    rest: Option<F32<'k>>,
}

impl<'k> Accumulator<'k> {
    pub fn compensated(k: &'k Builder) -> Self {
        Self { sum: k.constant(0.0).variable(), rest: Some(k.constant(0.0).variable()) }
    }

    /// Gives the new sum.
    pub fn add(self, term: F32<'k>) -> F32<'k> {
        let sum = self.plus(term);
        self.sum.assign(sum);
        sum
    }

    fn plus(self, term: F32<'k>) -> F32<'k> {
        let Some(rest) = self.rest else { return self.sum + term };
        let (sum, dropped) = add_with_rest(self.sum, term + rest);
        rest.assign(dropped);
        sum
    }
}

/// The same for a set's sums about one pivot. Only a long loop pays for compensation.
pub(crate) struct SetAccumulator<'k>([Accumulator<'k>; 3]);

impl<'k> SetAccumulator<'k> {
    pub fn new(k: &'k Builder, reducer: Reducer, most_terms: u64, most_plain_terms: u64) -> Self {
        let empty = Sums::empty(k, reducer);
        let Sums { count, sum, squares, .. } = if most_terms > 1 { empty.variable().trimmed() } else { empty };
        let is_compensated = most_terms > most_plain_terms && reducer != Reducer::Largest;
        let rest = |sum: F32<'k>| (is_compensated && sum.constant().is_none()).then(|| k.constant(0.0).variable());
        Self([count, sum, squares].map(|sum| Accumulator { sum, rest: rest(sum) }))
    }

    /// Gives the new sums.
    pub fn add(&self, term: Sums<'k>) -> Sums<'k> {
        let terms = [term.count, term.sum, term.squares];
        let merge = |field: usize| match self.0[field] {
            Accumulator { sum, rest: None } => combine(term.reducer, sum, terms[field]),
            compensated => compensated.plus(terms[field]),
        };
        let after @ [count, sum, squares] = std::array::from_fn(merge);
        self.0.iter().zip(after).for_each(|(field, value)| field.sum.assign(value));
        Sums { count, sum, squares, ..term }
    }
}
