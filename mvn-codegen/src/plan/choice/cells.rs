//! A problem's calls, cut into *cells* of similar sizes. Each cell is estimated by its largest call.

use std::iter::successors;
use std::ops::RangeInclusive;

use crate::geometry::volume;
use crate::plan::candidates::Request;
use crate::{Extent, LenRange, MAX_SPAN, Sizes, Symbols};

/// A smaller call takes no less time than one with this much of x.
const LEAST_BYTES: u64 = 64 << 10;

/// Shorter sets of an open length are rare, and share a cell. It counts a row's elements, and a strip's pixels.
const SHORTEST_SET: u64 = 64;

/// Calls with more of x than this are rare, and get wider cells. Past the second size, all calls share one.
const USUAL_BYTES: u64 = 256 << 20;
const MOST_BYTES: u64 = 4 << 30;

/// The most elements of a set that is estimated, and the fewest samples that stand for any number.
const LONGEST_SET: u64 = 1 << 30;
const MANY_SAMPLES: u64 = 1 << 12;

/// If lengths vary too, cells get wider from this many samples on.
const FEW_SAMPLES: u64 = 16;

/// See [`Calls`](crate::Calls).
#[derive(Clone)]
pub(in crate::plan) struct Cell {
    pub samples: RangeInclusive<u64>,
    pub lengths: RangeInclusive<u64>,
    /// Those of the call that stands for it.
    pub sizes: Sizes,
    /// Whether it is the last of its lengths, in a problem whose samples can grow.
    pub is_endless: bool,
    /// Whether no other cell of its lengths has more samples.
    pub is_last: bool,
}

impl Cell {
    /// With one call, whose open sizes are constants and make this `length`.
    pub fn of_call(sizes: Sizes, length: u64) -> Self {
        Self { samples: sizes.count..=sizes.count, lengths: length..=length, sizes, is_endless: false, is_last: false }
    }
}

impl Request<'_> {
    /// By length, and then by samples.
    pub(super) fn cells(self) -> Vec<Cell> {
        let (problem, set) = (&self.task.problem, self.task.problem.set_bytes());
        let kept = volume(&problem.geometry.kept);
        // A kernel with a bound on its `len` counts on one for its sets too.
        let most = match (self.len.max <= LenRange::NARROW || self.has_open_sets()) && !kept.symbols.is_empty() {
            true => LenRange::NARROW / kept.factor,
            false => u64::MAX,
        };
        let has_many_samples = problem.batch.is_some() || !kept.symbols.is_empty();
        let row = |lengths: RangeInclusive<u64>| {
            let length = (*lengths.end()).min(LONGEST_SET / self.set_len().factor).max(1);
            let bytes = set.with_product(length).saturating_mul(kept.factor);
            let many = (MAX_SPAN / bytes).max(MANY_SAMPLES).min(most);
            let ends = octaves(
                LEAST_BYTES.div_ceil(bytes),
                bytes,
                many,
                if self.has_open_sets() { FEW_SAMPLES } else { u64::MAX },
            );
            // Even a single sample has a last cell, for the calls that the first one's strategy refuses.
            ranges(if has_many_samples { ends } else { vec![1, 1] }, most).map(move |(samples, size)| Cell {
                is_endless: has_many_samples && *samples.end() == most,
                is_last: *samples.end() == most,
                sizes: match self.probed_symbol() {
                    Some(_) if !self.has_open_sets() => Sizes { count: 1, len: size },
                    _ => Sizes { count: size, len: length },
                },
                samples,
                lengths: lengths.clone(),
            })
        };
        if !self.has_open_sets() {
            return row(0..=u64::MAX).collect();
        }
        let length = self.interleave().map_or(self.set_len(), |sets| volume(sets.pixels));
        let shortest = SHORTEST_SET.div_ceil(length.factor);
        let mut ends = octaves(shortest, set.factor, self.len.max, u64::MAX);
        ends.retain(|&end| end >= self.len.min.max(self.len.multiple).min(self.len.max));
        ranges(ends, self.len.max).flat_map(|(lengths, _)| row(lengths)).collect()
    }

    /// The symbol that a cell's `len` stands for, while the others count as 1. It has all of an open length, or else
    /// all the samples, since the innermost open size decides how blocks lie.
    fn probed_symbol(self) -> Option<Symbols> {
        let innermost = self.task.problem.geometry.kept.iter().rev().find_map(|dim| dim.size.symbols.iter().next());
        if self.has_open_sets() { Some(Symbols::LEN) } else { innermost.map(Symbols::only) }
    }

    /// Turns a size into what it is in a cell's call.
    pub(super) fn as_probed(self) -> impl Fn(Extent) -> Extent + Copy + use<> {
        let symbol = self.probed_symbol().unwrap_or_default();
        move |size| Extent { symbols: if size.symbols.meets(symbol) { Symbols::LEN } else { Symbols::NONE }, ..size }
    }
}

/// Powers of two of something with these `bytes`, from the `first` on, and then the `last` number.
/// From `few` on, every other one is left out.
fn octaves(first: u64, bytes: u64, last: u64, few: u64) -> Vec<u64> {
    let next = |&size: &u64| Some(size * if size < few && size.saturating_mul(bytes) < USUAL_BYTES { 2 } else { 4 });
    let sizes = successors(Some(first.next_power_of_two()), next);
    let has_cell = |&size: &u64| size < last && (size == 1 || size.saturating_mul(bytes) <= MOST_BYTES);
    sizes.take_while(has_cell).chain([last]).collect()
}

/// The ranges up to each of the `ends`, each with its end. The last goes on to `most`.
fn ranges(ends: Vec<u64>, most: u64) -> impl Iterator<Item = (RangeInclusive<u64>, u64)> {
    (0..ends.len()).map(move |at| {
        let start = at.checked_sub(1).map_or(0, |before| ends[before] + 1);
        (start..=if at + 1 == ends.len() { most } else { ends[at] }, ends[at])
    })
}
