//! The L2 error of a gradient, and its bound.

use std::iter::Sum;
use std::ops::{Add, Mul};

use mvn_runtime::DType;

use super::bounds::T_BACKWARD;
use super::errors::Sample;
use super::range::Range;
use super::rounding::{round, ulp};
use crate::tensor::Tensor;

/// An exact sum that remembers how large its terms were.
#[derive(Clone, Copy, Default)]
pub struct Terms {
    pub sum: f64,
    magnitudes: f64,
    squares: f64,
    /// How far the errors that the terms' factors are allowed may move the sum.
    doubt: f64,
}

impl Terms {
    pub fn one(term: f64) -> Self {
        Self { sum: term, magnitudes: term.abs(), squares: term * term, doubt: 0.0 }
    }

    pub fn summing_to(self, sum: f64) -> Self {
        Self { sum, ..self }
    }

    /// As a sum over a broadcast, whose many roundings may all go the same way.
    pub fn over_broadcast(self) -> Self {
        let rounding = T_BACKWARD * self.magnitudes;
        if self.doubt < rounding && rounding.is_finite() { Self { doubt: rounding, ..self } } else { self }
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

impl Mul<Range> for Terms {
    type Output = Self;

    fn mul(self, range: Range) -> Self {
        let (factor, error) = (range.value, range.error());
        let moved = if error > 0.0 { error * (self.sum.abs() + self.doubt) } else { 0.0 };
        if factor == 0.0 {
            // A branch that is not chosen may well be NaN.
            return Self { doubt: moved, ..Self::default() };
        }
        Self {
            sum: self.sum * factor,
            magnitudes: self.magnitudes * factor.abs(),
            squares: self.squares * factor * factor,
            doubt: moved + if self.doubt == 0.0 { 0.0 } else { self.doubt * factor.abs() },
        }
    }
}

/// The t of the gradients' bound.
pub fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => 1e-3,
        DType::BF16 => 8e-3,
        _ => 1e-5,
    }
}

/// Sums of squares over the elements of a gradient.
#[derive(Clone, Copy, Default)]
pub struct Distance {
    tolerance: f64,
    /// Of the part of each error that is not in doubt.
    errors: f64,
    exact: f64,
    terms: f64,
    /// The largest whole error.
    pub largest: f64,
    /// The element with the largest error that is not in doubt, which is its `share`.
    pub worst: Sample,
    /// The elements for which any result is allowed.
    pub open: usize,
}

impl Distance {
    pub fn new(tolerance: f64) -> Self {
        Self { tolerance, ..Self::default() }
    }

    /// What is not finite must stay so, and overflow and underflow are right at the ends of the type.
    pub fn add(&mut self, tensor: &Tensor, index: usize, terms: Terms) {
        let (got, exact, dtype) = (tensor.get(index), terms.sum, tensor.form.dtype());
        let overflows = || round(dtype, exact * (1.0 + self.tolerance) + terms.doubt.copysign(exact)) == got;
        let (largest, terms) = match (got.is_finite(), exact.is_finite()) {
            (false, false) => return,
            _ if !terms.doubt.is_finite() => return self.open += 1,
            (true, true) => ((got - exact).abs(), terms),
            (false, true) if overflows() => return,
            _ => (f64::INFINITY, Terms::default()),
        };
        let error = (largest - terms.doubt - ulp(dtype, 0.0)).max(0.0);
        *self = self.merge(Self {
            errors: error.powi(2),
            exact: terms.sum.powi(2),
            terms: terms.squares,
            largest,
            worst: Sample { index, got, exact, share: error },
            ..Self::default()
        });
    }

    pub fn merge(self, other: Self) -> Self {
        Self {
            errors: self.errors + other.errors,
            exact: self.exact + other.exact,
            terms: self.terms + other.terms,
            largest: self.largest.max(other.largest),
            worst: self.worst.or_worse(other.worst),
            open: self.open + other.open,
            ..self
        }
    }

    /// The error over the bound, which is relative to the gradient's norm or, where its terms cancel, to theirs.
    pub fn share(&self) -> f64 {
        let bound = self.tolerance * self.exact.max(self.terms).sqrt();
        if self.errors == 0.0 { 0.0 } else { self.errors.sqrt() / bound }
    }
}
