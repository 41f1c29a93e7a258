//! How far each function may be from its exact value, as the manual states it.

use mvn_codegen::formula::Function;
use mvn_runtime::Activation::{Elu, Gelu, GeluTanh, Sigmoid, Silu, Tanh};

use super::range::{Range, TINIEST};

/// A part that is relative to the result, and an absolute one. A function with neither is rounded correctly.
pub fn stated_error(function: Function, arguments: &[Range]) -> (f64, f64) {
    let Range { low, high, .. } = arguments[0];
    let size = low.abs().max(high.abs());
    let power_if = |holds: bool, exponent| if holds { libm::scalbn(1.0, exponent) } else { 0.0 };
    let power = |exponent| power_if(true, exponent);
    let tail = -2.0 * low.clamp(-128.0, 0.0);
    let (ulps, absolute) = match function {
        Function::Rsqrt => (1.5, 0.0),
        Function::Ln => (8.0, 0.0),
        Function::Exp => (8.0, 8.0 * TINIEST),
        Function::Erf => (8.0, size.min(8.0 * TINIEST)),
        Function::Softplus => (16.0, 16.0 * TINIEST),
        Function::Activation(Tanh) => (8.0, power_if(size >= 0.125, -21)),
        Function::Activation(Sigmoid) => (10.0 + tail, power_if(low < 0.0, -119)),
        Function::Activation(Silu) => (11.0 + tail, power_if(low < 0.0, -119)),
        Function::Activation(Gelu) => (1.0, power(-20) * size.min(8.0)),
        Function::Activation(GeluTanh) => (11.0, power(-23) * size.min(8.0)),
        Function::Activation(Elu) if low < 0.0 => (6.0, power_if(low <= -0.125, -22) * arguments[1].value.abs()),
        Function::Slope(Silu | Gelu | GeluTanh) => (0.0, power(-20)),
        Function::Coarse(activation) => {
            let (relative, absolute) = stated_error(Function::Activation(activation), arguments);
            return (relative, absolute + power(-12) * size);
        }
        _ => return (0.0, 0.0),
    };
    (ulps * f64::from(f32::EPSILON), absolute)
}
