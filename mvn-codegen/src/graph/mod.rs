//! A formula for tensors of known types and shapes, in the few operations that every device carries out.
//!
//! - A *node* is one value. It refers to earlier nodes only, and no two nodes are the same.
//! - A node's *scope* is how many elements share its value: a whole call, a set, a block, or none.
//! - A *stream* is an input with the formula's whole shape. Streams and outputs are what a call spends its time moving.

mod algebra;
mod gradient;
mod handover;
mod liveness;
mod lower;
mod phases;
mod simplify;

use std::cmp::Reverse;
use std::ops::Index;

use arrayvec::ArrayVec;
pub(crate) use lower::{Binding, Objection, Statistics, lower};
pub use phases::{Pass, Phases, Reducer, Reduction};

use crate::formula::Function;
use crate::{DType, Operand, Operands, PerOperand};

/// A node's position in its graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Id(u16);

impl Id {
    /// For tables with an entry for each node.
    #[inline]
    pub fn number(self) -> usize {
        self.0.into()
    }
}

/// One value.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Node {
    /// The bits of an f32.
    Constant(u32),
    /// The call's ε.
    Epsilon,
    /// The call's α.
    Alpha,
    /// The number of elements in a set.
    SetLen,
    /// An input that the call gives by value.
    Scalar(Operand),
    /// An input tensor.
    Input(Operand),
    /// One of the [`fields`](Tensor::fields) of an input tensor.
    Field(Operand, u16),
    /// A function of single values.
    Apply(Function, ArrayVec<Id, 4>),
    /// What a tensor of this type would store.
    Round(DType, Id),
    /// A statistic of each set of a value.
    Reduce(Statistic, Id),
    /// A statistic of each set, from a tensor of its count, mean and M2.
    Given(Statistic, Operand),
    /// The largest magnitude in each block of this many elements along the last axis.
    BlockMax(u64, Id),
    /// Turns each run (a, b) along the last axis, whose halves have this many elements, into (−b, a).
    Rotate(u64, Id),
}

/// What a reduction finds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Statistic {
    /// A number near the mean. One f32 cannot place a large mean finely enough.
    Pivot,
    /// The mean less the pivot.
    Offset,
    /// About the mean.
    Variance,
    /// About 0.
    MeanSquare,
    /// The largest magnitude, or NaN if there is one.
    Largest,
    /// A plain sum, for values that have no large mean.
    Sum,
}

/// The elements that share a value, from the most to the fewest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Scope {
    Call,
    Set,
    /// This many along the last axis.
    Block(Reverse<u64>),
    Element,
}

/// A tensor of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Tensor {
    pub dtype: DType,
    pub scope: Scope,
    pub usage: Usage,
    /// The adjacent elements that it has at each position.
    pub fields: u16,
}

/// What a call does with a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Usage {
    /// Reads it, and it has the formula's whole shape.
    Stream,
    /// Reads it, and it is smaller or does not grow with the batch.
    Weight,
    /// Writes a value to it. One of f64 gets the count, mean and M2 that the value comes from.
    Stored,
    /// Writes a value's sums over the axes along which it is broadcast.
    Summed,
}

impl Tensor {
    /// With one field, or with a count, a mean and an M2 if it is of f64.
    pub(crate) fn new(dtype: DType, scope: Scope, usage: Usage) -> Self {
        Self { dtype, scope, usage, fields: if dtype == DType::F64 { 3 } else { 1 } }
    }

    /// Whether a call writes it.
    #[inline]
    pub fn is_output(self) -> bool {
        matches!(self.usage, Usage::Stored | Usage::Summed)
    }
}

/// The nodes, and the operands at their ends.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Graph {
    nodes: Vec<(Node, Scope)>,
    /// A call has all of these, even an input that no node reads.
    pub(crate) tensors: PerOperand<Option<Tensor>>,
    pub(crate) scalars: Operands,
    /// Each output with its value, in the order of the operands.
    pub(crate) results: Vec<(Operand, Id)>,
}

impl Node {
    /// The nodes that it reads.
    pub fn arguments(&self) -> &[Id] {
        match self {
            Self::Constant(_) | Self::Epsilon | Self::Alpha | Self::SetLen | Self::Scalar(_) => &[],
            Self::Input(_) | Self::Field(..) | Self::Given(..) => &[],
            Self::Apply(_, arguments) => arguments,
            Self::Round(_, value) | Self::Reduce(_, value) | Self::BlockMax(_, value) | Self::Rotate(_, value) => {
                std::slice::from_ref(value)
            }
        }
    }

    /// The tensor that it is read from.
    pub fn input(&self) -> Option<Operand> {
        match *self {
            Self::Input(operand) | Self::Field(operand, _) | Self::Given(_, operand) => Some(operand),
            _ => None,
        }
    }

    /// Which of that tensor's fields it is.
    pub fn field(&self) -> usize {
        if let Self::Field(_, field) = *self { field.into() } else { 0 }
    }

    fn reading(&self, other: impl Fn(Id) -> Id) -> Self {
        let mut node = self.clone();
        match &mut node {
            Self::Constant(_) | Self::Epsilon | Self::Alpha | Self::SetLen | Self::Scalar(_) => {}
            Self::Input(_) | Self::Field(..) | Self::Given(..) => {}
            Self::Apply(_, arguments) => arguments.iter_mut().for_each(|value| *value = other(*value)),
            Self::Round(_, value) | Self::Reduce(_, value) | Self::BlockMax(_, value) | Self::Rotate(_, value) => {
                *value = other(*value);
            }
        }
        node
    }
}

impl Index<Id> for Graph {
    type Output = Node;

    fn index(&self, id: Id) -> &Node {
        &self.nodes[id.number()].0
    }
}

impl Graph {
    /// No nodes yet.
    pub(crate) fn of_tensors(tensors: PerOperand<Option<Tensor>>) -> Self {
        Self { tensors, ..Self::default() }
    }

    /// Every node, each after those that it reads.
    pub fn nodes(&self) -> impl DoubleEndedIterator<Item = (Id, &Node)> + ExactSizeIterator {
        self.nodes.iter().enumerate().map(|(number, (node, _))| (Id(number as u16), node))
    }

    /// The elements that share a node's value.
    pub fn scope(&self, id: Id) -> Scope {
        self.nodes[id.number()].1
    }

    /// Each output with its value, in the order of the operands. One with several f32 fields is there once for each.
    pub fn results(&self) -> &[(Operand, Id)] {
        &self.results
    }

    /// The values of an output's fields.
    pub fn values_of(&self, output: Operand) -> impl Iterator<Item = Id> {
        self.results.iter().filter(move |result| result.0 == output).map(|result| result.1)
    }

    /// The nodes that `roots` depend on, in order, looking no further than those that are `known`.
    pub fn reach(&self, roots: impl IntoIterator<Item = Id>, known: impl Fn(Id) -> bool) -> Vec<Id> {
        let mut reached = vec![false; self.nodes.len()];
        roots.into_iter().for_each(|root| reached[root.number()] = true);
        for (id, node) in self.nodes().rev() {
            if reached[id.number()] && !known(id) {
                node.arguments().iter().for_each(|argument| reached[argument.number()] = true);
            }
        }
        self.nodes().map(|(id, _)| id).filter(|id| reached[id.number()]).collect()
    }

    /// Whether a value of single elements goes into sums, and into nothing else.
    pub(crate) fn is_only_summed(&self, id: Id) -> bool {
        let reads =
            |(_, node): (Id, &Node)| !matches!(node, Node::Reduce(Statistic::Sum, _)) && node.arguments().contains(&id);
        self.scope(id) == Scope::Element && !self.nodes().any(reads)
    }

    /// A fact about each node, from the facts about those before it.
    pub(crate) fn infer<T>(&self, fact: impl Fn(Id, &[T]) -> T) -> Vec<T> {
        self.nodes().fold(Vec::new(), |mut facts, (id, _)| {
            facts.push(fact(id, &facts));
            facts
        })
    }

    /// The distances of the rotations, shortest first.
    pub fn distances(&self) -> Vec<u64> {
        self.sorted(|node| if let Node::Rotate(distance, _) = *node { Some(distance) } else { None })
    }

    /// Those at which an element's partner is not in its own vector of this `width`.
    pub fn partners(&self, width: u64) -> Vec<u64> {
        self.distances().into_iter().filter(|&distance| distance >= width).collect()
    }

    /// The vectors of this `width` that make a *bundle*, which has the rotation partners of all its elements.
    pub fn bundle(&self, width: u64) -> u64 {
        1 << self.partners(width).len()
    }

    /// The threads that share the longest block, if each has a bundle of vectors of this `width`.
    pub(crate) fn lanes_in_block(&self, width: u64) -> u64 {
        let len = self.blocks().pop().unwrap_or(1);
        (len / width) >> self.partners(width).into_iter().filter(|&distance| distance < len).count()
    }

    /// The lengths of the blocks, shortest first.
    pub fn blocks(&self) -> Vec<u64> {
        self.sorted(|node| if let Node::BlockMax(len, _) = *node { Some(len) } else { None })
    }

    /// The elements along the last axis that must be worked on together: 1 with no rotation and no block.
    pub fn period(&self) -> u64 {
        self.distances().into_iter().map(|distance| 2 * distance).chain(self.blocks()).max().unwrap_or(1)
    }

    fn sorted(&self, number: impl Fn(&Node) -> Option<u64>) -> Vec<u64> {
        let mut numbers: Vec<_> = self.nodes().filter_map(|(_, node)| number(node)).collect();
        numbers.sort_unstable();
        numbers.dedup();
        numbers
    }

    #[inline]
    pub(crate) fn tensor(&self, operand: Operand) -> Tensor {
        self.tensors[operand].expect("a node names only tensors that the call has")
    }

    fn add(&mut self, node: Node) -> Id {
        let number = self.nodes.iter().position(|(known, _)| *known == node).unwrap_or_else(|| {
            let scope = match node {
                Node::Input(operand) | Node::Field(operand, _) => self.tensor(operand).scope,
                Node::Reduce(..) | Node::Given(..) => Scope::Set,
                Node::BlockMax(len, _) => Scope::Block(Reverse(len)),
                Node::Rotate(..) | Node::Apply(Function::Normalize, _) => Scope::Element,
                _ => node.arguments().iter().map(|&argument| self.scope(argument)).max().unwrap_or(Scope::Call),
            };
            self.nodes.push((node, scope));
            self.nodes.len() - 1
        });
        Id(number as u16)
    }

    fn constant(&mut self, value: f32) -> Id {
        self.add(Node::Constant(value.to_bits()))
    }

    fn apply(&mut self, function: Function, arguments: &[Id]) -> Id {
        self.add(Node::Apply(function, arguments.iter().copied().collect()))
    }

    fn round(&mut self, dtype: DType, value: Id) -> Id {
        match self[value] {
            Node::Round(already, _) if already == dtype => value,
            Node::Input(operand) if self.tensor(operand).dtype == dtype => value,
            _ => self.add(Node::Round(dtype, value)),
        }
    }
}
