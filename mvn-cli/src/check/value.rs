//! What the check knows of a node at one element.

use mvn_codegen::formula::Function;

use super::distance::Terms;
use super::range::{self, Range};

#[derive(Clone, Copy, Default)]
pub struct Value {
    pub range: Range,
    /// A gradient is held to the size of its terms, and has no range to speak of. Any other value is one term.
    pub terms: Terms,
    pub is_gradient: bool,
}

impl Value {
    pub fn of(range: Range) -> Self {
        Self { range, terms: Terms::one(range.value), is_gradient: false }
    }

    pub fn gradient(terms: Terms) -> Self {
        Self { range: Range::point(terms.sum), terms, is_gradient: true }
    }

    pub fn negated(self) -> Self {
        Self { range: self.range.negated(), terms: self.terms * -1.0, ..self }
    }

    /// `function` in the backward step, which is linear in the `arguments` that are gradients.
    pub fn derived(function: Function, arguments: &[Self]) -> Self {
        let (mut ranges, mut at, mut others) = ([Range::default(); 4], [0.0; 4], [0.0; 4]);
        for (position, argument) in arguments.iter().enumerate() {
            (ranges[position], at[position]) = (argument.range, argument.range.value);
            others[position] = if argument.is_gradient { 0.0 } else { at[position] };
        }
        let with = |mut at: [f64; 4], position: usize, value| {
            at[position] = value;
            function.exact(&at)
        };

        let (sum, mut terms, mut doubt) = (function.exact(&at), None::<Terms>, jump(function, ranges));
        for (position, argument) in arguments.iter().enumerate() {
            if argument.is_gradient {
                // A branch that is not chosen may well be NaN.
                let factor = with(others, position, 1.0);
                let share = if factor == 0.0 { Terms::default() } else { argument.terms * factor };
                terms = Some(terms.unwrap_or_default() + share);
            }
            if argument.terms.doubt > 0.0 {
                let moved = |sign: f64| (with(at, position, at[position] + sign * argument.terms.doubt) - sum).abs();
                doubt += moved(1.0).max(moved(-1.0));
            }
        }
        let mut result = match terms {
            Some(terms) => Self::gradient(terms.summing_to(sum)),
            None => Self::of(range::computed(function, &ranges[..arguments.len()])),
        };
        result.terms.doubt = if doubt.is_finite() { doubt } else { 0.0 };
        result
    }
}

/// Where the ranges leave the side of a kink or a comparison open, either side is right.
fn jump(function: Function, [a, b, yes, no]: [Range; 4]) -> f64 {
    match function {
        Function::Slope(activation) if activation.definition().kinks.iter().any(|&at| a.low <= at && at < a.high) => {
            (function.exact(&[a.high, b.value]) - function.exact(&[a.low, b.value])).abs()
        }
        Function::Select(comparison) if !range::is_decided(comparison, a, b) => (yes.value - no.value).abs(),
        _ => 0.0,
    }
}
