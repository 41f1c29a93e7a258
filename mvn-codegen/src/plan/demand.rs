//! What a formula asks of a thread, as far as the planner cares.

use crate::graph::{Node, Scope, Usage};
use crate::{Operands, Problem};

/// The operations on each element of a norm with an activation: going forward, and going backward.
const LIGHT_OPERATIONS: [usize; 2] = [5, 9];

/// Sizes are in bytes for each element.
#[derive(Clone, Copy, Debug)]
pub(super) struct Demand {
    /// What a thread keeps from pass to pass.
    pub held_bytes: u64,
    /// What it keeps if it has only one chunk: with the inputs read in each pass, and with them read once.
    pub carried_bytes: [u64; 2],
    /// The most values that it has worked out for an element and has yet to use.
    pub temporaries: u64,
    /// The most reductions of one level.
    pub reductions_at_once: u64,
    /// What it reads of the streams.
    pub streamed_bytes: u64,
    /// The values of its set that an element needs.
    pub shared_values: u64,
    /// What it writes.
    pub stored_bytes: u64,
    /// Whether it is no more than a norm with a scale, a bias and an activation, all in one type and layout.
    pub is_light: bool,
    /// Whether a weight has a wider type than the lead input.
    pub has_wide_weights: bool,
    /// Whether some function of each element takes many instructions.
    pub is_costly: bool,
    /// Whether there are blocks or rotations.
    pub follows_last_axis: bool,
}

impl Demand {
    pub fn of(Problem { spec, geometry, .. }: &Problem) -> Self {
        let (graph, streams, stored) = (&spec.graph, spec.used_as(Usage::Stream), spec.stored_by_element());
        let by_element = || graph.nodes().filter(|&(id, _)| graph.scope(id) > Scope::Set).map(|(_, node)| node);
        let is_dear = |node: &Node| matches!(node, Node::Apply(function, _) if !function.is_cheap());
        let is_costly = by_element().any(is_dear);
        let count = |test: fn(&Node) -> bool| by_element().filter(|node| test(node)).count();
        let (weights, backward) = (spec.used_as(Usage::Weight), usize::from(spec.is_backward()));
        let (phases, operations) = (&spec.phases, count(|node| matches!(node, Node::Apply(..))));
        let passes = phases.passes.iter().chain([&phases.load]);
        let temporaries = passes.map(|pass| graph.peak_temporaries(pass)).max().unwrap_or(0);
        let is_light = streams.count() <= 1 + backward
            && stored.count() <= 1
            && (streams | stored).all(|tensor| spec.dtype(tensor) == spec.dtype(spec.lead()))
            && weights.filter(|&weight| spec.tensor(weight).scope > Scope::Set).count() <= 2
            && spec.phases.reductions.iter().map(|reduction| reduction.values.len()).sum::<usize>() <= 1 + backward
            && count(|node| matches!(node, Node::Round(..))) <= 1
            && operations <= LIGHT_OPERATIONS[backward]
            && graph.period() == 1
            && geometry.guide.is_none();
        Self {
            held_bytes: graph.bytes(&phases.held).max(1),
            carried_bytes: [Operands::default(), spec.tensors()].map(|kept| graph.bytes(&graph.carried(phases, kept))),
            temporaries,
            reductions_at_once: (0..phases.depth()).map(|level| phases.level(level).count() as u64).max().unwrap_or(0),
            streamed_bytes: streams.map(|stream| spec.dtype(stream).bytes() as u64).sum::<u64>().max(1),
            shared_values: spec.phases.shared().len() as u64,
            stored_bytes: stored.map(|output| spec.dtype(output).bytes() as u64).sum(),
            is_light,
            has_wide_weights: weights
                .into_iter()
                .any(|weight| spec.dtype(weight).bytes() as u64 > spec.element_bytes()),
            is_costly,
            follows_last_axis: graph.period() > 1,
        }
    }
}
