//! How outputs are summed over a broadcast with no atomics.
//!
//! Threads sum what they can among themselves, and leave the rest as the rows of a matrix in the workspace: one
//! column for each element of a gradient, and one row for each position, not yet summed, that it is broadcast over.
//! A last launch adds the rows up in a fixed order.
//!
//! Each value that is summed has such a matrix, its *plane*. All planes of a kernel have the columns of its finest
//! gradient. To a coarser one, which lacks some outer axes of that, the same memory is a taller and narrower matrix.

use std::iter::repeat_n;

use super::{Frame, Schedule, Sink, Tiling, Variant};
use crate::geometry::{merged, varies, volume};
use crate::ptx::WARP;
use crate::{DType, Dim, Extent, Operand, Sizes, Symbols};

/// The most shared memory that teams may take to add their sums up. Every GPU has this much.
const TEAM_TABLE_BYTES: u64 = 48 << 10;

/// The most terms that may be added one after the other in f32, for a gradient of this type. The error of n terms is
/// at most n · 2⁻²⁵ of their magnitudes' sum.
pub(crate) fn most_plain_terms(gradient: DType) -> u64 {
    if matches!(gradient, DType::F16 | DType::BF16) { 8192 } else { 256 }
}

/// What a kernel sums before it writes subtotals.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Subtotals {
    /// The finest gradient, whose strides count.
    pub output: Operand,
    /// The number of values that are summed.
    pub planes: u64,
    /// Adjacent elements along the tracks that are summed, within a vector and then across a warp.
    pub run: u64,
    /// Whether a block sums its whole piece of a set, over its pixels or over a row's tracks, and leaves one row for it.
    pub over_piece: bool,
    /// How many teams of a block are summed: all of them, or 1.
    pub teams: u64,
    /// The single elements that a thread holds besides its vectors, where each has a sum of its own.
    edges: u64,
    /// The tracks of a unit, of which each `run` has a subtotal.
    tracks: Extent,
    /// The pixels of a unit, and how many of them make one row.
    pixels: (Extent, u64),
}

impl Subtotals {
    pub fn of(variant: &Variant, frame: &Frame) -> Option<Self> {
        let output = variant.finest_summed()?;
        let schedule = &variant.schedule;
        let (lanes_in_step, fold) = match schedule.tiling {
            // Neighbouring lanes hold adjacent vectors only within half a run of a rotation.
            Tiling::Rows { team, .. } => {
                let half_run = variant.spec.graph.partners(schedule.width.into()).first().map(|&it| it as u32);
                (team.min(WARP).min(half_run.map_or(WARP, |it| 1 << (it / schedule.width).trailing_zeros())), None)
            }
            Tiling::Interleaved { fold, .. } => (1, Some(u64::from(fold))),
        };
        let inner = merged(&frame.tracks, output).pop().filter(|dim| dim.strides[output] == Extent::ZERO);
        let mut runs = (0..=(schedule.width * lanes_in_step).ilog2()).rev().map(|power| 1 << power);
        let is_apart = variant.sink == Sink::Subtotals;
        let over_tracks = is_apart && fold.is_none() && !varies(&frame.tracks, output);
        let over_piece = over_tracks || (fold.is_some() && !varies(&frame.pixels, output));
        let (run, tracks) = match over_tracks {
            true => (schedule.width.into(), Extent::fixed(schedule.width.into())),
            false => {
                let run = inner.and_then(|dim| runs.find(|&run| schedule.len.divides(run, dim.size)));
                // The vectors of a peeled set start anywhere in a run.
                (run.filter(|_| !schedule.is_peeled()).unwrap_or(1), volume(&frame.tracks))
            }
        };
        let pixels = fold.map_or((Extent::ONE, 1), |fold| (frame.grid.length.all, fold));
        let planes = variant.spec.phases.summed.len() as u64;
        let table_bytes = u64::from(schedule.threads() * schedule.vectors * schedule.width) * planes * 4;
        // Teams have the same columns if they are seats along the only dimension.
        let only_seats = Turns::of(variant, frame)
            .is_some_and(|turns| turns.outside.is_none() && turns.stride == Extent::ONE && turns.period == 1);
        Some(Self {
            teams: if only_seats && table_bytes <= TEAM_TABLE_BYTES { frame.grid.units.each } else { 1 },
            output,
            planes,
            run,
            over_piece,
            edges: match schedule.tiling {
                Tiling::Rows { team, .. } if !over_piece => variant.most_edges(frame).div_ceil(team.into()),
                _ => 0,
            },
            tracks,
            pixels,
        })
    }

    /// The values that each seat, or each unit if there are no turns, has for one gradient. Summed teams leave one lot.
    pub fn values(&self, len: u64, pieces: u64) -> u64 {
        let rows = if self.over_piece { pieces } else { self.pixels.0.at(len).div_ceil(self.pixels.1) };
        (self.tracks.at(len) / self.run).saturating_mul(rows)
    }

    /// The symbols that those values grow with.
    pub fn symbols(&self) -> Symbols {
        self.tracks.symbols | if self.over_piece { Symbols::NONE } else { self.pixels.0.symbols }
    }

    /// With each of its sizes replaced.
    pub fn map(self, size: impl Fn(Extent) -> Extent) -> Self {
        Self { tracks: size(self.tracks), pixels: (size(self.pixels.0), self.pixels.1), ..self }
    }

    /// The sums that a thread keeps for one gradient: for each spot that stays apart, those of its runs.
    pub fn kept(&self, schedule: &Schedule) -> impl Iterator<Item = u64> {
        let vectors = if self.over_piece { 1 } else { schedule.vectors as usize };
        repeat_n(u64::from(schedule.width).div_ceil(self.run), vectors).chain(repeat_n(1, self.edges as usize))
    }
}

/// Adjacent kept dimensions that the gradients are broadcast over, and that a team therefore takes in turns, summing
/// in registers. A launch has a bounded number of *seats* along them, and so the workspace does not grow with them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Turns {
    /// The units outside them, at each position of the outer dimension. `None` if the outer one is among them.
    pub outside: Option<Extent>,
    /// Their positions, for each position of the outer dimension.
    pub size: Extent,
    /// The units at each position.
    pub stride: Extent,
    /// A team keeps its columns from turn to turn, so its peeled sets must all be aligned alike. They are, if the seats are a
    /// multiple of this.
    pub period: u64,
}

impl Turns {
    pub fn of(variant: &Variant, frame: &Frame) -> Option<Self> {
        let output = variant.finest_summed()?;
        // Sums stay in registers only while a thread keeps its place in the set, and a cluster meets only once.
        let one_chunk = frame.grid.chunks(variant.schedule.len.max) == 1
            && variant.schedule.cluster() == 1
            && !variant.schedule.is_cooperative()
            && !variant.gathers();
        if variant.sink != Sink::Subtotals && !(variant.sink == Sink::Outputs && one_chunk) {
            return None;
        }
        let units = &frame.units;
        // Where axis 0 is reduced, the outer dimension has no strides and one position. A kernel for dx gains nothing there.
        let is_worthwhile = |dim: &Dim| variant.sink == Sink::Subtotals || dim.strides != Default::default();
        let position = units.iter().position(|dim| dim.strides[output] == Extent::ZERO && is_worthwhile(dim))?;
        let end = position + units[position..].iter().take_while(|dim| dim.strides[output] == Extent::ZERO).count();
        let outside = (position > 0).then(|| volume(&units[1..position]));
        let period = if variant.schedule.is_peeled() { variant.schedule.width.into() } else { 1 };
        let are_evenly_spaced = period == 1 || merged(&units[position..end], variant.anchor()).len() == 1;
        let (size, stride) = (volume(&units[position.max(1)..end]), volume(&units[end..]));
        are_evenly_spaced.then_some(Self { outside, size, stride, period })
    }

    /// The seats for `size` positions, if about this many are `wanted`.
    #[inline]
    pub fn seats(&self, size: u64, wanted: u64) -> u64 {
        if wanted >= size { size } else { (wanted & !(self.period - 1)).max(self.period).min(size) }
    }

    /// With each of its sizes replaced.
    pub fn map(self, size: impl Fn(Extent) -> Extent) -> Self {
        Self { outside: self.outside.map(&size), size: size(self.size), stride: size(self.stride), ..self }
    }

    /// The positions in a call, and the units at each.
    pub fn sizes(&self, Sizes { count, len }: Sizes) -> (u64, u64) {
        match self.outside {
            None => (count.saturating_mul(self.size.at(len)), self.stride.at(len)),
            Some(outside) => (self.size.at(len), count.saturating_mul(outside.times(self.stride).at(len))),
        }
    }
}
