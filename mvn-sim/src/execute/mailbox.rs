//! Asynchronous stores between the blocks of a cluster, and the instructions of the mbarriers that count them.

use mvn_codegen::ptx::{Address, Reg, WARP};

use super::step::{Flow, Step};
use crate::addresses::WINDOW;
use crate::fault::{Checked, FaultKind};
use crate::mbarrier::{Mbarrier, misuse};
use crate::race::Action;
use crate::warp::each_lane;

impl Step<'_, '_> {
    pub fn map_to_block(&mut self, dst: Reg, address: Reg, rank: Reg) {
        // Lanes that will not send may ask for any rank, so a bad one faults only when it is used.
        let window = |rank: u64| (rank.min(254) as u32 + 1) * WINDOW;
        self.set(dst, |step, lane| (step.get(address, lane) as u32).wrapping_add(window(step.get(rank, lane))).into());
    }

    pub fn mbarrier_init(&mut self, mbarrier: Address) -> Checked {
        for lane in each_lane(self.lanes) {
            let (address, access) = (self.resolve(mbarrier, lane) as u32, self.access(lane, Action::Reserve, 8));
            let block = self.block();
            block.access(address, &access)?;
            if block.mbarriers.len() == u32::BITS as usize {
                return Err(misuse(access.origin, "the simulator follows at most 32 mbarriers in a block"));
            }
            block.mbarriers.push(Mbarrier::new(address, access.origin));
        }
        Ok(())
    }

    pub fn mbarrier_publish(&mut self) {
        self.own_mbarriers().for_each(|mbarrier| mbarrier.published = true);
    }

    /// Lets the arrival that the warp has just made carry the mbarriers that its threads published.
    pub fn release_mbarriers(&mut self) {
        let phase = self.warp.cluster_arrivals;
        for mbarrier in self.own_mbarriers().filter(|mbarrier| mbarrier.published) {
            mbarrier.released_in.get_or_insert(phase);
        }
    }

    pub fn mbarrier_expect(&mut self, mbarrier: Address, bytes: Reg) -> Checked {
        for lane in each_lane(self.lanes) {
            let bytes = self.warp.registers[bytes][lane] as u32;
            let (origin, index) = (self.origin(lane), self.find_local(mbarrier, lane)?);
            let mbarrier = &mut self.block().mbarriers[index];
            if mbarrier.expected.replace(bytes).is_some() {
                return Err(misuse(origin, "the mbarrier has had its one arrival"));
            }
            mbarrier.check_count(origin)?;
        }
        Ok(())
    }

    /// A thread's first try always fails, as it may on a GPU, which exposes a missing loop. Later ones wait.
    pub fn mbarrier_try_wait(&mut self, dst: Reg, mbarrier: Address) -> Checked<Flow> {
        let warp = (self.warp.first_thread / WARP) as usize;
        for lane in each_lane(self.lanes) {
            let index = self.find_local(mbarrier, lane)?;
            let mbarrier = &self.block().mbarriers[index];
            if mbarrier.tried[warp] >> lane & 1 == 1 && !mbarrier.is_complete() {
                return Ok(Flow::Wait);
            }
        }
        for lane in each_lane(self.lanes) {
            let (thread, index) = (self.origin(lane).thread, self.find_local(mbarrier, lane)?);
            let block = self.block();
            let tried = &mut block.mbarriers[index].tried[warp];
            let succeeds = *tried >> lane & 1;
            *tried |= 1 << lane;
            block.completed[thread as usize] |= succeeds << index;
            self.warp.registers.set_lane(dst, lane, succeeds.into());
        }
        Ok(Flow::Continue)
    }

    pub fn store_async(&mut self, src: &[Reg; 4], address: Address, mbarrier: Address) -> Checked {
        for lane in each_lane(self.lanes) {
            let origin = self.origin(lane);
            let (rank, address) = self.resolve_in_cluster(address, lane)?;
            let (mbarrier_rank, mbarrier) = self.resolve_in_cluster(mbarrier, lane)?;
            if rank != mbarrier_rank {
                return Err(misuse(origin, "the data and the mbarrier lie in different blocks"));
            }
            if self.cluster.blocks[rank].running_warps == 0 {
                return Err(misuse(origin, format!("the block of rank {rank} has exited")));
            }
            let index = self.find(rank, mbarrier, lane)?;
            let mut access = self.access(lane, Action::Send { mbarrier: index as u8 }, 16);
            if rank != self.warp.rank {
                // What the sender knows is about the mbarriers of its own block.
                access.completed = 0;
            }
            let whole = self.pack(src, 4, lane);
            let block = &mut self.cluster.blocks[rank];
            block.access(address, &access)?.copy_from_slice(&whole);
            let mbarrier = &mut block.mbarriers[index];
            mbarrier.received += access.width;
            mbarrier.last_sender = Some(origin);
            mbarrier.check_count(origin)?;
        }
        Ok(())
    }

    /// The mbarriers that the executing threads made.
    fn own_mbarriers(&mut self) -> impl Iterator<Item = &mut Mbarrier> {
        let (first_thread, lanes) = (self.warp.first_thread, self.lanes);
        let executes = move |thread: u32| lanes.unbounded_shr(thread.wrapping_sub(first_thread)) & 1 == 1;
        self.block().mbarriers.iter_mut().filter(move |mbarrier| executes(mbarrier.init.thread))
    }

    /// The rank that an address points into, and the address as that block knows it.
    fn resolve_in_cluster(&self, address: Address, lane: usize) -> Checked<(usize, u32)> {
        let address = self.resolve(address, lane) as u32;
        let rank = (address / WINDOW).checked_sub(1).map_or(self.warp.rank, |rank| rank as usize);
        if rank >= self.cluster.blocks.len() {
            return Err(self.violation(FaultKind::OutOfBounds, 1 << lane, format!("the cluster has no rank {rank}")));
        }
        Ok((rank, address % WINDOW))
    }

    fn find_local(&self, mbarrier: Address, lane: usize) -> Checked<usize> {
        self.find(self.warp.rank, self.resolve(mbarrier, lane) as u32, lane)
    }

    /// The position of an mbarrier among its block's, provided that its init happens before this use.
    fn find(&self, rank: usize, address: u32, lane: usize) -> Checked<usize> {
        let (origin, mbarriers) = (self.origin(lane), &self.cluster.blocks[rank].mbarriers);
        let Some(index) = mbarriers.iter().position(|mbarrier| mbarrier.address == address) else {
            return Err(misuse(origin, format!("the block of rank {rank} has initialized no mbarrier there")));
        };
        let Mbarrier { init, released_in, .. } = mbarriers[index];
        if !init.precedes(origin) && released_in.is_none_or(|phase| phase > self.warp.cluster_waits) {
            return Err(misuse(origin, "nothing orders this after the mbarrier's init").against(init));
        }
        Ok(index)
    }
}
