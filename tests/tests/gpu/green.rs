//! Green contexts, which are parts of a GPU.

use std::ffi::c_void;
use std::ptr::{null, null_mut};

use mvn_runtime::DType::F16;
use mvn_runtime::cuda::{self, Prepared};
use mvn_runtime::cudarc::driver::result;
use mvn_runtime::cudarc::driver::sys::{self, CUcontext, CUresult, CUstream};
use mvn_runtime::half::f16;
use mvn_runtime::{Args, Error, Role};
use mvn_tests::{Buffers, Case, judge};

use crate::card::{Call, alone, context};

/// Calls a function of CUDA 12.4, which cudarc may not be built for.
macro_rules! driver {
    ($name:ident($($argument:expr => $type:ty),*)) => {
        sys::culib().get::<unsafe extern "C" fn($($type),*) -> CUresult>(stringify!($name)).unwrap()($($argument),*)
            .result()
            .unwrap()
    };
}

type Handle = *mut c_void;
type Resource = [u64; 18];

struct Green {
    handle: Handle,
    context: CUcontext,
    stream: CUstream,
}

impl Green {
    /// With `flags` of 1, its multiprocessors need not be able to form clusters.
    fn new(multiprocessors: u32, flags: u32) -> Self {
        let (device, mut all, mut part) = (context().cu_device(), Resource::default(), Resource::default());
        let (mut description, mut green) =
            (null_mut(), Self { handle: null_mut(), context: null_mut(), stream: null_mut() });
        // SAFETY: these are the documented signatures.
        unsafe {
            driver!(cuDeviceGetDevResource(device => i32, &mut all => *mut Resource, 1 => u32));
            driver!(cuDevSmResourceSplitByCount(&mut part => *mut Resource, &mut 1 => *mut u32, &all => *const Resource,
                null() => *const Resource, flags => u32, multiprocessors => u32));
            driver!(cuDevResourceGenerateDesc(&mut description => *mut Handle, &mut part => *mut Resource, 1 => u32));
            driver!(cuGreenCtxCreate(&mut green.handle => *mut Handle, description => Handle, device => i32, 1 => u32));
            driver!(cuCtxFromGreenCtx(&mut green.context => *mut CUcontext, green.handle => Handle));
            driver!(cuGreenCtxStreamCreate(&mut green.stream => *mut CUstream, green.handle => Handle, 1 => u32, 0 => i32));
        }
        green
    }

    fn make_current(&self) {
        // SAFETY: the context is alive.
        unsafe { result::ctx::set_current(self.context) }.unwrap();
    }
}

impl Drop for Green {
    fn drop(&mut self) {
        context().bind_to_thread().unwrap();
        // SAFETY: nothing uses either any more.
        unsafe {
            result::stream::destroy(self.stream).unwrap();
            driver!(cuGreenCtxDestroy(self.handle => Handle));
        }
    }
}

/// A whole H100 gives the first two clusters of 16, and the last a cooperative launch.
fn cases() -> [Case; 3] {
    [
        Case::planar("groups", F16, &[2, 320, 64, 64], 32),
        Case::layer("long rows", F16, &[4, 1 << 16]),
        Case::layer("a row across the GPU", F16, &[1, 9 << 19]),
    ]
}

/// Launches with the green context current or not, waits for `stream` alone, and judges the result.
fn run(case: &Case, prepared: &Prepared, stream: CUstream, current: Option<&Green>) -> Result<(), Error> {
    let before = Buffers::new(case);
    let mut call = Call::upload(&context().new_stream()?, prepared, case, &before)?;
    let [x, y] = [Role::X, Role::Y].map(|role| call.raw::<f16>(role));
    let args = Args::new().x(x).y(y).workspace(call.raw_workspace());
    current.inspect(|green| green.make_current());
    // SAFETY: `call` keeps the buffers until the stream is idle.
    unsafe {
        prepared.launch_raw(stream, args)?;
        assert_eq!(result::ctx::get_current()?, Some(current.map_or(context().cu_ctx(), |green| green.context)));
        result::stream::synchronize(stream)?;
    }
    assert_eq!(judge(case, &before, &call.download()?), Ok(()), "{}", case.name);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn an_operation_that_is_prepared_in_a_green_context_runs_there() {
    let _turn = alone();
    let most = (cuda::describe(&context()).unwrap().multiprocessors - 12) / 8 * 8;
    for (multiprocessors, flags) in [(16, 0), (most, 0), (most / 3, 1), (most, 1)] {
        let green = Green::new(multiprocessors, flags);
        for case in cases() {
            green.make_current();
            assert_eq!(cuda::describe(&context()).unwrap().multiprocessors, multiprocessors);
            let prepared = case.norm().prepare(&context(), &case.layout()).unwrap();
            assert_eq!(result::ctx::get_current(), Ok(Some(green.context)));
            let primary = context().new_stream().unwrap();
            for (stream, current) in
                [(null_mut(), Some(&green)), (green.stream, None), (primary.cu_stream(), Some(&green))]
            {
                run(&case, &prepared, stream, current).unwrap();
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_portable_operation_runs_on_a_green_stream_where_another_may_be_refused() {
    let (_turn, green) = (alone(), Green::new(16, 0));
    for case in cases() {
        let prepare = |portable| case.norm().portable(portable).prepare(&context(), &case.layout()).unwrap();
        assert!(matches!(run(&case, &prepare(false), green.stream, None), Ok(()) | Err(Error::Partition)));
        run(&case, &prepare(true), green.stream, None).unwrap();
    }
}
