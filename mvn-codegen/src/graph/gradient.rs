//! The backward step. It goes through the terms in reverse, and each hands its gradient on to its arguments.

use super::lower::{Lowering, Objection};
use super::{Id, Node, Statistic, Usage};
use crate::formula::Function::{self, Add, Div, Mul, Select, Sqrt, Sub};
use crate::formula::{Comparison, Normalization, Term, TermId};

impl Lowering<'_> {
    pub(super) fn derive(&mut self) -> Result<(), Objection> {
        let (terms, binding) = (self.terms, self.binding);
        let partner = |operand| binding.gradients.iter().find(|pair| pair.0 == operand).map(|pair| pair.1);
        let mut gradients: Vec<Option<Id>> = vec![None; terms.len()];
        for term in (0..terms.len()).rev() {
            if let Term::Output(operand, _) = terms[term]
                && let Some(given) = partner(operand)
            {
                let given = self.graph.add(Node::Input(given));
                gradients[term] = Some(self.plus(gradients[term], given));
            }
            let Some(gradient) = gradients[term] else { continue };
            if let Term::Input(operand) = terms[term]
                && let Some(wanted) = partner(operand)
            {
                let tensor = self.graph.tensor(wanted);
                let result =
                    if tensor.usage == Usage::Summed { gradient } else { self.graph.round(tensor.dtype, gradient) };
                self.graph.results.push((wanted, result));
            }
            for (argument, share) in self.shares(term, gradient)? {
                gradients[argument] = Some(self.plus(gradients[argument], share));
            }
        }
        Ok(())
    }

    /// What each argument of a term gets of the term's gradient `g`.
    fn shares(&mut self, term: TermId, g: Id) -> Result<Vec<(TermId, Id)>, Objection> {
        let (graph, values) = (&mut self.graph, &self.values);
        let has_none = || Objection { term, message: "this has no gradient".to_owned() };
        Ok(match self.terms[term] {
            Term::Number(_) | Term::Epsilon | Term::Alpha | Term::Input(_) => Vec::new(),
            Term::Output(_, value) | Term::Cast(_, value) => vec![(value, g)],
            Term::Norm(norm) => vec![(norm.value, self.through_norm(term, norm, g))],
            Term::Apply(function, ref arguments) => match (function, &arguments[..]) {
                (Function::NanToZero, &[v]) => vec![(v, g)],
                (Add, &[a, b]) => vec![(a, g), (b, g)],
                (Mul, &[a, b]) => vec![(a, graph.apply(Mul, &[g, values[b]])), (b, graph.apply(Mul, &[g, values[a]]))],
                (Function::Activation(activation), &[v, ..]) => {
                    let arguments: Vec<_> = arguments.iter().map(|&argument| values[argument]).collect();
                    let slope = graph.apply(Function::Slope(activation), &arguments);
                    vec![(v, graph.apply(Mul, &[g, slope]))]
                }
                _ => return Err(has_none()),
            },
            _ => return Err(has_none()),
        })
    }

    /// rstd · (g − mean(g) − z · mean(g·z)). With ε outside the last term is also divided by rms(z), unless that is 0.
    fn through_norm(&mut self, term: TermId, norm: Normalization, g: Id) -> Id {
        let (graph, z) = (&mut self.graph, self.values[term]);
        let mut centered = g;
        if norm.mean {
            let mean = graph.add(Node::Reduce(Statistic::Average, g));
            centered = graph.apply(Sub, &[g, mean]);
        }
        let Some(normalizer) = self.normalizers[term].filter(|_| norm.variance) else { return centered };
        let mut mean_of_product = |other| {
            let product = graph.apply(Mul, &[other, z]);
            graph.add(Node::Reduce(Statistic::Average, product))
        };
        let mut factor = mean_of_product(g);
        if norm.epsilon_outside {
            let square = mean_of_product(z);
            let (spread, zero) = (graph.apply(Sqrt, &[square]), graph.constant(0.0));
            let quotient = graph.apply(Div, &[factor, spread]);
            factor = graph.apply(Select(Comparison::Equal), &[spread, zero, zero, quotient]);
        }
        let along_z = graph.apply(Mul, &[z, factor]);
        let rest = graph.apply(Sub, &[centered, along_z]);
        graph.apply(Mul, &[rest, normalizer.rstd])
    }

    fn plus(&mut self, total: Option<Id>, share: Id) -> Id {
        total.map_or(share, |total| self.graph.apply(Add, &[total, share]))
    }
}
