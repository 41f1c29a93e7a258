//! What `run` does: a forward call and, given dy, a backward one on the statistics that the first saves.

use anyhow::Result;
use mvn_codegen::Operand;
use mvn_runtime::Role;

use crate::device::Device;
use crate::job::Job;
use crate::options::Options;
use crate::tensor::{Forms, Tensor, Tensors};

pub struct Passes {
    pub forward: Job,
    pub backward: Option<Job>,
    /// Each statistic as the forward call writes it, and as the backward call reads it.
    pub saved: Vec<(Operand, Operand)>,
    /// The outputs that the user gets.
    pub results: Forms,
    /// Where sets are so short that their saved statistics would show in the memory, y makes way for them and is
    /// computed again by this call.
    repeated: Option<Job>,
}

impl Passes {
    pub fn new(options: &Options, inputs: &Forms, wants_sum: bool) -> Result<Self> {
        let job = Job::new(options, inputs, wants_sum)?;
        let mut passes =
            Self { forward: job, backward: None, saved: Vec::new(), results: Forms::new(), repeated: None };
        if passes.forward.problem.spec.is_backward() {
            let mut inputs = inputs.clone();
            inputs.retain(|&operand, _| !matches!(options.role(operand), Some(Role::Dy | Role::Dsum)));
            let forward = Job::new(&Options { stats: true, ..options.clone() }, &inputs, wants_sum)?;
            let saved = [(Role::Mean, Role::GivenMean), (Role::Rstd, Role::GivenRstd)];
            passes.saved = saved.map(|(written, read)| (written.into(), read.into())).into();
            let bytes: usize = passes.saved.iter().map(|(written, _)| forward.forms[written].bytes()).sum();
            let is_repeated = !options.stats && bytes > forward.forms[&Role::X.into()].bytes() / 2;
            passes.repeated = is_repeated.then(|| Job::new(options, &inputs, wants_sum)).transpose()?;
            passes.backward = Some(std::mem::replace(&mut passes.forward, forward));
        }
        let is_wanted = |operand| match options.role(operand) {
            Some(Role::Mean | Role::Rstd) => options.stats,
            Some(Role::Sum) => wants_sum,
            _ => true,
        };
        for job in passes.backward.iter().chain([&passes.forward]) {
            let wanted = job.problem.spec.outputs().such_that(is_wanted);
            passes.results.extend(wanted.map(|output| (output, job.forms[&output].clone())));
        }
        Ok(passes)
    }

    /// Lets outputs replace inputs, unless the backward call needs those.
    pub fn consume_inputs(&mut self) {
        if self.backward.is_none() {
            self.forward.consume_inputs();
        }
    }

    /// The inputs that `load` gives, and the results.
    pub fn run(&self, device: &Device, mut load: impl FnMut(&Job, Operand) -> Result<Tensor>) -> Result<Tensors> {
        let mut tensors = self.forward.tensors(Tensors::new(), &mut load)?;
        device.run(&self.forward, &mut tensors)?;
        if let Some(backward) = &self.backward {
            self.saved.iter().for_each(|&(written, read)| rename(&mut tensors, written, read));
            tensors.retain(|&operand, _| self.repeated.as_ref().is_none_or(|job| !job.writes(operand)));
            tensors = backward.tensors(tensors, &mut load)?;
            device.run(backward, &mut tensors)?;
            for &(written, read) in &self.saved {
                rename(&mut tensors, read, written);
                tensors.retain(|&operand, _| operand != written || self.results.contains_key(&written));
            }
        }
        if let Some(repeated) = &self.repeated {
            tensors = repeated.tensors(tensors, load)?;
            device.run(repeated, &mut tensors)?;
        }
        Ok(tensors)
    }
}

fn rename(tensors: &mut Tensors, from: Operand, to: Operand) {
    if let Some(tensor) = tensors.remove(&from) {
        tensors.insert(to, tensor);
    }
}
