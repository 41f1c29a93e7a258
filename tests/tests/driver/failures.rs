//! Each way in which a driver fails gives a typed error that says what to do.

use std::mem::ManuallyDrop;

use mvn_runtime::cudarc::driver::DriverError;
use mvn_runtime::cudarc::driver::sys::CUresult::{self, *};
use mvn_runtime::{Args, DType, Error, Layout, Norm, cuda, mvn_kernel};

use crate::harness::{Counts, with_stand_in, without_a_driver};

mvn_kernel! {
    struct Rows { norm: layer, dtype: f32, len: 64 }
}

#[track_caller]
fn assert_says(error: &Error, words: &str) {
    assert!(error.to_string().contains(words), "{error}");
}

fn prepare() -> Result<cuda::Prepared, Error> {
    Norm::layer().prepare(&cuda::open(0)?, &Layout::new(DType::F32, &[4, 64]))
}

/// With `function` failing, preparing gives an error that passes `test`. So does a macro's `load`, and nothing leaks.
fn when_failing(function: &str, status: CUresult, more: &[(&str, u32)], test: impl FnOnce(Error)) {
    with_stand_in(&[&[(function, status as u32)], more].concat(), || {
        let error = prepare().unwrap_err();
        assert_eq!(cuda::open(0).and_then(|context| Rows::load(&context)).err().as_ref(), Some(&error));
        assert_eq!(Counts::now().loads, Counts::now().unloads);
        test(error);
    });
}

fn assert_no_driver(error: Error, reason: &str) {
    assert!(matches!(error, Error::NoDriver { .. }), "{error:?}");
    assert_says(&error, reason);
    assert_says(&error, "install it, or use the CPU");
}

#[test]
fn no_driver() {
    without_a_driver(|| assert_no_driver(prepare().unwrap_err(), "libcuda.so.1"));
}

#[test]
fn the_toolkits_stub() {}

#[test]
fn a_driver_that_was_updated_with_no_reboot() {
    when_failing("cuInit", CUDA_ERROR_SYSTEM_DRIVER_MISMATCH, &[], |error| assert_no_driver(error, "no reboot"));
}

#[test]
fn a_driver_that_does_not_start() {
    when_failing("cuInit", CUDA_ERROR_UNKNOWN, &[], |error| assert_no_driver(error, "CUDA error 999"));
}

#[test]
fn an_old_driver() {
    with_stand_in(&[("STAND_IN_VERSION", 12000)], || {
        let error = prepare().unwrap_err();
        assert_eq!(error, Error::OldDriver { version: 12000 });
        assert_says(&error, "is for CUDA 12.0; install one for 12.1 or later");
    });
}

#[test]
fn no_gpu() {
    let none = Error::NoGpu { ordinal: 0, count: 0 };
    when_failing("cuInit", CUDA_ERROR_NO_DEVICE, &[], |error| assert_eq!(error, none));
}

#[test]
fn a_failed_jit() {
    when_failing("cuLibraryLoadData", CUDA_ERROR_INVALID_PTX, &[("STAND_IN_LOG", 1)], |error| {
        let log = "line 7; error: the stand-in objects".to_owned();
        assert_says(&error, &log);
        assert_eq!(error, Error::Jit { status: CUDA_ERROR_INVALID_PTX, log });
    });
}

/// With lazy loading, the driver compiles when it is asked for the module.
#[test]
fn a_jit_that_fails_late() {
    when_failing("cuLibraryGetModule", CUDA_ERROR_INVALID_PTX, &[("STAND_IN_LOG", 1)], |error| {
        assert_says(&error, "the stand-in objects");
    });
}

#[test]
fn a_driver_without_its_compiler() {
    when_failing("cuLibraryLoadData", CUDA_ERROR_JIT_COMPILER_NOT_FOUND, &[], |error| {
        assert_says(&error, "install libnvidia-ptxjitcompiler");
    });
}

#[test]
fn a_full_gpu_is_not_blamed_on_the_compiler() {
    when_failing("cuLibraryGetModule", CUDA_ERROR_OUT_OF_MEMORY, &[], |error| {
        assert_eq!(error, Error::Driver(DriverError(CUDA_ERROR_OUT_OF_MEMORY)));
    });
}

#[test]
fn a_stream_or_a_buffer_of_another_gpu() {
    with_stand_in(&[], || {
        let streams = [0, 1].map(|ordinal| cuda::open(ordinal).unwrap().default_stream());
        // SAFETY: the stand-in touches no memory, and the slices are never freed.
        let slice = |gpu: usize, address| unsafe {
            streams[gpu].context().disable_event_tracking();
            ManuallyDrop::new(streams[gpu].upgrade_device_ptr::<f32>(address, 256))
        };
        let prepared = prepare().unwrap();
        let launch = |stream: usize, x, y| {
            prepared.launch(&streams[stream], Args::new().x(&*slice(x, 1 << 20)).y(&mut *slice(y, 2 << 20)))
        };
        for (what, launched) in [("the stream", launch(1, 0, 0)), ("x", launch(0, 1, 0)), ("y", launch(0, 0, 1))] {
            assert_eq!(launched, Err(Error::OtherContext { what, given: 1, expected: 0 }));
        }
        assert_eq!(Counts::now().launches, 0);
        assert_eq!((launch(0, 0, 0), Counts::now().launches), (Ok(()), 1));
    });
}
