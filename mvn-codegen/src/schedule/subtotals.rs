//! How the gradients of scale and bias are summed with no atomics.
//!
//! Threads sum what they can among themselves, and leave the rest as the rows of a matrix in the workspace: one
//! column for each element of a gradient, and one row for each position, not yet summed, that it is broadcast over.
//! A last launch adds the rows up in a fixed order.

use super::{Cut, Frame, Sink, Tiling, Variant};
use crate::geometry::{merged, varies, volume};
use crate::ptx::WARP;
use crate::{Extent, Role, Sizes};

/// The most shared memory that teams may take to add their sums up. Every GPU has this much.
const TEAM_TABLE_BYTES: u64 = 48 << 10;

/// What a kernel sums before it writes subtotals.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Subtotals {
    /// The gradient whose strides count. A kernel has two only if they are broadcast alike.
    pub role: Role,
    /// The number of gradients.
    pub planes: u64,
    /// Adjacent elements along the lanes that are summed, within a vector and then across a warp.
    pub run: u64,
    /// Whether a chunk's pixels are summed.
    pub over_pixels: bool,
    /// How many teams of a block are summed: all of them, or 1.
    pub teams: u64,
    lanes: Extent,
    /// The pixels of a unit, and how many of them make one row.
    pixels: (Extent, u64),
}

impl Subtotals {
    pub fn of(variant: &Variant, frame: &Frame) -> Option<Self> {
        let role = variant.subtotal_role()?;
        let schedule = &variant.schedule;
        let (lanes_in_step, fold) = match schedule.tiling {
            Tiling::Rows { team, .. } => (team.min(WARP), None),
            Tiling::Interleaved { fold, .. } => (1, Some(u64::from(fold))),
        };
        let inner = merged(&frame.lanes, &[role]).pop().filter(|dim| dim.strides[role] == Extent::ZERO);
        let mut runs = (0..=(schedule.width * lanes_in_step).ilog2()).rev().map(|power| 1 << power);
        let run = inner.and_then(|dim| runs.find(|&run| schedule.len.divides(run, dim.size))).unwrap_or(1);
        let over_pixels = fold.is_some() && !varies(&frame.pixels, role);
        let Cut { all: length, each: chunk } = frame.grid.length;
        let pixels = fold.map_or((Extent::ONE, 1), |fold| (length, if over_pixels { chunk } else { fold }));
        let planes = variant.spec.summed().count() as u64;
        let table_bytes = u64::from(schedule.threads() * schedule.vectors * schedule.width) * planes * 4;
        // Teams have the same columns if they are seats along the only dimension.
        let only_seats =
            Turns::of(variant, frame).is_some_and(|turns| turns.outside.is_none() && turns.stride == Extent::ONE);
        Some(Self {
            teams: if only_seats && table_bytes <= TEAM_TABLE_BYTES { frame.grid.units.each } else { 1 },
            role,
            planes,
            run,
            over_pixels,
            lanes: volume(&frame.lanes),
            pixels,
        })
    }

    /// The values that each seat, or each unit if there are no turns, has for one gradient. Summed teams leave one lot.
    pub fn values(&self, len: u64) -> u64 {
        (self.lanes.at(len) / self.run).saturating_mul(self.pixels.0.at(len).div_ceil(self.pixels.1))
    }
}

/// Adjacent kept dimensions that the gradients are broadcast over, and that a team therefore takes in turns, summing
/// in registers. A launch has a bounded number of *seats* along them, and so the workspace does not grow with them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Turns {
    /// The units in a step of the outer dimension that lie outside them. `None` if the outer one is among them.
    pub outside: Option<Extent>,
    /// Their positions in a step of the outer dimension.
    pub size: Extent,
    /// The units at each position.
    pub stride: Extent,
}

impl Turns {
    pub fn of(variant: &Variant, frame: &Frame) -> Option<Self> {
        let role = variant.subtotal_role()?;
        // Sums stay in registers only while a thread keeps its place in the set, and a cluster meets only once.
        let one_chunk = frame.grid.chunks(variant.schedule.len.max) == 1
            && variant.schedule.cluster == 1
            && !variant.schedule.cooperative;
        if variant.sink != Sink::Subtotals && !(variant.sink == Sink::Normalize && one_chunk) {
            return None;
        }
        let units = &frame.units;
        let position =
            units.iter().position(|dim| dim.strides[role] == Extent::ZERO && dim.strides != Default::default())?;
        let end = position + units[position..].iter().take_while(|dim| dim.strides[role] == Extent::ZERO).count();
        let outside = (position > 0).then(|| volume(&units[1..position]));
        Some(Self { outside, size: volume(&units[position.max(1)..end]), stride: volume(&units[end..]) })
    }

    /// The positions in a call, and the units at each.
    pub fn sizes(&self, Sizes { count, len }: Sizes) -> (u64, u64) {
        match self.outside {
            None => (count * self.size.at(len), self.stride.at(len)),
            Some(outside) => (self.size.at(len), count * outside.at(len) * self.stride.at(len)),
        }
    }
}
