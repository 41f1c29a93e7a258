//! The barriers of a block and of a cluster.

use mvn_codegen::ptx::{Reg, WARP};

use super::step::{Flow, Step};
use crate::block::Gathering;
use crate::fault::{Checked, FaultKind, Violation};

impl Step<'_, '_> {
    pub fn barrier(&mut self, vote: bool) -> Checked<Flow> {
        if self.warp.waits_out.is_none() {
            self.join_gathering(vote)?;
        }
        if self.warp.waits_out.is_some_and(|epoch| epoch == self.block().epoch) {
            return Ok(Flow::Wait);
        }
        self.warp.waits_out = None;
        Ok(Flow::Continue)
    }

    pub fn barrier_any(&mut self, dst: Reg, src: Reg) -> Checked<Flow> {
        let flow = self.barrier(self.warp.registers.truth(src) != 0)?;
        if flow == Flow::Continue {
            let any = self.block().any;
            self.set(dst, |_, _| any.into());
        }
        Ok(flow)
    }

    fn join_gathering(&mut self, vote: bool) -> Checked {
        self.require_whole_warp(FaultKind::MissedBarrier)?;
        let (origin, warps) = (self.origin(0), self.cluster.launch.kernel.threads / WARP);
        self.warp.waits_out = Some(origin.epoch);
        let gathering = self.block().gathering.get_or_insert(Gathering { first: origin, warps: 0, any: false });
        if gathering.first.position != origin.position {
            let detail = "another warp waits at a different barrier";
            return Err(Violation::new(FaultKind::MissedBarrier, origin, detail).against(gathering.first));
        }
        gathering.warps += 1;
        gathering.any |= vote;
        if gathering.warps == warps {
            self.block().pass_barrier();
        }
        Ok(())
    }

    pub fn cluster_arrive(&mut self) -> Checked {
        self.require_whole_warp(FaultKind::MissedBarrier)?;
        if self.warp.cluster_arrivals > self.warp.cluster_waits {
            return Err(self.violation(
                FaultKind::ClusterProtocol,
                self.lanes,
                "it arrives again before it has waited",
            ));
        }
        self.warp.cluster_arrivals += 1;
        self.cluster.arrivals += 1;
        self.release_mbarriers();
        Ok(())
    }

    pub fn cluster_wait(&mut self) -> Checked<Flow> {
        self.require_whole_warp(FaultKind::MissedBarrier)?;
        if self.warp.cluster_arrivals == self.warp.cluster_waits {
            return Err(self.violation(FaultKind::Deadlock, self.lanes, "it waits without having arrived"));
        }
        // No warp arrives twice in a phase, so the total tells how many phases are complete.
        if self.cluster.arrivals / self.cluster.warp_count() < self.warp.cluster_arrivals {
            return Ok(Flow::Wait);
        }
        self.warp.cluster_waits += 1;
        Ok(Flow::Continue)
    }
}
