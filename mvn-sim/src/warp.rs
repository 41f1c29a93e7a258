//! A warp's registers, and where each of its lanes is in the kernel.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Index;

use mvn_codegen::ptx::{Reg, WARP};

/// One register across a warp.
pub(crate) type Lanes = [u64; WARP as usize];

/// A set of lanes.
pub(crate) type Mask = u32;

pub(crate) const ALL_LANES: Mask = Mask::MAX;

pub(crate) fn each_lane(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then_some(mask.trailing_zeros() as usize)?;
        mask &= mask - 1;
        Some(lane)
    })
}

#[derive(Default)]
pub(crate) struct Registers {
    values: Vec<Lanes>,
    written: Vec<Mask>,
}

impl Registers {
    /// Makes `count` unwritten registers. Stale values stay, since nothing can read them.
    fn reset(&mut self, count: usize) {
        self.values.resize(count, Lanes::default());
        self.written.clear();
        self.written.resize(count, 0);
    }

    pub fn unwritten(&self, reg: Reg) -> Mask {
        !self.written[reg.0 as usize]
    }

    /// The lanes in which a predicate holds.
    pub fn truth(&self, predicate: Reg) -> Mask {
        self[predicate].iter().enumerate().fold(0, |mask, (lane, &value)| mask | Mask::from(value != 0) << lane)
    }

    pub fn set(&mut self, reg: Reg, lanes: Mask, values: &Lanes) {
        let register = &mut self.values[reg.0 as usize];
        if lanes == ALL_LANES {
            *register = *values;
        } else {
            each_lane(lanes).for_each(|lane| register[lane] = values[lane]);
        }
        self.written[reg.0 as usize] |= lanes;
    }

    pub fn set_lane(&mut self, reg: Reg, lane: usize, value: u64) {
        self.values[reg.0 as usize][lane] = value;
        self.written[reg.0 as usize] |= 1 << lane;
    }
}

impl Index<Reg> for Registers {
    type Output = Lanes;

    fn index(&self, reg: Reg) -> &Lanes {
        &self.values[reg.0 as usize]
    }
}

#[derive(Default)]
pub(crate) struct Warp {
    /// Its block's rank in the cluster.
    pub rank: usize,
    pub first_thread: u32,
    pub registers: Registers,
    /// The next instruction of the `active` lanes.
    pub position: usize,
    /// The lanes that are furthest behind, which run first so that they catch up. None, once all have exited.
    pub active: Mask,
    /// The other lanes, by their next instruction.
    ahead: BTreeMap<usize, Mask>,
    /// The lanes that have passed `griddepcontrol.wait`.
    pub awaited_prior_grid: Mask,
    /// The epoch whose closing barrier the warp waits at.
    pub waits_out: Option<u32>,
    /// The positions of the polls that last found a blank.
    pub polling: BTreeSet<usize>,
    pub cluster_arrivals: u32,
    pub cluster_waits: u32,
}

impl Warp {
    /// Puts every lane at the entry, keeping only the registers' allocation.
    pub fn restart(&mut self, rank: usize, first_thread: u32, register_count: usize) {
        let mut registers = std::mem::take(&mut self.registers);
        registers.reset(register_count);
        *self = Self { rank, first_thread, registers, active: ALL_LANES, ..Self::default() };
    }

    pub fn has_exited(&self) -> bool {
        self.active == 0
    }

    /// Sends some active lanes to `target` instead of the next instruction.
    pub fn divert(&mut self, lanes: Mask, target: usize) {
        self.active &= !lanes;
        *self.ahead.entry(target).or_default() |= lanes;
    }

    /// Moves past the current instruction. A warp that has exited stays at its last one.
    pub fn advance(&mut self) {
        if self.active != 0 {
            self.position += 1;
            if self.ahead.first_key_value().is_none_or(|(&next, _)| self.position < next) {
                return;
            }
            self.divert(self.active, self.position);
        }
        if let Some(furthest_behind) = self.ahead.pop_first() {
            (self.position, self.active) = furthest_behind;
        }
    }
}
