//! A gradient's elements as sums of terms, and the bound that every gradient is held to.

use std::iter::Sum;
use std::ops::{Add, AddAssign, Mul};

use mvn_runtime::DType::{self, F32};

use crate::Verdict;
use crate::number::{largest, ulp};

/// What a sum over a broadcast may add to its error, relative to its terms' magnitudes.
const SUMMING: f64 = 1.0 / (1 << 20) as f64;

/// Sets this long are also judged one by one, so that no error hides among the many.
pub(crate) const LONG_SET: usize = 32;

/// One element of a gradient.
#[derive(Clone, Copy, Debug, Default)]
pub struct Total {
    /// The sum of its terms.
    pub value: f64,
    /// The sum of their squares.
    squares: f64,
    /// The sum of their magnitudes, in which z counts as 1 + |z|.
    pub(crate) magnitudes: f64,
    /// How far the value moves if those of the forward step are rounded otherwise, and perhaps cross a kink.
    pub(crate) doubt: f64,
}

/// What each term of a total is multiplied by.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Factor {
    pub value: f64,
    pub magnitude: f64,
    pub doubt: f64,
}

impl Factor {
    pub fn exactly(value: f64) -> Self {
        Self { value, magnitude: value.abs(), doubt: 0.0 }
    }

    /// A device may have any of the `others` instead.
    pub fn or_any_of(self, others: impl IntoIterator<Item = f64>) -> Self {
        Self { doubt: others.into_iter().map(|other| (other - self.value).abs()).fold(self.doubt, f64::max), ..self }
    }
}

impl Total {
    pub(crate) fn term(value: f64) -> Self {
        Self { value, squares: value * value, magnitudes: value.abs(), doubt: 0.0 }
    }

    /// The same as a single term of a later sum.
    pub(crate) fn gathered(self) -> Self {
        Self { squares: self.size().powi(2), ..self }
    }

    /// Its magnitude or, if its terms cancel, their norm.
    fn size(self) -> f64 {
        self.value.abs().max(self.squares.sqrt())
    }
}

impl Add for Total {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            value: self.value + other.value,
            squares: self.squares + other.squares,
            magnitudes: self.magnitudes + other.magnitudes,
            doubt: self.doubt + other.doubt,
        }
    }
}

impl AddAssign for Total {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Sum for Total {
    fn sum<I: Iterator<Item = Self>>(totals: I) -> Self {
        totals.fold(Self::default(), Add::add)
    }
}

impl Mul<Factor> for Total {
    type Output = Self;

    fn mul(self, factor: Factor) -> Self {
        let value = self.value * factor.value;
        let underflow = value.abs().min(f32::from_bits(1).into());
        Self {
            value,
            squares: self.squares * factor.value * factor.value,
            magnitudes: self.magnitudes * factor.magnitude,
            doubt: self.doubt * (factor.value.abs() + factor.doubt) + self.size() * factor.doubt + underflow,
        }
    }
}

/// The t of the bound.
pub fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => 1e-3,
        DType::BF16 => 8e-3,
        _ => 1e-5,
    }
}

/// How one gradient is judged.
#[derive(Clone, Copy)]
pub(crate) struct Bound {
    pub dtype: DType,
    /// Whether it is a sum over a broadcast.
    pub is_summed: bool,
}

impl Bound {
    fn for_summing(self, exact: Total) -> f64 {
        if self.is_summed { SUMMING * exact.magnitudes } else { 0.0 }
    }

    /// Whether an element's doubt is within the bound for `dtype`.
    pub fn covers(self, exact: Total, dtype: DType) -> bool {
        exact.doubt <= tolerance(dtype) * exact.size() + self.for_summing(exact)
    }

    /// The L2 error is relative to the exact values' norm, or to their terms' if that is larger. An element is allowed
    /// its doubt only if it is so ill conditioned that f32 cannot be expected to keep the bound.
    ///
    /// Each element is an offset, what the device wrote there, and what it should have.
    pub fn hold(self, elements: impl Iterator<Item = (usize, f64, Total)>) -> Verdict {
        let (dtype, tolerance) = (self.dtype, tolerance(self.dtype));
        let (mut errors, mut values, mut terms, mut worst) = (0.0, 0.0, 0.0, (0.0, String::new()));
        for (offset, got, exact) in elements.filter(|(.., exact)| exact.doubt != f64::INFINITY) {
            let (value, doubt) = (exact.value, if self.covers(exact, F32) { 0.0 } else { exact.doubt });
            let describe = || format!("[{offset}] is {got:e}, not {value:.8e}");
            let overflows = got.is_infinite() && (value * got.signum() + doubt) * (1.0 + tolerance) > largest(dtype);
            if overflows || (got.is_nan() && value.is_nan()) {
                continue;
            }
            if !(got - value).is_finite() {
                return Err(describe());
            }
            // Among subnormals, no type has a relative precision.
            let allowed = doubt.max(self.for_summing(exact)) * (1.0 + tolerance) + ulp(dtype, 0.0) / 2.0;
            let error = ((got - value).abs() - allowed).max(0.0);
            (errors, values, terms) = (errors + error * error, values + value * value, terms + exact.squares);
            if error > worst.0 {
                worst = (error, describe());
            }
        }
        let (error, norm) = (errors.sqrt(), f64::max(values, terms).sqrt());
        if error <= tolerance * norm {
            Ok(())
        } else {
            Err(format!("{}, and the L2 error is {:.1e}", worst.1, error / norm))
        }
    }
}
