//! One call of a formula, described apart from any device.

use mvn_codegen::{Call, Plan, Problem};
use mvn_runtime::{Args, DType, Error, Formula, Gpu, Layout, Norm, Role, Step};

use super::tree::{Node, Scope, Tree};
use crate::{Bend, Case, Sets, Tensor};

pub(super) const SAVED: &str = "saved";

/// A formula with its tensors and their contents.
#[derive(Clone, Debug)]
#[must_use]
pub struct FormulaCase {
    /// A bare norm with the formula's shape, sets, step, ε, block, open sizes and bend. Its name has the formula's text.
    pub frame: Case,
    /// What the oracle computes.
    pub tree: Tree,
    /// What the device computes.
    pub formula: Formula,
    /// In the order in which the tree numbers them.
    pub inputs: Vec<Input>,
    /// In the order of their statements.
    pub outputs: Vec<Output>,
    /// All the data depends on it.
    pub seed: u64,
    /// Whether the layout has `saved`.
    pub saves: bool,
    /// Whether the backward call is also given the tensors that it does not read.
    pub passes_all: bool,
}

/// A tensor or a scalar.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Input {
    pub name: String,
    /// `None` for a scalar.
    pub tensor: Option<Tensor>,
    pub contents: Contents,
    /// What one element holds instead.
    pub spoiled: Option<f64>,
    /// If it is asked for.
    pub gradient: Option<Tensor>,
}

/// What an input holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Contents {
    /// Each set has a mean and a deviation of its own.
    Sets,
    /// Normal deviates with this mean and deviation.
    Normal(f64, f64),
    /// Near this value, and of its sign.
    Near(f64),
    /// This value or 0.
    Mask(f64),
}

/// An output, with the type and the shape that the manual gives it.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Output {
    pub name: String,
    pub tensor: Tensor,
    pub scope: Scope,
    /// The input that it overwrites.
    pub replaces: Option<usize>,
    /// If it is given.
    pub gradient: Option<Tensor>,
}

impl Input {
    pub(super) fn new(name: String, tensor: Option<Tensor>, contents: Contents) -> Self {
        Self { name, tensor, contents, spoiled: None, gradient: None }
    }
}

impl Output {
    pub(super) fn new(name: String, tensor: Tensor, scope: Scope) -> Self {
        Self { name, tensor, scope, replaces: None, gradient: None }
    }

    /// Its gradient, which lies over the formula's shape as an output does.
    pub(super) fn as_gradient(&self) -> Option<Self> {
        Some(Self::new(format!("d{}", self.name), self.gradient.clone()?, self.scope))
    }
}

impl AsRef<Case> for FormulaCase {
    fn as_ref(&self) -> &Case {
        &self.frame
    }
}

impl FormulaCase {
    /// `text` says what the tree does, and `name` gives each output's.
    pub(super) fn of_text(
        frame: Case,
        text: &str,
        tree: Tree,
        inputs: Vec<Input>,
        name: impl Fn(usize) -> String,
    ) -> Self {
        let named = |word| inputs.iter().find(|input| input.name == word)?.tensor.as_ref();
        let mut in_text = text.split(|c: char| !c.is_alphanumeric()).filter_map(named);
        let usual = in_text.find(|it| it.shape == frame.shape() && it.dtype != DType::U8).map(|it| it.dtype);
        let output = |&(node, scope): &(Node, Scope)| {
            let Node::Output(number, value) = node else { return None };
            let dtype = match tree.node(value) {
                Node::Cast(dtype, _) => dtype,
                _ => usual.filter(|_| scope == Scope::ELEMENT).unwrap_or(DType::F32),
            };
            let tensor = Tensor::dense(dtype, &shape_of(&frame, scope));
            Some(Output::new(name(number), tensor, scope))
        };
        let outputs = tree.nodes.iter().filter_map(output).collect();
        let formula = text.parse().unwrap_or_else(|error| panic!("{error}, in `{text}`"));
        let frame = frame.named(format_args!("`{text}`"));
        Self { frame, tree, formula, inputs, outputs, seed: 0, saves: false, passes_all: false }
    }

    /// The forward step of the same layout.
    pub fn forward(&self) -> Self {
        let bend = if self.frame.bend == Bend::InTurns { Bend::None } else { self.frame.bend };
        Self { frame: Case { step: Step::Normalize, bend, ..self.frame.clone() }, ..self.clone() }
    }

    /// The operation, as a user would state it.
    pub fn norm(&self) -> Norm {
        self.frame.norm().formula(&self.formula)
    }

    /// The layout, as a user would state it.
    pub fn layout(&self) -> Layout {
        let described = self.inputs.iter().fold(Layout::default(), |layout, input| match &input.tensor {
            None => layout.scalar(&input.name),
            Some(Tensor { dtype, shape, .. }) => {
                layout.input(&input.name, *dtype, &self.frame.as_declared(shape, first_axis(&self.frame, shape)))
            }
        });
        let described = self.gradients().fold(described, |layout, (name, it)| layout.gradient(name, it.dtype));
        let described = if self.saves { described.saved() } else { described };
        self.stated_tensors().iter().fold(described, |layout, (name, tensor)| {
            tensor.strides.iter().fold(layout, |layout, strides| layout.strides_of(name, strides))
        })
    }

    /// The operation and the layout, as the planner sees them.
    pub fn problem(&self) -> Result<Problem, Error> {
        self.norm().problem(&self.layout())
    }

    /// The plan of the case's bend, with only the kernels that a call with `samples` or else all of them launches.
    pub fn plan(&self, gpu: &Gpu, samples: Option<usize>) -> Result<(Problem, Plan), Error> {
        let problem = self.problem()?;
        let address = |(name, tensor): &(String, Tensor)| {
            (self.formula.operand(name).expect("the text has it"), (tensor.shift * tensor.dtype.bytes()) as u64)
        };
        let all = self.frame.sizes(&problem);
        let sizes = samples.map_or(all, |samples| problem.sizes(samples, all.len as usize));
        let call =
            Call { addresses: self.stated_tensors().iter().map(address).collect(), sizes, epsilon: 0.0, alpha: 0.0 };
        let plan = self.frame.lean_plan_for(&problem, &call, gpu)?;
        Ok((problem, plan))
    }

    /// The call's numbers and what it does in place, with no buffers yet.
    pub fn args<B: mvn_runtime::Buffer>(&self, samples: Option<usize>) -> Args<B> {
        let (batch, len) = self.frame.open_sizes();
        let mut args = samples.or(batch).into_iter().fold(Args::of(&self.formula), Args::batch);
        for (number, input) in self.inputs.iter().enumerate() {
            if input.tensor.is_none() {
                args = args.scalar(&input.name, self.scalar(number));
            } else if let Some(output) = self.outputs.iter().find(|output| output.replaces == Some(number)) {
                args = args.in_place(&input.name, &output.name);
            }
        }
        len.into_iter().fold(args.epsilon(self.frame.epsilon), Args::len)
    }

    /// Each input tensor and then each output, with its name.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        let inputs = self.inputs.iter().filter_map(|input| Some((input.name.as_str(), input.tensor.as_ref()?)));
        inputs.chain(self.outputs.iter().map(|output| (output.name.as_str(), &output.tensor)))
    }

    /// Each gradient, with the name of its input or output.
    pub fn gradients(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        let inputs = self.inputs.iter().map(|input| (input.name.as_str(), &input.gradient));
        let outputs = self.outputs.iter().map(|output| (output.name.as_str(), &output.gradient));
        inputs.chain(outputs).filter_map(|(name, gradient)| Some((name, gradient.as_ref()?)))
    }

    /// The inputs, outputs and gradients, by the names that a call has for them.
    pub(super) fn stated_tensors(&self) -> Vec<(String, Tensor)> {
        let gradients = self.gradients().map(|(name, tensor)| (format!("d{name}"), tensor.clone()));
        self.tensors().map(|(name, tensor)| (name.to_owned(), tensor.clone())).chain(gradients).collect()
    }

    /// The same with `saved`.
    pub(super) fn all_tensors(&self) -> Vec<(String, Tensor)> {
        self.stated_tensors().into_iter().chain(self.saved().map(|tensor| (SAVED.to_owned(), tensor))).collect()
    }

    /// How many values it has for a set is mvn's own affair, so this asks.
    pub(super) fn saved(&self) -> Option<Tensor> {
        let outputs = self.saves.then(|| self.norm().step(Step::Normalize).outputs(&self.layout()))?.ok()?;
        let values = *outputs.iter().find(|(name, ..)| name == SAVED)?.2.last()?;
        Some(Tensor::dense(DType::F32, &[shape_of(&self.frame, Scope::Set), vec![values]].concat()))
    }

    /// What the step writes: each name, and where it has its value for each element of the formula's shape.
    pub(super) fn results(&self) -> Vec<(String, Vec<usize>)> {
        let gradient = |it: &Input| Some((format!("d{}", it.name), self.input_offsets(it.gradient.as_ref()?)));
        match self.frame.step {
            Step::Backward => self.inputs.iter().filter_map(gradient).collect(),
            _ => self.outputs.iter().map(|output| (output.name.clone(), self.output_offsets(output))).collect(),
        }
    }

    /// The elements of each set, as positions in the formula's shape.
    pub(super) fn sets(&self) -> Vec<Vec<usize>> {
        let walk = &self.frame.clone().full(Role::X, DType::F32).walks()[&Role::X];
        (0..walk.sets).map(|set| (0..walk.len).map(walk.set(set)).map(|at| at.offset).collect()).collect()
    }

    /// Where an input has its value for each element of the formula's shape.
    pub(super) fn input_offsets(&self, tensor: &Tensor) -> Vec<usize> {
        let (shape, first) = (self.frame.shape(), first_axis(&self.frame, &tensor.shape));
        let mut steps = vec![0; shape.len()];
        for (own, stride) in strides(tensor).into_iter().enumerate().filter(|&(own, _)| tensor.shape[own] > 1) {
            steps[first + own] = stride;
        }
        offsets(shape, &steps)
    }

    /// The same for an output.
    pub(super) fn output_offsets(&self, output: &Output) -> Vec<usize> {
        let own = offsets(&output.tensor.shape, &strides(&output.tensor));
        let Scope::Run(len) = output.scope else {
            let mut all = vec![0; self.frame.elements()];
            self.sets().iter().zip(own).for_each(|(set, offset)| set.iter().for_each(|&at| all[at] = offset));
            return all;
        };
        own.into_iter().flat_map(|offset| std::iter::repeat_n(offset, len)).collect()
    }
}

/// The axis of the formula's shape that the first axis of an input lies along.
pub(super) fn first_axis(frame: &Case, shape: &[usize]) -> usize {
    if shape.len() == 1 { frame.channel_axis() } else { frame.shape().len() - shape.len() }
}

/// The elements that share a value of an input with this shape.
pub(super) fn scope_of(frame: &Case, shape: &[usize]) -> Scope {
    let varies = shape.iter().zip(first_axis(frame, shape)..).any(|(&size, axis)| size > 1 && frame.reduces(axis));
    if varies || shape == frame.shape() { Scope::ELEMENT } else { Scope::Set }
}

/// The shape of an output.
fn shape_of(frame: &Case, scope: Scope) -> Vec<usize> {
    let sizes = frame.shape().iter().enumerate();
    match (scope, &frame.sets) {
        (Scope::Set, &Sets::Groups { count, .. }) => vec![frame.shape()[0], count],
        (Scope::Set, _) => sizes.map(|(axis, &size)| if frame.reduces(axis) { 1 } else { size }).collect(),
        (Scope::Run(len), _) => {
            sizes.map(|(axis, &size)| if axis + 1 == frame.shape().len() { size / len } else { size }).collect()
        }
    }
}

pub(super) fn strides(Tensor { shape, strides, .. }: &Tensor) -> Vec<usize> {
    strides.clone().unwrap_or_else(|| (0..shape.len()).map(|axis| shape[axis + 1..].iter().product()).collect())
}

/// In row-major order.
fn offsets(shape: &[usize], strides: &[usize]) -> Vec<usize> {
    shape.iter().zip(strides).fold(vec![0], |outer, (&size, &stride)| {
        outer.into_iter().flat_map(|start| (0..size).map(move |step| start + step * stride)).collect()
    })
}
