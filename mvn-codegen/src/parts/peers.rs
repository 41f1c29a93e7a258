//! The other blocks of a launch that share this block's sets.

use super::cluster::Cluster;
use super::{Owner, Sums, Sweep};
use crate::Sharing;

pub(crate) enum Peers<'k> {
    None,
    Cluster(Cluster<'k>),
    /// The blocks of a cooperative launch, which meet in the workspace.
    Grid(Owner<'k>),
}

impl<'k> Peers<'k> {
    /// This comes first in a kernel, so that no block has to wait for another's set-up.
    pub fn greet(owner: Owner<'k>) -> Self {
        match owner.team.cx.schedule.sharing {
            Sharing::Cooperative { .. } => Self::Grid(owner),
            Sharing::Cluster(_) | Sharing::Elastic { .. } => Self::Cluster(Cluster::open(owner)),
            Sharing::Alone | Sharing::Split { .. } => Self::None,
        }
    }

    /// From this block's sums for the owner's set to those of all blocks, in the reduction of this `number`.
    pub fn merge(&self, sweep: &Sweep<'k, '_>, number: usize, own: Sums<'k>) -> Sums<'k> {
        match self {
            Self::None => own,
            Self::Cluster(cluster) => cluster.merge(number, sweep.piece, own),
            Self::Grid(owner) => {
                let k = owner.team.cx.k;
                k.section("grid");
                owner.store_partial(number, sweep.piece, sweep.pieces, own);
                sweep.prefetch_last_pass();
                if number + 1 == owner.team.cx.phases.reductions.len() {
                    sweep.prefetch_next_wave();
                }
                k.grid_barrier();
                owner.gather_partials(number, sweep.pieces)
            }
        }
    }
}
