//! The options that the commands share.

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use mvn_runtime::{Activation, DType, Norm, Role};

use crate::sets::Sets;
use crate::tensor::{Form, Forms};

const INPUT_TYPES: &[DType] = &[DType::F16, DType::BF16, DType::F32];
const OUTPUT_TYPES: &[DType] = &[DType::F16, DType::BF16, DType::F32, DType::F8E4M3, DType::F8E5M2, DType::I8];

/// What to compute.
#[derive(Args, Clone)]
#[command(next_help_heading = "The operation")]
pub struct Options {
    /// The axes to reduce
    #[arg(long, value_delimiter = ',', allow_hyphen_values = true, default_value = "-1", conflicts_with = "groups")]
    #[arg(value_parser = axis)]
    pub axes: Vec<isize>,
    /// Reduce each of G groups of channels, in each sample
    #[arg(long, value_name = "G")]
    pub groups: Option<usize>,
    /// The axis that --groups cuts; -1 for NHWC [default: 1]
    #[arg(long, value_name = "A", allow_negative_numbers = true)]
    pub channel_axis: Option<isize>,
    /// Do not subtract the mean (RMSNorm)
    #[arg(long)]
    pub no_mean: bool,
    /// Do not divide by the deviation
    #[arg(long)]
    pub no_variance: bool,
    /// Added to the variance
    #[arg(long, value_name = "E", allow_hyphen_values = true, default_value = "1e-5", value_parser = epsilon)]
    pub epsilon: f32,
    /// Divide by sqrt(var) + E instead of sqrt(var + E)
    #[arg(long)]
    pub epsilon_outside: bool,
    #[arg(long, value_name = "NAME[:ALPHA]", value_parser = activation, help = activation_help())]
    pub activation: Option<(Activation, Option<f32>)>,
    /// Store a NaN result as 0
    #[arg(long)]
    pub nan_to_zero: bool,
    /// Added to the scale; 1 for Gemma and adaLN
    #[arg(long, value_name = "F", allow_hyphen_values = true, default_value_t = 0.0)]
    pub scale_offset: f32,
    /// The type of y: f16, bf16, f32, f8e4m3, f8e5m2 or i8 [default: x's]
    #[arg(long, value_name = "TYPE", value_parser = one_of(OUTPUT_TYPES))]
    pub out_dtype: Option<DType>,
    /// The type that x + residual is rounded to: f16, bf16 or f32 [default: x's]
    #[arg(long, value_name = "TYPE", value_parser = one_of(INPUT_TYPES))]
    pub sum_dtype: Option<DType>,
    /// Round to x's type before scaling, as ONNX and Llama do
    #[arg(long)]
    pub round_before_scale: bool,
    /// Make a set's bits independent of the other sets
    #[arg(long)]
    pub batch_invariant: bool,
    /// Also give each set's mean and rstd
    #[arg(long)]
    pub stats: bool,
    /// Do one step of the operation
    #[arg(long)]
    pub step: Option<StepName>,
    /// Threads in a block: a multiple of 32 up to 1024 [default: the planner's choice]
    #[arg(long, value_name = "THREADS")]
    pub block: Option<u32>,
    /// Plan no cooperative launch and no cluster of more than 8 blocks
    #[arg(long)]
    pub portable: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum StepName {
    /// Measure each set's count, mean and M2
    Moments,
    /// Merge the moments of several shards
    Merge,
    /// Normalize with given moments, or a given mean and variance
    Apply,
}

impl Options {
    /// The operation, less its step, which depends on the inputs.
    pub fn norm(&self) -> Norm {
        let norm = self.groups.map_or_else(|| Norm::axes(&self.axes), Norm::group);
        (self.channel_axis.into_iter().fold(norm, Norm::channel_axis))
            .mean(!self.no_mean)
            .variance(!self.no_variance)
            .epsilon_outside(self.epsilon_outside)
            .activation(self.activation.map(|(activation, _)| activation))
            .nan_to_zero(self.nan_to_zero)
            .scale_offset(self.scale_offset)
            .round_before_scale(self.round_before_scale)
            .batch_invariant(self.batch_invariant)
            .block(self.block)
            .portable(self.portable)
    }

    /// The tensors that an input file may hold. The first is required, and is what a file with one tensor gives.
    pub fn input_roles(&self) -> Vec<Role> {
        let mut roles = vec![Role::X, Role::Scale, Role::Bias, Role::Residual, Role::OutScale, Role::Dy, Role::Dsum];
        match self.step {
            Some(StepName::Merge) => roles = vec![Role::Shards],
            Some(StepName::Apply) => roles.extend([Role::GivenMoments, Role::GivenMean, Role::GivenVariance]),
            Some(StepName::Moments) | None => {}
        }
        roles
    }
}

fn axis(text: &str) -> Result<isize> {
    text.trim().parse().ok().context("give axes with commas between them, such as 1,2 or -1")
}

/// Reads a type. A mistake is told only of those that are `allowed` in this place.
fn one_of(allowed: &'static [DType]) -> impl Fn(&str) -> Result<DType> + Clone {
    move |text| {
        let names = || allowed.iter().map(DType::to_string).collect::<Vec<_>>().join(", ");
        text.parse().ok().filter(|dtype| allowed.contains(dtype)).with_context(|| format!("choose one of {}", names()))
    }
}

fn epsilon(text: &str) -> Result<f32> {
    let value = text.parse().ok().filter(|value: &f32| value.is_finite() && *value >= 0.0);
    value.context("use a number that is finite and not negative")
}

fn activation_help() -> String {
    let usage = |activation: &Activation| match activation.default_alpha() {
        Some(alpha) => format!("{activation}[:{alpha}]"),
        None => activation.to_string(),
    };
    format!("One of {}", Activation::ALL.iter().map(usage).collect::<Vec<_>>().join(", "))
}

/// An activation and its α, if it has one.
fn activation(text: &str) -> Result<(Activation, Option<f32>)> {
    let (name, alpha) = text.split_once(':').map_or((text, None), |(name, alpha)| (name, Some(alpha)));
    let activation: Activation = name.parse()?;
    let Some(alpha) = alpha else { return Ok((activation, activation.default_alpha())) };
    ensure!(activation.default_alpha().is_some(), "{activation} takes no alpha; leave out `:{alpha}`");
    let alpha = alpha.parse().ok().filter(|alpha: &f32| alpha.is_finite()).context("alpha must be a finite number")?;
    Ok((activation, Some(alpha)))
}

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

/// The inputs, where no file says what they are.
#[derive(Args)]
#[command(next_help_heading = "The tensors, with no input file")]
pub struct Declared {
    /// The type of x: f16, bf16 or f32 [default: f32]
    #[arg(long, value_name = "TYPE", value_parser = one_of(INPUT_TYPES))]
    dtype: Option<DType>,
    /// There is a scale; by default one for each channel, or else for each element of a set
    #[arg(long, value_name = "SHAPE", require_equals = true)]
    scale: Option<Option<Shape>>,
    /// There is a bias, shaped by default like the default scale
    #[arg(long, value_name = "SHAPE", require_equals = true)]
    bias: Option<Option<Shape>>,
    /// The type of scale and bias [default: x's]
    #[arg(long, value_name = "TYPE", value_parser = one_of(INPUT_TYPES))]
    scale_dtype: Option<DType>,
    /// There is a residual, shaped by default like x
    #[arg(long, value_name = "SHAPE", require_equals = true)]
    residual: Option<Option<Shape>>,
    /// A quantized y has a given scale, not one computed for each set
    #[arg(long)]
    out_scale: bool,
    /// There is a dy, shaped by default like x, and with --residual a dsum; emit and bench then take the backward step
    #[arg(long, value_name = "SHAPE", require_equals = true)]
    backward: Option<Option<Shape>>,
    /// The number of shards for --step merge [default: 2]
    #[arg(long, value_name = "N")]
    shards: Option<usize>,
    /// --step apply takes a mean and a variance, not moments
    #[arg(long)]
    stored: bool,
}

impl Declared {
    pub fn forms(&self, x: &Shape, options: &Options) -> Result<Forms> {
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
        let x = Form::new(dtype, &x.0)?;
        let sets = Sets::new(options, &x)?;
        let mut forms = Forms::new();
        let mut add = |role, dtype, shape: &[usize]| Form::new(dtype, shape).map(|form| drop(forms.insert(role, form)));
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
