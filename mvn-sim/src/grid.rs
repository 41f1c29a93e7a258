//! The counter that the driver gives a cooperative launch, and the barrier that blocks make of it.

use std::collections::HashSet;

use mvn_codegen::ptx::{Address, Reg};

use crate::fault::{Checked, FaultKind};
use crate::race::Origin;
use crate::step::{Flow, Step};
use crate::warp::each_lane;

/// The driver's memory for the grid. No buffer is near it, and both of its halves matter.
pub(crate) const WORKSPACE: u64 = 0x7_8000_0100;
const COUNTER: u64 = WORKSPACE + 4;

/// The barrier opens each time that the arrivals flip this bit.
const PHASE: u32 = 1 << 31;

#[derive(Default)]
pub(crate) struct GridBarrier {
    counter: u32,
    /// How many times it has opened.
    phases: u16,
    /// Those since then.
    arrivals: Vec<Origin>,
    /// The blocks and threads that have read the counter since then.
    polling: HashSet<(u32, u32)>,
}

impl GridBarrier {
    pub fn arrivals(&self) -> usize {
        self.arrivals.len()
    }

    fn has_flipped(&self) -> bool {
        (self.counter & PHASE != 0) != (self.phases % 2 == 1)
    }
}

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
            grid.counter = grid.counter.wrapping_add(amount);
            grid.arrivals.push(origin);
            if grid.has_flipped() {
                let is_before_arrival = |access: Origin| grid.arrivals.iter().any(|&arrival| access.precedes(arrival));
                self.cluster.memory.release(grid.phases, &is_before_arrival);
                *grid = GridBarrier { counter: grid.counter, phases: grid.phases + 1, ..GridBarrier::default() };
            }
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
            COUNTER => Ok(()),
            other => {
                Err(self.violation(FaultKind::OutOfBounds, 1 << lane, format!("{other:#x} is not the grid's counter")))
            }
        }
    }
}
