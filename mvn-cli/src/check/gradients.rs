//! Holds each output of the backward step against its exact terms.

use mvn_codegen::Operand;
use mvn_codegen::formula::Function;
use mvn_codegen::graph::{Id, Node, Scope, Tensor, Usage};
use rayon::prelude::*;

use super::distance::{Terms, tolerance};
use super::evaluator::{Element, Evaluator, Scratch};
use super::measure::Overflow;
use super::report::Findings;
use super::set::Set;

struct Gradient<'a> {
    evaluator: &'a Evaluator<'a>,
    output: Operand,
    node: Id,
    nodes: Vec<Id>,
    pass: Vec<Id>,
    tolerance: f64,
}

pub fn compare(evaluator: &Evaluator) -> Findings {
    let (spec, graph) = (&evaluator.job.problem.spec, evaluator.graph);
    let mut findings = Findings::default();
    for &(output, node) in graph.results() {
        let (nodes, pass) = (graph.reach([node], |_| false), evaluator.pass([node]));
        let tolerance = coarsest_rounding(evaluator, node, &nodes).max(tolerance(spec.dtype(output)));
        let gradient = Gradient { evaluator, output, node, nodes, pass, tolerance };
        let found = match spec.tensor(output) {
            Tensor { usage: Usage::Summed, .. } => gradient.sums(),
            Tensor { scope, .. } => gradient.stored(scope),
        };
        // Each gradient meets the same sets.
        let uncovered = findings.uncovered.max(found.uncovered);
        findings = findings.merge(found);
        findings.uncovered = uncovered;
    }
    findings
}

/// A gradient is no finer than a z that was rounded on the way. This is the tolerance of that type, or else 0.
fn coarsest_rounding(evaluator: &Evaluator, root: Id, nodes: &[Id]) -> f64 {
    let graph = evaluator.graph;
    let is_z = |id| matches!(graph[id], Node::Apply(Function::Normalize, _));
    let rounded = nodes.iter().filter_map(|&id| match graph[id] {
        Node::Round(dtype, value) if id != root && graph.reach([value], is_z).into_iter().any(is_z) => Some(dtype),
        _ => None,
    });
    rounded.map(tolerance).fold(0.0, f64::max)
}

impl Gradient<'_> {
    /// The set with this `first` position, if the bound covers it.
    fn set(&self, first: usize, scratch: &mut Scratch) -> Option<Set> {
        Some(self.evaluator.measure(first, &self.nodes, Overflow::Exact, scratch)).filter(|set| set.is_covered)
    }

    /// One that no output's gradient reaches is a constant, and has none.
    fn terms(&self, at: Element) -> Terms {
        at.read(self.node).terms.unwrap_or_default()
    }

    fn add(&self, findings: &mut Findings, position: usize, terms: Terms) {
        let (tensor, index) = self.evaluator.place(self.output, position);
        findings.of_gradient(self.output, self.tolerance).add(tensor, index, terms);
    }

    /// A gradient that is no sum over sets: it has a value for each element, or for each set.
    fn stored(&self, scope: Scope) -> Findings {
        let (evaluator, sets) = (self.evaluator, &self.evaluator.walk.sets);
        Findings::gather((0..sets.len()).into_par_iter(), evaluator, |findings, scratch, set| {
            let Some(set) = self.set(sets.at(set), scratch) else { return findings.uncovered += 1 };
            if scope == Scope::Set {
                self.add(findings, set.first, self.terms(evaluator.at(&set, &[], scratch, set.first)).over_broadcast());
            } else {
                evaluator.each(&set, &self.pass, scratch, |at| self.add(findings, at.position(), self.terms(at)));
            }
        })
    }

    /// A sum over a broadcast, which is let off if the bound does not cover one of its sets.
    ///
    /// The tensor falls into slabs, in which each of some sums has terms from each of some sets. Of those two, the fewer
    /// are kept in memory, and so never more than the square root of the number of elements.
    fn sums(&self) -> Findings {
        let (evaluator, index) = (self.evaluator, self.evaluator.tensor(self.output).1);
        let [slabs, sets, sums, within] = [(false, true), (false, false), (true, true), (true, false)]
            .map(|(is_reduced, varies)| evaluator.walk.part(index, is_reduced, varies));
        let share = |set: &Set, sum: usize, scratch: &mut Scratch| {
            let positions = (0..within.len()).map(|number| set.first + sums.at(sum) + within.at(number));
            positions.map(|position| self.terms(evaluator.at(set, &self.pass, scratch, position))).sum::<Terms>()
        };
        let slab = |first: usize| {
            let each_set = (0..sets.len()).into_par_iter().map(|set| first + sets.at(set));
            let each_sum = (0..sums.len()).into_par_iter();
            if sets.len() <= sums.len() {
                let kept: Vec<_> =
                    each_set.map(|first| self.set(first, &mut evaluator.scratch())).collect::<Option<_>>()?;
                return Some(Findings::gather(each_sum, evaluator, |findings, scratch, sum| {
                    let total: Terms = kept.iter().map(|set| share(set, sum, scratch)).sum();
                    self.add(findings, first + sums.at(sum), total.over_broadcast());
                }));
            }
            let zeros = || vec![Terms::default(); sums.len()];
            let add_set = |(mut totals, mut scratch): (Vec<Terms>, Scratch), first| {
                let set = self.set(first, &mut scratch)?;
                totals.iter_mut().enumerate().for_each(|(sum, total)| *total = *total + share(&set, sum, &mut scratch));
                Some((totals, scratch))
            };
            let parts = each_set.try_fold(|| (zeros(), evaluator.scratch()), add_set).map(|part| Some(part?.0));
            let totals = parts.try_reduce(zeros, |a, b| Some(a.into_iter().zip(b).map(|(a, b)| a + b).collect()))?;
            Some(Findings::gather(each_sum, evaluator, |findings, _, sum| {
                self.add(findings, first + sums.at(sum), totals[sum].over_broadcast());
            }))
        };
        let found = (0..slabs.len()).into_par_iter().filter_map(|number| slab(slabs.at(number)));
        found.reduce(Findings::default, Findings::merge)
    }
}
