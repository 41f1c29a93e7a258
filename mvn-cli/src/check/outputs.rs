//! Holds the outputs of the forward step against their ranges, set by set.

use mvn_codegen::Operand;
use mvn_codegen::formula::Function;
use mvn_codegen::graph::{Id, Node, Scope};
use mvn_runtime::DType;
use rayon::prelude::*;

use super::errors::Errors;
use super::evaluator::{Element, Evaluator, Scratch, is_plain};
use super::function::{is_decided, ranges};
use super::measure::Overflow;
use super::range::Range;
use super::report::Findings;
use super::rounding::{round, ulp};
use super::set::Set;

struct Output {
    operand: Operand,
    node: Id,
    scope: Scope,
    /// Whether it depends on no statistic, so that its bound holds in any range.
    is_plain: bool,
}

struct Comparison<'a> {
    evaluator: &'a Evaluator<'a>,
    outputs: Vec<Output>,
    nodes: Vec<Id>,
    pass: Vec<Id>,
}

pub fn compare(evaluator: &Evaluator) -> Findings {
    let (graph, sets) = (evaluator.graph, &evaluator.walk.sets);
    let output = |&(operand, node): &(Operand, Id)| Output {
        operand,
        node,
        scope: evaluator.job.problem.spec.tensor(operand).scope,
        is_plain: graph.reach([node], |_| false).into_iter().all(|id| is_plain(&graph[id])),
    };
    let outputs: Vec<_> = graph.results().iter().filter(|result| evaluator.has(result.0)).map(output).collect();
    let roots = || outputs.iter().map(|output| output.node);
    let (nodes, pass) = (graph.reach(roots(), |_| false), evaluator.pass(roots()));
    let comparison = Comparison { evaluator, outputs, nodes, pass };
    Findings::gather((0..sets.len()).into_par_iter(), evaluator, |findings, scratch, set| {
        comparison.add_set(findings, scratch, sets.at(set));
    })
}

impl Comparison<'_> {
    fn add_set(&self, findings: &mut Findings, scratch: &mut Scratch, first: usize) {
        let set = self.evaluator.measure(first, &self.nodes, Overflow::Exact, scratch);
        let (errors, mut spoiled) = (self.errors(&set, scratch), None);
        if set.overflows && !errors.iter().all(Errors::pass) {
            spoiled = Some(self.errors(&self.evaluator.measure(first, &self.nodes, Overflow::Nan, scratch), scratch));
        }
        let mut is_let_off = false;
        for (which, (output, errors)) in self.outputs.iter().zip(errors).enumerate() {
            let is_spoiled = |spoiled: &Vec<Errors>| spoiled[which].pass() || self.is_not_finite(output, first);
            if !output.is_plain && (set.underflows || (!errors.pass() && spoiled.as_ref().is_some_and(is_spoiled))) {
                is_let_off = true;
            } else {
                findings.of(output.operand).merge(errors);
            }
        }
        findings.out_of_range += usize::from(is_let_off);
    }

    /// A statistic that overflows may be infinite as well as NaN. Moments show it in their M2.
    fn is_not_finite(&self, output: &Output, first: usize) -> bool {
        let (tensor, index) = self.evaluator.place(output.operand, first);
        let index = if tensor.form.dtype() == DType::F64 { 3 * index + 2 } else { index };
        output.scope == Scope::Set && !tensor.get(index).is_finite()
    }

    /// Those of each output.
    fn errors(&self, set: &Set, scratch: &mut Scratch) -> Vec<Errors> {
        let (evaluator, mut errors) = (self.evaluator, vec![Errors::default(); self.outputs.len()]);
        let mut add = |at: Element, per_set: bool| {
            for (output, errors) in self.outputs.iter().zip(&mut errors) {
                if (output.scope == Scope::Set) == per_set {
                    let (tensor, index) = evaluator.place(output.operand, at.position());
                    match (tensor.form.dtype(), set.latest) {
                        (DType::F64, Some((.., measured))) => measured.moments.compare(tensor, index, errors),
                        (dtype, _) => {
                            errors.add(tensor, index, self.allowed(at, output.node, dtype, tensor.get(index)))
                        }
                    }
                }
            }
        };
        add(evaluator.at(set, &[], scratch, set.first), true);
        if !self.pass.is_empty() {
            evaluator.each(set, &self.pass, scratch, |at| add(at, false));
        }
        errors
    }

    /// What may be stored for a node: an ulp around the range that is rounded. Of a choice that may fall either way,
    /// only the branch that is nearer to what was `stored` counts.
    fn allowed(&self, at: Element, node: Id, dtype: DType, stored: f64) -> Range {
        let graph = self.evaluator.graph;
        let (node, mut range, ulps) = match graph[node] {
            Node::Round(to, value) if to == dtype => (value, at.read(value).range, 1.0),
            // The other half is in its range.
            _ => (node, at.computed(node).range, 0.5),
        };
        if let Node::Apply(function @ Function::Select(comparison), ref arguments) = graph[node] {
            let [a, b, yes, no] = ranges(function, arguments, |argument| at.read(argument).range);
            let distance = |range: &Range| match (range.low - stored).max(stored - range.high) {
                _ if range.is_open() || (stored.is_nan() && range.value.is_nan()) => f64::NEG_INFINITY,
                distance => distance.min(f64::INFINITY),
            };
            if range.has_width() && !is_decided(comparison, a, b) {
                let [yes, no] = [yes, no].map(|branch| saturated(branch, dtype));
                range = if distance(&yes) <= distance(&no) { yes } else { no };
            }
        }
        let range = saturated(range, dtype);
        range.widened(0.0, ulps * ulp(dtype, range.value))
    }
}

fn saturated(range: Range, dtype: DType) -> Range {
    let Some(largest) = dtype.saturation().map(f64::from) else { return range };
    range.map(|value| if value.is_nan() { round(dtype, value) } else { value.clamp(-largest, largest) })
}
