//! Loads, stores and prefetches, lane by lane.

use mvn_codegen::ptx::{Address, Reg, Space, Unit};

use super::step::Step;
use crate::fault::{Checked, FaultKind};
use crate::race::{Access, Action};
use crate::warp::each_lane;

impl Step<'_, '_> {
    pub fn load(&mut self, space: Space, unit: Unit, dst: &[Reg], address: Address) -> Checked {
        let size = unit.bytes();
        for lane in each_lane(self.lanes) {
            let bytes = self.reach(space, address, lane, Action::Read, size * dst.len() as u32)?;
            let mut whole = [0; 16];
            whole[..bytes.len()].copy_from_slice(bytes);
            for (place, &reg) in (0..).zip(dst) {
                let value = (u128::from_le_bytes(whole) >> (8 * size * place)) as u64;
                self.warp.registers.set_lane(reg, lane, value & low_bytes(size));
            }
        }
        Ok(())
    }

    pub fn store(&mut self, space: Space, unit: Unit, src: &[Reg], address: Address) -> Checked {
        let size = unit.bytes();
        for lane in each_lane(self.lanes) {
            let whole = self.pack(src, size, lane);
            let bytes = self.reach(space, address, lane, Action::Write, size * src.len() as u32)?;
            bytes.copy_from_slice(&whole[..bytes.len()]);
        }
        Ok(())
    }

    pub fn prefetch(&mut self, address: Address) -> Checked {
        for lane in each_lane(self.lanes) {
            let (address, access) = (self.resolve(address, lane), self.access(lane, Action::Read, 1));
            self.cluster.memory.locate(address, &access)?;
        }
        Ok(())
    }

    /// The low `size` bytes of each register, one after another.
    pub fn pack(&self, src: &[Reg], size: u32, lane: usize) -> [u8; 16] {
        let units = src.iter().rev().map(|&reg| u128::from(self.get(reg, lane) & low_bytes(size)));
        units.fold(0, |whole, unit| whole << (8 * size) | unit).to_le_bytes()
    }

    /// A lane's address. A shared one is the low 32 bits of this.
    pub fn resolve(&self, address: Address, lane: usize) -> u64 {
        self.get(address.base, lane).wrapping_add_signed(address.offset.into())
    }

    pub fn access(&self, lane: usize, action: Action, width: u32) -> Access {
        let origin = self.origin(lane);
        let (block, thread) = (&self.cluster.blocks[self.warp.rank], origin.thread as usize);
        let (completed, grid_phases) = (block.completed[thread], block.grid_phases[thread]);
        Access { origin, action, width, first_running: self.cluster.first_block, completed, grid_phases }
    }

    pub fn reach(
        &mut self,
        space: Space,
        address: Address,
        lane: usize,
        action: Action,
        width: u32,
    ) -> Checked<&mut [u8]> {
        let (address, access) = (self.resolve(address, lane), self.access(lane, action, width));
        match space {
            Space::Shared => self.block().access(address as u32, &access),
            Space::Global if self.cluster.launch.dependent && self.warp.awaited_prior_grid >> lane & 1 == 0 => {
                let detail = "the thread has not passed griddepcontrol.wait, so the prior launch may still be running";
                Err(self.violation(FaultKind::EarlyAccess, 1 << lane, detail))
            }
            Space::Global => self.cluster.memory.locate(address, &access)?.access(address, &access),
        }
    }
}

fn low_bytes(count: u32) -> u64 {
    u64::MAX >> (64 - 8 * count)
}
