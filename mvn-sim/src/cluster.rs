//! Runs the warps of one cluster, each until it has to wait. A block with no cluster is a cluster of one, and
//! the grid of a cooperative launch is one cluster.

use std::collections::HashMap;

use mvn_codegen::ptx::{Label, Op, WARP};
use rand::Rng;
use rand::seq::SliceRandom;

use crate::block::Block;
use crate::fault::{Checked, FaultKind, Violation};
use crate::grid::GridBarrier;
use crate::launch::Launch;
use crate::memory::Memory;
use crate::race::Origin;
use crate::room::{STEPS_PER_CHECK, has_room};
use crate::step::{Flow, Step};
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
    /// The warp-instructions of the launch so far.
    steps: u64,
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
            steps: 0,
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

    pub fn run(&mut self, warps: &mut [Warp], rng: &mut impl Rng) -> Checked {
        let mut running: Vec<usize> = (0..warps.len()).collect();
        while !running.is_empty() {
            running.shuffle(rng);
            let mut progressed = false;
            for &index in &running {
                progressed |= self.resume(&mut warps[index])?;
            }
            if !progressed {
                return Err(self.explain_stall(warps));
            }
            running.retain(|&index| !warps[index].has_exited());
        }
        Ok(())
    }

    /// Runs a warp until it waits or exits, and tells whether it got anywhere.
    fn resume(&mut self, warp: &mut Warp) -> Checked<bool> {
        let mut progressed = false;
        while !warp.has_exited() {
            self.steps += 1;
            if self.steps.is_multiple_of(STEPS_PER_CHECK) && !has_room(self.memory.table_bytes()) {
                return Err(Violation::new(
                    FaultKind::HostMemory,
                    self.origin(warp, 0),
                    "no more accesses can be recorded",
                ));
            }
            if Step::take(self, warp)? == Flow::Wait {
                return Ok(progressed);
            }
            warp.advance();
            progressed = true;
        }
        self.blocks[warp.rank].running_warps -= 1;
        self.check_exit(warp)?;
        Ok(true)
    }

    fn explain_stall(&self, warps: &[Warp]) -> Violation {
        for exited in warps.iter().filter(|warp| warp.has_exited()) {
            if let Some(gathering) = &self.blocks[exited.rank].gathering {
                return Violation::new(FaultKind::MissedBarrier, gathering.first, "a warp exited without reaching it")
                    .against(self.origin(exited, 0));
            }
        }
        // Warps at a block's barrier are only held up by one that waits for something else.
        let stuck = warps.iter().find(|warp| !warp.has_exited() && warp.waits_out.is_none());
        let stuck = stuck.expect("a barrier opens once every warp of its block is there");
        let detail = match self.launch.kernel.body[stuck.position].op {
            Op::ClusterWait => {
                format!("only {} of {} warps arrive", self.arrivals % self.warp_count(), self.warp_count())
            }
            Op::LoadAcquire { .. } => {
                format!("{} arrivals do not open the grid's barrier", self.grid_barrier.arrivals())
            }
            _ => {
                let open = self.blocks[stuck.rank].mbarriers.iter().filter(|mbarrier| !mbarrier.is_complete());
                open.map(ToString::to_string).collect::<Vec<_>>().join("; ")
            }
        };
        Violation::new(FaultKind::Deadlock, self.origin(stuck, stuck.active.trailing_zeros() as usize), detail)
    }
}
