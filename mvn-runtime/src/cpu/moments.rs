//! A set's count, mean and M2.

use bytemuck::cast_slice;
use rayon::prelude::*;

use super::lanes::Terms;
use super::method::Method;

/// The most that a squared mean may be, in variances, for sums about 0. Cancelling then costs them three bits.
const NEAR: f64 = 7.0;

/// The mean is `pivot + offset`, unrounded: even an f64 cannot place that of a long, nearly constant set finely enough.
#[derive(Clone, Copy, Default)]
pub(super) struct Moments {
    pub count: f64,
    pub pivot: f64,
    pub offset: f64,
    /// Σ(s − mean)²
    pub m2: f64,
}

/// Finds moments about the mean if it is `CENTERED`, and else about 0.
///
/// Most means are near 0, and sums about 0 are quickest. If the pivot is one of the elements, the squares are at most
/// `count` times M2, however far out it lies, and f64 has the bits for that.
pub(super) struct Squares<const CENTERED: bool, const HAS_PIVOT: bool = false>;

impl<const CENTERED: bool, const HAS_PIVOT: bool> Terms for Squares<CENTERED, HAS_PIVOT> {
    const VALUES: bool = CENTERED;
    const SQUARES: bool = true;
    const HAVE_PIVOT: bool = HAS_PIVOT;
}

impl<const CENTERED: bool, const HAS_PIVOT: bool> Method for Squares<CENTERED, HAS_PIVOT> {
    type Total = Moments;
    const BLANK: Moments = Moments { count: 0.0, pivot: 0.0, offset: 0.0, m2: 0.0 };
    type Careful = Squares<CENTERED, CENTERED>;

    #[inline(always)]
    fn total(count: usize, pivot: f32, sum: f64, squares: f64) -> Moments {
        let offset = sum / count as f64;
        Moments { count: count as f64, pivot: pivot.into(), offset, m2: squares - offset * sum }
    }

    fn is_sound(&Moments { count, offset, m2, .. }: &Moments) -> bool {
        !CENTERED || (count * offset * offset <= NEAR * m2 && m2.is_finite())
    }

    fn merge(first: Moments, second: Moments) -> Moments {
        first.merge(second)
    }
}

impl Moments {
    /// By Chan's formula.
    fn merge(self, other: Self) -> Self {
        let (count, gap) = (self.count + other.count, (other.pivot - self.pivot) + (other.offset - self.offset));
        let step = gap * (other.count / count);
        Self { count, pivot: self.pivot, offset: self.offset + step, m2: self.m2 + other.m2 + step * self.count * gap }
    }

    pub fn from_stored([count, mean, m2]: [f64; 3]) -> Self {
        Self { count, pivot: mean, offset: 0.0, m2 }
    }

    pub fn stored(self) -> [f64; 3] {
        [self.count, self.mean(), self.m2]
    }

    pub fn mean(self) -> f64 {
        self.pivot + self.offset
    }

    #[inline(always)]
    pub fn rounded_mean(self) -> f32 {
        self.mean() as f32
    }

    /// What rounding took from the mean. It is NaN if the deviations overflow f32, and with them the results.
    #[inline(always)]
    pub fn rest_of_mean(self) -> f32 {
        const LARGEST: f64 = f32::MAX as f64;
        let rest = self.pivot - f64::from(self.rounded_mean()) + self.offset;
        // A branch would keep a loop over sets from vectorizing. Adding −0 changes no bit.
        (rest + if self.m2 > LARGEST * LARGEST { f64::NAN } else { -0.0 }) as f32
    }

    #[inline(always)]
    pub fn variance(self) -> f32 {
        (self.m2 / self.count) as f32
    }

    /// The moments of the same elements with the mean off.
    pub fn about_zero(self) -> Self {
        Self::from_stored([self.count, 0.0, self.m2 + self.count * self.mean() * self.mean()])
    }
}

/// Merges each set's shards in their order. One with a count of 0 is skipped, whatever else it holds.
pub(super) fn merge_shards(shards: &[f64], merged: &mut [f64]) {
    const SETS_PER_TASK: usize = 4096;
    let (shards, merged): (&[[f64; 3]], _) = (cast_slice(shards), merged.as_chunks_mut().0);
    let sets = merged.len();
    merged.par_iter_mut().enumerate().with_min_len(SETS_PER_TASK).for_each(|(set, merged)| {
        let shards = shards.iter().skip(set).step_by(sets).map(|&shard| Moments::from_stored(shard));
        *merged = shards.filter(|shard| shard.count > 0.0).reduce(Moments::merge).unwrap_or_default().stored();
    });
}
