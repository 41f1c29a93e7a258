//! Merges sums across the blocks of a cooperative launch. Each block posts its own in the workspace, and polls for the
//! others', which takes fewer trips to L2 than a fence, a barrier and a read.
//!
//! The workspace may hold anything, so each block first clears its places. The grid's barrier then only has to say that
//! all have done so, and it passes while the blocks read their elements.

use super::{Coordinate, Owner, Sums, Sweep};
use crate::ptx::{Arrival, Op};
use crate::schedule::PARTIAL_BYTES;

pub(crate) struct Board<'k> {
    owner: Owner<'k>,
    arrival: Arrival<'k>,
}

impl<'k> Board<'k> {
    pub fn clear(owner: Owner<'k>, sweep: &Sweep<'k, '_>) -> Self {
        let cx = owner.team.cx;
        cx.k.section("board");
        (0..cx.phases.reductions.len()).for_each(|number| owner.own_partial(number, sweep).clear(owner.leads()));
        cx.k.emit(Op::Barrier);
        Self { owner, arrival: cx.k.arrive(cx.k.constant(true)) }
    }

    /// For the reduction of this `number`.
    pub fn merge(&self, sweep: &Sweep<'k, '_>, number: usize, own: Sums<'k>) -> Sums<'k> {
        let (owner, cx) = (self.owner, self.owner.team.cx);
        cx.k.section("board");
        owner.own_partial(number, sweep).post(own.words(), owner.leads());
        sweep.prefetch_last_pass();
        if number + 1 == cx.phases.reductions.len() {
            sweep.prefetch_next_wave();
        }
        // Any sooner, the wait would hold up a warp that has elements to read.
        if number == 0 {
            cx.k.await_grid(self.arrival);
            cx.k.emit(Op::Barrier);
        }
        let first = owner.partials(number, sweep.pieces);
        owner.team.gather_batches(own.reducer, Some(cx.set_len().to_f32()), sweep.pieces, |pieces| {
            let place = |piece: &Coordinate<'k>| (first + piece.index * PARTIAL_BYTES, owner.live() & piece.live);
            let messages = cx.k.receive(&pieces.iter().map(place).collect::<Vec<_>>());
            messages.iter().map(|words| Sums::of_words(own.reducer, words)).collect()
        })
    }
}
