//! What the check knows of a node at one element.

use mvn_codegen::formula::Function;
use mvn_codegen::graph::Id;

use super::distance::Terms;
use super::function;
use super::range::Range;

#[derive(Clone, Copy, Default)]
pub struct Value {
    pub range: Range,
    /// Of a gradient, which is held to the size of its terms and has no range to speak of.
    pub terms: Option<Terms>,
}

impl Value {
    pub fn of(range: Range) -> Self {
        Self { range, terms: None }
    }

    pub fn gradient(terms: Terms) -> Self {
        Self { range: Range::point(terms.sum), terms: Some(terms) }
    }

    pub fn negated(self) -> Self {
        Self { range: self.range.negated(), terms: self.terms.map(|terms| terms * Range::point(-1.0)) }
    }

    /// `function`, which is linear in those of its `arguments` that are gradients. So each of them has a factor: the
    /// result if that one were 1 and the others 0.
    pub fn linear(function: Function, arguments: &[Id], value_of: impl Fn(Id) -> Self) -> Self {
        let (mut at, mut ranges, mut gradients) = ([0.0; 4], [Range::point(0.0); 4], [None; 4]);
        for (position, &argument) in arguments.iter().enumerate() {
            let Self { range, terms } = value_of(argument);
            (at[position], gradients[position]) = (range.value, terms);
            if terms.is_none() {
                ranges[position] = range;
            }
        }
        let mut total = Terms::default();
        for (position, terms) in gradients.iter().enumerate() {
            let Some(terms) = *terms else { continue };
            ranges[position] = Range::point(1.0);
            total = total + terms * function::exact(function, &ranges[..arguments.len()]);
            ranges[position] = Range::point(0.0);
        }
        Self::gradient(total.summing_to(function.exact(&at)))
    }
}
