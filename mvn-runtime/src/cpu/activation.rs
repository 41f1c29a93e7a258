//! Activations and their derivatives, with no branch or call, so that they vectorize.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use mvn_codegen::Activation;

use super::convert::ROUNDER;
use super::vector::Arguments;

/// 2·sqrt(2/π), since (1 + tanh u)/2 is sigmoid(2u).
const GELU_SLOPE: f32 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;

const GELU_CUBIC: f32 = 0.044715;

/// From here on a gate is wholly open or shut in f32.
const FAR: f32 = 100.0;

/// Below this magnitude a few terms of a series are exact to f32, and a difference of exponentials is not.
const SMALL: f32 = 0.125;

/// An activation. Each function takes v, and α if there is one.
pub(super) struct Curve {
    pub value: fn(Arguments),
    /// The derivative. At a kink, that is the left one.
    pub slope: fn(Arguments),
}

impl Curve {
    pub const fn of(activation: Activation) -> Self {
        macro_rules! curve {
            ($arguments:pat => $value:expr, $slope:expr) => {
                Self {
                    value: |on| {
                        on.each(
                            #[inline(always)]
                            |$arguments| $value,
                        )
                    },
                    slope: |on| {
                        on.each(
                            #[inline(always)]
                            |$arguments| $slope,
                        )
                    },
                }
            };
        }
        match activation {
            Activation::Relu => curve!([v] => if v < 0.0 { 0.0 } else { v }, if v > 0.0 { 1.0 } else { 0.0 }),
            Activation::LeakyRelu => {
                curve!([v, alpha] => if v < 0.0 { alpha * v } else { v }, if v > 0.0 { 1.0 } else { alpha })
            }
            Activation::Elu => curve!([v, alpha] => elu(alpha, v), if v > 0.0 { 1.0 } else { alpha * exp(v) }),
            Activation::Silu => curve!([v] => gate(v, v), gate_slope(v, |v| [v, 1.0])),
            Activation::Gelu => curve!([v] => v * normal_cdf(v), gelu_slope(v)),
            Activation::GeluTanh => curve!([v] => gate(v, gelu_argument(v)[0]), gate_slope(v, gelu_argument)),
            Activation::Sigmoid => curve!([v] => gate(1.0, v), bell(v)),
            Activation::Tanh => curve!([v] => tanh(v), 4.0 * bell(2.0 * v)),
            _ => panic!("give the new activation a curve"),
        }
    }
}

// The enum is open, so the match needs its last arm. This makes a variant that gets there an error of the build.
const _: () = {
    let mut unchecked = Activation::ALL;
    while let [activation, rest @ ..] = unchecked {
        Curve::of(*activation);
        unchecked = rest;
    }
};

/// v · sigmoid(u)
#[inline(always)]
fn gate(v: f32, u: f32) -> f32 {
    v / (1.0 + exp(-u))
}

/// The derivative of v · sigmoid(u), where `argument` gives u and du/dv.
#[inline(always)]
fn gate_slope(v: f32, argument: impl Fn(f32) -> [f32; 2]) -> f32 {
    let v = v.clamp(-FAR, FAR);
    let [u, steepness] = argument(v);
    gate(1.0, u) + v * steepness * bell(u)
}

/// The derivative of the sigmoid, from the side on which nothing cancels.
#[inline(always)]
fn bell(v: f32) -> f32 {
    let low = gate(1.0, -v.abs());
    low * (1.0 - low)
}

/// The argument of gelu-tanh's gate, and its derivative.
#[inline(always)]
fn gelu_argument(v: f32) -> [f32; 2] {
    [GELU_SLOPE * v * (1.0 + GELU_CUBIC * v * v), GELU_SLOPE * (1.0 + 3.0 * GELU_CUBIC * v * v)]
}

#[inline(always)]
fn gelu_slope(v: f32) -> f32 {
    let v = v.clamp(-FAR, FAR);
    normal_cdf(v) + v * exp(-0.5 * v * v) * (GELU_SLOPE / 4.0)
}

/// By Abramowitz and Stegun's 7.1.26, which gives erfc to 1.5e-7.
#[inline(always)]
fn normal_cdf(v: f32) -> f32 {
    const ERFC: [f32; 6] = [0.0, 0.254_829_6, -0.284_496_74, 1.421_413_7, -1.453_152, 1.061_405_4];
    let t = v.abs().mul_add(0.327_591_1 * FRAC_1_SQRT_2, 1.0).recip();
    let tail = 0.5 * polynomial(t, ERFC) * exp(-0.5 * v * v);
    if v < 0.0 { tail } else { 1.0 - tail }
}

#[inline(always)]
fn tanh(v: f32) -> f32 {
    let series = v * polynomial(v * v, [1.0, -1.0 / 3.0, 2.0 / 15.0, -17.0 / 315.0]);
    if v.abs() < SMALL { series } else { (1.0 - gate(2.0, -2.0 * v.abs())).copysign(v) }
}

#[inline(always)]
fn elu(alpha: f32, v: f32) -> f32 {
    let series = v * polynomial(v, [1.0, 1.0 / 2.0, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0]);
    if v < 0.0 { alpha * if v > -SMALL { series } else { exp(v) - 1.0 } } else { v }
}

/// The coefficients start with the constant one.
#[inline(always)]
fn polynomial<const N: usize>(v: f32, coefficients: [f32; N]) -> f32 {
    coefficients[..N - 1].iter().rfold(coefficients[N - 1], |total, &coefficient| total.mul_add(v, coefficient))
}

/// eᵛ. It goes to 0 and ∞ a little before f32's range ends.
#[inline(always)]
fn exp(v: f32) -> f32 {
    /// ln 2 in two parts, the first so short that its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let v = v.clamp(-88.0, 89.0);
    let rounded = v.mul_add(LOG2_E, ROUNDER);
    let exponent = rounded - ROUNDER;
    let rest = exponent.mul_add(-LN_2[1], exponent.mul_add(-LN_2[0], v));
    let power_of_two = f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    // The series, in parts that need not wait for each other.
    let square = rest * rest;
    let high = square.mul_add(1.0 / 720.0, rest.mul_add(1.0 / 120.0, 1.0 / 24.0));
    let middle = high.mul_add(square, rest.mul_add(1.0 / 6.0, 0.5));
    middle.mul_add(square, rest + 1.0) * power_of_two
}
