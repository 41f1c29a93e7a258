//! What a formula asks of a thread, as far as the rules care.

use crate::Spec;
use crate::graph::{Node, Scope, Usage};

/// The operations on each element that a bare norm may have: going forward, and going backward.
const BARE_OPERATIONS: [usize; 2] = [4, 8];

/// Sizes are in bytes for each element.
#[derive(Clone, Copy, Debug)]
pub(super) struct Demand {
    /// What a thread keeps from pass to pass.
    pub held_bytes: u64,
    /// What it reads of the streams.
    pub streamed_bytes: u64,
    /// The values of its set that an element needs.
    pub shared_values: u64,
    /// Whether it takes no more registers than a norm with a scale and a bias, all in one type.
    pub is_bare: bool,
    /// Whether some function of each element takes many instructions.
    pub is_costly: bool,
    /// The elements of the longest block; 1 if there is none.
    pub longest_block: u64,
}

impl Demand {
    pub fn of(spec: &Spec) -> Self {
        let (graph, streams, stored) = (&spec.graph, spec.used_as(Usage::Stream), spec.stored_by_element());
        let by_element = || graph.nodes().filter(|&(id, _)| graph.scope(id) > Scope::Set).map(|(_, node)| node);
        let is_costly = by_element().any(|node| matches!(node, Node::Apply(function, _) if !function.is_cheap()));
        let count = |test: fn(&Node) -> bool| by_element().filter(|node| test(node)).count();
        let (weights, backward) = (spec.used_as(Usage::Weight), usize::from(spec.is_backward()));
        let is_bare = !is_costly
            && streams.count() <= 1 + backward
            && stored.count() <= 1
            && (streams | stored).all(|tensor| spec.dtype(tensor) == spec.dtype(spec.lead()))
            && weights.filter(|&weight| spec.tensor(weight).scope > Scope::Set).count() <= 2
            && spec.phases.reductions.iter().map(|reduction| reduction.values.len()).sum::<usize>() <= 1 + backward
            && count(|node| matches!(node, Node::Round(..))) <= 1
            && count(|node| matches!(node, Node::Apply(..))) <= BARE_OPERATIONS[backward]
            && graph.period() == 1;
        let held_bytes: usize = spec.phases.held.iter().map(|&id| graph.dtype(id).bytes()).sum();
        Self {
            held_bytes: held_bytes.max(1) as u64,
            streamed_bytes: streams.map(|stream| spec.dtype(stream).bytes() as u64).sum::<u64>().max(1),
            shared_values: spec.phases.shared().len() as u64,
            is_bare,
            is_costly,
            longest_block: graph.blocks().pop().unwrap_or(1),
        }
    }
}
