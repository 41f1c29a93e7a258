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
    /// Of samples times length.
    pub volumes: RangeInclusive<u64>,
    pub most_subtotal_bytes: u64,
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
}

impl Calls {
    /// No condition.
    pub const ALL: Self =
        Self { samples: 0..=u64::MAX, lengths: 0..=u64::MAX, volumes: 0..=u64::MAX, most_subtotal_bytes: u64::MAX };

    /// The counts that it has at this `len`, whatever their subtotals.
    #[inline]
    pub(super) fn counts(&self, Measures { per_count, length }: Measures, len: u64) -> RangeInclusive<u64> {
        let (samples, length) = (per_count.at(len).max(1), length.at(len).max(1));
        let volume = samples.saturating_mul(length);
        let first = self.samples.start().div_ceil(samples).max(self.volumes.start().div_ceil(volume));
        let [by_samples, by_volume] = [(&self.samples, samples), (&self.volumes, volume)]
            .map(|(range, each)| if *range.end() == u64::MAX { u64::MAX } else { range.end() / each });
        if self.lengths.contains(&length) { first..=by_samples.min(by_volume) } else { RangeInclusive::new(1, 0) }
    }

    /// The same as [`counts`](Self::counts) for one call, with no division.
    #[inline]
    pub(super) fn has(&self, Measures { per_count, length }: Measures, Sizes { count, len }: Sizes) -> bool {
        let (samples, length) = (count.saturating_mul(per_count.at(len).max(1)), length.at(len).max(1));
        self.samples.contains(&samples)
            && self.lengths.contains(&length)
            && self.volumes.contains(&samples.saturating_mul(length))
    }
}
