//! Nothing that the runtime does spoils a graph's capture.

use std::ptr::null_mut;

use mvn_runtime::cudarc::driver::result::stream::{begin_capture, end_capture};
use mvn_runtime::cudarc::driver::sys::{self, CUstreamCaptureMode::*};
use mvn_runtime::{cuda, mvn_kernel};

use crate::calls::{launch, rows};
use crate::harness::{Counts, Launched, with_stand_in};

mvn_kernel! {
    struct Rows { norm: layer, dtype: f32, len: 64 }
}

fn capture(work: impl FnOnce()) {
    // SAFETY: the stand-in captures on any stream, and its graphs need no freeing.
    unsafe {
        begin_capture(null_mut(), CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        work();
        end_capture(null_mut()).unwrap();
    }
}

#[test]
fn kernels_may_be_evicted_and_dropped_during_a_capture() {
    with_stand_in(&[], || {
        let context = cuda::open(0).unwrap();
        let prepare = |len| rows(len).0.prepare(&context, &rows(len).1).unwrap();
        let embedded = Rows::load(&context).unwrap();
        (8..600).for_each(|len| drop(prepare(len)));
        let before = Counts::now();
        capture(|| {
            drop(embedded);
            launch(&prepare(600), null_mut()).unwrap();
        });
        assert!(Counts::now().unloads >= before.unloads + 2);

        let mut mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
        // SAFETY: it swaps one value.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) }.result().unwrap();
        assert_eq!(mode, CU_STREAM_CAPTURE_MODE_GLOBAL, "the thread's own mode is put back");
    });
}

/// Whether a launch is dependent outside a capture, and inside one.
fn is_dependent() -> [bool; 2] {
    let prepared = rows(64).0.prepare(&cuda::open(0).unwrap(), &rows(64).1).unwrap();
    launch(&prepared, null_mut()).unwrap();
    let outside = Launched::take().dependent;
    capture(|| launch(&prepared, null_mut()).unwrap());
    [outside, Launched::take().dependent]
}

#[test]
fn before_cuda_12_3_a_captured_launch_is_not_dependent() {
    with_stand_in(&[("STAND_IN_VERSION", 12020)], || assert_eq!(is_dependent(), [true, false]));
}

#[test]
fn from_cuda_12_3_every_launch_is_dependent() {
    with_stand_in(&[("STAND_IN_VERSION", 12030)], || assert_eq!(is_dependent(), [true, true]));
}
