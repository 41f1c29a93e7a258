//! The team that looks after one set, and the partial sums that it leaves in the workspace.

use super::{Coordinate, Sums, Sweep, Team};
use crate::Operand;
use crate::ptx::{Index, Pointer, Pred};
use crate::schedule::{PARTIAL_BYTES, Slot};

/// The team that looks after one set's values, and which set that is.
#[derive(Clone, Copy)]
pub(crate) struct Owner<'k> {
    pub team: Team<'k>,
    pub unit: Coordinate<'k>,
    pub group: Coordinate<'k>,
}

impl<'k> Owner<'k> {
    /// False in the teams that only fill the block up.
    pub fn has_set(self) -> Pred<'k> {
        self.team.number().less_than(self.team.cx.frame.grid.sets_per_block())
    }

    /// Whether the set is one of the call's.
    pub fn live(self) -> Pred<'k> {
        self.has_set() & self.unit.live & self.group.live
    }

    /// True in the one thread of the block that writes the set's results.
    pub fn leads(self) -> Pred<'k> {
        self.live() & self.team.member().is_zero()
    }

    /// The set's element of a tensor that has one for each set.
    pub fn pointer(self, tensor: Operand) -> Pointer<'k> {
        let cx = self.team.cx;
        cx.element(tensor, &[(&cx.frame.units, self.unit.index), (&cx.frame.groups, self.group.index)])
    }

    /// The set's first partial for the reduction of this `number`, where each reduction of each set has `pieces`.
    pub fn partials(self, number: usize, pieces: Index<'k>) -> Pointer<'k> {
        let cx = self.team.cx;
        let set = match cx.wave {
            Some(wave) => wave.place * cx.frame.grid.sets_per_block() + self.team.number(),
            None => self.unit.index * cx.extent(cx.frame.grid.groups.all) + self.group.index,
        };
        cx.pointer(Slot::Partials) + (set * cx.phases.reductions.len() as u64 + number as u64) * pieces * PARTIAL_BYTES
    }

    /// The place of the `sweep`'s own piece among those partials.
    pub fn own_partial(self, number: usize, sweep: &Sweep<'k, '_>) -> Pointer<'k> {
        self.partials(number, sweep.pieces) + sweep.piece * PARTIAL_BYTES
    }

    /// Merges the partials that an earlier launch left.
    pub fn gather_earlier(self, number: usize) -> Sums<'k> {
        let cx = self.team.cx;
        let (reducer, pieces) = (cx.phases.reductions[number].reducer, cx.number(Slot::PartialCount, cx.max_pieces()));
        let first = self.partials(number, pieces);
        let load = |piece, live| Sums::load(reducer, first + piece * PARTIAL_BYTES, self.live() & live);
        self.team.gather(reducer, Some(cx.set_len().to_f32()), pieces, load)
    }
}
