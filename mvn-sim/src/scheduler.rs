//! Runs the clusters of a launch one after another, and the warps of each by turns, both in a shuffled order.

use mvn_codegen::ptx::Op;
use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;

use crate::cluster::Cluster;
use crate::execute::{self, Flow};
use crate::fault::{Checked, Fault, FaultKind, Violation};
use crate::launch::Launch;
use crate::memory::Memory;
use crate::room::{STEPS_PER_CHECK, has_room};
use crate::warp::Warp;

/// Runs a launch to its end, or to its first fault, which leaves `memory` as it was at that moment.
pub fn run(launch: &Launch, memory: &mut Memory) -> Result<(), Fault> {
    launch.check().map_err(|detail| launch.fault(FaultKind::BadLaunch, detail))?;
    let mut rng = SmallRng::seed_from_u64(launch.seed);
    let mut leaders = launch.leaders();
    leaders.shuffle(&mut rng);
    let cluster = Cluster::new(launch, memory);
    if !has_room(cluster.host_bytes()) {
        return Err(launch.fault(FaultKind::HostMemory, "the blocks that run together do not fit".to_owned()));
    }
    let (mut scheduler, mut warps) = (Scheduler { cluster, rng, steps: 0 }, Vec::new());
    let outcome = (0..).zip(&leaders).try_for_each(|(turn, &leader)| {
        scheduler.cluster.restart(turn, leader, &mut warps);
        scheduler.finish(&mut warps)
    });
    memory.end_launch();
    outcome.map_err(|violation| launch.spell_out(violation, &leaders))
}

struct Scheduler<'a> {
    cluster: Cluster<'a>,
    rng: SmallRng,
    /// The warp-instructions of the launch so far.
    steps: u64,
}

impl Scheduler<'_> {
    /// Runs the cluster's warps until all have exited.
    fn finish(&mut self, warps: &mut [Warp]) -> Checked {
        let mut running: Vec<usize> = (0..warps.len()).collect();
        while !running.is_empty() {
            running.shuffle(&mut self.rng);
            let mut progressed = false;
            for &index in &running {
                progressed |= self.resume(&mut warps[index])?;
            }
            if !progressed {
                return Err(explain_stall(&self.cluster, warps));
            }
            running.retain(|&index| !warps[index].has_exited());
        }
        Ok(())
    }

    /// Runs a warp until it waits or exits, and tells whether it got anywhere.
    fn resume(&mut self, warp: &mut Warp) -> Checked<bool> {
        let (cluster, mut progressed) = (&mut self.cluster, false);
        while !warp.has_exited() {
            self.steps += 1;
            if self.steps.is_multiple_of(STEPS_PER_CHECK) && !has_room(cluster.memory.table_bytes()) {
                let detail = "no more accesses can be recorded";
                return Err(Violation::new(FaultKind::HostMemory, cluster.origin(warp, 0), detail));
            }
            if execute::next_instruction(cluster, warp)? == Flow::Wait {
                return Ok(progressed);
            }
            warp.advance();
            progressed = true;
        }
        cluster.blocks[warp.rank].running_warps -= 1;
        cluster.check_exit(warp)?;
        Ok(true)
    }
}

fn explain_stall(cluster: &Cluster, warps: &[Warp]) -> Violation {
    for exited in warps.iter().filter(|warp| warp.has_exited()) {
        if let Some(gathering) = &cluster.blocks[exited.rank].gathering {
            return Violation::new(FaultKind::MissedBarrier, gathering.first, "a warp exited without reaching it")
                .against(cluster.origin(exited, 0));
        }
    }
    // Warps at a block's barrier are only held up by one that waits for something else.
    let stuck = warps.iter().find(|warp| !warp.has_exited() && warp.waits_out.is_none());
    let stuck = stuck.expect("a barrier opens once every warp of its block is there");
    let detail = match cluster.launch.kernel.body[stuck.position].op {
        Op::ClusterWait => {
            format!("only {} of {} warps arrive", cluster.arrivals % cluster.warp_count(), cluster.warp_count())
        }
        Op::LoadAcquire { .. } => {
            format!("{} arrivals do not open the grid's barrier", cluster.grid_barrier.arrivals())
        }
        Op::Poll { .. } => "no block posts this message".to_owned(),
        _ => {
            let open = cluster.blocks[stuck.rank].mbarriers.iter().filter(|mbarrier| !mbarrier.is_complete());
            open.map(ToString::to_string).collect::<Vec<_>>().join("; ")
        }
    };
    Violation::new(FaultKind::Deadlock, cluster.origin(stuck, stuck.active.trailing_zeros() as usize), detail)
}
