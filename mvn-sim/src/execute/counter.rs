//! The two instructions that reach the counter of the grid's barrier.

use mvn_codegen::ptx::{Address, Reg};

use super::step::{Flow, Step};
use crate::addresses::GRID_COUNTER;
use crate::fault::{Checked, FaultKind};
use crate::origin::Origin;
use crate::warp::each_lane;

impl Step<'_, '_> {
    pub fn add_release(&mut self, dst: Reg, address: Address, amount: Reg) -> Checked {
        for lane in each_lane(self.lanes) {
            self.require_counter(address, lane)?;
            let (origin, amount) = (self.origin(lane), self.get(amount, lane) as u32);
            if self.is_behind_the_barrier(origin.thread) {
                return Err(self.violation(
                    FaultKind::MissedBarrier,
                    1 << lane,
                    "the grid's barrier opened before this arrival",
                ));
            }
            let grid = &mut self.cluster.grid_barrier;
            self.warp.registers.set_lane(dst, lane, grid.counter.into());
            grid.arrive(origin, amount, self.cluster.memory);
        }
        Ok(())
    }

    /// A thread's first read does not wait for the barrier, which exposes a missing loop. Later ones do.
    pub fn load_acquire(&mut self, dst: Reg, address: Address) -> Checked<Flow> {
        for lane in each_lane(self.lanes) {
            self.require_counter(address, lane)?;
            let Origin { block, thread, .. } = self.origin(lane);
            let is_open = self.is_behind_the_barrier(thread);
            let grid = &mut self.cluster.grid_barrier;
            if !is_open && !grid.polling.insert((block, thread)) {
                return Ok(Flow::Wait);
            }
            self.warp.registers.set_lane(dst, lane, grid.counter.into());
            self.cluster.blocks[self.warp.rank].grid_phases[thread as usize] = grid.phases;
        }
        Ok(Flow::Continue)
    }

    /// Whether the barrier has opened since a thread of this block last knew of it.
    fn is_behind_the_barrier(&self, thread: u32) -> bool {
        self.cluster.blocks[self.warp.rank].grid_phases[thread as usize] < self.cluster.grid_barrier.phases
    }

    fn require_counter(&self, address: Address, lane: usize) -> Checked {
        match self.resolve(address, lane) {
            GRID_COUNTER => Ok(()),
            other => {
                Err(self.violation(FaultKind::OutOfBounds, 1 << lane, format!("{other:#x} is not the grid's counter")))
            }
        }
    }
}
