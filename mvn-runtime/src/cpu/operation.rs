//! What one loop over a tile computes: a node, or a few that often follow each other.
//!
//! Fusing saves the trips through a buffer. It rounds as the single nodes do, and so changes no result.

use arrayvec::ArrayVec;
use mvn_codegen::DType;
use mvn_codegen::formula::Function;
use mvn_codegen::graph::{Graph, Id, Node, Scope};

use super::convert::round_to;
use super::function::{Arguments, apply, block_max, rotate};
use super::normalize::formula;

pub(super) const MAX_ARGUMENTS: usize = 6;

#[derive(Clone, Copy, Debug)]
pub(super) enum Operation {
    Copy,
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
        if let Some((core, arguments)) = patterns.weighted(id).or_else(|| patterns.normalization(id)) {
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

    pub fn run(self, arguments: &[&[f32]], results: &mut [f32]) {
        match self {
            Self::Copy => results.copy_from_slice(arguments[0]),
            Self::Apply(function) => apply(function, arguments, results),
            Self::Round(dtype) => round_to(dtype, arguments[0], results),
            Self::Rotate(distance) => rotate(distance, arguments[0], results),
            Self::BlockMax(len) => block_max(len, arguments[0], results),
            Self::Weighted(core) => core.run(Arguments(arguments, results)),
        }
    }
}

impl Core {
    fn run(self, on: Arguments) {
        match self {
            Self::Normalize(1) => on.each_weighted(|[v, rstd]| v * rstd),
            Self::Normalize(2) => on.each_weighted(|[v, rstd, pivot]| (v - pivot) * rstd),
            Self::Normalize(_) => on.each_weighted(|[v, rstd, pivot, shift]| formula(v, pivot, rstd, shift)),
            Self::MulAdd => on.each_weighted(|[a, b, c]| a * b + c),
            Self::MulAddDifference => on.each_weighted(|[a, b, c, d]| a * b + (c - d)),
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
            let (core, own) = self.normalization(factors[which]).or_else(|| self.mul_add(factors[which]))?;
            Some((core, joined(&joined(&own, &[factors[1 - which]]), addend)))
        })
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
