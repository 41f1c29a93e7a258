//! Boxes in a call's index space, and the ways to cut them.

use std::cmp::Reverse;

use arrayvec::ArrayVec;
use mvn_codegen::{Dim, Geometry, Operand, PerOperand, Sizes, Spec};

/// Rank 8, one more for the groups or for a batch that is not there, and one for each length of block.
pub(super) const MAX_AXES: usize = 13;

/// The elements that are read and written at a time: enough to pay for finding them in every tensor.
pub(super) const TILE: usize = 1 << 14;

/// The work, in elements, that pays for waking a thread.
pub(super) const GRAIN: usize = 1 << 16;

/// What a set costs besides its elements, in elements.
const SET_COST: usize = 16;

/// A tensor's stride along each axis, in elements.
pub(super) type Strides = [usize; MAX_AXES];

/// The axes of a call: the outer one, then the others in memory order.
///
/// The order does not depend on the call's sizes, so neither does the order in which a set is summed.
#[derive(Clone, Debug)]
pub(super) struct Axes {
    all: Vec<Axis>,
    /// Each tensor's strides where `len` is 1, as it is unless the layout leaves it open.
    usual_strides: Box<PerOperand<Strides>>,
}

#[derive(Clone, Debug)]
struct Axis {
    dim: Dim,
    reduced: bool,
    grain: usize,
}

impl Axes {
    pub fn of(spec: &Spec, Geometry { outer, kept, reduced, .. }: &Geometry) -> Self {
        let outer = [Dim { strides: *outer, ..Dim::default() }];
        let kept = outer.iter().chain(kept).map(|&dim| Axis { dim, reduced: false, grain: 1 });
        let mut axes: Vec<_> = kept.chain(reduced.iter().map(|&dim| Axis { dim, reduced: true, grain: 1 })).collect();
        // Blocks and runs keep the last axis last, and are never cut.
        let (anchor, mut period) = (spec.anchor(), spec.graph.period());
        if period == 1 {
            axes[1..].sort_by_key(|axis| Reverse(axis.dim.strides[anchor].at(2)));
        }
        for axis in axes.iter_mut().rev().filter(|axis| axis.reduced) {
            let grain = period.min(axis.dim.size.factor).max(1);
            (axis.grain, period) = (grain as usize, period / grain);
        }
        Self { usual_strides: Box::new(PerOperand::from_fn(|tensor| strides(&axes, tensor, 1))), all: axes }
    }

    #[inline(always)]
    pub fn strides(&self, tensor: Operand, sizes: Sizes) -> Strides {
        if sizes.len == 1 { self.usual_strides[tensor] } else { strides(&self.all, tensor, sizes.len) }
    }

    /// Every element of a call.
    #[inline]
    pub fn whole(&self, sizes: Sizes) -> Region {
        let range = |(axis, &Axis { dim, reduced, grain }): (usize, &Axis)| {
            let len = if axis == 0 { sizes.count } else { dim.size.at(sizes.len) };
            Range { axis, reduced, grain, start: 0, len: len as usize }
        };
        Region::of(self.all.iter().enumerate().map(range))
    }
}

fn strides(axes: &[Axis], tensor: Operand, len: u64) -> Strides {
    std::array::from_fn(|axis| axes.get(axis).map_or(0, |axis| axis.dim.strides[tensor].at(len) as usize))
}

/// A region's positions along one axis.
#[derive(Clone, Copy)]
pub(super) struct Range {
    pub axis: usize,
    pub reduced: bool,
    /// It is cut only at multiples of this.
    grain: usize,
    pub start: usize,
    pub len: usize,
}

/// Which of a region's ranges a size or a cut concerns.
#[derive(Clone, Copy)]
pub(super) enum Along {
    All,
    Kept,
    Reduced,
}

impl Along {
    fn includes(self, range: &Range) -> bool {
        match self {
            Self::All => true,
            Self::Kept => !range.reduced,
            Self::Reduced => range.reduced,
        }
    }
}

/// A box that is not empty. Its elements, and its sets, are numbered with the last range running fastest.
#[derive(Clone)]
pub(super) struct Region {
    ranges: ArrayVec<Range, MAX_AXES>,
    sets: usize,
    /// The elements that it has of each set.
    set_len: usize,
}

impl Region {
    #[inline(always)]
    fn of(ranges: impl Iterator<Item = Range>) -> Self {
        let mut region = Self { ranges: ArrayVec::new(), sets: 1, set_len: 1 };
        for range in ranges {
            *(if range.reduced { &mut region.set_len } else { &mut region.sets }) *= range.len;
            region.ranges.push(range);
        }
        region
    }

    pub fn ranges(&self) -> &[Range] {
        &self.ranges
    }

    #[inline]
    pub fn size(&self, along: Along) -> usize {
        match along {
            Along::All => self.sets * self.set_len,
            Along::Kept => self.sets,
            Along::Reduced => self.set_len,
        }
    }

    pub fn sets(&self) -> usize {
        self.sets
    }

    /// How many of the threads that are `available` its work pays for.
    #[inline]
    pub fn threads_that_pay(&self, available: usize) -> usize {
        (self.sets.saturating_mul(self.set_len + SET_COST) / GRAIN).clamp(1, available)
    }

    /// About `count` parts, in order, from halving it for as long as `cut` can.
    pub fn shares(&self, count: usize, cut: impl Fn(&Self) -> Option<[Self; 2]>) -> Vec<Self> {
        let mut shares = vec![self.clone()];
        for _ in 0..count.next_power_of_two().ilog2() {
            shares = shares.into_iter().flat_map(|share| cut(&share).map_or_else(|| vec![share], Vec::from)).collect();
        }
        shares
    }

    /// One position for each set.
    #[inline]
    pub fn only_sets(&self) -> Self {
        Self::of(self.ranges.iter().copied().filter(|range| !range.reduced))
    }

    /// The same elements, in the sets that share a value of a tensor with these strides.
    pub fn grouped_by(&self, strides: &Strides) -> Self {
        Self::of(self.ranges.iter().map(|&range| Range { reduced: strides[range.axis] == 0, ..range }))
    }

    /// The same elements, numbered another way.
    pub fn ordered_by<K: Ord>(&self, key: impl FnMut(&Range) -> K) -> Self {
        let mut ordered = Self::of(self.ranges.iter().copied());
        ordered.ranges.sort_by_key(key);
        ordered
    }

    /// Cuts the range in which `strides` takes the longest steps.
    pub fn halves_in_memory(&self, strides: &Strides, along: Along) -> Option<[Self; 2]> {
        let cuttable =
            self.ranges.iter().enumerate().filter(|(_, range)| range.len > range.grain && along.includes(range));
        let (position, range) = cuttable.min_by_key(|(_, range)| Reverse(strides[range.axis]))?;
        Some(self.cut(position, range.len / range.grain / 2 * range.grain))
    }

    /// Cuts between two of the parts that [`for_each_part`](Self::for_each_part) visits, if there are two.
    pub fn halves(&self, along: Along, limit: usize) -> Option<[Self; 2]> {
        let (position, step) = self.first_cut(along, limit)?;
        Some(self.cut(position, self.ranges[position].len.div_ceil(step) / 2 * step))
    }

    /// Visits, in order, parts whose [`size`](Self::size) is at most `limit`, or which cannot be cut.
    pub fn for_each_part(&self, along: Along, limit: usize, visit: &mut impl FnMut(&Self)) {
        let Some((position, step)) = self.first_cut(along, limit) else { return visit(self) };
        let len = self.ranges[position].len;
        for skipped in (0..len).step_by(step) {
            self.narrowed(position, skipped, step.min(len - skipped)).for_each_part(along, limit, visit);
        }
    }

    /// Visits parts of at most `limit` sets, each with the number of its first.
    pub fn for_each_batch(&self, limit: usize, mut visit: impl FnMut(&Self, usize)) {
        let mut first = 0;
        self.for_each_part(Along::Kept, limit, &mut |batch| {
            visit(batch, first);
            first += batch.sets();
        });
    }

    /// The range to cut so as to get down to `limit`, and how much of it a part may have.
    #[inline]
    fn first_cut(&self, along: Along, limit: usize) -> Option<(usize, usize)> {
        let size = Some(self.size(along)).filter(|&size| size > limit)?;
        let position = self.ranges.iter().position(|range| range.len > range.grain && along.includes(range))?;
        let Range { len, grain, .. } = self.ranges[position];
        Some((position, (limit / (size / len) / grain).max(1) * grain))
    }

    fn cut(&self, position: usize, at: usize) -> [Self; 2] {
        [self.narrowed(position, 0, at), self.narrowed(position, at, self.ranges[position].len - at)]
    }

    #[inline]
    fn narrowed(&self, position: usize, skipped: usize, len: usize) -> Self {
        let narrowed = |(at, &range): (usize, &Range)| {
            if at == position { Range { start: range.start + skipped, len, ..range } } else { range }
        };
        Self::of(self.ranges.iter().enumerate().map(narrowed))
    }
}
