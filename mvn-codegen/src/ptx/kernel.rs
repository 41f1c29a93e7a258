//! One entry point.

use std::borrow::Cow;

use super::{Inst, Kind, Op};

/// A kernel parameter. Pointers are `B64`, and address global memory as they are.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Param {
    pub name: Cow<'static, str>,
    pub kind: Kind,
}

/// A register's kind and name. Numbers restart in each section, so a change to one leaves the others' text alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Register {
    pub kind: Kind,
    pub section: &'static str,
    pub number: u32,
}

/// An entry point, with one-dimensional blocks in a two-dimensional grid.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Kernel {
    /// The entry's symbol.
    pub name: String,
    /// The parameters, in order.
    pub params: Vec<Param>,
    /// Threads in a block: a multiple of 32.
    pub threads: u32,
    /// Blocks in a cluster, consecutive along y; 1 for no cluster.
    pub cluster: u32,
    /// Whether that is only the most, and the launch makes a cluster of all its blocks along y.
    pub elastic: bool,
    /// `.minnctapersm`, which sets the registers that ptxas may take. With 0 it chooses, and may spill a little.
    pub resident_blocks: u32,
    /// Dynamic shared memory that the launch must provide.
    pub shared_bytes: u32,
    /// Every register that the body may name.
    pub registers: Vec<Register>,
    /// The instructions.
    pub body: Vec<Inst>,
}

impl Kernel {
    /// Whether blocks wait for each other, so that the whole grid must be resident at once.
    pub fn is_cooperative(&self) -> bool {
        self.body.iter().any(|inst| matches!(inst.op, Op::AddRelease { .. } | Op::LoadAcquire { .. }))
    }
}
