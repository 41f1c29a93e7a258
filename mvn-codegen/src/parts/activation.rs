//! Activations. Each is accurate relative to its argument, since a small scale leaves a small tolerance.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use super::Context;
use crate::ptx::{F32, Opcode};
use crate::schedule::Slot;
use crate::{Activation, DType, Role};

/// Below this magnitude a few terms of a series are exact to f32, and a difference of exponentials is not.
const SMALL: f32 = 0.125;

/// The function for the call's activation.
pub(super) fn activation<'k>(cx: &'k Context<'k>) -> impl Fn(F32<'k>) -> F32<'k> {
    let (curve, call) = (Curve::of(cx.spec.flags.activation), Call::of(cx));
    move |v| (curve.value)(call, v)
}

/// Its derivative. At a kink, that is the left one.
pub(super) fn derivative<'k>(cx: &'k Context<'k>) -> impl Fn(F32<'k>) -> F32<'k> {
    let (curve, call) = (Curve::of(cx.spec.flags.activation), Call::of(cx));
    move |v| (curve.slope)(call, v)
}

/// Whether the derivative can be NaN for a finite argument.
pub(super) fn derivative_overflows(cx: &Context) -> bool {
    Curve::of(cx.spec.flags.activation).slope_overflows
}

type Function = for<'k> fn(Call<'k>, F32<'k>) -> F32<'k>;

struct Curve {
    value: Function,
    slope: Function,
    slope_overflows: bool,
}

impl Curve {
    fn of(activation: Option<Activation>) -> Self {
        let Some(activation) = activation else { return Self::new(|_, v| v, |c, _| c.one) };
        match activation {
            Activation::Relu => {
                Self::new(|c, v| v.less_than(0.0).select(c.zero, v), |c, v| c.zero.less_than(v).select(c.one, c.zero))
            }
            Activation::LeakyRelu => Self::new(
                |c, v| v.less_than(0.0).select(v * c.alpha, v),
                |c, v| c.zero.less_than(v).select(c.one, c.alpha),
            ),
            Activation::Elu => Self::new(
                |c, v| v.less_than(0.0).select(exp_minus_one(v) * c.alpha, v),
                |c, v| c.zero.less_than(v).select(c.one, exp(v, 1.0) * c.alpha),
            ),
            Activation::Silu => Self::new(|c, v| c.gate(v, v), |_, v| gate_slope(v, v)),
            Activation::Gelu => Self::new(
                |_, v| v * normal_cdf(v),
                |_, v| (v * exp(v * v, -0.5)).mul_add(GELU_SLOPE / 4.0, normal_cdf(v)),
            ),
            Activation::GeluTanh => Self {
                value: |c, v| c.gate(v, gelu_argument(v, 1.0)),
                slope: |_, v| gate_slope(gelu_argument(v, 1.0), gelu_argument(v, 3.0)),
                slope_overflows: true,
            },
            Activation::Sigmoid => Self::new(|_, v| sigmoid(v), |_, v| bell(v)),
            Activation::Tanh => Self::new(|_, v| tanh(v), |_, v| bell(v * 2.0) * 4.0),
        }
    }

    fn new(value: Function, slope: Function) -> Self {
        Self { value, slope, slope_overflows: false }
    }
}

/// What a curve may use besides its argument.
#[derive(Clone, Copy)]
struct Call<'k> {
    alpha: F32<'k>,
    zero: F32<'k>,
    one: F32<'k>,
    is_coarse: bool,
}

impl<'k> Call<'k> {
    fn of(cx: &Context<'k>) -> Self {
        let (zero, one) = (cx.k.constant(0.0), cx.k.constant(1.0));
        // A quantized y must be within a step, and near 0 its steps can be far finer than the coarse gate.
        let is_coarse = matches!(cx.spec.dtypes[Role::Y], Some(DType::F16 | DType::BF16));
        Self { alpha: cx.spec.default_alpha().map_or(zero, |_| cx.float(Slot::Alpha)), zero, one, is_coarse }
    }

    /// v · sigmoid(u). The coarse form is right to 2⁻¹² of v, and takes one special-function instruction, not two.
    fn gate(self, v: F32<'k>, u: F32<'k>) -> F32<'k> {
        if self.is_coarse {
            (v * 0.5).mul_add((u * 0.5).unary::<f32>(Opcode::TanhApprox), v * 0.5)
        } else {
            v * sigmoid(u)
        }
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
fn polynomial<'k>(v: F32<'k>, coefficients: &[f32]) -> F32<'k> {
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

/// By Abramowitz and Stegun's 7.1.26, which gives erfc to 1.5e-7.
fn normal_cdf(v: F32) -> F32 {
    const ERFC: [f32; 6] = [0.0, 0.254_829_6, -0.284_496_74, 1.421_413_7, -1.453_152, 1.061_405_4];
    let t = v.abs().mul_add(0.327_591_1 * FRAC_1_SQRT_2, 1.0).unary(Opcode::RcpApprox);
    let tail = polynomial(t, &ERFC.map(|coefficient| coefficient / 2.0)) * exp(v * v, -0.5);
    v.less_than(0.0).select(tail, v.k.constant(1.0) - tail)
}
