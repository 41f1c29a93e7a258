//! The options and the inputs' forms, turned into a call of the runtime.

use anyhow::{Context, Result, ensure};
use mvn_codegen::{Operand, Operands, Problem};
use mvn_runtime::{Args, Buffer, DType, Input, Layout, Norm, Output, Role};

use crate::call::Call;
use crate::options::Options;
use crate::tensor::{Form, Forms, Tensor, Tensors};
use crate::{roles, written};

pub struct Job {
    pub norm: Norm,
    pub layout: Layout,
    pub problem: Problem,
    /// Every tensor and scalar of the call. Inputs that the step has no use for are not among them.
    pub forms: Forms,
    /// The inputs that are gradients of outputs.
    pub seeds: Operands,
    pub epsilon: f32,
    pub alpha: Option<f32>,
    /// Each output whose buffer holds an input at first, with that input.
    replacements: Vec<(Operand, Operand)>,
}

impl Job {
    /// The backward call if the inputs have a gradient, and otherwise the forward one.
    pub fn last(options: &Options, inputs: &Forms) -> Result<Self> {
        Self::new(options, inputs, Call::last(options, inputs), true)
    }

    /// `wants_sum` is for [`roles::call`].
    pub fn new(options: &Options, inputs: &Forms, call: Call, wants_sum: bool) -> Result<Self> {
        let (norm, layout) = match options.formula {
            Some(_) => written::call(options, inputs, call),
            None => roles::call(options, inputs, call, wants_sum)?,
        };
        let problem = norm.problem(&layout)?;
        let operands = problem.spec.tensors() | problem.spec.scalars();
        let forms = operands.map(|operand| Ok((operand, form(options, &problem, inputs, operand)?)));
        let forms = forms.collect::<Result<_>>()?;
        let alpha = problem.spec.default_alpha().and(options.activation).and_then(|(_, alpha)| alpha);
        let seeds = options.seeds(inputs) & operands;
        Ok(Self { norm, layout, problem, forms, seeds, epsilon: options.epsilon, alpha, replacements: Vec::new() })
    }

    pub fn writes(&self, operand: Operand) -> bool {
        self.problem.spec.outputs().has(operand)
    }

    /// The forms that need memory on the device, which scalars do not.
    pub fn buffers(&self) -> impl Iterator<Item = (Operand, &Form)> {
        self.problem.spec.tensors().map(|operand| (operand, &self.forms[&operand]))
    }

    /// Has each output replace an input of its form, if it can, which halves the memory.
    pub fn consume_inputs(&mut self) {
        let spec = &self.problem.spec;
        let mut left = spec.tensors() - spec.outputs();
        for output in spec.stored_by_element() {
            let fits = |input| self.forms[&input] == self.forms[&output] && spec.may_replace(output, input);
            if let Some(input) = left.such_that(fits).first() {
                left = left - input;
                self.replacements.push((output, input));
            }
        }
    }

    /// Adds what `tensors` lacks: the inputs that `load` gives, and room for the outputs.
    pub fn tensors(
        &self,
        mut tensors: Tensors,
        mut load: impl FnMut(&Self, Operand) -> Result<Tensor>,
    ) -> Result<Tensors> {
        for (&operand, form) in &self.forms {
            if tensors.contains_key(&operand) || self.replacements.iter().any(|&(_, input)| input == operand) {
                continue;
            }
            let tensor = match self.replacements.iter().find(|&&(output, _)| output == operand) {
                Some(&(_, input)) => load(self, input),
                None if self.writes(operand) => Tensor::zeros(form),
                None => load(self, operand),
            };
            tensors.insert(operand, tensor?);
        }
        Ok(tensors)
    }

    /// The arguments of a call that are not buffers.
    pub fn numbers<B: Buffer>(&self, tensors: &Tensors) -> Args<B> {
        let problem = &self.problem;
        let args = problem.formula.as_ref().map_or_else(Args::new, Args::of).epsilon(self.epsilon);
        let args = self.alpha.into_iter().fold(args, Args::alpha);
        problem
            .spec
            .scalars()
            .fold(args, |args, scalar| args.scalar(problem.name(scalar), tensors[&scalar].get(0) as f32))
    }

    /// Adds the bytes of [`tensors`](Self::tensors), in any kind of memory, to the [`numbers`](Self::numbers).
    pub fn args<'a, B: Buffer, M: ?Sized + 'a>(
        &self,
        numbers: Args<B>,
        buffers: impl Iterator<Item = (&'a Operand, &'a mut M)>,
    ) -> Args<B>
    where
        &'a M: Input<B, Element = u8>,
        &'a mut M: Output<B, Element = u8>,
    {
        let (spec, name) = (&self.problem.spec, |operand| self.problem.name(operand));
        let args =
            self.replacements.iter().fold(numbers, |args, &(output, input)| args.in_place(name(input), name(output)));
        buffers.filter(|&(&operand, _)| spec.has(operand)).fold(args, |args, (&operand, buffer)| {
            match self.writes(operand) {
                true => args.output_bytes_of(name(operand), spec.dtype(operand), buffer),
                false => args.input_bytes_of(name(operand), spec.dtype(operand), &*buffer),
            }
        })
    }
}

fn form(options: &Options, problem: &Problem, inputs: &Forms, operand: Operand) -> Result<Form> {
    let (spec, name) = (&problem.spec, options.name(operand));
    let given = || inputs.get(&operand).with_context(|| format!("the input has no `{name}`; the step needs one"));
    // The backward call also reads what the forward one wrote.
    let is_made = spec.outputs().has(operand) || (spec.is_backward() && !inputs.contains_key(&operand));
    let shape = match (options.role(operand), inputs.get(&Role::Shards.into())) {
        (Some(Role::Moments), Some(shards)) => return Form::new(DType::F64, &shards.shape()[1..]),
        (None | Some(Role::Shards), _) if !is_made && !options.seeds(inputs).has(operand) => return given().cloned(),
        (Some(Role::OutScale), _) => vec![1],
        _ => problem.output_shape(operand),
    };
    if is_made {
        return Form::new(spec.dtype(operand), &shape);
    }
    // The runtime knows only the length of a tensor that does not broadcast.
    let squeezed = |shape: &[usize]| shape.iter().copied().filter(|&size| size != 1).collect::<Vec<_>>();
    let own = given()?.shape();
    ensure!(squeezed(own) == squeezed(&shape), "{name} has shape {own:?}; the operation needs {shape:?}");
    given().cloned()
}
