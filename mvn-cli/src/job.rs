//! The options and the inputs' forms, turned into a call of the runtime.

use anyhow::{Context, Result, bail, ensure};
use mvn_runtime::{Args, Buffer, DType, Input, Layout, Norm, Output, Role, Step};

use crate::options::{Options, StepName};
use crate::sets::Sets;
use crate::tensor::{Form, Forms, Tensor, Tensors, name};

pub struct Job {
    pub norm: Norm,
    pub layout: Layout,
    /// Every tensor of the call. Inputs that the step has no use for are not among them.
    pub forms: Forms,
    epsilon: f32,
    alpha: Option<f32>,
    /// Whether y's buffer holds x at first.
    in_place: bool,
}

impl Job {
    /// With dy among the inputs, it is the backward step alone.
    ///
    /// Without `wants_sum`, the sum is left out where that changes no other result.
    pub fn new(options: &Options, inputs: &Forms, wants_sum: bool) -> Result<Self> {
        let writes_y = matches!(options.step, None | Some(StepName::Apply));
        ensure!(writes_y || !options.stats, "--stats needs a step that normalizes; leave it out");
        if let Some(shards) = inputs.get(&Role::Shards) {
            return Self::merge(options, shards);
        }
        let x = inputs.get(&Role::X).context("there is no x")?;
        let sets = Sets::new(options, x)?;
        let step = step(options, inputs)?;
        let norm = options.norm().step(step);
        let layout = layout(options, x, inputs, wants_sum)?;

        let mut forms = Forms::new();
        for (role, dtype) in norm.problem(&layout)?.spec.roles() {
            let shape = sets.shape_of(role);
            let form = match role {
                Role::Dscale => inputs[&Role::Scale].clone(),
                Role::Dbias => inputs[&Role::Bias].clone(),
                Role::GivenMean | Role::GivenRstd if step == Step::Backward => Form::new(dtype, &shape)?,
                _ if role.is_output() => Form::new(dtype, &shape)?,
                _ => input(role, inputs, &shape)?,
            };
            forms.insert(role, form);
        }
        let alpha = options.activation.and_then(|(_, alpha)| alpha).filter(|_| writes_y);
        Ok(Self { norm, layout, forms, epsilon: options.epsilon, alpha, in_place: false })
    }

    /// A merge needs only the number of sets, so any x with that many serves.
    fn merge(options: &Options, shards: &Form) -> Result<Self> {
        let [count, sets @ .., 3] = shards.shape() else {
            bail!("moments has shape {:?}; a merge needs [shards, ..., 3]", shards.shape());
        };
        let norm = Norm::layer().step(Step::Merge(*count)).block(options.block);
        let layout = Layout::new(DType::F32, &[sets.iter().product(), 1]);
        norm.problem(&layout)?;
        let forms = [(Role::Shards, shards.clone()), (Role::Moments, Form::new(DType::F64, &shards.shape()[1..])?)];
        Ok(Self { norm, layout, forms: forms.into(), epsilon: options.epsilon, alpha: None, in_place: false })
    }

    /// Has y replace x, if their types agree, which halves the memory.
    pub fn consume_x(&mut self) {
        self.in_place = self.forms.get(&Role::X).is_some_and(|x| self.forms.get(&Role::Y) == Some(x));
    }

    /// Adds what `tensors` lacks: the inputs that `load` gives, and room for the outputs.
    pub fn tensors(
        &self,
        mut tensors: Tensors,
        mut load: impl FnMut(Role, &Form) -> Result<Tensor>,
    ) -> Result<Tensors> {
        for (&role, form) in &self.forms {
            if tensors.contains_key(&role) {
                continue;
            }
            let reused = if self.in_place && role == Role::Y { tensors.remove(&Role::X) } else { None };
            let fresh = || if role.is_output() { Tensor::zeros(form) } else { load(role, form) };
            tensors.insert(role, reused.map_or_else(fresh, Ok)?);
        }
        Ok(tensors)
    }

    /// The arguments of a call, on the bytes of [`tensors`](Self::tensors) in any kind of memory.
    pub fn args<'a, B: Buffer, M: ?Sized + 'a>(&self, buffers: impl Iterator<Item = (&'a Role, &'a mut M)>) -> Args<B>
    where
        &'a M: Input<B, Element = u8>,
        &'a mut M: Output<B, Element = u8>,
    {
        let scalars = self.alpha.into_iter().fold(Args::new().epsilon(self.epsilon), Args::alpha);
        buffers.filter(|(role, _)| self.forms.contains_key(role)).fold(scalars, |args, (&role, buffer)| {
            let dtype = self.forms[&role].dtype();
            match role {
                Role::Y if self.in_place => args.output_bytes(Role::X, dtype, buffer),
                _ if role.is_output() => args.output_bytes(role, dtype, buffer),
                _ => args.input_bytes(role, dtype, &*buffer),
            }
        })
    }
}

fn step(options: &Options, inputs: &Forms) -> Result<Step> {
    if inputs.contains_key(&Role::Dy) {
        ensure!(options.step.is_none(), "there are no gradients in steps; leave out --step, or remove `dy`");
        if let Some(y) = options.out_dtype.filter(|y| y.saturation().is_some()) {
            bail!("a quantized y has no gradients; leave out --out-dtype {y}, or dy (--backward)");
        }
        return Ok(Step::Backward);
    }
    ensure!(!inputs.contains_key(&Role::Dsum), "the input has `dsum` but no `dy`; add dy, or remove dsum");
    let has_stored = [Role::GivenMean, Role::GivenVariance].iter().any(|role| inputs.contains_key(role));
    Ok(match (options.step, inputs.contains_key(&Role::GivenMoments), has_stored) {
        (Some(StepName::Apply), true, false) => Step::Apply,
        (Some(StepName::Apply), false, true) => Step::ApplyStored,
        (Some(StepName::Apply), ..) => bail!("--step apply needs, beside x, either `moments` or `mean` and `variance`"),
        (Some(StepName::Moments), ..) => Step::Moments,
        _ => Step::Normalize,
    })
}

/// Each gradient has its input's type. Only the backward step writes them.
fn layout(options: &Options, x: &Form, inputs: &Forms, wants_sum: bool) -> Result<Layout> {
    let mut layout = Layout::new(x.dtype(), x.shape()).y(options.out_dtype.unwrap_or(x.dtype())).dx(x.dtype());
    for (role, form) in inputs {
        layout = match role {
            Role::Scale => layout.scale(form.dtype(), form.shape()).dscale(form.dtype()),
            Role::Bias => layout.bias(form.dtype(), form.shape()).dbias(form.dtype()),
            Role::Residual => layout.residual(form.dtype(), form.shape()),
            Role::OutScale => layout.out_scale(),
            Role::Dy => layout.dy(form.dtype(), form.shape()),
            Role::Dsum => layout.dsum(form.dtype(), form.shape()),
            _ => layout,
        };
    }
    let sum_dtype = options.sum_dtype.unwrap_or(x.dtype());
    match inputs.get(&Role::Residual) {
        Some(residual) if wants_sum || residual.dtype() != sum_dtype => layout = layout.sum(sum_dtype),
        Some(_) => {}
        None => ensure!(options.sum_dtype.is_none(), "--sum-dtype needs a residual"),
    }
    Ok(if options.stats { layout.mean().rstd() } else { layout })
}

/// The form of an input that the call needs. The runtime knows only the length of those that do not broadcast.
fn input(role: Role, inputs: &Forms, shape: &[usize]) -> Result<Form> {
    let form = inputs.get(&role).with_context(|| format!("the input has no `{}`; the step needs one", name(role)))?;
    let squeezed = |shape: &[usize]| shape.iter().copied().filter(|&size| size != 1).collect::<Vec<_>>();
    let fits = role.is_elementwise() || squeezed(form.shape()) == squeezed(shape);
    ensure!(fits, "{} has shape {:?}; the operation needs {shape:?}", name(role), form.shape());
    Ok(form.clone())
}
