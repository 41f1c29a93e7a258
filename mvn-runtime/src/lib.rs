//! LayerNorm, RMSNorm, InstanceNorm, GroupNorm and mean-variance normalization over any axes, on NVIDIA GPUs and on the
//! CPU. Kernels are generated for each operation and compiled by the driver, so no CUDA toolkit is needed.
//!
//! A [`Norm`] says what to compute, a [`Layout`] describes the tensors, and [`Args`] holds the buffers of one call.
//! [`Norm::prepare`] takes a CUDA context, [`Cpu`] or a [`Simulator`]; nothing falls back from one to another.
//!
//! ```
//! use mvn_runtime::{Args, Cpu, DType, Layout, Norm};
//!
//! let layout = Layout::new(DType::F32, &[2, 2]).scale(DType::F32, &[2]);
//! let norm = Norm::layer().prepare(&Cpu, &layout)?;
//!
//! let mut y = [0.0f32; 4];
//! norm.run(Args::new().x(&[1.0f32, 3.0, 8.0, 4.0]).scale(&[1.0f32, 10.0]).y(&mut y).epsilon(0.0))?;
//! assert_eq!(y, [-1.0, 10.0, 1.0, -10.0]);
//! # Ok::<(), mvn_runtime::Error>(())
//! ```

mod args;
mod buffer;
mod check;
pub mod cpu;
#[allow(unsafe_code)]
pub mod cuda;
mod error;
mod kept;
mod norm;
pub mod sim;

pub use args::Args;
pub use buffer::{Buffer, Element, HostBuffer, Input, Mask, Output};
pub use cpu::Cpu;
pub use error::Error;
pub use mvn_codegen::{ANY, Activation, DType, Flaw, Formula, FormulaError, Gpu, Layout, Role, SpecError, Step};
/// Generates a kernel at compile time, and embeds its PTX behind a typed launcher.
///
/// `struct Name { … }` declares `Name`, which loads and launches the kernel; `NameArgs`, whose fields are the arguments
/// of one call; and `NameWithWorkspace`. `docs/macro.md` in the repository lists the keys and the methods.
///
/// ```
/// mvn_runtime::mvn_kernel! {
///     /// LayerNorm over rows of two elements.
///     pub struct PairNorm { norm: layer, dtype: f32, len: 2, scale: true }
/// }
///
/// let mut y = [0.0; 4];
/// PairNorm::run_on_cpu(PairNormArgs { x: &[1.0, 3.0, 8.0, 4.0], scale: &[1.0, 10.0], y: &mut y, epsilon: 0.0 })?;
/// assert_eq!(y, [-1.0, 10.0, 1.0, -10.0]);
/// # Ok::<(), mvn_runtime::Error>(())
/// ```
///
/// A `formula` says what surrounds the norm, and each of its inputs and outputs becomes a field. An input has `dtype`
/// and `len` or `shape`, unless `inputs` says otherwise.
///
/// ```
/// mvn_runtime::mvn_kernel! {
///     pub struct AddNorm {
///         formula: {
///             sum = h + gate * x;
///             y = rms(sum) * weight;
///         },
///         dtype: f32, len: 2, inputs: { gate: scalar, weight: [2] }, in_place: { h: sum },
///     }
/// }
///
/// let (mut h, mut y) = ([1.0, 0.0], [0.0; 2]);
/// let (x, weight) = ([2.0, -4.0], [1.0, 10.0]);
/// AddNorm::run_on_cpu(AddNormArgs { h: &mut h, gate: 0.5, x: &x, weight: &weight, y: &mut y, epsilon: 0.0 })?;
/// assert_eq!((h, y), ([2.0, -2.0], [1.0, -10.0]));
/// # Ok::<(), mvn_runtime::Error>(())
/// ```
///
pub use mvn_macros::mvn_kernel;
pub use norm::{Device, Norm};
pub use sim::Simulator;
pub use {cudarc, float8, half};

/// For the code that [`mvn_kernel!`] writes.
#[doc(hidden)]
pub mod __private {
    pub use mvn_codegen::{Embedded, MAX_OPERANDS, Operand};

    pub use crate::args::Argument;
    pub use crate::kept::Kept;
}

mod sealed {
    /// Keeps a public trait closed to other crates, which kernels' safety rests on.
    pub trait Sealed {}
}
