//! What `run` does: a forward call and, given dy, a backward one on the statistics that the first saves.

use anyhow::Result;
use mvn_runtime::Role;

use crate::device::Device;
use crate::job::Job;
use crate::options::Options;
use crate::tensor::{Form, Forms, Tensor, Tensors};

/// Each statistic as the forward call writes it, and as the backward call reads it.
const SAVED: [(Role, Role); 2] = [(Role::Mean, Role::GivenMean), (Role::Rstd, Role::GivenRstd)];

pub struct Passes {
    forward: Job,
    backward: Option<Job>,
    /// Where sets are so short that their saved statistics would show in the memory, y makes way for them and is
    /// computed again by this call.
    repeated: Option<Job>,
    wants_statistics: bool,
}

impl Passes {
    pub fn new(options: &Options, inputs: &Forms, wants_sum: bool) -> Result<Self> {
        let (job, wants_statistics) = (Job::new(options, inputs, wants_sum)?, options.stats);
        if !job.forms.contains_key(&Role::Dy) {
            return Ok(Self { forward: job, backward: None, repeated: None, wants_statistics });
        }
        let mut inputs = inputs.clone();
        inputs.retain(|role, _| !matches!(role, Role::Dy | Role::Dsum));
        let forward = Job::new(&Options { stats: true, ..options.clone() }, &inputs, wants_sum)?;
        let saved: usize = SAVED.iter().map(|(role, _)| forward.forms[role].bytes()).sum();
        let is_repeated = !wants_statistics && saved > forward.forms[&Role::X].bytes() / 2;
        let repeated = is_repeated.then(|| Job::new(options, &inputs, wants_sum)).transpose()?;
        Ok(Self { forward, backward: Some(job), repeated, wants_statistics })
    }

    /// The tensors that [`run`](Self::run) gives.
    pub fn forms(&self) -> Forms {
        let forms = self.forward.forms.iter().chain(self.backward.iter().flat_map(|job| &job.forms));
        forms.filter(|&(&role, _)| self.gives(role)).map(|(&role, form)| (role, form.clone())).collect()
    }

    fn gives(&self, role: Role) -> bool {
        match role {
            Role::Mean | Role::Rstd => self.wants_statistics,
            Role::GivenMean | Role::GivenRstd => self.backward.is_none(),
            _ => true,
        }
    }

    /// Lets y replace x, unless the backward call needs it.
    pub fn consume_x(&mut self) {
        if self.backward.is_none() {
            self.forward.consume_x();
        }
    }

    /// The inputs that `load` gives, and the results.
    pub fn run(&self, device: &Device, mut load: impl FnMut(Role, &Form) -> Result<Tensor>) -> Result<Tensors> {
        let mut tensors = self.forward.tensors(Tensors::new(), &mut load)?;
        device.run(&self.forward, &mut tensors)?;
        if let Some(backward) = &self.backward {
            rename(&mut tensors, SAVED);
            tensors.retain(|&role, _| role != Role::Y || self.repeated.is_none());
            tensors = backward.tensors(tensors, &mut load)?;
            device.run(backward, &mut tensors)?;
            rename(&mut tensors, SAVED.map(|(written, read)| (read, written)));
            tensors.retain(|&role, _| self.gives(role));
        }
        if let Some(repeated) = &self.repeated {
            tensors = repeated.tensors(tensors, load)?;
            device.run(repeated, &mut tensors)?;
        }
        Ok(tensors)
    }
}

fn rename(tensors: &mut Tensors, roles: impl IntoIterator<Item = (Role, Role)>) {
    for (from, to) in roles {
        if let Some(tensor) = tensors.remove(&from) {
            tensors.insert(to, tensor);
        }
    }
}
