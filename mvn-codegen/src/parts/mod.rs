//! The pieces that kernels are made of. Each appends instructions, and leaves none for a feature that is off.

mod accumulator;
mod activation;
mod board;
mod chunk;
mod cluster;
mod context;
mod function;
mod moments;
mod owner;
mod packed;
mod peers;
mod seat;
mod sets;
mod shift;
mod subtotals;
mod sums;
mod sweep;
mod tally;
mod team;
mod tile;
mod transpose;
mod values;
mod wave;
mod window;

pub(crate) use accumulator::{Accumulator, SetAccumulator};
pub(crate) use chunk::Chunk;
pub(crate) use context::{Context, Coordinate};
pub(crate) use moments::Moments;
pub(crate) use owner::Owner;
pub(crate) use packed::Packed;
pub(crate) use peers::Peers;
pub(crate) use seat::Seat;
pub(crate) use sets::SetValues;
pub(crate) use subtotals::{Ledger, sum_rows};
pub(crate) use sums::Sums;
pub(crate) use sweep::Sweep;
pub(crate) use tally::Tally;
pub(crate) use team::Team;
pub(crate) use tile::{Spot, Tile};
pub(crate) use values::{Known, Values};
pub(crate) use wave::in_waves;

use crate::ptx::F32;

/// Combines values pairwise, which keeps chains of dependent instructions, and of rounding errors, short.
fn tree<T: Copy>(values: &[T], combine: &impl Fn(T, T) -> T) -> T {
    match values.split_at(values.len() / 2) {
        ([], only) => only[0],
        (left, right) => combine(tree(left, combine), tree(right, combine)),
    }
}

pub(crate) fn total<'k>(values: &[F32<'k>]) -> F32<'k> {
    tree(values, &|a, b| a + b)
}
