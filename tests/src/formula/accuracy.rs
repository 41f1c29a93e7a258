//! How far each function may be from its exact value. The manual has the same table.
//!
//! The figures add up the worst cases that the PTX ISA allows: `ex2.approx` 2 ulps and `rcp.approx` 1 ulp from the
//! rounded result, and a relative 2⁻²² for `lg2.approx` and 2⁻¹¹ for `tanh.approx`.

use mvn_runtime::DType;

use super::tree::Function;
use crate::number::ulp;

/// What `silu` and `gelu_tanh` may add, relative to their argument, where they are only stored in 16 bits.
pub(super) const COARSE_GATE: f64 = power(12);

/// Of a quotient whose divisor is shared by several elements.
pub(super) const SHARED_DIVISOR_ULPS: f64 = 2.0;

/// The same past this divisor, whose reciprocal is subnormal.
pub(super) const HUGE_DIVISOR: (f64, f64) = ((1u128 << 126) as f64, 5.0);

/// Of `elu` below 0. It is followed by what comes on top from −1/8 down, relative to α.
pub(super) const ELU: (f64, f64) = (6.0, power(22));

/// Each function's error in ulps of its exact value, and the manual's words for what comes on top.
pub const ACCURACY: [(Function, f64, &str); 14] = [
    (Function::Abs, 0.0, ""),
    (Function::Relu, 0.0, ""),
    (Function::CeilPow2, 0.0, ""),
    (Function::Sqrt, 0.5, ""),
    (Function::Rsqrt, 1.5, ""),
    (Function::Exp, 8.0, ""),
    (Function::Ln, 8.0, ""),
    (Function::Erf, 8.0, ""),
    (Function::Softplus, 16.0, ""),
    (Function::Tanh, 8.0, "2⁻²¹ where abs(v) ≥ 1/8"),
    (Function::Sigmoid, 10.0, "2 · abs(v) ulps and an absolute 2⁻¹¹⁹, where v < 0"),
    (Function::Silu, 11.0, "2 · abs(v) ulps and an absolute 2⁻¹¹⁹, where v < 0"),
    (Function::Gelu, 1.0, "2⁻²⁰ · min(abs(v), 8)"),
    (Function::GeluTanh, 11.0, "2⁻²³ · min(abs(v), 8)"),
];

const fn power(below_one: u32) -> f64 {
    1.0 / (1u128 << below_one) as f64
}

impl Function {
    /// The most by which a result may miss `exact`, which is the function's value at `v`.
    pub fn error(self, v: f64, exact: f64) -> f64 {
        let (_, ulps, _) = ACCURACY.into_iter().find(|row| row.0 == self).expect("every function has a row");
        let ulp = ulp(DType::F32, exact);
        let on_top = match self {
            Self::Tanh if v.abs() >= 0.125 => power(21),
            // Below −128 the result is 0, and no more ulps are needed.
            Self::Sigmoid | Self::Silu if v < 0.0 => -2.0 * v.max(-128.0) * ulp + power(119),
            Self::Gelu => power(20) * v.abs().min(8.0),
            Self::GeluTanh => power(23) * v.abs().min(8.0),
            _ => 0.0,
        };
        ulps * ulp + on_top
    }
}
