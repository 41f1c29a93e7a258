//! Which context a thread's work goes to.
//!
//! Streams 0, 1 and 2 belong to the current context. A green context is a part of a GPU that shares the primary
//! context's memory and kernels, so a caller who has made one current means it, and it is never displaced by that one.

use std::ptr::null_mut;

use cudarc::driver::{CudaContext, result, sys};

use super::driver::driver;
use crate::Error;

/// The current context, if it is a green one of this GPU.
pub(super) fn current_green(device: sys::CUdevice) -> Result<Option<sys::CUcontext>, Error> {
    let (Some(stream_green_context), Some(current)) = (driver()?.stream_green_context, result::ctx::get_current()?)
    else {
        return Ok(None);
    };
    let (mut green, mut its_device) = (null_mut(), 0);
    // SAFETY: each writes one value. They fail only if the context was destroyed, and then nobody means it.
    let is_green_part = unsafe {
        stream_green_context(null_mut(), &mut green) == 0
            && !green.is_null()
            && sys::cuCtxGetDevice(&mut its_device).result().is_ok()
            && its_device == device
    };
    Ok(is_green_part.then_some(current))
}

/// Makes `context` current, unless it is a primary context and one of its green ones is.
#[inline]
pub(super) fn enter(context: &CudaContext) -> Result<(), Error> {
    let is_there = result::ctx::get_current()? == Some(context.cu_ctx())
        || (context.is_primary() && current_green(context.cu_device())?.is_some());
    Ok(if is_there { context.check_err() } else { context.bind_to_thread() }?)
}

/// Does something that binds the primary context of `device`, and then puts back a green one that was current.
pub(super) fn keeping_green<T>(device: sys::CUdevice, action: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
    let green = current_green(device)?;
    let outcome = action();
    if let Some(green) = green {
        // SAFETY: the context was current a moment ago.
        unsafe { result::ctx::set_current(green) }?;
    }
    outcome
}

/// Tells a context from every other that the process ever has. Addresses do not: the driver reuses them.
pub(super) fn current_id() -> Result<u64, Error> {
    let mut id = 0;
    // SAFETY: it writes one number, and null stands for the current context.
    unsafe { sys::cuCtxGetId(null_mut(), &mut id) }.result()?;
    Ok(id)
}
