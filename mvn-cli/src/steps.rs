//! What `run` does: a forward call and, given gradients, a backward one on the statistics that the first saves.

use anyhow::Result;
use mvn_codegen::Operand;
use mvn_runtime::Role;

use crate::call::Call;
use crate::device::Device;
use crate::job::Job;
use crate::options::Options;
use crate::tensor::{Forms, Tensor, Tensors};

pub struct Steps {
    pub forward: Job,
    pub backward: Option<Job>,
    /// Each tensor of statistics as the forward call writes it, and as the backward call reads it.
    pub saved: Vec<(Operand, Operand)>,
    /// The outputs that the user gets.
    pub results: Forms,
    /// Where sets are so short that their saved statistics would show in the memory, the outputs make way for them
    /// and are computed again by this call.
    repeated: Option<Job>,
}

impl Steps {
    pub fn new(options: &Options, inputs: &Forms, wants_sum: bool) -> Result<Self> {
        let job = |call| Job::new(options, inputs, call, wants_sum);
        let forward = job(Call::last(options, inputs))?;
        let mut steps = Self { forward, backward: None, saved: Vec::new(), results: Forms::new(), repeated: None };
        if steps.forward.problem.spec.is_backward() {
            let saving = job(Call::Saving)?;
            steps.saved = options.saved().into_iter().filter(|&(written, _)| saving.writes(written)).collect();
            let bytes: usize = steps.saved.iter().map(|(written, _)| saving.forms[written].bytes()).sum();
            let lead = saving.forms[&saving.problem.spec.lead()].bytes();
            steps.repeated = (!options.stats && bytes > lead / 2).then(|| job(Call::Forward)).transpose()?;
            steps.backward = Some(std::mem::replace(&mut steps.forward, saving));
        }
        let is_wanted = |operand| match options.role(operand) {
            Some(Role::Mean | Role::Rstd) => options.stats,
            Some(Role::Sum) => wants_sum,
            _ => operand != Operand::SAVED,
        };
        for job in steps.backward.iter().chain([&steps.forward]) {
            let wanted = job.problem.spec.outputs().such_that(is_wanted);
            steps.results.extend(wanted.map(|output| (output, job.forms[&output].clone())));
        }
        Ok(steps)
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
            let is_repeated = |operand| self.repeated.as_ref().is_some_and(|job| job.writes(operand));
            tensors.retain(|&operand, _| backward.forms.contains_key(&operand) || !is_repeated(operand));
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
