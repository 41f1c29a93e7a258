//! The options that the commands share.

use std::ffi::OsStr;

use anyhow::{Context, Result, bail, ensure};
use clap::builder::{StringValueParser, TypedValueParser};
use clap::error::ErrorKind;
use clap::{Arg, Args, Command, ValueEnum};
use mvn_runtime::{Activation, DType, Formula, Norm};

pub const INPUT_TYPES: &[DType] = &[DType::F16, DType::BF16, DType::F32];
const OUTPUT_TYPES: &[DType] = &[DType::F16, DType::BF16, DType::F32, DType::F8E4M3, DType::F8E5M2, DType::I8];

/// What to compute.
#[derive(Args, Clone)]
#[command(next_help_heading = "The operation")]
pub struct Options {
    /// What to compute, such as 'y = rms(x) * w * silu(g)'
    #[arg(long, value_name = "TEXT", value_parser = FormulaParser)]
    pub formula: Option<Formula>,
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
    #[arg(long, value_name = "F", allow_hyphen_values = true)]
    pub scale_offset: Option<f32>,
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
    /// LayerNorm over the chosen sets.
    pub fn sets(&self) -> Norm {
        let norm = self.groups.map_or_else(|| Norm::axes(&self.axes), Norm::group);
        self.channel_axis.into_iter().fold(norm, Norm::channel_axis)
    }

    /// The operation, less its step, which depends on the inputs.
    pub fn norm(&self) -> Norm {
        (self.formula.iter().fold(self.sets(), Norm::formula))
            .mean(!self.no_mean)
            .variance(!self.no_variance)
            .epsilon_outside(self.epsilon_outside)
            .activation(self.activation.map(|(activation, _)| activation))
            .nan_to_zero(self.nan_to_zero)
            .scale_offset(self.scale_offset.unwrap_or(0.0))
            .round_before_scale(self.round_before_scale)
            .batch_invariant(self.batch_invariant)
            .block(self.block)
            .portable(self.portable)
    }

    /// Refuses the options that a formula replaces, if there is one.
    pub fn check(&self) -> Result<()> {
        self.refuse_beside_formula(&[
            (self.no_mean, "--no-mean", "write `rms(x)`"),
            (self.no_variance, "--no-variance", "write `x - mean(x)`"),
            (self.epsilon_outside, "--epsilon-outside", "write `(x - mean(x)) / (sqrt(var(x)) + 1e-9)`"),
            (self.activation.is_some(), "--activation", "write a call such as `silu(norm(x))`"),
            (self.nan_to_zero, "--nan-to-zero", "write `if v == v { v } else { 0 }`"),
            (self.scale_offset.is_some(), "--scale-offset", "write `norm(x) * (1 + scale)`"),
            (self.out_dtype.is_some(), "--out-dtype", "write `y = norm(x) as bf16`"),
            (self.sum_dtype.is_some(), "--sum-dtype", "write `sum = (x + residual) as f32`"),
            (self.round_before_scale, "--round-before-scale", "write `norm(x) as bf16 * scale`"),
            (self.stats, "--stats", "add outputs such as `m = mean(x); v = var(x)`"),
            (self.step.is_some(), "--step", "leave it out, since a formula is done in one step"),
        ])
    }

    /// Each option comes with whether it is given, and what to do instead.
    pub fn refuse_beside_formula(&self, options: &[(bool, &str, &str)]) -> Result<()> {
        match options.iter().find(|(is_given, ..)| *is_given && self.formula.is_some()) {
            Some((_, option, fix)) => bail!("{option} cannot be used with --formula; {fix}"),
            None => Ok(()),
        }
    }
}

/// A mistake quotes its own part of the text. The usual message would repeat all of it, however long.
#[derive(Clone)]
struct FormulaParser;

impl TypedValueParser for FormulaParser {
    type Value = Formula;

    fn parse_ref(&self, command: &Command, arg: Option<&Arg>, value: &OsStr) -> Result<Formula, clap::Error> {
        let text = StringValueParser::new().parse_ref(command, arg, value)?;
        text.parse().map_err(|error| clap::Error::raw(ErrorKind::ValueValidation, format!("{error}\n")))
    }
}

fn axis(text: &str) -> Result<isize> {
    text.trim().parse().ok().context("give axes with commas between them, such as 1,2 or -1")
}

/// Reads a type. A mistake is told only of those that are `allowed` in this place.
pub fn one_of(allowed: &'static [DType]) -> impl Fn(&str) -> Result<DType> + Clone {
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
