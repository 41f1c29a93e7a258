//! The values of whole sets, and of the call, for the few sets that a task works on.

use mvn_codegen::Spec;
use mvn_codegen::graph::{Id, Node, Scope, Statistic};

use super::convert::round_to;
use super::function::apply;
use super::moments::Moments;
use super::region::Region;
use super::task::Task;
use super::tensor::{Reader, Tensor};
use super::vector::vectorized;
use super::walk::Placement;

/// A table with an entry for each set, for each node that is known.
pub(super) struct Tables {
    positions: Region,
    placement: Placement,
    /// The tables, one after the other.
    entries: Vec<f32>,
    /// For each node, where its table starts.
    starts: Vec<Option<usize>>,
}

impl Tables {
    pub fn new(spec: &Spec, sets: &Region) -> Self {
        let shared = spec.graph.nodes().filter(|&(id, _)| spec.graph.scope(id) <= Scope::Set).count();
        let (entries, starts) = (Vec::with_capacity(shared * sets.sets()), vec![None; spec.graph.nodes().len()]);
        Self { positions: sets.only_sets(), placement: Placement::per_set(sets), entries, starts }
    }

    /// Empty if the node is not known.
    pub fn get(&self, id: Id) -> &[f32] {
        self.starts[id.number()].map_or(&[], |start| &self.entries[start..][..self.positions.sets()])
    }

    /// A node's table as a tensor, if it is known. The call's values are the same everywhere, so their tiles are too.
    pub fn tensor(&self, id: Id, scope: Scope) -> Option<Tensor<'_>> {
        let placement = if scope == Scope::Call { Placement::default() } else { self.placement };
        self.starts[id.number()].map(|_| Tensor::of_floats(placement, self.get(id)))
    }

    pub fn learn(&mut self, id: Id, values: impl Iterator<Item = f32>) {
        self.starts[id.number()] = Some(self.entries.len());
        vectorized!(self.entries.extend(values));
    }

    pub fn learn_moments(&mut self, id: Id, statistic: Statistic, moments: &[Moments]) {
        let sets = moments.iter();
        match statistic {
            Statistic::Pivot => self.learn(id, sets.map(|set| set.rounded_mean())),
            Statistic::Offset => self.learn(id, sets.map(|set| set.rest_of_mean())),
            _ => self.learn(id, sets.map(|set| set.variance())),
        }
    }

    /// Works out the tables of `wanted`, whose reductions have been learned.
    pub fn fill(&mut self, task: &Task, wanted: impl Iterator<Item = Id>) {
        let (call, sets) = (task.call, self.positions.sets());
        for id in call.spec.graph.reach(wanted, |id| self.starts[id.number()].is_some()) {
            let everywhere = |value| std::iter::repeat_n(value, sets);
            match &call.spec.graph[id] {
                _ if self.starts[id.number()].is_some() => {}
                &Node::Constant(bits) => self.learn(id, everywhere(f32::from_bits(bits))),
                Node::Epsilon => self.learn(id, everywhere(call.numbers.epsilon)),
                Node::Alpha => self.learn(id, everywhere(call.numbers.alpha)),
                &Node::Scalar(input) => {
                    self.learn(id, everywhere(f32::from_bits(call.numbers.addresses[input] as u32)))
                }
                &Node::Input(input) => {
                    let (mut reader, tensor) = (Reader::default(), task.input(input).shared());
                    reader.load(&tensor, &self.positions);
                    self.learn(id, reader.tile(&tensor).iter().copied());
                }
                &Node::Given(statistic, input) => {
                    self.learn_moments(id, statistic, &self.given(task.input(input), statistic))
                }
                node @ (Node::Apply(..) | Node::Round(..)) => {
                    self.learn(id, everywhere(0.0));
                    let known = self.entries.len() - sets;
                    let (known, table) = self.entries.split_at_mut(known);
                    let starts = node.arguments().iter().filter_map(|argument| self.starts[argument.number()]);
                    let arguments: arrayvec::ArrayVec<_, 4> = starts.map(|start| &known[start..][..sets]).collect();
                    match *node {
                        Node::Apply(function, _) => apply(function, &arguments, table),
                        _ => round_to(call.spec.graph.dtype(id), arguments[0], table),
                    }
                }
                node => unreachable!("{node:?} is needed before it is known"),
            }
        }
    }

    /// The moments that the caller gives, about 0 if `statistic` is.
    fn given(&self, input: &Tensor, statistic: Statistic) -> Vec<Moments> {
        let (mut moments, stored) = (vec![Moments::default(); self.positions.sets()], input.elements());
        input.placement.walk(&self.positions).for_each(|offset, set| {
            let given = Moments::from_stored(std::array::from_fn(|field| stored[offset + field]));
            moments[set] = if statistic == Statistic::MeanSquare { given.about_zero() } else { given };
        });
        moments
    }
}
