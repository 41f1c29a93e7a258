//! Runs verified PTX kernels on the CPU, and reports what a GPU would let pass. It knows nothing of norms.
//!
//! This crate serves `mvn-runtime`, and may change in any release. Programs should use its `Simulator`.
//!
//! Allocate buffers in a [`Memory`], describe a [`Launch`] and [`run`] it. The first [`Fault`] ends the launch.
//!
//! # Ordering
//!
//! Lanes are separate threads: a shuffle or a vote orders no memory. One access happens before another if both are by
//! one thread, if a barrier of their block lies between them, or if they belong to different launches. The bytes of an
//! `st.async` are ordered for the threads that have seen its mbarrier complete, themselves or through a later barrier.
//! The grid's barrier orders what came before each arrival for the threads that have seen it complete, likewise.
//! Any other two accesses to a byte, one of them a write, are a race, in whichever order they happened to run. A read
//! that runs before the very first write of its byte is reported as a read of unwritten memory instead.
//!
//! # What is not modelled
//!
//! - Time, caches, bank conflicts, occupancy, and a GPU's limits on registers, shared memory and cluster size.
//! - The error of `rcp.approx`, `ex2.approx` and `tanh.approx`, which are computed accurately, and NaN payloads.
//! - Overlap between launches: `griddepcontrol.launch_dependents` does nothing.
//! - The later phases of an mbarrier or of the grid's barrier, and any ordering that an mbarrier gives to plain stores.
//! - Lanes that wait for other lanes of their own warp: a warp always runs the lanes that are furthest behind.

// What is recorded of a run.
mod cells;
mod fault;
mod origin;
mod race;

// The state of the machine, which executes nothing.
mod addresses;
mod block;
mod cluster;
mod grid;
mod launch;
mod mbarrier;
mod memory;
mod room;
mod warp;

// What changes that state: one instruction, and the order in which warps get to run.
mod execute;
mod scheduler;

pub use fault::{Fault, FaultKind, Site};
pub use launch::Launch;
pub use memory::{Memory, Traffic};
pub use room::has_room;
pub use scheduler::run;
