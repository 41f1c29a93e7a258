//! The addresses that the hardware and the driver would choose.

/// Where shared memory starts. It is not 0, so that an address that forgot its base is out of bounds.
pub(crate) const SHARED_BASE: u32 = 1024;

/// Shared addresses come in windows of this size: first the thread's own block, then each block of the cluster by rank.
pub(crate) const WINDOW: u32 = 1 << 24;

/// The driver's memory for the grid. No buffer is near it, and both of its halves matter.
pub(crate) const GRID_WORKSPACE: u64 = 0x7_8000_0100;

/// The counter of the grid's barrier.
pub(crate) const GRID_COUNTER: u64 = GRID_WORKSPACE + 4;
