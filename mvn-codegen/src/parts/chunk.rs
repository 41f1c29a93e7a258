//! The values that a block reduces over, and keeps for its second pass.

use super::Tile;
use super::packed::Packed;
use super::tile::Loaded;
use crate::Role;

/// What a thread holds of a chunk, for each spot of its tile. What the kernel has no use for is empty.
pub(crate) struct Chunk<'k> {
    /// x, or its rounded sum with the residual.
    pub values: Vec<Packed<'k>>,
    pub dy: Vec<Packed<'k>>,
}

impl<'k> Chunk<'k> {
    pub fn load(tile: &Tile<'k>) -> Self {
        let packed = |loaded: Option<Vec<Loaded<'k>>>| loaded.into_iter().flatten().map(Loaded::into_packed).collect();
        let [x, residual, dy] = tile.load(STREAMS);
        let add = |(x, residual): (&Loaded<'k>, &Loaded<'k>)| {
            let sums: Vec<_> =
                x.floats().into_iter().zip(residual.floats()).map(|(x, residual)| x + residual).collect();
            Packed::round(tile.cx.spec.value_dtype, &sums)
        };
        let values = match (x, residual) {
            (Some(x), Some(residual)) => x.iter().zip(&residual).map(add).collect(),
            (x, _) => packed(x),
        };
        Self { values, dy: packed(dy) }
    }

    pub fn prefetch(tile: &Tile<'k>) {
        STREAMS.into_iter().filter(|&role| tile.cx.variant.touches(role)).for_each(|role| tile.prefetch(role));
    }

    pub fn all(&self) -> impl Iterator<Item = &Packed<'k>> {
        self.values.iter().chain(&self.dy)
    }

    pub fn map(&self, mut convert: impl FnMut(&Packed<'k>) -> Packed<'k>) -> Self {
        Self { values: self.values.iter().map(&mut convert).collect(), dy: self.dy.iter().map(convert).collect() }
    }
}

/// The tensors that a chunk is made from.
const STREAMS: [Role; 3] = [Role::X, Role::Residual, Role::Dy];
