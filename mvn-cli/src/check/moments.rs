//! The moments of a set in f64, and the check of stored ones.

use mvn_runtime::DType;

use super::bounds::{LEAST_VARIANCE, T_WIDE};
use super::errors::Errors;
use super::range::Range;
use super::rounding::ulp;
use crate::tensor::Tensor;

/// What is known of a set. Its mean is `pivot + offset`, which is finer than one f64.
#[derive(Clone, Copy, Default)]
pub struct Moments {
    pub count: f64,
    pub pivot: f64,
    pub offset: f64,
    pub m2: f64,
}

impl Moments {
    /// `each` gives the moments of every part, up to twice over. With the mean off, M2 is taken about zero.
    pub fn of_parts(has_mean: bool, mut each: impl FnMut(&mut dyn FnMut(Self))) -> Self {
        let (mut count, mut total) = (0.0, 0.0);
        if has_mean {
            each(&mut |part| (count, total) = (count + part.count, total + part.count * part.pivot));
        }
        let pivot = if count > 0.0 { total / count } else { 0.0 };

        let (mut count, mut sum, mut m2) = (0.0, 0.0, 0.0);
        each(&mut |part| {
            let distance = part.pivot - pivot;
            count += part.count;
            sum += part.count * distance;
            m2 += part.m2 + part.count * distance * distance;
        });
        if !(has_mean && count > 0.0 && pivot.is_finite()) {
            return Self { count, pivot, offset: 0.0, m2 };
        }
        Self { count, pivot, offset: sum / count, m2: m2 - sum * sum / count }
    }

    pub fn single(value: f64) -> Self {
        Self { count: 1.0, pivot: value, ..Self::default() }
    }

    pub fn stored(tensor: &Tensor, set: usize) -> Self {
        let [count, pivot, m2] = [0, 1, 2].map(|which| tensor.get(3 * set + which));
        Self { count, pivot, offset: 0.0, m2 }
    }

    pub fn mean(self) -> f64 {
        self.pivot + self.offset
    }

    pub fn variance(self) -> f64 {
        self.m2 / self.count
    }

    /// The deviation as the bounds use it: 0 where there is none.
    pub fn spread(self) -> f64 {
        Some(self.variance().sqrt()).filter(|spread| spread.is_finite()).unwrap_or(0.0)
    }

    /// Holds `stored` against these. Moments are as good as an f32 y needs them to be.
    pub fn compare(self, stored: &Tensor, set: usize, errors: &mut Errors) {
        let mean_bound = 4.0 * ulp(DType::F64, self.mean()) + T_WIDE * (self.spread() + LEAST_VARIANCE.sqrt());
        let m2_bound = 2.0 * T_WIDE * (self.m2 + self.count * LEAST_VARIANCE);
        let expected = [(self.count, 0.0), (self.mean(), mean_bound), (self.m2, m2_bound)];
        for (which, (value, bound)) in expected.into_iter().enumerate() {
            errors.add(stored, 3 * set + which, Range::point(value).widened(0.0, bound));
        }
    }
}
