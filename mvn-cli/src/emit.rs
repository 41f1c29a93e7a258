//! `mvnorm emit`

use anyhow::{Context, Result};
use mvn_runtime::Gpu;

use crate::console;
use crate::declared::{Declared, Shape};
use crate::job::Job;
use crate::options::Options;

#[derive(clap::Args)]
pub struct Emit {
    /// The shape of x, or of a formula's inputs, such as 64,4096
    #[arg(long)]
    shape: Shape,
    /// The GPU architecture, from sm_75 up
    #[arg(long, default_value = "sm_90", value_parser = architecture)]
    arch: Gpu,
    #[command(flatten)]
    declared: Declared,
    #[command(flatten)]
    options: Options,
}

impl Emit {
    pub fn execute(self) -> Result<()> {
        self.options.check()?;
        let job = Job::last(&self.options, &self.declared.forms(&self.shape, &self.options)?)?;
        console::print(job.norm.ptx(&self.arch, &job.layout)?)
    }
}

fn architecture(text: &str) -> Result<Gpu> {
    let sm = text.strip_prefix("sm_").unwrap_or(text).parse().context("name an architecture such as sm_90")?;
    Ok(Gpu::typical(sm)?)
}
