//! What is computed before, kept across, and computed after each reduction.
//!
//! A reduction's *level* is the number of reductions in the chain that feeds it. A device makes one *pass* over a set's
//! elements for each level, and a last one that writes the outputs.

use std::collections::BTreeSet;

use arrayvec::ArrayVec;

use super::{Graph, Id, Node, Scope, Statistic, Usage};
use crate::{DType, Operands};

/// How a reduction combines its values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reducer {
    /// Sums of one value's deviations from a pivot, and of their squares.
    Moments {
        /// If not, the pivot is 0 and only the squares are summed.
        centered: bool,
        /// Whether the squares are summed.
        spread: bool,
    },
    /// The largest magnitude of one value.
    Largest,
    /// The plain sums of this many values.
    Sums(usize),
}

impl Reducer {
    /// Whether sums are taken about a pivot near the mean, and not about 0.
    pub fn moves_pivots(self) -> bool {
        matches!(self, Self::Moments { centered: true, .. })
    }

    pub(crate) fn has_squares(self) -> bool {
        matches!(self, Self::Moments { spread: true, .. })
    }
}

/// Statistics that are found together.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Reduction {
    /// The pass that takes its values in.
    pub level: usize,
    /// How it combines them.
    pub reducer: Reducer,
    /// What it takes in.
    pub values: ArrayVec<Id, 3>,
    /// The [`Node::Reduce`]s that it answers.
    pub statistics: Vec<Id>,
}

/// What it takes to find some values for a few elements.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Pass {
    /// The inputs to read and the values to compute for those elements, in order.
    pub nodes: Vec<Id>,
    /// The tensors among them.
    pub inputs: Operands,
    /// The values of whole sets, or of the call, that they read.
    pub shared: Vec<Id>,
}

/// A graph's work, in the order in which it is done.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Phases {
    /// By level.
    pub reductions: Vec<Reduction>,
    /// What a GPU keeps of the streams from pass to pass, in as few bytes as will do.
    pub(crate) held: Vec<Id>,
    /// From the inputs to the held values.
    pub(crate) load: Pass,
    /// From the held values to each level's values, and last to the stored ones.
    pub(crate) passes: Vec<Pass>,
    /// The different values that outputs are sums of.
    pub(crate) summed: Vec<Id>,
    /// The pass that finds those: the first, unless one of them waits for a reduction.
    pub(crate) summing: usize,
}

impl Phases {
    pub(crate) fn of(graph: &Graph) -> Self {
        let levels = graph.infer(|id, levels: &[usize]| {
            let before = graph[id].arguments().iter().map(|argument| levels[argument.number()]).max();
            before.unwrap_or(0) + usize::from(matches!(graph[id], Node::Reduce(..)))
        });
        let reductions = reductions(graph, &levels);
        let depth = reductions.last().map_or(0, |last| last.level + 1);
        let mut roots = vec![Vec::new(); depth];
        reductions.iter().for_each(|reduction| roots[reduction.level].extend(&reduction.values));
        let [stored, mut summed] = [Usage::Stored, Usage::Summed].map(|usage| {
            let is_wanted = |output| graph.tensor(output).usage == usage && graph.tensor(output).scope > Scope::Set;
            graph.results.iter().filter(|it| is_wanted(it.0)).map(|it| it.1).collect::<Vec<_>>()
        });
        let mut seen = BTreeSet::new();
        summed.retain(|&id| seen.insert(id));
        let summing = if summed.iter().any(|id| levels[id.number()] > 0) { depth } else { 0 };
        roots.push(stored);
        roots[summing].extend(&summed);

        // A stream that only the last of several passes reads is read then, and need not be held.
        let held = hold(graph, &levels, &roots[..depth.max(1)].concat(), &roots.concat());
        Self {
            reductions,
            load: graph.pass(&held, &[]),
            passes: roots.iter().map(|roots| graph.pass(roots, &held)).collect(),
            held,
            summed,
            summing,
        }
    }

    /// The number of levels.
    pub fn depth(&self) -> usize {
        self.passes.len() - 1
    }

    /// The values of whole sets, or of the call, that any pass reads.
    pub(crate) fn shared(&self) -> BTreeSet<Id> {
        self.passes.iter().chain([&self.load]).flat_map(|pass| &pass.shared).copied().collect()
    }

    /// The pass that writes the outputs.
    pub(crate) fn last_pass(&self) -> &Pass {
        &self.passes[self.depth()]
    }

    /// The reductions of one level, each with its number.
    pub fn level(&self, level: usize) -> impl Iterator<Item = (usize, &Reduction)> {
        self.reductions.iter().enumerate().filter(move |(_, reduction)| reduction.level == level)
    }
}

fn reductions(graph: &Graph, levels: &[usize]) -> Vec<Reduction> {
    let mut all: Vec<Reduction> = Vec::new();
    for (id, node) in graph.nodes() {
        let Node::Reduce(statistic, value) = *node else { continue };
        let level = levels[value.number()];
        let reducer = match statistic {
            Statistic::Pivot | Statistic::Offset | Statistic::Variance => {
                let spread = graph.nodes().any(|(_, node)| *node == Node::Reduce(Statistic::Variance, value));
                Reducer::Moments { centered: true, spread }
            }
            Statistic::MeanSquare => Reducer::Moments { centered: false, spread: true },
            Statistic::Largest => Reducer::Largest,
            Statistic::Sum => Reducer::Sums(1),
        };
        let serves = |known: &&mut Reduction| match (known.reducer, reducer) {
            (Reducer::Sums(_), Reducer::Sums(_)) => known.level == level && !known.values.is_full(),
            _ => known.reducer == reducer && known.values[0] == value,
        };
        match all.iter_mut().find(serves) {
            Some(known) => {
                if let Reducer::Sums(count) = &mut known.reducer {
                    *count += 1;
                    known.values.push(value);
                }
                known.statistics.push(id);
            }
            None => all.push(Reduction { level, reducer, values: [value].into_iter().collect(), statistics: vec![id] }),
        }
    }
    all.sort_by_key(|reduction| reduction.level);
    all
}

/// Starts from the streams that the `early` values read. A value computed from those takes their place if that costs
/// no more bytes and all that is `wanted` can still be found.
fn hold(graph: &Graph, levels: &[usize], early: &[Id], wanted: &[Id]) -> Vec<Id> {
    let early = graph.pass(early, &[]).nodes;
    let streamed = graph.infer(|id, streamed: &[bool]| match graph[id] {
        Node::Input(operand) => graph.tensor(operand).usage == Usage::Stream,
        ref node => node.arguments().iter().any(|argument| streamed[argument.number()]),
    });
    let can_be_held =
        |&&id: &&Id| streamed[id.number()] && levels[id.number()] == 0 && graph.scope(id) == Scope::Element;
    let (mut held, computed): (Vec<_>, Vec<_>) =
        early.iter().filter(can_be_held).partition(|&&id| matches!(graph[id], Node::Input(_)));
    // With no reduction, nothing is kept for long.
    for candidate in computed.into_iter().filter(|_| levels.iter().any(|&level| level > 0)) {
        let mut with_it = [&held[..], &[candidate]].concat();
        let read = graph.reach(wanted.iter().copied(), |id| graph.scope(id) <= Scope::Set || with_it.contains(&id));
        with_it.retain(|id| read.binary_search(id).is_ok());
        if graph.bytes(&with_it) <= graph.bytes(&held) {
            held = with_it;
        }
    }
    held
}

impl Graph {
    /// What it takes to find `roots` for a few elements, whose `held` values are known.
    pub fn pass(&self, roots: &[Id], held: &[Id]) -> Pass {
        let mut pass = Pass::default();
        for id in self.reach(roots.iter().copied(), |id| self.scope(id) <= Scope::Set || held.contains(&id)) {
            match self[id] {
                _ if held.contains(&id) => {}
                Node::Field(..) if self.scope(id) == Scope::Set => pass.shared.push(id),
                Node::Input(operand) | Node::Field(operand, _) => {
                    pass.nodes.push(id);
                    pass.inputs = pass.inputs | operand;
                }
                _ if self.scope(id) <= Scope::Set => pass.shared.push(id),
                _ => pass.nodes.push(id),
            }
        }
        pass
    }

    /// The narrowest type that has a node's values exactly.
    pub fn dtype(&self, id: Id) -> DType {
        match self[id] {
            Node::Input(operand) => self.tensor(operand).dtype,
            Node::Round(dtype, _) => dtype,
            _ => DType::F32,
        }
    }
}
