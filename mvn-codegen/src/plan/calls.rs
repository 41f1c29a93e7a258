//! The conditions on a call's sizes by which it finds its route.

use std::ops::RangeInclusive;

use crate::geometry::volume;
use crate::{Extent, Geometry, Sizes};

/// Some calls of a problem. Their *samples* are the count times the open sizes that tell sets apart, and a sample's
/// *length* is the product of the open sizes of a set.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Calls {
    pub samples: RangeInclusive<u64>,
    pub lengths: RangeInclusive<u64>,
    /// Whether it has only the calls whose subtotals are few enough for the workspace, and whose sums are short enough
    /// to be accurate.
    pub limits_sums: bool,
}

/// The symbols that make a count into samples, and those that make the length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Measures {
    pub per_count: Extent,
    pub length: Extent,
}

impl Measures {
    pub fn of(geometry: &Geometry) -> Self {
        let [per_count, length] = [&geometry.kept, &geometry.reduced].map(|dims| Extent::open(volume(dims).symbols));
        Self { per_count, length }
    }

    #[inline]
    pub fn length(&self, len: u64) -> u64 {
        self.length.at(len).max(1)
    }

    #[inline]
    pub fn samples(&self, Sizes { count, len }: Sizes) -> u64 {
        count.saturating_mul(self.per_count.at(len).max(1))
    }
}

impl Calls {
    /// No condition.
    pub const ALL: Self = Self { samples: 0..=u64::MAX, lengths: 0..=u64::MAX, limits_sums: false };

    /// The counts that it has, if each makes this many `samples`.
    #[inline]
    pub(super) fn counts(&self, samples: u64) -> RangeInclusive<u64> {
        let last = if *self.samples.end() == u64::MAX { u64::MAX } else { self.samples.end() / samples };
        self.samples.start().div_ceil(samples)..=last
    }
}
