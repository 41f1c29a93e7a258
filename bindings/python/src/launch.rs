//! Hands a call's numbers and memory to an operation that is prepared for a GPU.

use std::sync::Arc;

use mvn_codegen::Operand;
use mvn_runtime::__private::Argument;
use mvn_runtime::cuda::{self, Raw, RawBuffer};
use mvn_runtime::cudarc::driver::sys;
use mvn_runtime::{Args, Buffer, DType, Output};
use pyo3::prelude::*;

use crate::cache::Entry;
use crate::dlpack::{Form, Memory};
use crate::error;

/// A prepared operation with all that it leaves open, but for the memory.
pub struct Call {
    pub entry: Arc<Entry>,
    pub forms: Vec<Form>,
    pub scalars: Vec<(Operand, f32)>,
    pub epsilon: f32,
    pub alpha: Option<f32>,
    pub batch: Option<usize>,
}

impl Call {
    /// With its numbers, and no buffers yet.
    #[inline(always)]
    pub fn args<B: Buffer>(&self) -> Args<B> {
        let mut args = self.entry.problem.formula.as_ref().map_or_else(Args::new, Args::of).epsilon(self.epsilon);
        if let Some(alpha) = self.alpha {
            args = args.alpha(alpha);
        }
        if let Some(batch) = self.batch {
            args = args.batch(batch);
        }
        self.scalars.iter().for_each(|&(operand, value)| args.put(operand, Argument::Scalar(value)));
        args
    }
}

pub fn on_gpu<'a>(
    prepared: &cuda::Prepared,
    stream: usize,
    call: &Call,
    memory: impl Iterator<Item = &'a Memory<'a>>,
) -> PyResult<()> {
    let mut args = call.args();
    for &Memory { name, dtype, address, bytes, .. } in memory {
        args.put(name.operand, raw_argument(dtype, address as u64, bytes));
    }
    // SAFETY: the stream and the memory are the array library's, which orders later uses and frees on that stream.
    unsafe { prepared.launch_raw(stream as _, args) }.map_err(error)
}

/// It is the same whether it is read or written.
#[inline]
pub fn raw_argument(dtype: DType, address: u64, bytes: usize) -> Argument<RawBuffer> {
    Argument::Tensor(dtype, Raw::<u8>::new(address, bytes).into_output())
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
