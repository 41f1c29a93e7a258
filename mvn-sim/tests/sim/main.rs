//! Small hand-assembled kernels, right and wrong.

mod asm;
mod clusters;
mod control;
mod grid;
mod memory;
mod opcodes;
mod races;
