//! Finds the CUDA context that a call's stream belongs to, and leaves the thread's own as it was.

use std::collections::BTreeMap;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use mvn_runtime::cudarc::driver::{CudaContext, result, sys};
use mvn_runtime::{Error, cuda};

/// Streams up to this one belong to whichever context is current.
const PER_THREAD_STREAM: usize = 2;

/// Where a call's work goes: a GPU's primary context, a green one or any other.
pub struct Target {
    pub stream: usize,
    /// Unlike the context's address, it is never reused.
    pub id: u64,
    ordinal: usize,
    context: sys::CUcontext,
    /// Array libraries take it for their current device, and for the owner of stream 0.
    current: sys::CUcontext,
}

impl Target {
    pub fn of(ordinal: usize, stream: usize) -> Result<Self, Error> {
        load_driver()?;
        let current = result::ctx::get_current()?.unwrap_or(null_mut());
        let (mut context, mut device, mut id) = (current, 0, 0);
        // SAFETY: each call writes one value, and the stream is the array library's.
        unsafe {
            if stream > PER_THREAD_STREAM {
                sys::cuStreamGetCtx(stream as _, &mut context).result()?;
            } else if sys::cuCtxGetDevice(&mut device).result().is_err() || device != result::device::get(ordinal as _)?
            {
                context = primary(ordinal)?;
            }
            sys::cuCtxGetId(context, &mut id).result()?;
        }
        Ok(Self { stream, id, ordinal, context, current })
    }

    /// The context as cudarc knows it. Dropping that would destroy it, so one is kept for each that is met.
    pub fn context(&self) -> Result<Arc<CudaContext>, Error> {
        static MET: Mutex<BTreeMap<u64, Arc<CudaContext>>> = Mutex::new(BTreeMap::new());
        let mut met = MET.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(context) = met.get(&self.id) {
            return Ok(context.clone());
        }
        let device = result::device::get(self.ordinal as _)?;
        // SAFETY: the context is of this GPU, and is used only while a stream or the thread shows it to be alive.
        let context = unsafe { CudaContext::from_raw_context(self.ordinal, device, self.context) }?;
        met.insert(self.id, context.clone());
        Ok(context)
    }

    /// Puts back the thread's context, which preparing and launching may have changed.
    pub fn restore(&self) {
        if self.context != self.current {
            // SAFETY: the context was current a moment ago.
            let _ = unsafe { sys::cuCtxSetCurrent(self.current) };
        }
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        self.restore();
    }
}

fn load_driver() -> Result<(), Error> {
    static DRIVER: OnceLock<Result<(), Error>> = OnceLock::new();
    // No GPU has this number, so the driver is checked and loaded without a context being made.
    let load = || match cuda::open(usize::MAX) {
        Ok(_) | Err(Error::NoGpu { .. }) => Ok(()),
        Err(cause) => Err(cause),
    };
    DRIVER.get_or_init(load).clone()
}

/// It is retained for good, as CUDA's runtime does.
fn primary(ordinal: usize) -> Result<sys::CUcontext, Error> {
    static RETAINED: Mutex<BTreeMap<usize, Arc<CudaContext>>> = Mutex::new(BTreeMap::new());
    let mut retained = RETAINED.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(context) = retained.get(&ordinal) {
        return Ok(context.cu_ctx());
    }
    let current = result::ctx::get_current()?.unwrap_or(null_mut());
    let context = retained.entry(ordinal).or_insert(cuda::open(ordinal)?);
    // SAFETY: the context was current a moment ago.
    unsafe { result::ctx::set_current(current) }?;
    Ok(context.cu_ctx())
}
