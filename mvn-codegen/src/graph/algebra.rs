//! Sums and products of gradients, in forms that keep them cheap and keep a branch that is not taken out of them.

use super::{Graph, Id, Node, Scope, Statistic};
use crate::formula::Function::{self, Add, Mul, Recip, Select, Sub};

/// The choices in a row that a gradient is kept within. Each costs a node for every operation on the gradient.
const CHOICE_DEPTH: usize = 4;

/// A comparison that gives either 0 or the value at position `taken` of its arguments.
#[derive(Clone, Copy, PartialEq)]
struct Choice {
    select: Function,
    sides: [Id; 2],
    taken: usize,
}

impl Graph {
    /// The choices that may make `g` 0, outermost first, and its value if none does.
    fn choices(&self, mut g: Id) -> (Vec<Choice>, Id) {
        let mut choices = Vec::new();
        while let Node::Apply(select @ Select(_), ref arguments) = self[g]
            && let Some(zero) = [2, 3].into_iter().find(|&branch| self[arguments[branch]] == Node::Constant(0))
            && choices.len() < CHOICE_DEPTH
        {
            choices.push(Choice { select, sides: [arguments[0], arguments[1]], taken: zero ^ 1 });
            g = arguments[zero ^ 1];
        }
        (choices, g)
    }

    fn chosen(&mut self, choices: &[Choice], value: Id) -> Id {
        choices.iter().rfold(value, |value, &Choice { select, sides: [a, b], taken }| {
            let mut arguments = [a, b, self.constant(0.0), self.constant(0.0)];
            arguments[taken] = value;
            self.apply(select, &arguments)
        })
    }

    /// A `function` that is linear in `g`. Where `g` was chosen to be 0 it stays so, even if the `others` are not finite.
    pub(super) fn linear(&mut self, function: Function, g: Id, others: &[Id]) -> Id {
        let (choices, value) = self.choices(g);
        let result = self.apply(function, &[&[value], others].concat());
        self.chosen(&choices, result)
    }

    /// Takes the choices that hold for whole sets off `g`, and gives a function that puts them back on a value.
    pub(super) fn within_set(&mut self, g: Id) -> (Id, impl Fn(&mut Self, Id) -> Id + use<>) {
        let (choices, value) = self.choices(g);
        let is_for_set = |choice: &Choice| choice.sides.iter().all(|&side| self.scope(side) <= Scope::Set);
        let (of_sets, of_elements): (Vec<_>, Vec<_>) = choices.into_iter().partition(is_for_set);
        let within = if of_sets.is_empty() { g } else { self.chosen(&of_elements, value) };
        (within, move |graph: &mut Self, value| graph.chosen(&of_sets, value))
    }

    pub(super) fn plus(&mut self, total: Option<Id>, share: Id) -> Id {
        let Some(total) = total else { return share };
        let [(own, a), (other, b)] = [total, share].map(|g| self.choices(g));
        let common: Vec<_> = own.iter().copied().filter(|choice| other.contains(choice)).collect();
        let parts = [(own, a), (other, b)].map(|(mut choices, value)| {
            choices.retain(|choice| !common.contains(choice));
            self.chosen(&choices, value)
        });
        let sum = self.apply(Add, &parts);
        self.chosen(&common, sum)
    }

    pub(super) fn times(&mut self, g: Id, factor: Id) -> Id {
        self.linear(Mul, g, &[factor])
    }

    pub(super) fn times_function(&mut self, g: Id, function: Function, arguments: &[Id]) -> Id {
        let factor = self.apply(function, arguments);
        self.times(g, factor)
    }

    pub(super) fn product(&mut self, number: f32, factors: &[Id]) -> Id {
        let number = self.constant(number);
        factors.iter().fold(number, |product, &factor| self.times(factor, product))
    }

    /// `g` as a value of single elements, and a factor that all elements of a set share.
    pub(super) fn factored(&mut self, g: Id) -> (Id, Option<Id>) {
        match self[g] {
            Node::Apply(Mul, ref factors) if self.scope(g) > Scope::Set && self.scope(factors[1]) <= Scope::Set => {
                let (outer, (rest, inner)) = (factors[1], self.factored(factors[0]));
                (rest, Some(inner.map_or(outer, |inner| self.apply(Mul, &[inner, outer]))))
            }
            _ => (g, None),
        }
    }

    /// Over each set. A shared factor stays outside, so that gradients that differ only by one have the same sum.
    pub(super) fn sum(&mut self, g: Id) -> Id {
        let (sum, factor) = match self.factored(g) {
            _ if self.scope(g) <= Scope::Set => (self.add(Node::SetLen), Some(g)),
            (rest, factor) => (self.add(Node::Reduce(Statistic::Sum, rest)), factor),
        };
        factor.map_or(sum, |factor| self.apply(Mul, &[sum, factor]))
    }

    pub(super) fn mean(&mut self, g: Id) -> Id {
        if self.scope(g) <= Scope::Set {
            return g;
        }
        let sum = self.sum(g);
        self.per_element(sum)
    }

    /// A set's `total`, divided among its elements.
    pub(super) fn per_element(&mut self, total: Id) -> Id {
        let count = self.add(Node::SetLen);
        self.times_function(total, Recip, &[count])
    }

    /// `g`, less its mean if that is `wanted`.
    pub(super) fn centered(&mut self, g: Id, wanted: bool) -> Id {
        if !wanted {
            return g;
        }
        let mean = self.mean(g);
        self.apply(Sub, &[g, mean])
    }
}
