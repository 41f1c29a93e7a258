//! Arithmetic on all the values that a right kernel may have.
//!
//! Rounding never swaps two values, so it applies to the ends of a range. What f32 gives one answer for stays one value.

use std::fmt::{self, Display, Formatter};
use std::ops::{Add, Mul, Neg};

use mvn_runtime::DType;

use super::accuracy::{ELU, HUGE_DIVISOR, SHARED_DIVISOR_ULPS};
use super::tree::{Comparison, Function};
use crate::number::{round, ulp};

/// The numbers from `low` to `high`, which may be none, and perhaps NaN.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Bounds {
    pub low: f64,
    pub high: f64,
    pub may_be_nan: bool,
}

impl Bounds {
    const NONE: Self = Self { may_be_nan: false, ..Self::NAN };
    pub(super) const NAN: Self = Self { low: f64::INFINITY, high: f64::NEG_INFINITY, may_be_nan: true };
    pub(super) const ANYTHING: Self = Self { low: f64::NEG_INFINITY, high: f64::INFINITY, may_be_nan: true };

    pub(super) fn exactly(value: f64) -> Self {
        if value.is_nan() { Self::NAN } else { Self::between(value, value) }
    }

    pub(super) fn between(low: f64, high: f64) -> Self {
        Self { low, high, may_be_nan: false }
    }

    /// Whether `value` is among them.
    pub fn admits(self, value: f64) -> bool {
        if value.is_nan() { self.may_be_nan } else { self.low <= value && value <= self.high }
    }

    pub(super) fn has_numbers(self) -> bool {
        self.low <= self.high
    }

    /// Whether it is surely a finite number.
    pub(super) fn is_finite(self) -> bool {
        self.low.is_finite() && self.high.is_finite() && !self.may_be_nan
    }

    pub(super) fn magnitude(self) -> f64 {
        self.low.abs().max(self.high.abs())
    }

    pub(super) fn or(self, other: Self) -> Self {
        let may_be_nan = self.may_be_nan || other.may_be_nan;
        Self { low: self.low.min(other.low), high: self.high.max(other.high), may_be_nan }
    }

    pub(super) fn or_nan_if(self, may_be_nan: bool) -> Self {
        Self { may_be_nan: self.may_be_nan || may_be_nan, ..self }
    }

    /// Only the numbers from `low` to `high`.
    pub(super) fn within(self, low: f64, high: f64) -> Self {
        let part = Self::between(self.low.max(low), self.high.min(high));
        if part.has_numbers() { part } else { Self::NONE }
    }

    /// Widens it by ulps of f32, and by an absolute error. An infinity stays what it is.
    pub(super) fn off_by(self, ulps: f64, absolute: f64) -> Self {
        let error = ulps * ulp(DType::F32, self.magnitude()) + absolute;
        let moved = |end: f64, by: f64| if end.is_finite() { end + by } else { end };
        Self { low: moved(self.low, -error), high: moved(self.high, error), ..self }
    }

    pub(super) fn rounded(self, dtype: DType) -> Self {
        self.through(|value| round(dtype, value)).or(match self.may_be_nan {
            true => Self::exactly(round(dtype, f64::NAN)),
            false => Self::NONE,
        })
    }

    /// What a function that only rises or only falls makes of its numbers.
    pub(super) fn through(self, function: impl Fn(f64) -> f64) -> Self {
        match self.has_numbers() {
            true if self.low == self.high => Self::exactly(function(self.low)),
            true => Self::spanning([self.low, self.high].map(function)),
            false => Self::NONE,
        }
    }

    /// From the values at the corners of a range. Beside a NaN there may be anything.
    fn spanning<const N: usize>(corners: [f64; N]) -> Self {
        let all = corners.into_iter().map(Self::exactly).fold(Self::NONE, Self::or);
        if all.may_be_nan { Self::ANYTHING } else { all }
    }

    /// For a function that passes NaN on, and only rises or only falls along each argument.
    pub(super) fn with(self, other: Self, function: impl Fn(f64, f64) -> f64) -> Self {
        let (a, b) = (self, other);
        let numbers = match a.has_numbers() && b.has_numbers() {
            true if a.low == a.high && b.low == b.high => Self::exactly(function(a.low, b.low)),
            true => Self::spanning(
                [(a.low, b.low), (a.low, b.high), (a.high, b.low), (a.high, b.high)].map(|(a, b)| function(a, b)),
            ),
            false => Self::NONE,
        };
        numbers.or_nan_if(a.may_be_nan || b.may_be_nan)
    }

    /// Rounded to f32, or else not at all, since a sum may take a product in as it is.
    pub(super) fn as_product(self) -> Self {
        self.or(self.rounded(DType::F32))
    }

    /// `is_shared` says that the dividend varies from element to element, and the divisor does not.
    pub(super) fn over(self, divisor: Self, is_shared: bool) -> Self {
        if divisor.admits(0.0) && self.has_numbers() {
            // The sign of a zero is not followed.
            return if self == Self::exactly(0.0) && divisor.magnitude() == 0.0 { Self::NAN } else { Self::ANYTHING };
        }
        let ulps = if divisor.magnitude() > HUGE_DIVISOR.0 { HUGE_DIVISOR.1 } else { SHARED_DIVISOR_ULPS };
        self.with(divisor, |a, b| a / b).off_by(if is_shared { ulps } else { 0.0 }, 0.0).rounded(DType::F32)
    }

    pub(super) fn call(self, function: Function) -> Self {
        let needs_positive = matches!(function, Function::Sqrt | Function::Rsqrt | Function::Ln | Function::CeilPow2);
        if function == Function::Rsqrt && self.admits(0.0) {
            return Self::ANYTHING;
        }
        let domain = if needs_positive { self.within(0.0, f64::INFINITY) } else { self };
        let lowest = function.lowest_point().map_or(Self::NONE, |point| domain.within(point, point));
        let [ends, lowest] = [domain, lowest].map(|part| part.through(|v| function.exact(v)));
        let exact = ends.or(lowest);
        let error = match function {
            // Its exact value, rounded, has no error.
            Function::Sqrt => 0.0,
            _ => function.error(domain.low, exact.magnitude()).max(function.error(domain.high, exact.magnitude())),
        };
        exact.off_by(0.0, error).rounded(DType::F32).or_nan_if(self.may_be_nan || (needs_positive && self.low < 0.0))
    }

    pub(super) fn leaky_relu(self, alpha: Self) -> Self {
        self.unless_negative(|negative| (negative * alpha).rounded(DType::F32))
    }

    pub(super) fn elu(self, alpha: Self) -> Self {
        self.unless_negative(|negative| {
            let on_top = if negative.low <= -0.125 { ELU.1 * alpha.magnitude() } else { 0.0 };
            (negative.through(f64::exp_m1) * alpha).off_by(ELU.0, on_top).rounded(DType::F32)
        })
    }

    fn unless_negative(self, below: impl Fn(Self) -> Self) -> Self {
        let below = if self.low < 0.0 { below(self.within(f64::NEG_INFINITY, 0.0)) } else { Self::NONE };
        self.within(0.0, f64::INFINITY).or(below).or_nan_if(self.may_be_nan)
    }

    /// Either branch, where the comparison may fall either way.
    pub(super) fn choice(comparison: Comparison, [a, b, yes, no]: [Self; 4]) -> Self {
        let numbers = a.has_numbers() && b.has_numbers();
        let outcomes = [a.low < b.high, a.low <= b.high && b.low <= a.high, a.high > b.low].map(|can| can && numbers);
        let possible = outcomes.into_iter().chain([a.may_be_nan || b.may_be_nan]);
        // If a is less than b, equal to it, greater, or unordered.
        let holds = match comparison {
            Comparison::Less => [true, false, false, false],
            Comparison::AtMost => [true, true, false, false],
            Comparison::Greater => [false, false, true, false],
            Comparison::AtLeast => [false, true, true, false],
            Comparison::Equal => [false, true, false, false],
            Comparison::Unequal => [true, false, true, true],
        };
        let branches = possible.zip(holds).filter(|&(possible, _)| possible);
        branches.map(|(_, holds)| if holds { yes } else { no }).fold(Self::NONE, Self::or)
    }
}

impl Neg for Bounds {
    type Output = Self;

    fn neg(self) -> Self {
        Self { low: -self.high, high: -self.low, ..self }
    }
}

/// Exact, and so not yet rounded.
impl Add for Bounds {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.with(other, |a, b| a + b)
    }
}

/// Exact, and so not yet rounded.
impl Mul for Bounds {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        let spoils = |a: Self, b: Self| a.admits(0.0) && b.magnitude() == f64::INFINITY;
        self.with(other, |a, b| a * b).or_nan_if(spoils(self, other) || spoils(other, self))
    }
}

impl Display for Bounds {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match (self.has_numbers(), self.may_be_nan) {
            (false, _) => f.write_str("NaN"),
            (true, nan) => write!(f, "{:.8e} to {:.8e}{}", self.low, self.high, if nan { " or NaN" } else { "" }),
        }
    }
}
