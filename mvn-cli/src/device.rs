//! Chooses a device, and runs a job on it.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use mvn_codegen::Operand;
use mvn_runtime::cudarc::driver::{CudaContext, CudaSlice, CudaStream};
use mvn_runtime::{Args, Cpu, Error, Gpu, HostBuffer, Simulator, cuda};

use crate::job::Job;
use crate::tensor::Tensors;

#[derive(Clone, Copy, PartialEq)]
pub enum Choice {
    Auto,
    Cuda(usize),
    Cpu,
    Sim,
}

impl std::str::FromStr for Choice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "auto" => Ok(Self::Auto),
            "cuda" => Ok(Self::Cuda(0)),
            "cpu" => Ok(Self::Cpu),
            "sim" => Ok(Self::Sim),
            _ => (text.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok()).map(Self::Cuda))
                .ok_or("choose auto, cuda, cuda:N, cpu or sim"),
        }
    }
}

pub enum Device {
    Cuda(Arc<CudaContext>),
    Cpu,
    Sim,
}

impl Device {
    /// An automatic choice is explained in `notes`.
    pub fn open(choice: Choice, notes: &mut Vec<String>) -> Result<Self> {
        Ok(match choice {
            Choice::Cuda(ordinal) => Self::Cuda(cuda::open(ordinal)?),
            Choice::Cpu => Self::Cpu,
            Choice::Sim => Self::Sim,
            Choice::Auto => match usable_gpu(0) {
                Ok(context) => {
                    notes.push(format!("device: cuda:0 ({})", context.name()?));
                    Self::Cuda(context)
                }
                Err(reason) => {
                    notes.push(format!("device: cpu ({reason})"));
                    Self::Cpu
                }
            },
        })
    }

    /// Tensors that are not the job's are left alone.
    pub fn run(&self, job: &Job, tensors: &mut Tensors) -> Result<()> {
        match self {
            Self::Cpu => job.norm.prepare(&Cpu, &job.layout)?.run(on_host(job, tensors))?,
            Self::Sim => drop(job.norm.prepare(&Simulator::default(), &job.layout)?.run(on_host(job, tensors))?),
            Self::Cuda(context) => run_on_gpu(context, job, tensors)?,
        }
        Ok(())
    }
}

fn on_host<'a>(job: &Job, tensors: &'a mut Tensors) -> Args<HostBuffer<'a>> {
    job.args(job.numbers(tensors), tensors.iter_mut().map(|(operand, tensor)| (operand, tensor.bytes_mut())))
}

/// A GPU that can run the kernels, or briefly why there is none.
pub fn usable_gpu(ordinal: usize) -> Result<Arc<CudaContext>> {
    let context = cuda::open(ordinal).map_err(|error| match error {
        Error::NoDriver { .. } => anyhow!("no NVIDIA driver was found"),
        Error::NoGpu { ordinal, count } => anyhow!("there is no GPU {ordinal}: the driver sees {count}"),
        error => anyhow!("{error}"),
    })?;
    Gpu::typical(cuda::describe(&context)?.sm)?;
    Ok(context)
}

fn run_on_gpu(context: &Arc<CudaContext>, job: &Job, tensors: &mut Tensors) -> Result<(), Error> {
    let stream = context.default_stream();
    let mut prepared = job.norm.prepare(context, &job.layout)?.with_workspace(&stream)?;
    let mut buffers = upload(&stream, job, tensors)?;
    prepared.launch(&stream, job.args(job.numbers(tensors), buffers.iter_mut()))?;
    for (operand, tensor) in
        tensors.iter_mut().filter(|(operand, tensor)| job.writes(**operand) && tensor.form.len() > 0)
    {
        if let Some(buffer) = buffers.get(operand) {
            stream.memcpy_dtoh(buffer, tensor.bytes_mut())?;
        }
    }
    Ok(stream.synchronize()?)
}

/// A copy of each of the job's tensors on the GPU. Outputs are copied too, since one may hold an input.
pub fn upload(
    stream: &Arc<CudaStream>,
    job: &Job,
    tensors: &Tensors,
) -> Result<BTreeMap<Operand, CudaSlice<u8>>, Error> {
    // The driver does not allocate zero bytes.
    let copy = |bytes: &[u8]| if bytes.is_empty() { stream.alloc_zeros(1) } else { stream.clone_htod(bytes) };
    let used = tensors.iter().filter(|&(&operand, _)| job.problem.spec.has(operand));
    used.map(|(&operand, tensor)| Ok((operand, copy(tensor.bytes())?))).collect()
}
