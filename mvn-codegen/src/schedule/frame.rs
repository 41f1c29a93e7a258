//! A geometry's dimensions, sorted by the part they play in a tiling.

use super::{MAX_SEATS, Schedule, Tiling, gcd};
use crate::geometry::{is_contiguous, volume};
use crate::{Dim, Extent, Geometry, Operand, PerOperand};

/// The geometry of sets that alternate in the guide, or else in the lead input: `[units][pixels][groups][members]`, with the last two contiguous.
#[derive(Clone, Copy)]
pub(crate) struct Interleave<'a> {
    pub units: &'a [Dim],
    pub pixels: &'a [Dim],
    pub groups: &'a [Dim],
    pub members: &'a [Dim],
}

impl<'a> Interleave<'a> {
    pub fn of(geometry: &'a Geometry, lead: Operand) -> Option<Self> {
        let (Geometry { kept, reduced, .. }, lead) = (geometry, geometry.guide.unwrap_or(lead));
        let first_member = (0..=reduced.len()).find(|&first| is_contiguous(&reduced[first..], lead))?;
        let (pixels, members) = reduced.split_at(first_member);
        let first_group = (0..kept.len()).find(|&first| is_contiguous(kept[first..].iter().chain(members), lead))?;
        let (units, groups) = kept.split_at(first_group);
        (!pixels.is_empty() && volume(members).constant().is_some()).then_some(Self { units, pixels, groups, members })
    }

    /// For a schedule of the interleaved family.
    fn certain(geometry: &'a Geometry, lead: Operand) -> Self {
        Self::of(geometry, lead).expect("the planner interleaves only what is interleaved")
    }

    /// Channels in a group.
    pub fn group_len(&self) -> u64 {
        volume(self.members).factor
    }

    pub fn channels(&self) -> Extent {
        volume(self.groups).times(volume(self.members))
    }
}

/// Where an element lies is the sum of three offsets, each from an index into a list of dimensions. The size of a
/// list's first dimension plays no part in that.
#[derive(Clone, Debug)]
pub(crate) struct Frame {
    /// The kept dimensions that tell blocks and teams apart, the outer one first.
    pub units: Vec<Dim>,
    /// The reduced dimensions that a vector does not run along.
    pub pixels: Vec<Dim>,
    /// The dimensions that a vector runs along.
    pub tracks: Vec<Dim>,
    /// The kept dimensions among the tracks.
    pub groups: Vec<Dim>,
    pub group_len: u64,
    pub grid: Grid,
}

/// How many blocks and chunks the work makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grid {
    /// The units at each position of the outer dimension, cut into blocks.
    pub units: Cut,
    /// The groups of a unit, cut into blocks.
    pub groups: Cut,
    /// A set, cut into chunks: in elements for rows, else in pixels.
    pub length: Cut,
}

/// A size, and that of the parts that it is cut into.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Cut {
    pub all: Extent,
    pub each: u64,
}

impl Frame {
    pub fn new(geometry: &Geometry, lead: Operand, schedule: &Schedule) -> Self {
        let outer = Dim { size: Extent::fixed(2), strides: geometry.outer, varies: false };
        let grid = Grid::new(geometry, lead, schedule);
        match schedule.tiling {
            Tiling::Rows { .. } => Self {
                units: [&[outer], &geometry.kept[..]].concat(),
                pixels: Vec::new(),
                tracks: geometry.reduced.clone(),
                groups: Vec::new(),
                group_len: 1,
                grid,
            },
            Tiling::Interleaved { fold, .. } => {
                let sets = Interleave::certain(geometry, lead);
                let mut pixels = sets.pixels.to_vec();
                // Only a single pixel dimension is ever folded.
                let folded = Dim { size: Extent::fixed(fold.into()), ..pixels[0] };
                pixels[0].strides = PerOperand::from_fn(|tensor| folded.strides[tensor].times(folded.size));
                Self {
                    units: [&[outer], sets.units].concat(),
                    pixels,
                    tracks: [&[folded], sets.groups, sets.members].concat(),
                    groups: sets.groups.to_vec(),
                    group_len: sets.group_len(),
                    grid,
                }
            }
        }
    }

    /// The runs in an interleaved vector of this `width`. Each lies within one set.
    pub fn runs(&self, width: u64) -> u64 {
        width / gcd(self.group_len, width)
    }
}

/// The most elements of a set that lie in whole vectors.
fn in_vectors(len: Extent, width: u64) -> Extent {
    len.constant().map_or(len, |len| Extent::fixed((len / width * width).max(1)))
}

impl Grid {
    pub fn new(geometry: &Geometry, lead: Operand, schedule: &Schedule) -> Self {
        let (width, vectors) = (u64::from(schedule.width), u64::from(schedule.vectors));
        match schedule.tiling {
            Tiling::Rows { team, teams, .. } => Self {
                units: Cut { all: volume(&geometry.kept), each: teams.into() },
                groups: Cut { all: Extent::ONE, each: 1 },
                length: Cut {
                    all: in_vectors(volume(&geometry.reduced), if schedule.is_peeled() { width } else { 1 }),
                    each: u64::from(team) * vectors * width,
                },
            },
            Tiling::Interleaved { columns, rows, fold } => {
                let (sets, fold) = (Interleave::certain(geometry, lead), u64::from(fold));
                Self {
                    units: Cut { all: volume(sets.units), each: 1 },
                    groups: Cut {
                        all: volume(sets.groups),
                        each: u64::from(columns) * width / (fold * sets.group_len()),
                    },
                    length: Cut { all: volume(sets.pixels), each: u64::from(rows) * vectors * fold },
                }
            }
        }
    }

    /// With each of its sizes replaced.
    pub fn map(self, size: impl Fn(Extent) -> Extent) -> Self {
        let [units, groups, length] = [self.units, self.groups, self.length].map(|it| Cut { all: size(it.all), ..it });
        Self { units, groups, length }
    }

    #[inline]
    pub fn units(&self, count: u64, len: u64) -> u64 {
        count.saturating_mul(self.units.all.at(len))
    }

    /// Blocks along x, those that share no set, for this many units at a time.
    #[inline]
    pub fn blocks(&self, units: u64, len: u64) -> u64 {
        ceil(units, self.units.each).saturating_mul(ceil(self.groups.all.at(len), self.groups.each))
    }

    #[inline]
    pub fn sets(&self, count: u64, len: u64) -> u64 {
        count.saturating_mul(self.units.all.at(len)).saturating_mul(self.groups.all.at(len))
    }

    #[inline]
    pub fn sets_per_block(&self) -> u64 {
        self.units.each * self.groups.each
    }

    /// `len` stands for all the symbols of a set, of which the `len` itself need not be one.
    #[inline]
    pub fn chunks(&self, len: u64) -> u64 {
        ceil(self.length.all.with_product(len), self.length.each)
    }

    /// The seats that bring a launch to this many `blocks`, if each seat is for `others` units.
    #[inline]
    pub fn seats(&self, blocks: u32, others: u64, len: u64) -> u64 {
        let teams_in_seat = others.saturating_mul(self.blocks(1, len)).saturating_mul(self.chunks(len));
        (u64::from(blocks) * self.units.each / teams_in_seat.max(1)).min(MAX_SEATS)
    }
}

/// Most divisors are 1, and a launch has little time for division.
#[inline]
fn ceil(dividend: u64, divisor: u64) -> u64 {
    if divisor == 1 { dividend } else { dividend.div_ceil(divisor) }
}
