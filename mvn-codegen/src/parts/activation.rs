//! Activations. Each is accurate relative to its argument, since a small scale leaves a small tolerance.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use crate::Activation;
use crate::ptx::{F32, Opcode};

/// Below this magnitude a few terms of a series are exact to f32, and a difference of exponentials is not.
const SMALL: f32 = 0.125;

/// The coarse form is right to 2⁻¹² of v, and takes one special-function instruction, not two.
pub(super) fn value<'k>(activation: Activation, v: F32<'k>, alpha: F32<'k>, is_coarse: bool) -> F32<'k> {
    // v · sigmoid(u)
    let gate = |u: F32<'k>| match is_coarse {
        true => (v * 0.5).mul_add((u * 0.5).unary::<f32>(Opcode::TanhApprox), v * 0.5),
        false => v * sigmoid(u),
    };
    match activation {
        Activation::Relu => v.less_than(0.0).select(v.k.constant(0.0), v),
        Activation::LeakyRelu => v.less_than(0.0).select(v * alpha, v),
        Activation::Elu => v.less_than(0.0).select(exp_minus_one(v) * alpha, v),
        Activation::Silu => gate(v),
        Activation::Gelu => v * normal_cdf(v),
        Activation::GeluTanh => gate(gelu_argument(v, 1.0)),
        Activation::Sigmoid => sigmoid(v),
        Activation::Tanh => tanh(v),
    }
}

/// The derivative. At a kink, that is the left one.
pub(super) fn slope<'k>(activation: Activation, v: F32<'k>, alpha: F32<'k>) -> F32<'k> {
    let (zero, one) = (v.k.constant(0.0f32), v.k.constant(1.0));
    match activation {
        Activation::Relu => zero.less_than(v).select(one, zero),
        Activation::LeakyRelu => zero.less_than(v).select(one, alpha),
        Activation::Elu => zero.less_than(v).select(one, exp(v, 1.0) * alpha),
        Activation::Silu => gate_slope(v, v),
        Activation::Gelu => (v * exp(v * v, -0.5)).mul_add(GELU_SLOPE / 4.0, normal_cdf(v)),
        Activation::GeluTanh => gate_slope(gelu_argument(v, 1.0), gelu_argument(v, 3.0)),
        Activation::Sigmoid => bell(v),
        Activation::Tanh => bell(v * 2.0) * 4.0,
    }
}

/// The argument of gelu-tanh's gate. With a `weight` of 3, it is v times that argument's slope.
fn gelu_argument(v: F32, weight: f32) -> F32 {
    v * polynomial(v * v, &[GELU_SLOPE, weight * GELU_CUBIC * GELU_SLOPE])
}

const GELU_CUBIC: f32 = 0.044715;

/// 2·sqrt(2/π), since (1 + tanh u)/2 is sigmoid(2u).
const GELU_SLOPE: f32 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;

/// The coefficients start with the constant one.
pub(super) fn polynomial<'k>(v: F32<'k>, coefficients: &[f32]) -> F32<'k> {
    coefficients.iter().rev().fold(v.k.constant(0.0), |total, &coefficient| total.mul_add(v, coefficient))
}

/// e to the `factor · v`
fn exp(v: F32, factor: f32) -> F32 {
    (v * (factor * LOG2_E)).unary(Opcode::Exp2Approx)
}

fn sigmoid(v: F32) -> F32 {
    (exp(v, -1.0) + 1.0).unary(Opcode::RcpApprox)
}

/// The derivative of v · sigmoid(u), given v · du/dv.
fn gate_slope<'k>(u: F32<'k>, steepness: F32<'k>) -> F32<'k> {
    let open = sigmoid(u);
    (open * steepness).mul_add(u.k.constant(1.0) - open, open)
}

/// The derivative of the sigmoid, from the side on which nothing cancels.
fn bell(v: F32) -> F32 {
    let low = sigmoid(-v.abs());
    low * (v.k.constant(1.0) - low)
}

fn exp_minus_one(v: F32) -> F32 {
    let series = v * polynomial(v, &[1.0, 1.0 / 2.0, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0]);
    v.abs().less_than(SMALL).select(series, exp(v, 1.0) - 1.0)
}

fn tanh(v: F32) -> F32 {
    let series = v * polynomial(v * v, &[1.0, -1.0 / 3.0, 2.0 / 15.0]);
    v.abs().less_than(SMALL).select(series, sigmoid(v * 2.0).mul_add(2.0, -1.0))
}

fn normal_cdf(v: F32) -> F32 {
    let tail = half_erfc(v, 0.5);
    v.less_than(0.0).select(tail, v.k.constant(1.0) - tail)
}

/// Half of erfc(|v| · sqrt(`weight`)), by Abramowitz and Stegun's 7.1.26, which gives erfc to 1.5e-7.
pub(super) fn half_erfc(v: F32, weight: f32) -> F32 {
    const ERFC: [f32; 6] = [0.0, 0.254_829_6, -0.284_496_74, 1.421_413_7, -1.453_152, 1.061_405_4];
    let t = v.abs().mul_add(0.327_591_1 * weight.sqrt(), 1.0).unary(Opcode::RcpApprox);
    polynomial(t, &ERFC.map(|coefficient| coefficient / 2.0)) * exp(v * v, -weight)
}
