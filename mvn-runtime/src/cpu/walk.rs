//! From a region to offsets in a buffer.

use std::ops;

use arrayvec::ArrayVec;

use super::region::{MAX_AXES, Range, Region, Strides};
use super::vector::vectorized;

/// Where a buffer keeps each position of the index space.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Placement {
    pub strides: Strides,
    /// The elements that come before the buffer, which may be a part of its tensor.
    pub origin: usize,
}

impl Placement {
    /// One element for all positions.
    pub const UNIFORM: Self = Self { strides: [0; MAX_AXES], origin: 0 };

    /// A dense table with an entry for each of the region's sets.
    pub fn per_set(region: &Region) -> Self {
        let (mut table, mut stride) = (Self::UNIFORM, 1);
        for range in region.ranges().iter().rev().filter(|range| !range.reduced) {
            table.strides[range.axis] = stride;
            table.origin += range.start * stride;
            stride *= range.len;
        }
        table
    }

    /// The offset of the region's first element.
    pub fn first(&self, region: &Region) -> usize {
        region.ranges().iter().map(|range| range.start * self.strides[range.axis]).sum::<usize>() - self.origin
    }

    /// The offset of the region's last element.
    pub fn last(&self, region: &Region) -> usize {
        let reach: usize = region.ranges().iter().map(|range| (range.len - 1) * self.strides[range.axis]).sum();
        self.first(region) + reach
    }

    /// The step from each position of `ranges` to the next, if it is always the same. A lone position has 0.
    #[inline]
    pub fn stride(&self, ranges: &[Range]) -> Option<usize> {
        let mut ranges = ranges.iter().rev().filter(|range| range.len > 1).peekable();
        let stride = ranges.peek().map_or(0, |range| self.strides[range.axis]);
        let continues = |next, range: &Range| (self.strides[range.axis] == next).then(|| next * range.len);
        ranges.try_fold(stride, continues).and(Some(stride))
    }

    #[inline]
    pub fn walk(&self, region: &Region) -> Walk {
        self.walk_from(self.first(region), region.ranges().iter())
    }

    #[inline]
    pub fn walk_from<'a>(&self, first: usize, ranges: impl Iterator<Item = &'a Range>) -> Walk {
        let mut walk = Walk::adjacent(first, 1);
        for range in ranges.filter(|range| range.len > 1) {
            let (outer, stride) = (walk.run, self.strides[range.axis]);
            walk.run = Progression { len: range.len, stride };
            if outer.stride == stride * range.len {
                walk.run.len *= outer.len;
            } else if outer.len > 1 {
                walk.outer.push(outer);
            }
        }
        walk
    }
}

/// Evenly spaced offsets.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Progression {
    pub len: usize,
    pub stride: usize,
}

/// The offsets of a region's elements, in order, as runs that are as long as they can be.
#[derive(PartialEq)]
pub(super) struct Walk {
    first: usize,
    outer: ArrayVec<Progression, MAX_AXES>,
    pub run: Progression,
}

impl Walk {
    #[inline]
    pub fn adjacent(first: usize, len: usize) -> Self {
        Self { first, outer: ArrayVec::new(), run: Progression { len, stride: 1 } }
    }

    /// The offsets, if they are adjacent.
    pub fn contiguous(&self) -> Option<ops::Range<usize>> {
        (self.outer.is_empty() && self.run.stride == 1).then(|| self.first..self.first + self.run.len)
    }

    /// One round of it, if it goes over the same offsets again and again.
    pub fn round(&self) -> Option<Self> {
        let outer = self.outer.split_first().filter(|(first, _)| first.stride == 0)?.1.iter().copied().collect();
        Some(Self { outer, ..*self })
    }

    pub fn len(&self) -> usize {
        self.outer.iter().map(|outer| outer.len).product::<usize>() * self.run.len
    }

    /// Gives each run's first offset, and the numbers of its elements.
    pub fn for_each_run(&self, mut visit: impl FnMut(usize, ops::Range<usize>)) {
        let (&runs, outer) = self.outer.split_last().unwrap_or((&Progression { len: 1, stride: 0 }, &[]));
        let (mut done, len) = (0, self.run.len);
        for_each_offset(self.first, outer, &mut |first| {
            vectorized!({
                let (Progression { len: count, stride }, mut offset, mut start, len) = (runs, first, done, len);
                for _ in 0..count {
                    visit(offset, start..start + len);
                    (offset, start) = (offset + stride, start + len);
                }
            });
            done += runs.len * len;
        });
    }

    /// Gives each element's offset and number.
    pub fn for_each(&self, mut visit: impl FnMut(usize, usize)) {
        self.for_each_run(
            #[inline(always)]
            |first, numbers| {
                numbers.enumerate().for_each(|(step, number)| visit(first + step * self.run.stride, number));
            },
        );
    }
}

fn for_each_offset(first: usize, axes: &[Progression], visit: &mut impl FnMut(usize)) {
    let [Progression { len, stride }, inner @ ..] = axes else { return visit(first) };
    (0..*len).for_each(|step| for_each_offset(first + step * stride, inner, visit));
}
