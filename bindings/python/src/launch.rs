//! Hands tensors' memory to a prepared operation.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::{process, ptr, slice};

use mvn_runtime::cuda::{self, Raw, RawBuffer};
use mvn_runtime::cudarc::driver::sys;
use mvn_runtime::{Args, Buffer, DType, Role, cpu};
use pyo3::prelude::*;
use rayon::ThreadPool;

use crate::cache::Entry;
use crate::dlpack::Memory;
use crate::error;

/// What a call has besides its tensors.
pub struct Numbers {
    pub epsilon: f32,
    pub alpha: Option<f32>,
    pub batch: Option<usize>,
}

impl Numbers {
    fn args<B: Buffer>(&self) -> Args<B> {
        let args = self.alpha.into_iter().fold(Args::new().epsilon(self.epsilon), Args::alpha);
        self.batch.into_iter().fold(args, Args::batch)
    }
}

pub fn on_cpu(python: Python<'_>, prepared: &cpu::Prepared, tensors: &[Memory], numbers: &Numbers) -> PyResult<()> {
    let mut args = numbers.args();
    for &Memory { role, dtype, address, bytes, .. } in tensors {
        let start = if bytes == 0 { ptr::dangling_mut() } else { ptr::with_exposed_provenance_mut::<u8>(address) };
        // SAFETY: `tensors` keeps the memory alive, and the package makes each output afresh for the call.
        args = unsafe {
            if role.is_output() {
                args.output_bytes(role, dtype, slice::from_raw_parts_mut(start, bytes))
            } else {
                args.input_bytes(role, dtype, slice::from_raw_parts(start, bytes))
            }
        };
    }
    let pool = pool_after_fork();
    let run = || prepared.run(args);
    python.detach(|| if let Some(pool) = pool { pool.install(run) } else { run() }).map_err(error)
}

/// A forked child has none of the threads of its parent's pool, and would wait for them for ever.
fn pool_after_fork() -> Option<&'static ThreadPool> {
    static FIRST_USER: OnceLock<u32> = OnceLock::new();
    static POOL: Mutex<Option<(u32, Option<&ThreadPool>)>> = Mutex::new(None);
    let id = process::id();
    if id == *FIRST_USER.get_or_init(|| id) {
        return None;
    }
    let mut pool = POOL.lock().unwrap_or_else(PoisonError::into_inner);
    if pool.is_none_or(|(owner, _)| owner != id) {
        *pool = Some((id, cpu::threads::builder().build().ok().map(|pool| &*Box::leak(Box::new(pool)))));
    }
    let pool = pool.and_then(|(_, pool)| pool);
    if pool.is_none() {
        cpu::threads::work_alone();
    }
    pool
}

pub fn on_gpu(prepared: &cuda::Prepared, stream: usize, tensors: &[Memory], numbers: &Numbers) -> PyResult<()> {
    let mut args = numbers.args();
    for &Memory { role, dtype, address, bytes, .. } in tensors {
        args = with_raw(args, role, dtype, Raw::new(address as u64, bytes));
    }
    // SAFETY: the stream and the memory are the array library's, which orders later uses and frees on that stream.
    unsafe { prepared.launch_raw(stream as _, args) }.map_err(error)
}

#[inline]
pub fn with_raw(args: Args<RawBuffer>, role: Role, dtype: DType, raw: Raw<u8>) -> Args<RawBuffer> {
    if role.is_output() { args.output_bytes(role, dtype, raw) } else { args.input_bytes(role, dtype, raw) }
}

pub fn wait(stream: usize) -> PyResult<()> {
    // SAFETY: the stream has just taken a launch.
    unsafe { sys::cuStreamSynchronize(stream as _) }.result().map_err(|cause| error(mvn_runtime::Error::from(cause)))
}

/// Nothing tells when a graph is dropped, so an operation that one has captured is never unloaded.
pub fn keep_if_captured(entry: &Arc<Entry>, stream: usize) {
    if stream == 0 || entry.is_captured.load(Ordering::Relaxed) {
        return;
    }
    let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    // SAFETY: the stream has just taken a launch. A failure leaves the status as it is.
    let _ = unsafe { sys::cuStreamIsCapturing(stream as _, &mut status) };
    if status == sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE {
        entry.is_captured.store(true, Ordering::Relaxed);
        std::mem::forget(entry.clone());
    }
}
