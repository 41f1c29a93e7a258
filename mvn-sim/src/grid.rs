//! The barrier that the blocks of a cooperative launch make of a counter.

use std::collections::HashSet;

use crate::memory::Memory;
use crate::origin::Origin;

/// The barrier opens each time that the arrivals flip this bit.
const PHASE: u32 = 1 << 31;

#[derive(Default)]
pub(crate) struct GridBarrier {
    pub counter: u32,
    /// How many times it has opened.
    pub phases: u16,
    /// Those since then.
    arrivals: Vec<Origin>,
    /// The blocks and threads that have read the counter since then.
    pub polling: HashSet<(u32, u32)>,
}

impl GridBarrier {
    pub fn arrivals(&self) -> usize {
        self.arrivals.len()
    }

    /// Adds to the counter. If that opens the barrier, it orders the accesses to `memory` that came before each arrival.
    pub fn arrive(&mut self, origin: Origin, amount: u32, memory: &mut Memory) {
        self.counter = self.counter.wrapping_add(amount);
        self.arrivals.push(origin);
        if self.has_flipped() {
            let is_before_arrival = |access: Origin| self.arrivals.iter().any(|&arrival| access.precedes(arrival));
            memory.release(self.phases, &is_before_arrival);
            *self = Self { counter: self.counter, phases: self.phases + 1, ..Self::default() };
        }
    }

    fn has_flipped(&self) -> bool {
        (self.counter & PHASE != 0) != (self.phases % 2 == 1)
    }
}
