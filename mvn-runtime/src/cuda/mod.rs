//! The GPU device, through cudarc. All of the crate's `unsafe` is here.
//!
//! ```no_run
//! use mvn_runtime::{Activation, Args, DType, Layout, Norm, cuda, half::f16};
//!
//! let context = cuda::open(0)?;
//! let stream = context.default_stream();
//! let layout = Layout::new(DType::F16, &[2, 64, 64, 320]);
//! let norm = Norm::group(32).channel_axis(-1).activation(Activation::Silu).prepare(&context, &layout)?;
//! let mut norm = norm.with_workspace(&stream)?;
//!
//! let x = stream.alloc_zeros::<f16>(2 * 64 * 64 * 320)?;
//! let mut y = stream.alloc_zeros::<f16>(x.len())?;
//! norm.launch(&stream, Args::new().x(&x).y(&mut y))?;
//! # Ok::<(), mvn_runtime::Error>(())
//! ```

mod buffer;
mod cache;
mod context;
mod driver;
mod limits;
mod log;
mod module;
mod on_demand;
mod prepared;
mod timing;
mod tuning;

pub use buffer::{DeviceBuffer, Raw, RawBuffer};
#[doc(hidden)]
pub use cache::compiled_kernels;
pub use driver::open;
pub use limits::describe;
#[doc(hidden)]
pub use on_demand::OnDemand;
pub use prepared::{Prepared, WithWorkspace};
#[doc(hidden)]
pub use timing::Replay;
pub use tuning::Tuning;
