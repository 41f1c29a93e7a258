//! A warp at one instruction, and what every instruction needs of it.

use std::array;

use mvn_codegen::ptx::Reg;

use crate::block::Block;
use crate::cluster::Cluster;
use crate::fault::{Checked, FaultKind, Violation};
use crate::origin::Origin;
use crate::warp::{ALL_LANES, Lanes, Mask, Warp};

#[derive(PartialEq, Eq)]
pub(crate) enum Flow {
    Continue,
    /// The warp stays at this instruction, and tries it again after the others have run.
    Wait,
}

pub(crate) struct Step<'s, 'a> {
    pub cluster: &'s mut Cluster<'a>,
    pub warp: &'s mut Warp,
    /// The active lanes that pass the guard.
    pub lanes: Mask,
}

impl Step<'_, '_> {
    pub fn get(&self, reg: Reg, lane: usize) -> u64 {
        self.warp.registers[reg][lane]
    }

    /// Writes `value(self, lane)` in the executing lanes, all read before any is written.
    pub fn set(&mut self, dst: Reg, value: impl Fn(&Self, usize) -> u64) {
        let values: Lanes = array::from_fn(|lane| value(self, lane));
        self.warp.registers.set(dst, self.lanes, &values);
    }

    pub fn block(&mut self) -> &mut Block {
        &mut self.cluster.blocks[self.warp.rank]
    }

    pub fn origin(&self, lane: usize) -> Origin {
        self.cluster.origin(self.warp, lane)
    }

    /// Blames the first of the `culprits`.
    pub fn violation(&self, kind: FaultKind, culprits: Mask, detail: impl Into<String>) -> Violation {
        Violation::new(kind, self.origin(culprits.trailing_zeros() as usize), detail)
    }

    pub fn require_whole_warp(&self, kind: FaultKind) -> Checked {
        if self.lanes != ALL_LANES {
            let absent = self.warp.first_thread + self.lanes.trailing_ones();
            return Err(self.violation(
                kind,
                self.lanes,
                format!("thread {absent} of the same warp does not take part"),
            ));
        }
        Ok(())
    }
}
