//! `mvnorm bench`

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use mvn_runtime::cudarc::driver::sys::{CUdevice_attribute, CUevent, CUevent_flags, CUresult, culib};
use mvn_runtime::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use mvn_runtime::cudarc::driver::{CudaEvent, CudaGraph, CudaStream};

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
    let norm = capture(stream, calls, |call| {
        Ok(prepared.launch(stream, job.args(job.numbers(&tensors), sets[call % buffers].0.iter_mut()))?)
    })?;
    let copy = capture(stream, calls, |call| {
        let (_, from, to) = &mut sets[call % buffers];
        Ok(stream.memcpy_dtod(from, to)?)
    })?;

    // The two take turns, so that a change of the GPU's clock reaches both.
    let mut samples = [[0.0; ROUNDS]; 2];
    for round in 0..ROUNDS {
        for (graph, samples) in [&norm, &copy].into_iter().zip(&mut samples) {
            samples[round] = replay_microseconds(stream, graph)? / calls as f64;
        }
    }
    Ok(samples.map(|mut samples| *samples.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1))
}

fn capture(stream: &Arc<CudaStream>, calls: usize, mut queue: impl FnMut(usize) -> Result<()>) -> Result<CudaGraph> {
    // The driver may load code on first use, which is best done outside a capture.
    queue(0)?;
    stream.synchronize()?;
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    let queued = (0..calls).try_for_each(queue);
    let graph = stream.end_capture(CUgraphInstantiate_flags(0));
    queued?;
    graph?.context("the driver captured no graph")
}

fn replay_microseconds(stream: &CudaStream, graph: &CudaGraph) -> Result<f64> {
    let timed_event = || stream.context().new_event(Some(CUevent_flags::CU_EVENT_DEFAULT));
    let (start, end) = (timed_event()?, timed_event()?);
    // The first replay keeps the GPU busy while the timed one is queued.
    graph.launch()?;
    start.record(stream)?;
    graph.launch()?;
    end.record(stream)?;
    end.synchronize()?;
    Ok(f64::from(milliseconds_between(&start, &end)?) * 1e3)
}

/// Built for CUDA 12.8 or later, cudarc calls a newer function for this, and panics on a driver that lacks it.
#[allow(unsafe_code)]
fn milliseconds_between(start: &CudaEvent, end: &CudaEvent) -> Result<f32> {
    type ElapsedTime = unsafe extern "C" fn(*mut f32, CUevent, CUevent) -> CUresult;
    let mut milliseconds = 0.0;
    // SAFETY: this is the function's documented signature, and both events are alive.
    unsafe {
        let elapsed_time = culib().get::<ElapsedTime>("cuEventElapsedTime")?;
        elapsed_time(&mut milliseconds, start.cu_event(), end.cu_event()).result()?;
    }
    Ok(milliseconds)
}
