//! Sums whose error does not grow with the number of their terms.

use super::{Context, Sums};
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
    pub fn new(cx: &Context<'k>, most_terms: u64, most_plain_terms: u64) -> Self {
        let empty = Sums::empty(cx.k);
        let Sums { count, sum, squares, .. } = if most_terms > 1 { empty.variable().trimmed(cx) } else { empty };
        let is_compensated = most_terms > most_plain_terms;
        let rest = |sum: F32<'k>| (is_compensated && sum.constant().is_none()).then(|| cx.k.constant(0.0).variable());
        Self([count, sum, squares].map(|sum| Accumulator { sum, rest: rest(sum) }))
    }

    /// Gives the new sums.
    pub fn add(&self, term: Sums<'k>) -> Sums<'k> {
        let terms = [term.count, term.sum, term.squares];
        let after @ [count, sum, squares] = std::array::from_fn(|field| self.0[field].plus(terms[field]));
        self.0.iter().zip(after).for_each(|(field, value)| field.sum.assign(value));
        Sums { count, sum, squares, ..term }
    }
}
