//! Moments as callers see them: three f64 for each set.

use super::Sums;
use crate::graph::Statistic;
use crate::ptx::{F32, F64, Pointer, Pred};

#[derive(Clone, Copy)]
pub(crate) struct Moments<'k> {
    pub count: F64<'k>,
    pub mean: F64<'k>,
    /// Σ(s − mean)²
    pub m2: F64<'k>,
}

impl<'k> Moments<'k> {
    pub const BYTES: u64 = 24;

    /// From the settled sums of a set of `count` elements.
    pub fn of(sums: Sums<'k>, count: F64<'k>) -> Self {
        let offset = sums.sum.widen() / count;
        Self { count, mean: sums.pivot.widen() + offset, m2: sums.squares.widen() - offset * sums.sum.widen() }
    }

    pub fn get(&self, statistic: Statistic) -> F32<'k> {
        let Self { count, mean, m2 } = *self;
        match statistic {
            Statistic::Pivot => mean,
            Statistic::Offset => mean - mean.narrow().widen(),
            Statistic::Variance => m2 / count,
            Statistic::MeanSquare => mean.mul_add(mean, m2 / count),
            Statistic::Largest | Statistic::Sum => unreachable!("no step is given a {statistic:?}"),
        }
        .narrow()
    }

    pub fn load(from: Pointer<'k>, live: Pred<'k>) -> Self {
        let [count, mean, m2] = [0, 8, 16].map(|offset| (from + offset).load_f64(live));
        Self { count, mean, m2 }
    }

    pub fn store(self, to: Pointer<'k>, live: Pred<'k>) {
        for (offset, value) in [(0, self.count), (8, self.mean), (16, self.m2)] {
            (to + offset).store_f64(value, live);
        }
    }
}
