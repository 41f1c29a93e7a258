//! The derivative of each function and operator in f64. Central differences check them.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, PI, TAU};

use super::tree::{Function, Operator};

impl Function {
    /// Its derivative.
    pub(crate) fn slope(self, v: f64) -> f64 {
        let (sigmoid, sech_squared) = (|v| Self::Sigmoid.exact(v), |v: f64| v.cosh().powi(-2));
        match self {
            Self::Abs => f64::from(v > 0.0) - f64::from(v < 0.0),
            Self::Sqrt => 0.5 / v.sqrt(),
            Self::Rsqrt => -0.5 / (v * v.sqrt()),
            Self::Exp => v.exp(),
            Self::Ln => 1.0 / v,
            Self::Tanh => sech_squared(v),
            Self::Erf => FRAC_2_SQRT_PI * (-v * v).exp(),
            Self::Softplus => sigmoid(v),
            Self::CeilPow2 => 0.0,
            Self::Relu => f64::from(v > 0.0),
            Self::Silu => sigmoid(v) * (1.0 + v * sigmoid(-v)),
            Self::Gelu => libm::erfc(-v * FRAC_1_SQRT_2) / 2.0 + v * (-v * v / 2.0).exp() / TAU.sqrt(),
            Self::GeluTanh => {
                let [inner, rate] = [v + 0.044715 * v.powi(3), 1.0 + 0.134145 * v * v].map(|p| (2.0 / PI).sqrt() * p);
                (1.0 + inner.tanh() + v * rate * sech_squared(inner)) / 2.0
            }
            Self::Sigmoid => sigmoid(v) * sigmoid(-v),
        }
    }

    /// The slope of an activation is a difference of terms near 1, like the 1 − tanh² of tanh, and has their error.
    pub(super) fn slope_error(self) -> f64 {
        let cancels = matches!(self, Self::Tanh | Self::Sigmoid | Self::Silu | Self::Gelu | Self::GeluTanh);
        if cancels { 1.0 / (1 << 20) as f64 } else { 0.0 }
    }
}

impl Operator {
    /// Its derivatives by `a` and by `b`.
    pub(super) fn slopes(self, a: f64, b: f64) -> [f64; 2] {
        match self {
            Self::Add => [1.0, 1.0],
            Self::Subtract => [1.0, -1.0],
            Self::Multiply => [b, a],
            Self::Divide => [1.0 / b, -a / (b * b)],
            Self::Min | Self::Max if a == b => [0.5, 0.5],
            Self::Min => [a < b, b < a].map(f64::from),
            Self::Max => [a > b, b > a].map(f64::from),
            Self::LeakyRelu | Self::Elu if a > 0.0 => [1.0, 0.0],
            Self::LeakyRelu => [b, a],
            Self::Elu => [b * a.exp(), a.exp_m1()],
        }
    }
}
