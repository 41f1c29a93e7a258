//! Rewrites that make a graph cheaper. None changes a NaN or an infinity, but for the fusing that the language allows.

use super::{Graph, Id, Node, Scope, Statistic};
use crate::formula::Comparison;
use crate::formula::Function::{self, Abs, Add, Div, Mul, MulAdd, Neg, Recip, Select, Sub};
use crate::{Activation, DType, Operands};

/// Lifts a divisor whose reciprocal would overflow.
const BOOST: f32 = (1u128 << 64) as f32;

impl Graph {
    pub(super) fn simplified(&self) -> Self {
        let old = self.pruned();
        let (readers, only_stored) = (old.readers(), old.only_stored_in_16_bits());
        let rewritten = old.rebuilt(|new, id, node| {
            let is_spare_product = |&argument: &Id| {
                let is_product = matches!(old[argument], Node::Apply(Mul, _));
                is_product && readers[argument.number()] == 1 && old.scope(argument) == old.scope(id)
            };
            let spare_product = old[id].arguments().iter().position(is_spare_product);
            match (&node, spare_product) {
                // It has kept a product and a sum apart, and has nothing left to do.
                (&Node::Round(DType::F32, value), _) => value,
                (Node::Apply(function @ (Add | Sub), terms), Some(product)) => new.fused(*function, terms, product),
                (Node::Apply(Div, parts), _) => new.quotient(parts[0], parts[1]),
                (&Node::Apply(Function::Activation(gated @ (Activation::Silu | Activation::GeluTanh)), ref v), _)
                    if only_stored[id.number()] =>
                {
                    new.apply(Function::Coarse(gated), v)
                }
                _ => new.add(node),
            }
        });
        rewritten.pruned()
    }

    /// The same for a call that has none of these outputs.
    pub(crate) fn without(&self, outputs: Operands) -> Self {
        let mut rest = self.clone();
        rest.results.retain(|&(output, _)| !outputs.has(output));
        outputs.for_each(|output| rest.tensors[output] = None);
        rest.pruned()
    }

    /// The same for sets with no elements, whose largest magnitude is 0 and whose other statistics are NaN.
    pub(crate) fn of_empty_sets(&self) -> Self {
        self.rebuilt(|new, _, node| match node {
            Node::Reduce(Statistic::Largest, _) => new.constant(0.0),
            Node::Reduce(..) => new.constant(f32::NAN),
            node => new.add(node),
        })
    }

    /// Drops the nodes that no output depends on.
    pub(super) fn pruned(&self) -> Self {
        let live = self.reach(self.results.iter().map(|&(_, value)| value), |_| false);
        self.rebuilt(|new, id, node| if live.binary_search(&id).is_ok() { new.add(node) } else { id })
    }

    /// `replace` gets each node, reading the new graph's nodes, and gives the one that takes its place there.
    pub(super) fn rebuilt(&self, mut replace: impl FnMut(&mut Self, Id, Node) -> Id) -> Self {
        let (mut new, mut ids) = (Self { tensors: self.tensors, scalars: self.scalars, ..Self::default() }, Vec::new());
        for (id, node) in self.nodes() {
            let node = node.reading(|argument| ids[argument.number()]);
            ids.push(replace(&mut new, id, node));
        }
        new.results = self.results.iter().map(|&(output, value)| (output, ids[value.number()])).collect();
        new
    }

    /// How many nodes and outputs read each node.
    fn readers(&self) -> Vec<usize> {
        let mut readers = vec![0; self.nodes.len()];
        let arguments = self.nodes().flat_map(|(_, node)| node.arguments());
        arguments.chain(self.results.iter().map(|(_, value)| value)).for_each(|id| readers[id.number()] += 1);
        readers
    }

    /// For each node, whether all that becomes of it is to be rounded to 16 bits and stored.
    fn only_stored_in_16_bits(&self) -> Vec<bool> {
        let mut facts = vec![true; self.nodes.len()];
        for &(output, value) in &self.results {
            facts[value.number()] &= self.tensor(output).dtype.bytes() == 2 && matches!(self[value], Node::Round(..));
        }
        for (id, node) in self.nodes().rev() {
            let passes_on =
                matches!(node, Node::Round(DType::F16 | DType::BF16, _) | Node::Apply(Function::NanToZero, _));
            let holds = passes_on && facts[id.number()];
            node.arguments().iter().for_each(|argument| facts[argument.number()] &= holds);
        }
        facts
    }

    /// A sum or a difference of two `terms`, of which the one at `product` is a product, as one operation.
    fn fused(&mut self, function: Function, terms: &[Id], product: usize) -> Id {
        let (&[mut a, mut b], mut addend) = (self[terms[product]].arguments(), terms[1 - product]) else {
            return self.apply(function, terms);
        };
        if function == Sub {
            let coarser = if self.scope(a) < self.scope(b) { &mut a } else { &mut b };
            let negated = if product == 0 { &mut addend } else { coarser };
            *negated = self.apply(Neg, &[*negated]);
        }
        self.apply(MulAdd, &[a, b, addend])
    }

    /// Elements that share a divisor share its reciprocal, since a division takes about ten instructions.
    fn quotient(&mut self, dividend: Id, divisor: Id) -> Id {
        if self.scope(dividend) < Scope::Element || self.scope(divisor) == Scope::Element {
            return self.apply(Div, &[dividend, divisor]);
        }
        if let Node::Constant(bits) = self[divisor]
            && f32::from_bits(bits).recip().is_normal()
        {
            let inverse = self.constant(f32::from_bits(bits).recip());
            return self.apply(Mul, &[dividend, inverse]);
        }
        let [tiny, large, one] = [BOOST.recip(), BOOST, 1.0].map(|value| self.constant(value));
        let size = self.apply(Abs, &[divisor]);
        let boost = self.apply(Select(Comparison::Less), &[size, tiny, large, one]);
        let [dividend, divisor] = [dividend, divisor].map(|value| self.apply(Mul, &[value, boost]));
        let inverse = self.apply(Recip, &[divisor]);
        self.apply(Mul, &[dividend, inverse])
    }
}
