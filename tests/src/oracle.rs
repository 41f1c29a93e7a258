//! The operation and its accuracy bound in naive f64. Nothing here is shared with what it judges.

use std::f64::consts::{FRAC_1_SQRT_2, PI};

use mvn_runtime::{Activation, DType, Role};
use rayon::prelude::*;

use crate::Case;
use crate::number::{largest, round, ulp};

/// The bound's t for an output of 16 bits, and for any other.
const COARSE: f64 = 1.0 / (1 << 12) as f64;
pub const FINE: f64 = 1.0 / (1 << 18) as f64;

/// Sets up to this long are not worth sharing among threads.
pub const PIECE: usize = 1 << 16;

/// An exact result, and how far from it an output may be besides an ulp.
#[derive(Clone, Copy, Debug)]
pub struct Exact {
    pub value: f64,
    pub slack: f64,
}

impl Exact {
    pub fn within(value: f64, slack: f64) -> Self {
        Self { value, slack }
    }

    pub fn bound(self, dtype: DType) -> f64 {
        ulp(dtype, self.value) + self.slack
    }

    pub fn admits(self, dtype: DType, got: f64) -> bool {
        match got {
            _ if self.value.is_nan() => got.is_nan(),
            _ if self.value.is_infinite() => got == self.value,
            _ if got.is_infinite() => self.value * got.signum() + self.bound(dtype) > largest(dtype),
            _ => (got - self.value).abs() <= self.bound(dtype),
        }
    }

    /// In units of `scale`, saturated. i8 has no NaN.
    pub fn quantized(self, dtype: DType, scale: f64) -> Self {
        match (self.value / scale).clamp(-largest(dtype), largest(dtype)) {
            value if value.is_nan() && dtype == DType::I8 => Self::within(0.0, -0.5),
            value => Self::within(value, if self.slack.is_finite() { self.slack / scale.abs() } else { 0.0 }),
        }
    }
}

/// What is known of a set.
#[derive(Clone, Copy, Debug)]
pub struct Moments {
    pub count: f64,
    pub mean: f64,
    pub m2: f64,
}

fn total(len: usize, term: impl Fn(usize) -> f64 + Sync) -> f64 {
    let piece = |piece: usize| (piece * PIECE..len.min((piece + 1) * PIECE)).map(&term).sum::<f64>();
    (0..len.div_ceil(PIECE)).into_par_iter().map(piece).sum()
}

impl Moments {
    /// Two passes over the values. Also tells whether the set is out of the promised range.
    pub fn measure(case: &Case, len: usize, s: impl Fn(usize) -> f64 + Sync) -> (Self, bool) {
        let mean = if case.mean && len > 0 { total(len, &s) / len as f64 } else { 0.0 };
        let m2 = total(len, |member| (s(member) - mean).powi(2));
        let overflows = total(len, |member| s(member).abs()).max(m2) > f32::MAX.into();
        (Self { count: len as f64, mean, m2 }, overflows)
    }

    /// The moments of the shards' union.
    pub fn merge(shards: &[Self]) -> Self {
        let sum = |term: &dyn Fn(&Self) -> f64| shards.iter().filter(|shard| shard.count > 0.0).map(term).sum::<f64>();
        let count = sum(&|shard| shard.count);
        let mean = sum(&|shard| shard.count * shard.mean) / count.max(1.0);
        Self { count, mean, m2: sum(&|shard| shard.m2 + shard.count * (shard.mean - mean).powi(2)) }
    }

    /// The same elements, measured from 0.
    pub fn about_zero(self) -> Self {
        Self { mean: 0.0, m2: self.m2 + self.count * self.mean * self.mean, ..self }
    }

    pub fn deviation(self) -> f64 {
        (self.m2 / self.count.max(1.0)).sqrt()
    }

    pub fn rstd(self, case: &Case) -> f64 {
        let (variance, epsilon) = (self.m2 / self.count, f64::from(case.epsilon));
        match (case.variance, case.epsilon_outside) {
            (false, _) => 1.0,
            (true, false) => 1.0 / (variance + epsilon).sqrt(),
            (true, true) => 1.0 / (variance.sqrt() + epsilon),
        }
    }
}

/// x plus the residual: their f32 sum, rounded to the sum's type.
pub fn adder(case: &Case) -> impl Fn(f64, Option<f64>) -> f64 + Sync {
    let dtype = [Role::Sum, Role::Residual].into_iter().find(|&role| case.has(role)).map(|role| case.dtype(role));
    move |x, residual| {
        residual.zip(dtype).map_or(x, |(residual, dtype)| round(dtype, (x as f32 + residual as f32).into()))
    }
}

/// y from s, the scale and the bias, before it is rounded or quantized.
pub fn normalizer(case: &Case, moments: Moments) -> impl Fn(f64, f64, f64) -> Exact + Sync {
    let (x_dtype, rstd) = (case.dtype(Role::X), moments.rstd(case));
    let t = if case.dtype(Role::Y).bytes() == 2 { COARSE } else { FINE };
    let unit = if case.variance { 1.0 } else { moments.deviation() };
    move |s, scale, bias| {
        let (z, scale) = ((s - moments.mean) * rstd, scale + f64::from(case.scale_offset));
        let y = activate(case, z * scale + bias);
        // With the mean and the variance off, a NaN spoils the deviation but not its neighbours' results.
        let mut slack = t * (scale.abs() * (unit.max(0.0) + z.abs()) + bias.abs());
        if case.activation.is_some_and(|activation| activation != Activation::Relu) {
            slack = 4.0 * (slack + t * y.abs());
        }
        if case.round_before_scale {
            slack += scale.abs() * ulp(x_dtype, z);
        }
        if y.is_nan() && case.nan_to_zero { Exact::within(0.0, 0.0) } else { Exact::within(y, slack) }
    }
}

fn activate(case: &Case, v: f64) -> f64 {
    let alpha = |default: f32| f64::from(case.alpha.unwrap_or(default));
    match case.activation {
        Some(Activation::Relu) if v < 0.0 => 0.0,
        Some(Activation::LeakyRelu) if v < 0.0 => alpha(0.01) * v,
        Some(Activation::Elu) if v < 0.0 => alpha(1.0) * v.exp_m1(),
        None | Some(Activation::Relu | Activation::LeakyRelu | Activation::Elu) => v,
        Some(Activation::Silu) => v / (1.0 + (-v).exp()),
        Some(Activation::Gelu) => v * libm::erfc(-v * FRAC_1_SQRT_2) / 2.0,
        // 1 + tanh would cancel to 0, and so give a quantized row the scale of a row of zeros.
        Some(Activation::GeluTanh) => v / (1.0 + (-(8.0 / PI).sqrt() * (v + 0.044715 * v.powi(3))).exp()),
        Some(Activation::Sigmoid) => 1.0 / (1.0 + (-v).exp()),
        Some(Activation::Tanh) => v.tanh(),
        Some(other) => unimplemented!("the oracle has no {other}"),
    }
}
