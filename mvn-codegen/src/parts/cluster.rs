//! Merges sums across the blocks of a cluster. Each block sends its own to every block's shared memory, and an
//! mbarrier there counts the bytes in, which is quicker than a cluster barrier with its fences.

use super::{Owner, Sums, Team};
use crate::ptx::{Index, Op, Pointer};
use crate::schedule::PARTIAL_BYTES;

pub(crate) struct Cluster<'k> {
    owner: Owner<'k>,
    /// For each reduction, its mbarrier and the partials of the team's set, by the rank of their sender.
    mailboxes: Vec<[Pointer<'k>; 2]>,
}

impl<'k> Cluster<'k> {
    /// Sets the mailboxes up.
    pub fn open(owner: Owner<'k>) -> Self {
        let cx = owner.team.cx;
        let (k, blocks) = (cx.k, u64::from(cx.schedule.cluster()));
        let bytes = cx.frame.grid.sets_per_block() * blocks * PARTIAL_BYTES;
        let reserve = |_| [k.shared(8), k.shared(bytes) + owner.team.number() * (blocks * PARTIAL_BYTES)];
        let mailboxes: Vec<_> = cx.phases.reductions.iter().map(reserve).collect();
        k.when(cx.thread.is_zero(), || {
            mailboxes.iter().for_each(|[mbarrier, _]| k.emit(Op::MbarrierInit { mbarrier: mbarrier.address() }));
            k.emit(Op::MbarrierPublish);
        });
        k.emit(Op::ClusterArrive);
        Self { owner, mailboxes }
    }

    /// For the reduction of this `number`.
    pub fn merge(&self, number: usize, rank: Index<'k>, own: Sums<'k>) -> Sums<'k> {
        let (team, has_set, [mbarrier, mailbox]) = (self.owner.team, self.owner.has_set(), self.mailboxes[number]);
        let (cx, blocks) = (team.cx, team.cx.cluster());
        cx.k.section("cluster");
        if number == 0 {
            cx.k.emit(Op::ClusterWait);
        }
        for first in (0..blocks.max()).step_by(team.size as usize) {
            let receiver = team.member() + first;
            let sends = has_set & receiver.less_than(blocks);
            (mailbox + rank * PARTIAL_BYTES).send(receiver, own.words(), mbarrier, sends);
        }
        // ptxas has the whole warp initialize the mbarrier, so racecheck wants a barrier before thread 0 uses it.
        mbarrier.expect_bytes(blocks * (cx.frame.grid.sets_per_block() * PARTIAL_BYTES), cx.thread.is_zero());
        mbarrier.await_mbarrier();
        // Each few lanes merge on their own, which needs no barrier.
        let lanes = Team { size: team.size.min(blocks.max().next_power_of_two()), ..team };
        lanes.gather(own.reducer, Some(cx.set_len().to_f32()), blocks, |sender, live| {
            Sums::load(own.reducer, mailbox + sender * PARTIAL_BYTES, has_set & live)
        })
    }
}
