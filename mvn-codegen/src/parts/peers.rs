//! The other blocks of a launch that share this block's sets.

use super::board::Board;
use super::cluster::Cluster;
use super::{Owner, Sums, Sweep};
use crate::Sharing;

pub(crate) enum Peers<'k> {
    None,
    Cluster(Cluster<'k>),
    /// The blocks of a cooperative launch.
    Grid(Board<'k>),
}

impl<'k> Peers<'k> {
    /// Does all that may overlap the launch before, waits for that, and gets ready to hear from the others.
    pub fn greet(owner: Owner<'k>, sweep: &Sweep<'k, '_>) -> Self {
        let cx = owner.team.cx;
        // This comes first, so that no block has to wait for another's set-up.
        let cluster = (cx.schedule.cluster() > 1).then(|| Cluster::open(owner));
        sweep.prefetch();
        cx.await_prior_launch();
        match cx.schedule.sharing {
            Sharing::Cooperative { .. } => Self::Grid(Board::clear(owner, sweep)),
            _ => cluster.map_or(Self::None, Self::Cluster),
        }
    }

    /// From this block's sums for the owner's set to those of all blocks, in the reduction of this `number`.
    pub fn merge(&self, sweep: &Sweep<'k, '_>, number: usize, own: Sums<'k>) -> Sums<'k> {
        match self {
            Self::None => own,
            Self::Cluster(cluster) => cluster.merge(number, sweep.piece, own),
            Self::Grid(board) => board.merge(sweep, number, own),
        }
    }
}
