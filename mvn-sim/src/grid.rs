//! The counter that the driver gives a cooperative launch, and the barrier that blocks make of it.

use std::collections::HashSet;

use mvn_codegen::ptx::{Address, Reg};

use crate::fault::{Checked, FaultKind};
use crate::race::{GRID_BARRIER, Origin};
use crate::step::{Flow, Step};
use crate::warp::each_lane;

/// The driver's memory for the grid. No buffer is near it, and both of its halves matter.
pub(crate) const WORKSPACE: u64 = 0x7_8000_0100;
const COUNTER: u64 = WORKSPACE + 4;

/// The barrier is complete once the arrivals set this bit.
const COMPLETE: u32 = 1 << 31;

#[derive(Default)]
pub(crate) struct GridBarrier {
    counter: u32,
    arrivals: Vec<Origin>,
    /// The blocks and threads that have read the counter.
    polling: HashSet<(u32, u32)>,
}

impl GridBarrier {
    pub fn arrivals(&self) -> usize {
        self.arrivals.len()
    }

    fn is_complete(&self) -> bool {
        self.counter & COMPLETE != 0
    }
}

impl Step<'_, '_> {
    pub fn add_release(&mut self, dst: Reg, address: Address, amount: Reg) -> Checked {
        for lane in each_lane(self.lanes) {
            self.require_counter(address, lane)?;
            if self.cluster.grid_barrier.is_complete() {
                return Err(self.violation(
                    FaultKind::MissedBarrier,
                    1 << lane,
                    "the grid's barrier opened before this arrival",
                ));
            }
            let (origin, amount) = (self.origin(lane), self.get(amount, lane) as u32);
            let grid = &mut self.cluster.grid_barrier;
            self.warp.registers.set_lane(dst, lane, grid.counter.into());
            grid.counter = grid.counter.wrapping_add(amount);
            grid.arrivals.push(origin);
            if grid.is_complete() {
                self.cluster.memory.release(&|access| grid.arrivals.iter().any(|&arrival| access.precedes(arrival)));
            }
        }
        Ok(())
    }

    /// A thread's first read does not wait for the barrier, which exposes a missing loop. Later ones do.
    pub fn load_acquire(&mut self, dst: Reg, address: Address) -> Checked<Flow> {
        for lane in each_lane(self.lanes) {
            self.require_counter(address, lane)?;
            let Origin { block, thread, .. } = self.origin(lane);
            let grid = &mut self.cluster.grid_barrier;
            if !grid.polling.insert((block, thread)) && !grid.is_complete() {
                return Ok(Flow::Wait);
            }
            self.warp.registers.set_lane(dst, lane, grid.counter.into());
            if grid.is_complete() {
                self.block().completed[thread as usize] |= GRID_BARRIER;
            }
        }
        Ok(Flow::Continue)
    }

    fn require_counter(&self, address: Address, lane: usize) -> Checked {
        match self.resolve(address, lane) {
            COUNTER => Ok(()),
            other => {
                Err(self.violation(FaultKind::OutOfBounds, 1 << lane, format!("{other:#x} is not the grid's counter")))
            }
        }
    }
}
