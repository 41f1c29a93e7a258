//! Plans and generates PTX kernels for mean-variance normalization. It is pure: no GPU, no toolkit, no I/O.
//!
//! This crate serves `mvn-runtime`, `mvn-macros` and `mvn-sim`, and changes with them. Programs should depend on
//! `mvn-runtime`, which re-exports the types that are stable.
//!
//! ```text
//! text, or options → terms;  terms + Layout → Problem;  Problem + Gpu → Plan;  each Variant → instructions → PTX
//! ```

#[macro_use]
mod named;

mod activation;
mod dtype;
mod error;
mod extent;
mod flaw;
pub mod formula;
mod geometry;
mod gpu;
pub mod graph;
mod kernels;
mod layout;
mod operand;
mod parts;
mod plan;
mod problem;
pub mod ptx;
mod role;
mod schedule;
mod spec;

pub use activation::{Activation, Definition};
pub use dtype::DType;
pub use error::SpecError;
pub use extent::{Extent, Symbols};
pub use flaw::Flaw;
pub use formula::{Formula, FormulaError};
pub use geometry::{Dim, Geometry, MAX_SPAN, Sizes, volume};
pub use gpu::Gpu;
pub use layout::{ANY, Layout};
pub use operand::{MAX_OPERANDS, Operand, Operands, PerOperand};
pub use plan::{Call, Calls, Embedded, Load, Machine, Plan, Strategy, Totals, Trial};
pub use problem::{Apart, Problem, SUMS_IN_A_PASS};
pub use role::Role;
pub use schedule::{Entry, Hints, LenRange, MAX_PARAMS, Path, Schedule, Sharing, Sink, Tiling, Variant};
pub use spec::{Flags, Operation, Sets, Spec, Step};
