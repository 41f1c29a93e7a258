//! The blocks that run together. A block with no cluster is a cluster of one, and the grid of a cooperative launch is
//! one cluster.

use std::collections::HashMap;

use mvn_codegen::ptx::{Label, Op, WARP};

use crate::block::Block;
use crate::fault::Checked;
use crate::grid::GridBarrier;
use crate::launch::Launch;
use crate::mbarrier::misuse;
use crate::memory::Memory;
use crate::origin::Origin;
use crate::warp::Warp;

const DEFAULT_FUEL: u64 = 1 << 31;

/// Everything that a warp can reach besides its registers.
pub(crate) struct Cluster<'a> {
    pub launch: &'a Launch<'a>,
    pub labels: HashMap<Label, usize>,
    pub memory: &'a mut Memory,
    pub blocks: Vec<Block>,
    /// The place of rank 0 in the order of running.
    pub first_block: u32,
    /// Arrivals of warps at the cluster's barrier, over all of its phases.
    pub arrivals: u32,
    pub grid_barrier: GridBarrier,
    /// Its blocks along x and y.
    size: [u32; 2],
}

impl<'a> Cluster<'a> {
    pub fn new(launch: &'a Launch, memory: &'a mut Memory) -> Self {
        let body = launch.kernel.body.iter().zip(0..);
        let labels =
            body.filter_map(|(inst, at)| if let Op::Label(label) = inst.op { Some((label, at)) } else { None });
        Self {
            launch,
            labels: labels.collect(),
            memory,
            blocks: Vec::new(),
            first_block: 0,
            arrivals: 0,
            grid_barrier: GridBarrier::default(),
            size: launch.together(),
        }
    }

    /// Becomes the cluster that starts at block `[x, y]`, after `turn` others.
    pub fn restart(&mut self, turn: u32, [x, y]: [u32; 2], warps: &mut Vec<Warp>) {
        let (kernel, fuel) = (self.launch.kernel, self.launch.fuel.unwrap_or(DEFAULT_FUEL));
        let [width, height] = self.size;
        self.blocks =
            (0..width * height).map(|rank| Block::new(kernel, [x + rank / height, y + rank % height], fuel)).collect();
        self.first_block = turn * width * height;
        self.arrivals = 0;
        warps.resize_with(self.warp_count() as usize, Warp::default);
        for (thread, warp) in (0..).step_by(WARP as usize).zip(warps) {
            warp.restart((thread / kernel.threads) as usize, thread % kernel.threads, kernel.registers.len());
        }
    }

    /// About what its threads' registers and its blocks' shared memory take of the host's.
    pub fn host_bytes(&self) -> usize {
        let kernel = self.launch.kernel;
        let block = kernel.threads as usize * kernel.registers.len() * size_of::<u64>() + kernel.shared_bytes as usize;
        (self.size[0] * self.size[1]) as usize * (block + block / 8)
    }

    pub fn warp_count(&self) -> u32 {
        self.blocks.len() as u32 * self.launch.kernel.threads / WARP
    }

    /// A lane at its warp's current instruction.
    pub fn origin(&self, warp: &Warp, lane: usize) -> Origin {
        Origin {
            block: self.first_block + warp.rank as u32,
            epoch: self.blocks[warp.rank].epoch,
            thread: warp.first_thread + lane as u32,
            position: warp.position.min(self.launch.kernel.body.len() - 1) as u32,
        }
    }

    /// Checks, if `warp` was the last of its block, that some thread saw every store to the block land.
    pub fn check_exit(&self, warp: &Warp) -> Checked {
        let block = &self.blocks[warp.rank];
        if block.running_warps > 0 {
            return Ok(());
        }
        let mut unseen = (0..).zip(&block.mbarriers).filter(|(index, _)| block.completed_for_any() >> index & 1 == 0);
        match unseen.find_map(|(_, mbarrier)| mbarrier.last_sender) {
            Some(sender) => {
                Err(misuse(self.origin(warp, 0), "the block exits while a store to it may be in flight")
                    .against(sender))
            }
            None => Ok(()),
        }
    }
}
