//! The errors of the elements of one output.

use super::range::Range;
use super::rounding::round;
use crate::tensor::Tensor;

/// A stored element beside its exact value.
#[derive(Clone, Copy, Default)]
pub struct Sample {
    pub index: usize,
    pub got: f64,
    pub exact: f64,
    /// The error, over the element's own bound if it has one.
    pub share: f64,
}

impl Sample {
    pub fn or_worse(self, other: Self) -> Self {
        if other.share > self.share { other } else { self }
    }

    pub fn describe(self, name: &str) -> String {
        format!("element {} of {name} is {:e}, and should be {:e}", self.index, self.got, self.exact)
    }
}

/// The errors of one output.
#[derive(Clone, Copy, Default)]
pub struct Errors {
    pub largest: f64,
    pub worst: Sample,
    /// The elements for which any result is allowed.
    pub open: usize,
}

impl Errors {
    /// Holds an element against its range. NaN and infinity must be matched, and overflow is right near the type's end.
    pub fn add(&mut self, tensor: &Tensor, index: usize, allowed: Range) {
        let (got, exact, dtype) = (tensor.get(index), allowed.value, tensor.form.dtype());
        if allowed.is_open() {
            return self.open += 1;
        }
        let bound = if got < exact { exact - allowed.low } else { allowed.high - exact };
        let (error, share) = match (got - exact).abs() {
            _ if got == exact || (got.is_nan() && exact.is_nan()) => (0.0, 0.0),
            error if error.is_finite() => (error, error / bound),
            _ if (round(dtype, allowed.low)..=round(dtype, allowed.high)).contains(&got) => (0.0, 0.0),
            _ => (f64::INFINITY, f64::INFINITY),
        };
        self.merge(Self { largest: error, worst: Sample { index, got, exact, share }, open: 0 });
    }

    pub fn merge(&mut self, other: Self) {
        let (largest, worst) = (self.largest.max(other.largest), self.worst.or_worse(other.worst));
        *self = Self { largest, worst, open: self.open + other.open };
    }

    pub fn pass(&self) -> bool {
        self.worst.share <= 1.0
    }
}
