//! Operations that ask different things of the driver, and a launch for any of them.

use mvn_runtime::cuda::{Prepared, Raw};
use mvn_runtime::cudarc::driver::sys::CUstream;
use mvn_runtime::half::f16;
use mvn_runtime::{Args, DType, Error, Layout, Norm};

pub fn rows(len: usize) -> (Norm, Layout) {
    (Norm::layer(), Layout::new(DType::F16, &[4, len]))
}

/// A whole H100 gives it clusters of 16.
pub fn clustered() -> (Norm, Layout) {
    rows(1 << 16)
}

/// A whole H100 gives it a cooperative launch.
pub fn cooperative() -> (Norm, Layout) {
    rows(1 << 22)
}

pub fn launch(prepared: &Prepared, stream: CUstream) -> Result<(), Error> {
    let [x, y] = [1, 2].map(|place| Raw::<f16>::new(place << 44, 1 << 30));
    // SAFETY: the stand-in touches no memory.
    unsafe { prepared.launch_raw(stream, Args::new().x(x).y(y).workspace(Raw::<u8>::new(3 << 44, 1 << 30))) }
}
