//! Merges sums across the blocks of a cluster. Each block sends its own to every block's shared memory, and an
//! mbarrier there counts the bytes in, which is quicker than a cluster barrier with its fences.

use super::{Owner, Sums, Team};
use crate::ptx::{Index, Op, Pointer};
use crate::schedule::PARTIAL_BYTES;

pub(crate) struct Cluster<'k> {
    owner: Owner<'k>,
    blocks: u64,
    /// What all the blocks send to each.
    bytes: u32,
    mbarrier: Pointer<'k>,
    /// The partials of the team's set, by the rank of their sender.
    mailbox: Pointer<'k>,
}

impl<'k> Cluster<'k> {
    /// Sets the mailbox up.
    pub fn open(owner: Owner<'k>) -> Self {
        let cx = owner.team.cx;
        let (k, blocks) = (cx.k, u64::from(cx.schedule.cluster));
        let bytes = cx.frame.grid.sets_per_block() * blocks * PARTIAL_BYTES;
        let (mbarrier, mailbox) = (k.shared(8), k.shared(bytes) + owner.team.number() * (blocks * PARTIAL_BYTES));
        k.when(cx.thread.is_zero(), || {
            k.emit(Op::MbarrierInit { mbarrier: mbarrier.address() });
            k.emit(Op::MbarrierPublish);
        });
        k.emit(Op::ClusterArrive);
        Self { owner, blocks, bytes: bytes as u32, mbarrier, mailbox }
    }

    pub fn merge(&self, rank: Index<'k>, own: Sums<'k>) -> Sums<'k> {
        let (team, has_set) = (self.owner.team, self.owner.has_set());
        let cx = team.cx;
        cx.k.section("cluster");
        cx.k.emit(Op::ClusterWait);
        for first in (0..self.blocks).step_by(team.size as usize) {
            let receiver = team.member() + first;
            let sends = has_set & receiver.less_than(self.blocks);
            (self.mailbox + rank * PARTIAL_BYTES).send(receiver, own.words(), self.mbarrier, sends);
        }
        // ptxas has the whole warp initialize the mbarrier, so racecheck wants a barrier before thread 0 uses it.
        cx.k.emit_if(cx.thread.is_zero(), Op::MbarrierExpect { mbarrier: self.mbarrier.address(), bytes: self.bytes });
        self.mbarrier.await_mbarrier();
        // Each few lanes merge on their own, which needs no barrier.
        let lanes = Team { size: team.size.min(self.blocks.next_power_of_two()), ..team };
        lanes.gather(cx.known_count(), cx.k.index(self.blocks), |sender, live| {
            Sums::load(self.mailbox + sender * PARTIAL_BYTES, has_set & live)
        })
    }
}
