//! `mvnorm bench`

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use mvn_runtime::cuda::Replay;
use mvn_runtime::cudarc::driver::CudaStream;
use mvn_runtime::cudarc::driver::sys::CUdevice_attribute;

use crate::declared::{Declared, Shape};
use crate::device::{Choice, upload, usable_gpu};
use crate::job::Job;
use crate::options::Options;
use crate::tensor::Tensors;
use crate::{console, random};

/// One replay touches this many times the L2 cache, so that no call finds its data there.
const CACHE_MULTIPLE: usize = 10;
/// The fewest and the most calls in a graph.
const CALLS: (usize, usize) = (4, 4096);
const ROUNDS: usize = 11;

#[derive(clap::Args)]
pub struct Bench {
    /// The shape of x, or of a formula's inputs, such as 64,4096
    #[arg(long)]
    shape: Shape,
    /// cuda[:N]
    #[arg(long, default_value = "cuda")]
    device: Choice,
    #[command(flatten)]
    declared: Declared,
    #[command(flatten)]
    options: Options,
}

impl Bench {
    pub fn execute(self) -> Result<()> {
        self.options.check()?;
        mvn_runtime::cpu::threads::ensure_pool();
        let job = Job::last(&self.options, &self.declared.forms(&self.shape, &self.options)?)?;
        ensure!(job.forms.values().all(|form| form.len() > 0), "an empty tensor launches nothing; give it elements");
        let context = match self.device {
            Choice::Auto => usable_gpu(0),
            Choice::Cuda(ordinal) => usable_gpu(ordinal),
            Choice::Cpu | Choice::Sim => bail!("bench times only GPUs; use --device cuda[:N]"),
        };
        let context = context.context("bench needs an NVIDIA GPU")?;
        let cache = context.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)? as usize;
        let bytes: usize = job.buffers().map(|(_, form)| form.bytes()).sum();
        let buffers = (CACHE_MULTIPLE * cache).div_ceil(bytes).clamp(1, CALLS.1);

        // Unlike a new stream, this one can be captured without cudarc adding events to every call.
        let [norm, copy] = measure(&context.per_thread_stream(), &job, bytes, buffers)?;
        let line = |name, us: f64| format!("{name:<6} {us:>10.2} us {:>9.1} GB/s", bytes as f64 / us / 1e3);
        let (gpu, ratio, norm, copy) = (context.name()?, norm / copy, line("mvnorm", norm), line("copy", copy));
        if buffers * bytes < 2 * cache {
            console::tell("note: the tensors are so small that they stay in the L2 cache");
        }
        console::print(format_args!(
            "{gpu}: {bytes} bytes a call, over {buffers} sets of buffers\n{norm}   {ratio:.2} times the copy\n{copy}\n"
        ))
    }
}

/// The median microseconds of a call, and of a copy that reads and writes as many `bytes`.
fn measure(stream: &Arc<CudaStream>, job: &Job, bytes: usize, buffers: usize) -> Result<[f64; 2]> {
    let mut prepared = job.norm.prepare(stream.context(), &job.layout)?.with_workspace(stream)?;
    let tensors = job.tensors(Tensors::new(), |job, operand| random::tensor(0, job, operand))?;
    let half = || stream.alloc_zeros::<u8>(bytes.div_ceil(2));
    let allocate = |_| Ok((upload(stream, job, &tensors)?, half()?, half()?));
    let mut sets =
        (0..buffers).map(allocate).collect::<Result<Vec<_>>>().context("cannot allocate the GPU's buffers")?;

    let calls = buffers.max(CALLS.0);
    let norm = Replay::capture(stream, calls, |call| {
        prepared.launch(stream, job.args(job.numbers(&tensors), sets[call % buffers].0.iter_mut()))
    })?;
    let copy = Replay::capture(stream, calls, |call| {
        let (_, from, to) = &mut sets[call % buffers];
        stream.memcpy_dtod(from, to)
    })?;

    // The two take turns, so that a change of the GPU's clock reaches both.
    let mut samples = [[0.0; ROUNDS]; 2];
    for round in 0..ROUNDS {
        for (replay, samples) in [&norm, &copy].into_iter().zip(&mut samples) {
            samples[round] = replay.microseconds(1)?;
        }
    }
    Ok(samples.map(|mut samples| *samples.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1))
}
