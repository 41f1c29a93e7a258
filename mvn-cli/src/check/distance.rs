//! The L2 error of a gradient, and its bound.

use std::iter::Sum;
use std::ops::{Add, Mul};

use mvn_runtime::DType;

use super::report::Sample;
use super::steps::{round, ulp};
use crate::tensor::Tensor;

/// An exact sum that remembers how large its terms were.
#[derive(Clone, Copy, Default)]
pub struct Terms {
    pub sum: f64,
    magnitudes: f64,
    squares: f64,
    /// How far from the sum another answer that is just as right may be.
    pub doubt: f64,
}

impl Terms {
    pub fn one(term: f64) -> Self {
        Self { sum: term, magnitudes: term.abs(), squares: term * term, doubt: 0.0 }
    }

    pub fn summing_to(self, sum: f64) -> Self {
        Self { sum, ..self }
    }
}

impl Add for Terms {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            sum: self.sum + other.sum,
            magnitudes: self.magnitudes + other.magnitudes,
            squares: self.squares + other.squares,
            doubt: self.doubt + other.doubt,
        }
    }
}

impl Sum for Terms {
    fn sum<I: Iterator<Item = Self>>(terms: I) -> Self {
        terms.fold(Self::default(), Add::add)
    }
}

impl Mul<f64> for Terms {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        Self {
            sum: self.sum * factor,
            magnitudes: self.magnitudes * factor.abs(),
            squares: self.squares * factor * factor,
            doubt: self.doubt * factor.abs(),
        }
    }
}

fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => 1e-3,
        DType::BF16 => 8e-3,
        _ => 1e-5,
    }
}

/// Sums of squares over the elements of a gradient.
#[derive(Clone, Copy)]
pub struct Distance {
    tolerance: f64,
    errors: f64,
    exact: f64,
    terms: f64,
    magnitudes: f64,
    /// The element with the largest error, which is its `share`.
    pub worst: Sample,
}

impl Distance {
    pub fn new(precision: DType) -> Self {
        let tolerance = tolerance(precision);
        Self { tolerance, errors: 0.0, exact: 0.0, terms: 0.0, magnitudes: 0.0, worst: Sample::default() }
    }

    /// What is not finite must stay so, and overflow and underflow are right at the ends of the type.
    pub fn add(&mut self, tensor: &Tensor, index: usize, terms: Terms) {
        let (got, exact, dtype) = (tensor.get(index), terms.sum, tensor.form.dtype());
        let overflows = || round(dtype, exact * (1.0 + self.tolerance) + terms.doubt.copysign(exact)) == got;
        let error = match (got.is_finite(), exact.is_finite()) {
            (true, true) => ((got - exact).abs() - terms.doubt - ulp(dtype, 0.0)).max(0.0),
            (false, false) => return,
            (false, true) if overflows() => return,
            _ => f64::INFINITY,
        };
        let terms = if error.is_finite() { terms } else { Terms::default() };
        *self = self.merge(Self {
            errors: error.powi(2),
            exact: terms.sum.powi(2),
            terms: terms.squares,
            magnitudes: terms.magnitudes.powi(2),
            worst: Sample { index, got, exact, share: error },
            ..*self
        });
    }

    pub fn merge(self, other: Self) -> Self {
        Self {
            errors: self.errors + other.errors,
            exact: self.exact + other.exact,
            terms: self.terms + other.terms,
            magnitudes: self.magnitudes + other.magnitudes,
            worst: self.worst.or_worse(other.worst),
            ..self
        }
    }

    /// The error over the bound, which is relative to the gradient's norm or, where its terms cancel, to theirs.
    ///
    /// The rounding of a saved f32 mean moves all of a set's terms the same way, so in f32 they count by magnitude.
    pub fn share(&self) -> f64 {
        let in_own_type = self.tolerance * self.exact.max(self.terms).sqrt();
        let bound = in_own_type.max(tolerance(DType::F32) * self.magnitudes.sqrt());
        if self.errors == 0.0 { 0.0 } else { self.errors.sqrt() / bound }
    }
}
