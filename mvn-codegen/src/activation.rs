//! The activations: their names, and what they are in exact terms. Each device has its own, quicker way to the same.

use std::f64::consts::{FRAC_1_SQRT_2, PI};

macro_rules! activations {
    ($($(#[$doc:meta])* $variant:ident = $name:literal { $($field:ident: $value:expr,)+ })+) => {
        named_enum! {
            /// A function applied to each result. NaN passes through all of them.
            #[non_exhaustive]
            pub enum Activation: "activation" { $($(#[$doc])* $variant = $name,)+ }
        }

        impl Activation {
            #[doc(hidden)]
            #[inline]
            #[allow(clippy::needless_update)]
            pub const fn definition(self) -> &'static Definition {
                match self { $(Self::$variant => &Definition { $($field: $value,)+ ..IDENTITY },)+ }
            }
        }
    };
}

activations! {
    /// max(v, 0)
    Relu = "relu" {
        value: |v, _| if v < 0.0 { 0.0 } else { v },
        slope: |v, _| if v > 0.0 { 1.0 } else { 0.0 },
        kinks: &[0.0],
    }
    /// αv below 0, else v; α is 0.01 by default
    LeakyRelu = "leaky-relu" {
        value: |v, alpha| if v < 0.0 { alpha * v } else { v },
        slope: |v, alpha| if v > 0.0 { 1.0 } else { alpha },
        kinks: &[0.0],
        alpha: Some(0.01),
    }
    /// α(eᵛ − 1) below 0, else v; α is 1 by default
    Elu = "elu" {
        value: |v, alpha| if v < 0.0 { alpha * v.exp_m1() } else { v },
        slope: |v, alpha| if v > 0.0 { 1.0 } else { alpha * v.exp() },
        kinks: &[0.0],
        alpha: Some(1.0),
    }
    /// v · sigmoid(v)
    Silu = "silu" {
        value: |v, _| v * sigmoid(v),
        slope: |v, _| sigmoid(v) + v * bell(v),
    }
    /// v · Φ(v)
    Gelu = "gelu" {
        value: |v, _| v * normal_cdf(v),
        slope: |v, _| normal_cdf(v) + v * (-0.5 * v * v).exp() / (2.0 * PI).sqrt(),
    }
    /// The tanh approximation of gelu.
    GeluTanh = "gelu-tanh" {
        value: |v, _| v * sigmoid(gelu_cubic(v, 1.0)),
        slope: |v, _| sigmoid(gelu_cubic(v, 1.0)) + gelu_cubic(v, 3.0) * bell(gelu_cubic(v, 1.0)),
    }
    /// 1 / (1 + e⁻ᵛ)
    Sigmoid = "sigmoid" {
        value: |v, _| sigmoid(v),
        slope: |v, _| bell(v),
    }
    /// tanh(v)
    Tanh = "tanh" {
        value: |v, _| v.tanh(),
        slope: |v, _| 4.0 * bell(2.0 * v),
    }
}

impl Activation {
    /// The α of a call that names none; `None` if the activation has no α.
    #[inline]
    pub fn default_alpha(self) -> Option<f32> {
        self.definition().alpha
    }
}

/// An activation in f64, which results are checked against.
#[derive(Clone, Copy, Debug)]
pub struct Definition {
    /// A function of v and α.
    pub value: fn(f64, f64) -> f64,
    /// Its derivative by v. At a kink, that is the left one.
    pub slope: fn(f64, f64) -> f64,
    /// Where the slope may jump.
    pub kinks: &'static [f64],
    alpha: Option<f32>,
}

const IDENTITY: Definition = Definition { value: |v, _| v, slope: |_, _| 1.0, kinks: &[], alpha: None };

fn sigmoid(v: f64) -> f64 {
    1.0 / (1.0 + (-v).exp())
}

/// The slope of the sigmoid.
fn bell(v: f64) -> f64 {
    sigmoid(v) * sigmoid(-v)
}

fn normal_cdf(v: f64) -> f64 {
    0.5 * libm::erfc(-v * FRAC_1_SQRT_2)
}

/// The argument of gelu-tanh's sigmoid. With a `weight` of 3, it is v times that argument's slope.
fn gelu_cubic(v: f64, weight: f64) -> f64 {
    (8.0 / PI).sqrt() * (v + weight * 0.044715 * v * v * v)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_slope_is_the_left_derivative_and_jumps_only_at_kinks() {
        const STEP: f64 = 1e-7;
        for activation in Activation::ALL {
            let &Definition { value, slope, kinks, .. } = activation.definition();
            for v in (-64..=64).map(|eighths| f64::from(eighths) / 8.0) {
                let difference = (value(v, 0.3) - value(v - STEP, 0.3)) / STEP;
                assert!((slope(v, 0.3) - difference).abs() < 1e-6, "{activation} at {v}");
                let jumps = (slope(v + STEP, 0.3) - slope(v, 0.3)).abs() > 1e-6;
                assert_eq!(jumps, kinks.contains(&v), "{activation} at {v}");
            }
        }
    }
}
