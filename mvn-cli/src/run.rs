//! `mvnorm run`

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::ArgGroup;
use mvn_codegen::Operand;

use crate::declared::{Declared, Shape};
use crate::device::{Choice, Device};
use crate::files::{Destination, Source};
use crate::options::Options;
use crate::steps::Steps;
use crate::tensor::Forms;
use crate::{check, console, random};

#[derive(clap::Args)]
#[command(group(ArgGroup::new("source").required(true).args(["input", "random"])))]
pub struct Run {
    /// A .npy array, or a .safetensors file with a formula's inputs and any dNAME of its outputs, or x and any of scale, bias, residual, out_scale, dy and dsum
    #[arg(conflicts_with_all = ["Declared", "seed"])]
    input: Option<PathBuf>,
    /// A .npy file for one result, or a .safetensors file for every result
    #[arg(short, long)]
    output: Option<PathBuf>,
    /// Use random inputs of this shape, such as 64,4096; implies --check
    #[arg(long, value_name = "SHAPE")]
    random: Option<Shape>,
    /// The seed of --random
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// auto, cuda[:N], cpu, or sim for the simulator of an H100
    #[arg(long, default_value = "auto")]
    device: Choice,
    /// Print the largest error against f64, and fail if it exceeds the bound
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    declared: Declared,
    #[command(flatten)]
    options: Options,
}

impl Run {
    pub fn execute(self) -> Result<()> {
        self.options.check()?;
        // Before the tensors take the memory that threads need.
        mvn_runtime::cpu::threads::ensure_pool();
        let checks = self.check || self.random.is_some();
        if self.output.is_none() && !checks {
            bail!("there is nowhere to put the result; add -o OUTPUT, or --check");
        }
        let destination = self.output.as_deref().map(Destination::new).transpose()?;
        let source = self.input.as_deref().map(|path| Source::open(path, &self.options)).transpose()?;
        let wants_sum = destination.as_ref().is_none_or(Destination::holds_every_result);
        let mut steps = Steps::new(&self.options, &self.inputs(source.as_ref())?, wants_sum)?;
        let name = |operand: &Operand| self.options.name(*operand);
        if let Some(destination) = &destination {
            destination
                .accepts(&steps.results.iter().map(|(result, form)| (name(result), form)).collect::<Vec<_>>())?;
        }
        if !checks {
            steps.consume_inputs();
        }

        // Notes wait until no mistake can follow them, so that a mistake gives one message.
        let mut notes = Vec::new();
        let device = Device::open(self.device, &mut notes)?;
        let tensors = steps.run(&device, |job, operand| match &source {
            Some(source) => source.read(operand, &mut notes),
            None => random::tensor(self.seed, job, operand),
        })?;
        let report = checks.then(|| check::compare(&self.options, &steps, &tensors)).transpose()?;
        if let Some(destination) = destination.filter(|_| report.as_ref().is_none_or(check::Report::passes)) {
            destination.write(steps.results.keys().map(|result| (name(result), &tensors[result])).collect())?;
        }
        notes.iter().for_each(console::tell);
        report.map_or(Ok(()), |report| console::print(&report).and(report.verdict()))
    }

    fn inputs(&self, source: Option<&Source>) -> Result<Forms> {
        match (source, &self.random) {
            (Some(source), _) => Ok(source.forms()),
            (None, Some(shape)) => self.declared.forms(shape, &self.options),
            (None, None) => bail!("there is no input; name a file, or add --random SHAPE"),
        }
    }
}
