//! What a block asks of L2 ahead of need, so that memory stays busy while blocks reduce and compute.

use super::Sweep;
use crate::parts::{Chunk, Coordinate, Tile};
use crate::ptx::Index;
use crate::schedule::Grid;
use crate::{Extent, Sink};

impl<'k> Sweep<'k, '_> {
    /// What the block needs first. If it only writes, that includes the last pass's inputs.
    pub fn prefetch(&self) {
        let (cx, hints) = (self.cx, self.cx.schedule.hints);
        if !hints.prefetch {
            return;
        }
        if !cx.variant.measured.is_empty() || cx.variant.sink == Sink::Subtotals {
            Chunk::prefetch(&self.tile(cx.k.index(0)));
            (1..hints.trips_ahead).for_each(|trip| self.prefetch_trip(cx.k.index(trip.into())));
        } else {
            Chunk::prefetch(&self.last_tile());
            self.prefetch_last_pass();
        }
    }

    /// What the last pass needs first of the inputs that are as long as a set.
    pub fn prefetch_last_pass(&self) {
        let tile = self.last_tile();
        (self.cx.phases.last_pass().inputs & self.cx.variant.inputs())
            .filter(|&input| tile.is_dense(input))
            .for_each(|input| tile.prefetch(input));
    }

    /// What the block needs first in its next wave. More than that would hold the other blocks' sums up.
    pub fn prefetch_next_wave(&self) {
        if self.cx.schedule.hints.trips_ahead > 0 {
            (self.tile_of_next_wave)(self.piece).iter().for_each(Chunk::prefetch);
        }
    }

    /// A trip past the last is all masked.
    fn prefetch_trip(&self, trip: Index<'k>) {
        let beyond = u64::from(self.cx.schedule.hints.trips_ahead) * self.pieces.max();
        let chunk = (trip * self.pieces + self.piece).known_at_most(self.last_chunk.saturating_add(beyond));
        Chunk::prefetch(&(self.tile_of)(chunk));
    }

    /// What this block's later trips need, and the blocks after it, once it has asked for `tile`.
    pub(super) fn look_ahead(&self, trip: Index<'k>, tile: &Tile<'k>) {
        let (cx, hints) = (self.cx, self.cx.schedule.hints);
        if hints.trips_ahead > 0 {
            self.prefetch_trip(trip + u64::from(hints.trips_ahead));
        }
        if hints.blocks_ahead > 0 {
            let Grid { units, groups, length } = cx.frame.grid;
            let open = cx.extent(Extent::open(groups.all.symbols | length.all.symbols));
            let ahead = tile.unit.index + cx.k.index(hints.blocks_ahead.into()) / open * units.each;
            Chunk::prefetch(&Tile { unit: Coordinate::below(ahead, cx.units()), ..tile.clone() });
        }
    }
}
