//! A call's graph in f64, a few elements at a time.

use mvn_codegen::formula::Function;
use mvn_codegen::graph::{Graph, Id, Node, Scope, Usage};
use mvn_codegen::{Operand, PerOperand};

use super::bounds::{T_BACKWARD, T_NARROW, T_WIDE};
use super::distance::Terms;
use super::function::{self, larger_magnitude, ranges};
use super::range::{Range, TINIEST};
use super::rounding::round;
use super::set::Set;
use super::value::Value;
use super::walk::{Bundle, Counter, Walk};
use crate::job::Job;
use crate::steps::Steps;
use crate::tensor::{Tensor, Tensors};

/// The promise on y has to cover the roundings of scale and bias, which are counted on their own here.
const AFFINE_ROUNDING: f64 = 2.0 * f32::EPSILON as f64;

pub struct Evaluator<'a> {
    pub job: &'a Job,
    pub graph: &'a Graph,
    pub walk: &'a Walk,
    pub bundle: Bundle,
    /// The t of the accuracy bound.
    pub t: f64,
    /// Going backward, where the saved statistics come from.
    pub origin: Option<Origin<'a>>,
    /// For each node.
    pub facts: Vec<Facts>,
    /// Each tensor, and the way from a position to its index.
    tensors: PerOperand<Option<(&'a Tensor, Counter)>>,
}

/// The saved statistics count as the forward step's exact ones, so that their rounding is part of the error.
pub struct Origin<'a> {
    pub forward: Box<Evaluator<'a>>,
    /// Its nodes that the saved ones depend on.
    pub nodes: Vec<Id>,
}

#[derive(Clone, Default)]
pub struct Facts {
    pub is_shared: bool,
    /// Whether it depends on the gradient of an output.
    pub is_gradient: bool,
    pub is_rstd: bool,
    /// Going backward, the forward step's node that was saved for it.
    pub saved: Option<Id>,
    /// The output that holds it. Later nodes read what was stored, which is checked on its own.
    stored: Option<Operand>,
    /// For a reduction, the nodes to compute at each element.
    pub pass: Vec<Id>,
}

/// The values of each node in one bundle.
pub struct Scratch {
    start: usize,
    values: Vec<Value>,
}

impl<'a> Evaluator<'a> {
    pub fn forward(job: &'a Job, walk: &'a Walk, tensors: &'a Tensors) -> Self {
        let mut evaluator = Self::new(job, walk, tensors);
        let (graph, spec) = (evaluator.graph, &job.problem.spec);
        let is_statistical = |id| !graph.reach([id], |_| false).into_iter().all(|id| is_plain(&graph[id]));
        let widest = (graph.results().iter())
            .filter(|&&(output, id)| spec.tensor(output).scope == Scope::Element && is_statistical(id))
            .map(|&(output, _)| spec.dtype(output).bytes())
            .max();
        evaluator.t = if widest.is_some_and(|bytes| bytes < 4) { T_NARROW } else { T_WIDE };
        for &(output, id) in graph.results() {
            if tensors.contains_key(&output) && graph.scope(id) > Scope::Call && spec.dtype(output).bytes() < 8 {
                evaluator.facts[id.number()].stored = Some(output);
            }
        }
        evaluator.with_passes()
    }

    /// `job` is the backward call of `steps`.
    pub fn backward(job: &'a Job, steps: &'a Steps, walk: &'a Walk, tensors: &'a Tensors) -> Self {
        let forward = Box::new(Self { t: T_BACKWARD, ..Self::forward(&steps.forward, walk, tensors) });
        let mut evaluator = Self::new(job, walk, tensors);
        for (facts, (_, node)) in evaluator.facts.iter_mut().zip(evaluator.graph.nodes()) {
            let pair = steps.saved.iter().find(|&&(_, read)| node.input() == Some(read));
            facts.saved = pair.and_then(|&(written, _)| forward.graph.values_of(written).nth(node.field()));
        }
        let nodes = forward.graph.reach(evaluator.facts.iter().filter_map(|facts| facts.saved), |_| false);
        Self { t: T_BACKWARD, origin: Some(Origin { forward, nodes }), ..evaluator }.with_passes()
    }

    fn new(job: &'a Job, walk: &'a Walk, tensors: &'a Tensors) -> Self {
        let (spec, graph) = (&job.problem.spec, &job.problem.spec.graph);
        let counter = |operand, tensor: &Tensor| {
            let is_per_set = || spec.tensor(operand).scope == Scope::Set;
            let is_broadcast = spec.role(operand).is_none() && !job.writes(operand) && !job.seeds.has(operand);
            let is_whole = (spec.stored_by_element() | spec.used_as(Usage::Stream)).has(operand);
            match tensor.form.len() {
                1 if !job.writes(operand) => Counter::default(),
                _ if is_per_set() && !is_broadcast => walk.set_of.clone(),
                _ if is_whole => walk.broadcast(job.problem.shape()),
                _ => walk.broadcast(tensor.form.shape()),
            }
        };
        let own = tensors.iter().filter(|(operand, _)| job.forms.contains_key(operand));
        let tensors = own.map(|(&operand, tensor)| (operand, Some((tensor, counter(operand, tensor))))).collect();

        let mut facts = vec![Facts::default(); graph.nodes().len()];
        for (id, node) in graph.nodes() {
            facts[id.number()].is_shared = graph.scope(id) <= Scope::Set;
            facts[id.number()].is_gradient = node.input().is_some_and(|input| job.seeds.has(input))
                || node.arguments().iter().any(|argument| facts[argument.number()].is_gradient);
            if let Node::Apply(Function::Normalize, arguments) = node {
                facts[arguments[1].number()].is_rstd = true;
            }
        }
        Self { job, graph, walk, bundle: Bundle::new(graph), t: T_WIDE, origin: None, facts, tensors }
    }

    fn with_passes(mut self) -> Self {
        for (id, node) in self.graph.nodes() {
            if let Node::Reduce(_, value) = *node {
                let is_known = |id: Id| self.facts[id.number()].is_shared || self.facts[id.number()].stored.is_some();
                let pass = self.graph.reach([value], is_known).into_iter().filter(|&id| !is_known(id)).collect();
                self.facts[id.number()].pass = pass;
            }
        }
        self
    }

    /// The nodes to compute at each element, in order to have `roots`.
    pub fn pass(&self, roots: impl IntoIterator<Item = Id>) -> Vec<Id> {
        let is_shared = |id: Id| self.facts[id.number()].is_shared;
        self.graph.reach(roots, is_shared).into_iter().filter(|&id| !is_shared(id)).collect()
    }

    pub fn has(&self, operand: Operand) -> bool {
        self.tensors[operand].is_some()
    }

    /// A tensor of the call, and the way from a position to its index.
    pub fn tensor(&self, operand: Operand) -> (&'a Tensor, &Counter) {
        let (tensor, counter) = self.tensors[operand].as_ref().expect("the tensors of a call outlast its check");
        (tensor, counter)
    }

    /// An output, and its index for a position.
    pub fn place(&self, output: Operand, position: usize) -> (&'a Tensor, usize) {
        let (tensor, counter) = self.tensor(output);
        match self.job.problem.spec.tensor(output).scope {
            Scope::Block(len) => (tensor, counter.at(position) / len.0 as usize),
            _ => (tensor, counter.at(position)),
        }
    }

    pub fn scratch(&self) -> Scratch {
        Scratch { start: 0, values: vec![Value::default(); self.facts.len() * self.bundle.offsets.len()] }
    }

    /// Computes `pass` all over a set, and visits each element.
    pub fn each(&self, set: &Set, pass: &[Id], scratch: &mut Scratch, mut visit: impl FnMut(Element)) {
        let (elements, bundle) = (&self.walk.elements, &self.bundle);
        for number in (0..elements.len()).step_by(bundle.block).filter(|&number| bundle.start(number) == number) {
            self.fill(set, pass, scratch, set.first + elements.at(number));
            (0..bundle.offsets.len()).for_each(|place| visit(Element { of: self, set, scratch, place }));
        }
    }

    /// Computes `pass` at one position of a set.
    pub fn at<'b>(&'b self, set: &'b Set, pass: &[Id], scratch: &'b mut Scratch, position: usize) -> Element<'b> {
        let start = self.bundle.start(position);
        self.fill(set, pass, scratch, start);
        Element {
            of: self,
            set,
            scratch,
            place: self.bundle.offsets.partition_point(|offset| start + offset < position),
        }
    }

    fn fill(&self, set: &Set, pass: &[Id], scratch: &mut Scratch, start: usize) {
        let width = self.bundle.offsets.len();
        scratch.start = start;
        for &id in pass {
            for place in 0..width {
                let slot = id.number() * width + place;
                scratch.values[slot] = match self.graph[id] {
                    Node::BlockMax(len, _) if place % len as usize > 0 => scratch.values[slot - 1],
                    _ => Element { of: self, set, scratch, place }.compute(id),
                };
            }
        }
    }
}

/// Whether it has nothing to do with a set's statistics.
pub fn is_plain(node: &Node) -> bool {
    !matches!(node, Node::Reduce(..) | Node::Given(..) | Node::Apply(Function::Normalize, _))
}

/// One place of a bundle in a set.
#[derive(Clone, Copy)]
pub struct Element<'a> {
    of: &'a Evaluator<'a>,
    set: &'a Set,
    scratch: &'a Scratch,
    place: usize,
}

impl Element<'_> {
    pub fn position(self) -> usize {
        self.scratch.start + self.of.bundle.offsets[self.place]
    }

    /// A node's value from its arguments, whatever was stored for it.
    pub fn computed(self, id: Id) -> Value {
        match self.of.facts[id.number()].is_shared {
            true => self.set.values[id.number()],
            false => self.scratch.values[id.number() * self.of.bundle.offsets.len() + self.place],
        }
    }

    /// A node's value as later nodes read it.
    pub fn read(self, id: Id) -> Value {
        let Some(output) = self.of.facts[id.number()].stored else { return self.computed(id) };
        let (tensor, index) = self.of.place(output, self.position());
        Value::of(Range::point(tensor.get(index)))
    }

    /// Of any node but a statistic.
    pub fn compute(self, id: Id) -> Value {
        let Evaluator { job, graph, bundle, .. } = self.of;
        let number = |value: f32| Value::of(Range::point(value.into()));
        match graph[id] {
            Node::Constant(bits) => number(f32::from_bits(bits)),
            Node::Epsilon => number(job.epsilon),
            Node::Alpha => number(job.alpha.unwrap_or_default()),
            Node::SetLen => Value::of(Range::point(self.of.walk.elements.len() as f64)),
            Node::Scalar(operand) | Node::Input(operand) => {
                let (tensor, counter) = self.of.tensor(operand);
                let value = tensor.get(counter.at(self.position()));
                if job.seeds.has(operand) { Value::gradient(Terms::one(value)) } else { number(value as f32) }
            }
            Node::Apply(function, ref arguments) if self.of.facts[id.number()].is_gradient => {
                Value::linear(function, arguments, |argument| self.read(argument))
            }
            Node::Apply(Function::Normalize, ref arguments) => Value::of(self.normalized(arguments)),
            Node::Apply(function, ref arguments) => {
                let ranges = ranges(function, arguments, |argument| self.read(argument).range);
                Value::of(function::computed(function, &ranges[..arguments.len()]))
            }
            Node::Round(dtype, value) => match self.read(value) {
                value if value.terms.is_some() => value,
                value => Value::of(value.range.map(|value| round(dtype, value))),
            },
            Node::BlockMax(len, value) => {
                let block =
                    (self.place..self.place + len as usize).map(|place| Self { place, ..self }.read(value).range);
                Value::of(block.fold(Range::default(), larger_magnitude))
            }
            Node::Rotate(distance, value) => {
                let bit = bundle.bit(distance as usize);
                let partner = Self { place: self.place ^ bit, ..self }.read(value);
                if self.place & bit == 0 { partner.negated() } else { partner }
            }
            Node::Reduce(..) | Node::Given(..) | Node::Field(..) => self.computed(id),
        }
    }

    /// A node's value if the statistics and the arithmetic on them had no errors of their own.
    pub fn ideal(self, id: Id) -> Range {
        self.set.ideals[id.number()].unwrap_or_else(|| self.read(id).range)
    }

    /// z is within t · (1 + |z|), which takes in the errors of its statistics. With no variance, the error that the mean
    /// has of its own stands in for the 1.
    fn normalized(self, arguments: &[Id]) -> Range {
        let has_variance = !matches!(self.of.graph[arguments[1]], Node::Constant(_));
        let mut ranges = [self.read(arguments[0]).range; 4];
        for (range, &statistic) in ranges.iter_mut().zip(arguments).skip(1) {
            *range = if has_variance { self.ideal(statistic) } else { self.computed(statistic).range };
        }
        let z = function::exact(Function::Normalize, &ranges[..arguments.len()]);
        let relative = if self.of.origin.is_some() { self.of.t } else { self.of.t - AFFINE_ROUNDING };
        z.widened(relative, if has_variance { self.of.t } else { TINIEST }).overflowed()
    }
}
