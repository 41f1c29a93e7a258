//! How many of an element's values are alive at once, which is what a formula costs in registers.

use super::{Graph, Id, Node, Pass, Phases};
use crate::Operands;

impl Graph {
    /// The most values that a pass has worked out for an element and has yet to use.
    pub(crate) fn peak_temporaries(&self, pass: &Pass) -> u64 {
        let computed: Vec<_> = pass.nodes.iter().copied().filter(|&id| self[id].input().is_none()).collect();
        let mut last_reader = vec![0; self.nodes.len()];
        for (position, &id) in computed.iter().enumerate() {
            self[id].arguments().iter().for_each(|argument| last_reader[argument.number()] = position);
        }
        let alive = |now: usize| computed[..now].iter().filter(|id| last_reader[id.number()] >= now).count() + 1;
        (0..computed.len()).map(alive).max().unwrap_or(0) as u64
    }

    /// The most values of an element that a later pass takes over from earlier ones, in a block that has only one chunk.
    /// Whatever depends on an input that is not `kept` is worked out again instead.
    pub(crate) fn carried(&self, phases: &Phases, kept: Operands) -> Vec<Id> {
        let is_repeatable = self.infer(|id, facts: &[bool]| match self[id] {
            _ if phases.held.contains(&id) || self.scope(id) <= super::Scope::Set => true,
            Node::Input(input) => kept.has(input),
            ref node => node.arguments().iter().all(|argument| facts[argument.number()]),
        });
        let across = |level: usize| {
            let (before, after) = phases.passes.split_at(level + 1);
            let mut is_done = vec![false; self.nodes.len()];
            let earlier = before.iter().flat_map(|pass| &pass.nodes).filter(|&&id| self[id].input().is_none());
            earlier.chain(&phases.held).for_each(|id| is_done[id.number()] = is_repeatable[id.number()]);
            let later = after.iter().flat_map(|pass| &pass.nodes).filter(|id| !is_done[id.number()]);
            let results = self.results.iter().map(|(_, id)| id);
            let reduced = phases.reductions.iter().filter(|it| it.level > level).flat_map(|it| &it.values);
            let read = later.flat_map(|&id| self[id].arguments()).chain(results).chain(reduced);
            let mut carried: Vec<_> = read.copied().filter(|id| is_done[id.number()]).collect();
            carried.sort_unstable();
            carried.dedup();
            carried
        };
        (0..phases.depth()).map(across).max_by_key(|carried| self.bytes(carried)).unwrap_or_else(|| phases.held.clone())
    }

    /// The size of one element of each of these values.
    pub(crate) fn bytes(&self, values: &[Id]) -> u64 {
        values.iter().map(|&id| self.dtype(id).bytes() as u64).sum()
    }
}
