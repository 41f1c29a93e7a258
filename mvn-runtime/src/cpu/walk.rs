//! From a region to offsets in a buffer.

use std::ops::Range;

use arrayvec::ArrayVec;

use super::region::{MAX_AXES, Region, Strides};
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

    #[inline]
    pub fn walk(&self, region: &Region) -> Walk {
        let mut walk = Walk { first: self.first(region), outer: ArrayVec::new(), run: Steps { len: 1, stride: 1 } };
        for range in region.ranges().iter().filter(|range| range.len > 1) {
            let (outer, stride) = (walk.run, self.strides[range.axis]);
            walk.run = Steps { len: range.len, stride };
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
pub(super) struct Steps {
    pub len: usize,
    pub stride: usize,
}

/// The offsets of a region's elements, in order, as runs that are as long as they can be.
#[derive(PartialEq)]
pub(super) struct Walk {
    first: usize,
    outer: ArrayVec<Steps, MAX_AXES>,
    pub run: Steps,
}

impl Walk {
    /// The offsets, if they are adjacent.
    pub fn contiguous(&self) -> Option<Range<usize>> {
        (self.outer.is_empty() && self.run.stride == 1).then(|| self.first..self.first + self.run.len)
    }

    /// Whether it goes over the same offsets again and again.
    pub fn repeats(&self) -> bool {
        self.outer.first().is_some_and(|steps| steps.stride == 0)
    }

    /// Gives each *sheet* of evenly spaced runs: its first offset, the steps from run to run, and its elements' numbers.
    pub fn for_each_sheet(&self, mut visit: impl FnMut(usize, Steps, Range<usize>)) {
        let (&rows, outer) = self.outer.split_last().unwrap_or((&Steps { len: 1, stride: 0 }, &[]));
        let (mut done, len) = (0, rows.len * self.run.len);
        let mut visit = |first| {
            vectorized!(visit(first, rows, done..done + len));
            done += len;
        };
        if outer.is_empty() { visit(self.first) } else { for_each_offset(self.first, outer, &mut visit) }
    }

    /// Gives each run's first offset, and the numbers of its elements.
    pub fn for_each_run(&self, mut visit: impl FnMut(usize, Range<usize>)) {
        self.for_each_sheet(
            #[inline(always)]
            |first, rows, numbers| {
                let len = self.run.len;
                for row in 0..rows.len {
                    let start = numbers.start + row * len;
                    visit(first + row * rows.stride, start..start + len);
                }
            },
        );
    }

    /// Gives each element's offset and number.
    pub fn for_each(&self, mut visit: impl FnMut(usize, usize)) {
        self.for_each_run(|first, numbers| {
            numbers.enumerate().for_each(|(step, number)| visit(first + step * self.run.stride, number));
        });
    }
}

fn for_each_offset(first: usize, steps: &[Steps], visit: &mut impl FnMut(usize)) {
    let [Steps { len, stride }, inner @ ..] = steps else { return visit(first) };
    (0..*len).for_each(|step| for_each_offset(first + step * stride, inner, visit));
}
