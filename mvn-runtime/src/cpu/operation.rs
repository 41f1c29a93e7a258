//! What one loop over a strip computes: a node, or a few that often follow each other.
//!
//! Fusing saves the trips through a buffer. It rounds as the single nodes do, and so changes no result.

use arrayvec::ArrayVec;
use mvn_codegen::DType;
use mvn_codegen::formula::Function;
use mvn_codegen::graph::{Graph, Id, Node, Scope};

use super::convert::round_to;
use super::function::{apply, block_max, rotate};
use super::vector::{Arguments, MAX_ARGUMENTS};

#[derive(Clone, Copy, Debug)]
pub(super) enum Operation {
    Apply(Function),
    Round(DType),
    Rotate(usize),
    BlockMax(usize),
    /// The arguments after the core's own are its *weights*: perhaps a factor, and then perhaps an addend.
    Weighted(Core),
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Core {
    /// A value, and this many of rstd, pivot and shift.
    Normalize(usize),
    /// a · b + c
    MulAdd,
    /// a · b + (c − d), as in the gradient of a norm.
    MulAddDifference,
}

type Ids = ArrayVec<Id, MAX_ARGUMENTS>;

impl Operation {
    /// The operation that gives node `id`, and its arguments. It may take in nodes that are `spare`, since nothing else
    /// reads them.
    pub fn of(graph: &Graph, id: Id, is_spare: impl Fn(Id) -> bool) -> (Self, Ids) {
        let patterns = Patterns { graph, is_spare };
        if let Some((core, arguments)) = patterns.weighted(id).or_else(|| patterns.core(id)) {
            return (Self::Weighted(core), arguments);
        }
        let operation = match graph[id] {
            Node::Apply(function, _) => Self::Apply(function),
            Node::Round(dtype, _) => Self::Round(dtype),
            Node::Rotate(distance, _) => Self::Rotate(distance as usize),
            Node::BlockMax(len, _) => Self::BlockMax(len as usize),
            ref node => unreachable!("{node:?} is read, and not computed"),
        };
        (operation, joined(graph[id].arguments(), &[]))
    }

    /// Whether each of its arguments must have a value for each element, with no gaps.
    pub fn reads_densely(self) -> bool {
        !matches!(self, Self::Apply(_) | Self::Weighted(_))
    }

    pub fn run(self, on: Arguments) {
        let dense = || &on.sheets[0].values[..on.results.len()];
        match self {
            Self::Apply(function) => apply(function, on),
            Self::Round(dtype) => round_to(dtype, dense(), on.results),
            Self::Rotate(distance) => rotate(distance, dense(), on.results),
            Self::BlockMax(len) => block_max(len, dense(), on.results),
            Self::Weighted(core) => core.run(on),
        }
    }
}

impl Core {
    /// In rows, a set's values are splats: all of a norm's but v, and in its gradient all but a and c.
    fn run(self, on: Arguments) {
        match self {
            Self::Normalize(1) => on.each_weighted::<2, 0b10>(|[v, rstd]| v * rstd),
            Self::Normalize(2) => on.each_weighted::<3, 0b110>(|[v, rstd, pivot]| (v - pivot) * rstd),
            Self::Normalize(_) => {
                on.each_weighted::<4, 0b1110>(|[v, rstd, pivot, shift]| (v - pivot).mul_add(rstd, shift))
            }
            Self::MulAdd => on.each_weighted::<3, { !0b101 }>(|[a, b, c]| a.mul_add(b, c)),
            Self::MulAddDifference => on.each_weighted::<4, { !0b101 }>(|[a, b, c, d]| a.mul_add(b, c - d)),
        }
    }
}

struct Patterns<'a, F> {
    graph: &'a Graph,
    is_spare: F,
}

impl<F: Fn(Id) -> bool> Patterns<'_, F> {
    /// A product, perhaps with an addend, of which one factor is a core.
    fn weighted(&self, id: Id) -> Option<(Core, Ids)> {
        let Node::Apply(Function::Mul | Function::MulAdd, arguments) = &self.graph[id] else { return None };
        let (factors, addend) = arguments.split_at(2);
        (0..2).filter(|&which| (self.is_spare)(factors[which])).find_map(|which| {
            let (core, own) = self.core(factors[which])?;
            Some((core, joined(&joined(&own, &[factors[1 - which]]), addend)))
        })
    }

    fn core(&self, id: Id) -> Option<(Core, Ids)> {
        self.normalization(id).or_else(|| self.mul_add(id))
    }

    /// A norm, or a product with a set's value.
    fn normalization(&self, id: Id) -> Option<(Core, Ids)> {
        let Node::Apply(function, arguments) = &self.graph[id] else { return None };
        let is_it = match function {
            Function::Mul => self.graph.scope(arguments[1]) <= Scope::Set,
            _ => *function == Function::Normalize,
        };
        is_it.then(|| (Core::Normalize(arguments.len() - 1), joined(arguments, &[])))
    }

    fn mul_add(&self, id: Id) -> Option<(Core, Ids)> {
        let Node::Apply(Function::MulAdd, arguments) = &self.graph[id] else { return None };
        Some(match &self.graph[arguments[2]] {
            Node::Apply(Function::Sub, terms) if (self.is_spare)(arguments[2]) => {
                (Core::MulAddDifference, joined(&arguments[..2], terms))
            }
            _ => (Core::MulAdd, joined(arguments, &[])),
        })
    }
}

fn joined(first: &[Id], second: &[Id]) -> Ids {
    first.iter().chain(second).copied().collect()
}
