//! The backward step. It goes through the terms in reverse, and each hands its gradient on to its arguments.
//!
//! A term's gradient is kept for each element, even if many elements share the term's value. Those are added up only
//! where the term is a reduction or an input, so no rule needs to know how its arguments are broadcast.

use std::f32::consts::FRAC_2_SQRT_PI;

use super::lower::{Lowering, Objection};
use super::{Graph, Id, Node, Scope, Statistic, Usage};
use crate::Activation::{Elu, LeakyRelu, Sigmoid};
use crate::formula::Comparison::{Equal, Less};
use crate::formula::Function::{self, *};
use crate::formula::{Aggregate, Normalization, Term, TermId};
use crate::{DType, Operand};

/// What has no gradient.
type Dead = &'static str;

impl Lowering<'_> {
    pub(super) fn derive(&mut self) -> Result<(), Objection> {
        let terms = self.terms;
        let mut is_wanted: Vec<bool> = Vec::new();
        for term in terms {
            let is_asked = matches!(*term, Term::Input(input) if self.gradient_of(input).is_some());
            let compared = if matches!(term, Term::Apply(Select(_), _)) { 2 } else { 0 };
            is_wanted.push(is_asked || term.arguments()[compared..].iter().any(|&argument| is_wanted[argument]));
        }
        let mut gradients: Vec<Option<Id>> = vec![None; terms.len()];
        for term in (0..terms.len()).rev().filter(|&term| is_wanted[term]) {
            let refuse = |what: Dead| {
                let fix = "give the gradients of other outputs, or ask for those of other inputs";
                Objection { term, message: format!("{what} has no gradient, and one is asked for through it; {fix}") }
            };
            if let Some(seed) = self.seed(term).map_err(refuse)? {
                gradients[term] = Some(self.graph.plus(gradients[term], seed));
            }
            if let Term::Input(input) = terms[term] {
                self.deliver(input, gradients[term]);
            }
            let Some(g) = gradients[term] else { continue };
            // Rules that mix a set's elements would lose the choices, and let a NaN out of a branch that is not taken.
            let (g, chosen) = self.graph.within_set(g);
            for (argument, share) in terms[term].arguments().into_iter().zip(self.shares(term, g).map_err(refuse)?) {
                if let Some(share) = share {
                    let share = chosen(&mut self.graph, share);
                    gradients[argument] = Some(self.graph.plus(gradients[argument], share));
                }
            }
        }
        Ok(())
    }

    fn gradient_of(&self, operand: Operand) -> Option<Operand> {
        self.binding.gradients.iter().find(|pair| pair.0 == operand).map(|pair| pair.1)
    }

    /// The gradient that the call gives for an output. That of a set is spread evenly over its elements.
    fn seed(&mut self, term: TermId) -> Result<Option<Id>, Dead> {
        let Term::Output(output, _) = self.terms[term] else { return Ok(None) };
        let Some(given) = self.gradient_of(output) else { return Ok(None) };
        let graph = &mut self.graph;
        let seed = graph.add(Node::Input(given));
        match graph.scope(seed) {
            Scope::Element => Ok(Some(seed)),
            Scope::Block(_) => Err("an output with a value for each block"),
            Scope::Call | Scope::Set => Ok(Some(graph.per_element(seed))),
        }
    }

    fn deliver(&mut self, input: Operand, g: Option<Id>) {
        let Some(output) = self.gradient_of(input) else { return };
        let (tensor, graph) = (self.graph.tensor(output), &mut self.graph);
        let mut g = g.unwrap_or_else(|| graph.constant(0.0));
        if tensor.usage == Usage::Stored {
            g = if tensor.scope == Scope::Set { graph.sum(g) } else { g };
            g = graph.round(tensor.dtype, g);
        }
        graph.results.push((output, g));
    }

    /// What each argument of a term gets of the term's gradient `g`.
    fn shares(&mut self, term: TermId, g: Id) -> Result<Vec<Option<Id>>, Dead> {
        let (graph, values) = (&mut self.graph, &self.values);
        let share = match self.terms[term] {
            Term::Number(_) | Term::Epsilon | Term::Alpha | Term::Input(_) => return Ok(Vec::new()),
            Term::Apply(function, ref arguments) => {
                let arguments: Vec<_> = arguments.iter().map(|&argument| values[argument]).collect();
                return graph.through_function(function, &arguments, values[term], g);
            }
            Term::Norm(norm) => return Ok(self.through_norm(term, norm, g).map(Some).into()),
            Term::Output(..) if graph.dtype(values[term]).saturation().is_some() => return Err("a quantized output"),
            Term::Cast(DType::I8, _) => return Err("a cast to i8"),
            Term::Output(..) | Term::Cast(..) => g,
            Term::Rotate(distance, _) => {
                let turned = graph.add(Node::Rotate(distance, g));
                graph.apply(Neg, &[turned])
            }
            Term::PerSet(Aggregate::Mean, _) => graph.mean(g),
            Term::PerSet(Aggregate::Variance, value) => graph.through_square(values[value], true, g),
            Term::PerSet(Aggregate::MeanSquare, value) => graph.through_square(values[value], false, g),
            Term::PerSet(Aggregate::Largest, _) | Term::BlockMax(..) => return Err("`amax`"),
            Term::MeanOf(_) | Term::RstdOf(_) => return Err("a saved statistic"),
        };
        Ok(vec![Some(share)])
    }

    /// The shares of the value and of ε. The first is rstd · (g − mean(g) − z · mean(g·z)).
    fn through_norm(&mut self, term: TermId, norm: Normalization, g: Id) -> [Id; 2] {
        let (rstd, graph, z) = (self.normalizer(term).rstd, &mut self.graph, self.values[term]);
        let (along_z, slope) = (graph.times(g, z), graph.product(-0.5, &[rstd, rstd]));
        let of_epsilon = graph.times(along_z, slope);
        if graph.scope(rstd) > Scope::Set {
            // With an ε for each element, rstd cannot be taken out of the means.
            let scaled = graph.times(g, rstd);
            let direct = graph.centered(scaled, norm.mean);
            let indirect = graph.through_square(self.values[norm.value], norm.mean, of_epsilon);
            return [graph.apply(Add, &[direct, indirect]), of_epsilon];
        }

        let (g, factor) = graph.factored(g);
        let mut rest = graph.centered(g, norm.mean);
        if norm.variance {
            let along_z = graph.times(g, z);
            let mut weight = graph.mean(along_z);
            if norm.epsilon_outside {
                weight = graph.over_spread(weight, z);
            }
            let projection = graph.apply(Mul, &[z, weight]);
            rest = graph.apply(Sub, &[rest, projection]);
        }
        let scale = [norm.variance.then_some(rstd), factor].into_iter().flatten().reduce(|a, b| graph.times(a, b));
        [scale.map_or(rest, |scale| graph.times(rest, scale)), of_epsilon]
    }
}

/// The rules.
impl Graph {
    /// The shares of a function's `arguments`, where its value is `y`.
    fn through_function(
        &mut self,
        function: Function,
        arguments: &[Id],
        y: Id,
        g: Id,
    ) -> Result<Vec<Option<Id>>, Dead> {
        let [a, b] = [0, arguments.len() - 1].map(|position| arguments[position]);
        let [zero, one] = [0.0, 1.0].map(|number| self.constant(number));
        let shares = match function {
            NanToZero => vec![g],
            Neg => vec![self.linear(Neg, g, &[])],
            Add => vec![g, g],
            Sub => vec![g, self.linear(Neg, g, &[])],
            Mul => vec![self.times(g, b), self.times(g, a)],
            Div => {
                let share = self.linear(Div, g, &[b]);
                let along_y = self.times(share, y);
                vec![share, self.linear(Neg, along_y, &[])]
            }
            Select(comparison) => {
                let mut taken = |yes, no| Some(self.apply(Select(comparison), &[a, arguments[1], yes, no]));
                return Ok(vec![None, None, taken(g, zero), taken(zero, g)]);
            }
            Min => vec![self.if_less(a, b, g), self.if_less(b, a, g)],
            Max => vec![self.if_less(b, a, g), self.if_less(a, b, g)],
            Abs => {
                let minus_one = self.constant(-1.0);
                let otherwise = self.apply(Select(Less), &[a, zero, minus_one, zero]);
                vec![self.times_function(g, Select(Less), &[zero, a, one, otherwise])]
            }
            Sqrt => {
                let twice = self.product(2.0, &[y]);
                vec![self.times_function(g, Recip, &[twice])]
            }
            Rsqrt => {
                let slope = self.product(-0.5, &[y, y, y]);
                vec![self.times(g, slope)]
            }
            Exp => vec![self.times(g, y)],
            Ln => vec![self.linear(Div, g, &[a])],
            Erf => {
                let exponent = self.product(-1.0, &[a, a]);
                let bell = self.apply(Exp, &[exponent]);
                let slope = self.product(FRAC_2_SQRT_PI, &[bell]);
                vec![self.times(g, slope)]
            }
            Softplus => vec![self.times_function(g, Activation(Sigmoid), &[a])],
            Activation(activation @ (LeakyRelu | Elu)) => {
                let (share, below) =
                    (self.times_function(g, Slope(activation), arguments), self.apply(Min, &[a, zero]));
                vec![share, self.times_function(g, function, &[below, one])]
            }
            Activation(activation) => vec![self.times_function(g, Slope(activation), arguments)],
            CeilPow2 => return Err("`ceil_pow2`"),
            Recip | MulAdd | Normalize | Coarse(_) | Slope(_) => unreachable!("no term has {function:?}"),
        };
        Ok(shares.into_iter().map(Some).collect())
    }

    /// Through the mean square of a value's deviations: from its mean if it is `centered`, and else from 0.
    fn through_square(&mut self, value: Id, centered: bool, g: Id) -> Id {
        let mean = self.mean(g);
        let weight = self.product(2.0, &[mean]);
        if !centered {
            return self.times(value, weight);
        }
        let [pivot, offset] = [Statistic::Pivot, Statistic::Offset].map(|it| self.add(Node::Reduce(it, value)));
        let shift = self.product(-1.0, &[offset, weight]);
        self.apply(Normalize, &[value, weight, pivot, shift])
    }

    /// `g` where a is less than b, and half of it where they tie.
    fn if_less(&mut self, a: Id, b: Id, g: Id) -> Id {
        let (zero, half) = (self.constant(0.0), self.product(0.5, &[g]));
        let share = self.apply(Select(Equal), &[a, b, half, g]);
        self.apply(Select(Less), &[b, a, zero, share])
    }

    /// With ε outside, the term along z is also divided by rms(z), unless that is 0.
    fn over_spread(&mut self, weight: Id, z: Id) -> Id {
        let square = self.apply(Mul, &[z, z]);
        let mean = self.mean(square);
        let (spread, zero) = (self.apply(Sqrt, &[mean]), self.constant(0.0));
        let quotient = self.apply(Div, &[weight, spread]);
        self.apply(Select(Equal), &[spread, zero, zero, quotient])
    }
}
