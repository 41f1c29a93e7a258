//! The values that a block reduces over, and keeps for its later passes.

use super::packed::Packed;
use super::{Known, Tile, Values};
use crate::graph::Usage;

/// What a thread holds of a chunk.
#[derive(Clone, Default)]
pub(crate) struct Chunk<'k> {
    /// Each of the graph's held values, at each spot of the tile.
    pub held: Vec<Vec<Packed<'k>>>,
}

impl<'k> Chunk<'k> {
    pub fn load(tile: &Tile<'k>, known: &Known<'k>) -> Self {
        let phases = tile.cx.phases;
        tile.cx.k.section("load");
        let values = Values::of(tile, &Self::default(), known).after(&phases.load);
        let at_each_spot = |&id| (0..tile.spots.len()).map(|spot| values.packed(id, spot)).collect();
        Self { held: phases.held.iter().map(at_each_spot).collect() }
    }

    /// A block with one chunk soon needs the streams of its last pass too.
    pub fn prefetch(tile: &Tile<'k>) {
        let cx = tile.cx;
        let has_one_chunk = cx.frame.grid.chunks(cx.schedule.len.max) <= cx.schedule.cluster().into();
        let streams = cx.variant.inputs() & cx.spec.used_as(Usage::Stream);
        let wanted = if has_one_chunk { streams } else { streams & cx.phases.load.inputs };
        wanted.for_each(|stream| tile.prefetch(stream));
    }

    pub fn all(&self) -> impl Iterator<Item = &Packed<'k>> {
        self.held.iter().flatten()
    }

    pub fn map(&self, mut convert: impl FnMut(&Packed<'k>) -> Packed<'k>) -> Self {
        Self { held: self.held.iter().map(|spots| spots.iter().map(&mut convert).collect()).collect() }
    }
}
