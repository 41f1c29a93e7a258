//! Hands a call's numbers and memory to an operation that is prepared for a GPU.

use mvn_runtime::cuda::{self, Raw, RawBuffer};
use mvn_runtime::cudarc::driver::sys;
use mvn_runtime::{Args, Buffer, DType, Formula};
use pyo3::prelude::*;

use crate::dlpack::Memory;
use crate::error;
use crate::name::Name;
use crate::tensors::Tensors;

/// All that a prepared operation leaves open.
pub struct Call<'a> {
    pub formula: Option<Formula>,
    pub tensors: Tensors<'a>,
    pub epsilon: f32,
    pub alpha: Option<f32>,
    pub batch: Option<usize>,
}

impl Call<'_> {
    /// With its numbers, and no buffers yet.
    pub fn args<B: Buffer>(&self) -> Args<B> {
        let args = self.formula.as_ref().map_or_else(Args::new, Args::of).epsilon(self.epsilon);
        let args = self.tensors.scalars.iter().fold(args, |args, &(name, value)| args.scalar(name.text, value));
        self.batch.into_iter().fold(self.alpha.into_iter().fold(args, Args::alpha), Args::batch)
    }
}

pub fn on_gpu(prepared: &cuda::Prepared, stream: usize, call: &Call, workspace: Option<&Memory>) -> PyResult<()> {
    let raw = |tensor: &Memory| Raw::<u8>::new(tensor.address as u64, tensor.bytes);
    let mut args = workspace.into_iter().map(raw).fold(call.args(), Args::workspace);
    for tensor in &call.tensors.memory {
        args = with_raw(args, tensor.name, tensor.dtype, raw(tensor));
    }
    // SAFETY: the stream and the memory are the array library's, which orders later uses and frees on that stream.
    unsafe { prepared.launch_raw(stream as _, args) }.map_err(error)
}

#[inline]
pub fn with_raw(args: Args<RawBuffer>, name: Name, dtype: DType, raw: Raw<u8>) -> Args<RawBuffer> {
    if name.is_output() {
        args.output_bytes_of(name.text, dtype, raw)
    } else {
        args.input_bytes_of(name.text, dtype, raw)
    }
}

pub fn wait(stream: usize) -> PyResult<()> {
    // SAFETY: the stream has just taken a launch.
    unsafe { sys::cuStreamSynchronize(stream as _) }.result().map_err(|cause| error(mvn_runtime::Error::from(cause)))
}

/// Nothing tells when a graph is dropped, so a kernel that one has captured is never unloaded.
pub fn keep_if_captured(prepared: &cuda::Prepared, stream: usize) {
    if stream == 0 {
        return;
    }
    let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    // SAFETY: the stream has just taken a launch. A failure leaves the status as it is.
    let _ = unsafe { sys::cuStreamIsCapturing(stream as _, &mut status) };
    if status == sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE {
        prepared.keep_kernels();
    }
}
