//! A typed subset of PTX. It knows nothing of norms.
//!
//! A `Builder` makes a [`Kernel`], [`Kernel::verify`] checks it, and [`print_module`] accepts only what was verified.
//! Instructions are one to one with PTX and there is no raw-text escape, so the simulator runs what the driver compiles.

mod builder;
mod grid;
mod index;
mod inst;
mod kernel;
mod memory;
mod opcode;
mod print;
mod prune;
mod value;
mod verify;

pub(crate) use builder::Builder;
pub(crate) use grid::Arrival;
pub(crate) use index::{Index, ToIndex};
pub use inst::{Address, Guard, Inst, Kind, Label, Op, Reg, Source, Space, Special, Unit};
pub use kernel::{Kernel, Param, Register};
pub(crate) use memory::Pointer;
pub use opcode::Opcode;
pub use print::print_module;
pub(crate) use value::{F32, F64, Pred, Word};
pub use verify::{Isa, Verified, VerifyError};

/// Threads in a warp.
pub const WARP: u32 = 32;

/// What a word holds until another block [posts](Op::Post) it. As a float it is a NaN.
pub const BLANK: u32 = u32::MAX;
