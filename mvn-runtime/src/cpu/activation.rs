//! Activations and their derivatives.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use mvn_codegen::Activation;

use super::convert::ROUNDER;
use super::function::Arguments;

/// 2·sqrt(2/π), since (1 + tanh u)/2 is sigmoid(2u).
const GELU_SLOPE: f32 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;

const GELU_CUBIC: f32 = 0.044715;

/// From here on a gate is wholly open or shut in f32.
const FAR: f32 = 100.0;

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
                Self { value: |on| on.each(|$arguments| $value), slope: |on| on.each(|$arguments| $slope) }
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
            Activation::Tanh => curve!([v] => libm::tanhf(v), 4.0 * bell(2.0 * v)),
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
#[inline]
fn gate(v: f32, u: f32) -> f32 {
    v / (1.0 + exp(-u))
}

/// The derivative of v · sigmoid(u), where `argument` gives u and du/dv.
#[inline]
fn gate_slope(v: f32, argument: impl Fn(f32) -> [f32; 2]) -> f32 {
    let v = v.clamp(-FAR, FAR);
    let [u, steepness] = argument(v);
    gate(1.0, u) + v * steepness * bell(u)
}

/// The derivative of the sigmoid, from the side on which nothing cancels.
#[inline]
fn bell(v: f32) -> f32 {
    let low = gate(1.0, -v.abs());
    low * (1.0 - low)
}

/// The argument of gelu-tanh's gate, and its derivative.
#[inline]
fn gelu_argument(v: f32) -> [f32; 2] {
    [GELU_SLOPE * v * (1.0 + GELU_CUBIC * v * v), GELU_SLOPE * (1.0 + 3.0 * GELU_CUBIC * v * v)]
}

fn gelu_slope(v: f32) -> f32 {
    let v = v.clamp(-FAR, FAR);
    normal_cdf(v) + v * exp(-0.5 * v * v) * (GELU_SLOPE / 4.0)
}

fn normal_cdf(v: f32) -> f32 {
    0.5 * libm::erfcf(-v * FRAC_1_SQRT_2)
}

fn elu(alpha: f32, v: f32) -> f32 {
    if v < 0.0 { alpha * libm::expm1f(v) } else { v }
}

/// eᵛ with no branch or call, so that it vectorizes. It goes to 0 and ∞ a little before f32's range ends.
#[inline]
fn exp(v: f32) -> f32 {
    /// ln 2 in two parts, the first so short that its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    const SERIES: [f32; 6] = [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    let v = v.clamp(-88.0, 89.0);
    let rounded = v * LOG2_E + ROUNDER;
    let exponent = rounded - ROUNDER;
    let rest = v - exponent * LN_2[0] - exponent * LN_2[1];
    let power_of_two = f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    SERIES.iter().fold(1.0 / 720.0, |total, coefficient| total * rest + coefficient) * power_of_two
}
