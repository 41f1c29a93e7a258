//! The inputs as the command line describes them, where there is no file.

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use mvn_runtime::{DType, Formula, Role};

use crate::job::Job;
use crate::names::{list, seed_of, seeded_by};
use crate::options::{INPUT_TYPES, Options, StepName, one_of};
use crate::sets::Sets;
use crate::tensor::{Form, Forms};

/// Sizes with commas between them.
#[derive(Clone)]
pub struct Shape(pub Vec<usize>);

impl std::str::FromStr for Shape {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let sizes: Result<_, _> = text.split(',').map(|size| size.trim().parse()).collect();
        sizes.map(Self).map_err(|_| "give sizes with commas between them, such as 64,4096")
    }
}

/// How an input of a formula differs from the others.
#[derive(Clone)]
struct Input {
    name: String,
    dtype: Option<DType>,
    shape: Option<Shape>,
}

fn input(text: &str) -> Result<Input> {
    let mut parts = text.split(':').map(str::trim).peekable();
    let name = parts.next().filter(|name| !name.is_empty()).context("start with the input's name, as in w:f32:128")?;
    let is_type = |part: &&str| part.starts_with(char::is_alphabetic) && *part != "scalar";
    let dtype = parts.next_if(is_type).map(|dtype| match dtype {
        "bool" | "u8" => Ok(DType::U8),
        _ => one_of(INPUT_TYPES)(dtype).ok().context("the type is one of f16, bf16, f32, bool, u8"),
    });
    let shape = parts.next().map(|shape| if shape == "scalar" { Ok(Shape(Vec::new())) } else { shape.parse() });
    ensure!(parts.next().is_none(), "give the name, then the type, then the shape, as in w:f32:128");
    Ok(Input {
        name: name.to_owned(),
        dtype: dtype.transpose()?,
        shape: shape.transpose().map_err(anyhow::Error::msg)?,
    })
}

/// The inputs, where no file says what they are.
#[derive(Args)]
#[command(next_help_heading = "The tensors, with no input file")]
pub struct Declared {
    /// The type of x, or of a formula's inputs: f16, bf16 or f32 [default: f32]
    #[arg(long, value_name = "TYPE", value_parser = one_of(INPUT_TYPES))]
    dtype: Option<DType>,
    /// An input of the formula with its own type (f16, bf16, f32, bool or u8) or shape (such as 2,1,64, or scalar); or dNAME, the gradient of an output
    #[arg(long = "input", value_name = "NAME[:TYPE][:SHAPE]", value_parser = input)]
    inputs: Vec<Input>,
    /// There is a scale; by default one for each channel, or else for each element of a set
    #[arg(long, value_name = "SHAPE")]
    scale: Option<Option<Shape>>,
    /// There is a bias, shaped by default like the default scale
    #[arg(long, value_name = "SHAPE")]
    bias: Option<Option<Shape>>,
    /// The type of scale and bias [default: x's]
    #[arg(long, value_name = "TYPE", value_parser = one_of(INPUT_TYPES))]
    scale_dtype: Option<DType>,
    /// There is a residual, shaped by default like x
    #[arg(long, value_name = "SHAPE")]
    residual: Option<Option<Shape>>,
    /// A quantized y has a given scale, not one computed for each set
    #[arg(long)]
    out_scale: bool,
    /// There is a dy, shaped by default like x, and with --residual a dsum, or a gradient of each of a formula's outputs; emit and bench then take the backward step
    #[arg(long, value_name = "SHAPE")]
    backward: Option<Option<Shape>>,
    /// The number of shards for --step merge [default: 2]
    #[arg(long, value_name = "N")]
    shards: Option<usize>,
    /// --step apply takes a mean and a variance, not moments
    #[arg(long)]
    stored: bool,
}

impl Declared {
    pub fn forms(&self, shape: &Shape, options: &Options) -> Result<Forms> {
        let name_it = "name it in the text, and give its type and shape with --input";
        options.refuse_beside_formula(&[
            (self.scale.is_some(), "--scale", name_it),
            (self.bias.is_some(), "--bias", name_it),
            (self.residual.is_some(), "--residual", name_it),
            (self.out_scale, "--out-scale", name_it),
            (self.scale_dtype.is_some(), "--scale-dtype", "give an input its type with --input NAME:TYPE"),
            (matches!(self.backward, Some(Some(_))), "--backward=SHAPE", "a gradient has the shape of its output"),
            (self.shards.is_some(), "--shards", "leave it out"),
            (self.stored, "--stored", "name the stored statistics in the text"),
        ])?;
        match &options.formula {
            Some(formula) => self.with_seeds(self.of_formula(shape, formula)?, options, formula),
            None => self.of_roles(shape, options),
        }
    }

    fn of_formula(&self, shape: &Shape, formula: &Formula) -> Result<Forms> {
        for (position, Input { name, .. }) in self.inputs.iter().enumerate() {
            if !formula.inputs().any(|input| input == name) && seeded_by(formula, name).is_none() {
                let (name, known) = (name.escape_debug(), list(formula.inputs()));
                bail!("--input {name} names no input of the formula; choose one of {known}, or dNAME for an output");
            }
            let is_new = self.inputs[..position].iter().all(|earlier| earlier.name != *name);
            ensure!(is_new, "--input {name} is given twice; give its type and shape together, as in {name}:f32:128");
        }
        let form = |name| {
            let own = self.inputs.iter().find(|input| input.name == name);
            let dtype = own.and_then(|own| own.dtype).or(self.dtype).unwrap_or(DType::F32);
            match &own.and_then(|own| own.shape.as_ref()).unwrap_or(shape).0[..] {
                [] => Ok(Form::number(dtype)),
                shape => Form::new(dtype, shape),
            }
        };
        formula.inputs().filter_map(|name| formula.operand(name).map(|operand| Ok((operand, form(name)?)))).collect()
    }

    /// Adds the gradients of the outputs that `--input` names, or with `--backward` of all. Each is like its output.
    fn with_seeds(&self, mut forms: Forms, options: &Options, formula: &Formula) -> Result<Forms> {
        let forward = Job::last(options, &forms)?;
        for output in forward.problem.spec.outputs() {
            let (name, form) = (options.name(output), &forward.forms[&output]);
            let own = self.inputs.iter().find(|input| seeded_by(formula, &input.name) == Some(name));
            if own.is_some() || self.backward.is_some() {
                // The runtime tells why a quantized output has no gradient.
                let usual = Some(form.dtype()).filter(|dtype| INPUT_TYPES.contains(dtype)).unwrap_or(DType::F32);
                let shape = own.and_then(|own| own.shape.as_ref()).map_or(form.shape(), |shape| &shape.0);
                let dtype = own.and_then(|own| own.dtype).unwrap_or(usual);
                forms.insert(seed_of(formula, name)?, Form::new(dtype, shape)?);
            }
        }
        Ok(forms)
    }

    fn of_roles(&self, x: &Shape, options: &Options) -> Result<Forms> {
        ensure!(self.inputs.is_empty(), "--input needs --formula; without one, use --scale, --bias or --residual");
        let step = options.step;
        ensure!(self.shards.is_none() || step == Some(StepName::Merge), "--shards needs --step merge");
        ensure!(!self.stored || step == Some(StepName::Apply), "--stored needs --step apply");
        ensure!(
            self.backward.is_none() || step.is_none(),
            "there are no gradients in steps; leave out --step or --backward"
        );
        let has_affine = self.scale.is_some() || self.bias.is_some();
        ensure!(self.scale_dtype.is_none() || has_affine, "--scale-dtype needs --scale or --bias");

        let dtype = self.dtype.unwrap_or(DType::F32);
        let sets = Sets::new(options, Form::new(dtype, &x.0)?.shape())?;
        let mut forms = Forms::new();
        let mut add = |role: Role, dtype, shape: &[usize]| {
            Form::new(dtype, shape).map(|form| drop(forms.insert(role.into(), form)))
        };
        match step {
            Some(StepName::Merge) => {
                let shape = [&[self.shards.unwrap_or(2)], sets.shape_of(Role::Moments).as_slice()].concat();
                return add(Role::Shards, DType::F64, &shape).map(|()| forms);
            }
            Some(StepName::Apply) if self.stored => {
                add(Role::GivenMean, DType::F32, &sets.shape_of(Role::GivenMean))?;
                add(Role::GivenVariance, DType::F32, &sets.shape_of(Role::GivenVariance))?;
            }
            Some(StepName::Apply) => add(Role::GivenMoments, DType::F64, &sets.shape_of(Role::GivenMoments))?,
            Some(StepName::Moments) | None => {}
        }
        let (affine, sum) = (self.scale_dtype.unwrap_or(dtype), options.sum_dtype.unwrap_or(dtype));
        let has_dsum = self.backward.is_some() && self.residual.is_some();
        for (role, dtype, declared) in [
            (Role::X, dtype, &Some(None)),
            (Role::Scale, affine, &self.scale),
            (Role::Bias, affine, &self.bias),
            (Role::Residual, sum, &self.residual),
            (Role::OutScale, DType::F32, &self.out_scale.then_some(None)),
            (Role::Dy, options.out_dtype.unwrap_or(dtype), &self.backward),
            (Role::Dsum, sum, &has_dsum.then_some(None)),
        ] {
            match declared {
                Some(Some(shape)) => add(role, dtype, &shape.0)?,
                Some(None) => add(role, dtype, &sets.shape_of(role))?,
                None => {}
            }
        }
        Ok(forms)
    }
}
