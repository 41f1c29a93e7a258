//! Executes one instruction in one warp.

mod access;
mod alu;
mod counter;
mod mailbox;
mod message;
mod step;
mod sync;

use mvn_codegen::ptx::{Guard, Inst, Op, Opcode, Reg, Source, Special, WARP};

pub(crate) use self::step::Flow;
use self::step::Step;
use crate::addresses::{GRID_WORKSPACE, SHARED_BASE};
use crate::cluster::Cluster;
use crate::fault::{Checked, FaultKind};
use crate::warp::Warp;

pub(crate) fn next_instruction(cluster: &mut Cluster, warp: &mut Warp) -> Checked<Flow> {
    const END_OF_BODY: &Inst = &Inst { guard: None, op: Op::Return };
    let inst = cluster.launch.kernel.body.get(warp.position).unwrap_or(END_OF_BODY);
    let mut step = Step { lanes: warp.active, cluster, warp };
    step.burn_fuel()?;
    if let Some(Guard { predicate, negated }) = inst.guard {
        step.require_written(predicate)?;
        let truth = step.warp.registers.truth(predicate);
        step.lanes &= if negated { !truth } else { truth };
        if step.lanes == 0 {
            return Ok(Flow::Continue);
        }
    }
    let mut unwritten = None;
    inst.for_each_use(|reg| {
        if step.warp.registers.unwritten(reg) & step.lanes != 0 {
            unwritten = Some(reg);
        }
    });
    unwritten.map_or(Ok(()), |reg| step.require_written(reg))?;
    step.execute(&inst.op)
}

impl Step<'_, '_> {
    fn execute(&mut self, op: &Op) -> Checked<Flow> {
        match *op {
            Op::Section(_) | Op::Label(_) | Op::LaunchDependents => {}
            Op::Branch(label) => self.warp.divert(self.lanes, self.cluster.labels[&label]),
            Op::Return => self.warp.active &= !self.lanes,
            Op::Compute { opcode, dst, ref src } => self.compute(opcode, dst, src),
            Op::Join { dst, low, high } => self.set(dst, |step, lane| step.get(high, lane) << 16 | step.get(low, lane)),
            Op::Split { low, high, src } => {
                self.set(low, |step, lane| step.get(src, lane) & 0xffff);
                self.set(high, |step, lane| step.get(src, lane) >> 16);
            }
            Op::ReadSpecial { dst, special } => self.set(dst, |step, lane| step.special(special, lane).into()),
            Op::ReadParam { dst, param } => {
                let launch = self.cluster.launch;
                let bits = launch.params[param] & u64::MAX >> (64 - launch.kernel.params[param].kind.bits());
                self.set(dst, |_, _| bits);
            }
            Op::Load { space, unit, ref dst, address } => self.load(space, unit, dst, address)?,
            Op::Store { space, unit, ref src, address } => self.store(space, unit, src, address)?,
            Op::Prefetch { address } => self.prefetch(address)?,
            Op::Shuffle { dst, src, lane_mask } => {
                self.require_whole_warp(FaultKind::MissedShuffle)?;
                self.set(dst, |step, lane| step.get(src, lane ^ lane_mask as usize));
            }
            Op::WarpAny { dst, src } => {
                self.require_whole_warp(FaultKind::MissedShuffle)?;
                let any = self.warp.registers.truth(src) != 0;
                self.set(dst, |_, _| any.into());
            }
            Op::Barrier => return self.barrier(false),
            Op::BarrierAny { dst, src } => return self.barrier_any(dst, src),
            Op::ClusterArrive => self.cluster_arrive()?,
            Op::ClusterWait => return self.cluster_wait(),
            Op::MapToBlock { dst, address, rank } => self.map_to_block(dst, address, rank),
            Op::MbarrierInit { mbarrier } => self.mbarrier_init(mbarrier)?,
            Op::MbarrierPublish => self.mbarrier_publish(),
            Op::MbarrierExpect { mbarrier, bytes } => self.mbarrier_expect(mbarrier, bytes)?,
            Op::MbarrierTryWait { dst, mbarrier } => return self.mbarrier_try_wait(dst, mbarrier),
            Op::StoreAsync { ref src, address, mbarrier } => self.store_async(src, address, mbarrier)?,
            Op::AddRelease { dst, address, amount } => self.add_release(dst, address, amount)?,
            Op::LoadAcquire { dst, address } => return self.load_acquire(dst, address),
            Op::Post { ref src, address } => self.post(src, address)?,
            Op::Poll { ref dst, address } => return self.poll(dst, address),
            Op::AwaitPriorGrid => self.warp.awaited_prior_grid |= self.lanes,
        }
        Ok(Flow::Continue)
    }

    fn compute(&mut self, opcode: Opcode, dst: Reg, src: &[Source; 3]) {
        let source = |place: usize| match src[place] {
            Source::Reg(reg) => self.warp.registers[reg],
            Source::Imm(bits) => [bits; WARP as usize],
        };
        let result = alu::compute(opcode, [&source(0), &source(1), &source(2)]);
        self.warp.registers.set(dst, self.lanes, &result);
    }

    fn special(&self, special: Special, lane: usize) -> u32 {
        let [x, y] = self.cluster.blocks[self.warp.rank].index;
        match special {
            Special::Thread => self.warp.first_thread + lane as u32,
            Special::BlockX => x,
            Special::BlockY => y,
            Special::BlocksY => self.cluster.launch.grid[1],
            Special::BlocksX => self.cluster.launch.grid[0],
            Special::GridWorkspaceHigh => (GRID_WORKSPACE >> 32) as u32,
            Special::GridWorkspaceLow => GRID_WORKSPACE as u32,
            Special::SharedBase => SHARED_BASE,
        }
    }

    fn require_written(&self, reg: Reg) -> Checked {
        match self.warp.registers.unwritten(reg) & self.lanes {
            0 => Ok(()),
            culprits => Err(self.violation(FaultKind::UnwrittenRegister, culprits, "a source register holds nothing")),
        }
    }

    fn burn_fuel(&mut self) -> Checked {
        if self.block().fuel == 0 {
            return Err(self.violation(FaultKind::Runaway, self.lanes, "the block has used up its fuel"));
        }
        self.block().fuel -= 1;
        Ok(())
    }
}
