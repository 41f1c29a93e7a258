//! Each function of the language, in instructions.

use std::f32::consts::{FRAC_2_SQRT_PI, LN_2, LOG2_E};

use super::activation::{self, half_erfc, polynomial};
use crate::formula::{Comparison, Function};
use crate::ptx::{F32, Opcode, Word};

pub(super) fn apply<'k>(function: Function, arguments: &[F32<'k>]) -> F32<'k> {
    let zero = arguments[0].k.constant(0.0);
    let [a, b, c, d] = std::array::from_fn(|position| arguments.get(position).copied().unwrap_or(zero));
    match function {
        Function::Neg => -a,
        Function::Add => a + b,
        Function::Sub => a - b,
        Function::Mul => a * b,
        Function::Div => a / b,
        Function::Select(Comparison::Less) => a.less_than(b).select(c, d),
        Function::Select(Comparison::LessOrEqual) => a.at_most(b).select(c, d),
        Function::Select(Comparison::Equal) => a.binary::<bool>(Opcode::EqualF32, b).select(c, d),
        Function::Abs => a.abs(),
        Function::Min if a.k.sm() >= 80 => a.binary(Opcode::MinNanF32, b),
        Function::Max if a.k.sm() >= 80 => a.binary(Opcode::MaxNanF32, b),
        Function::Min => a.binary::<bool>(Opcode::IsNanF32, b).select(a + b, a.less_than(b).select(a, b)),
        Function::Max => a.binary::<bool>(Opcode::IsNanF32, b).select(a + b, a.less_than(b).select(b, a)),
        Function::Sqrt => a.sqrt(),
        Function::Rsqrt => a.sqrt().recip(),
        Function::Exp => exp(a),
        Function::Ln => ln(a),
        Function::Erf => erf(a),
        Function::Softplus => softplus(a),
        Function::CeilPow2 => ceil_pow2(a),
        Function::Activation(activation) => activation::value(activation, a, b, false),
        Function::Coarse(activation) => activation::value(activation, a, b, true),
        Function::Slope(activation) => activation::slope(activation, a, b),
        Function::NanToZero => a.is_nan().select(zero, a),
        Function::Recip => a.recip(),
        Function::MulAdd => a.mul_add(b, c),
        Function::Normalize => (a - c).mul_add(b, d),
    }
}

/// Of two values that are not negative. NaN is the largest.
pub(super) fn larger_magnitude<'k>(a: F32<'k>, b: F32<'k>) -> F32<'k> {
    match (a.constant(), b.constant()) {
        (Some(0.0), _) => b,
        (_, Some(0.0)) => a,
        _ if a.k.sm() >= 80 => a.binary(Opcode::MaxNanF32, b),
        // Magnitudes order like their bits.
        _ => a.bits().binary::<u32>(Opcode::MaxU32, b.bits()).as_f32(),
    }
}

/// It makes up for the rounding of v · log₂e, which would cost about |v| ulps.
fn exp(v: F32) -> F32 {
    const LOG2_E_REST: f32 = (std::f64::consts::LOG2_E - LOG2_E as f64) as f32;
    const OUT_OF_RANGE: f32 = 128.0;
    let exponent = v * LOG2_E;
    let rest = v.mul_add(LOG2_E_REST, v.mul_add(LOG2_E, -exponent));
    exponent.unary::<f32>(Opcode::Exp2Subnormal) * v.abs().less_than(OUT_OF_RANGE).select(rest.mul_add(LN_2, 1.0), 1.0)
}

/// Near 1, the hardware's logarithm is accurate only in absolute terms.
fn ln(v: F32) -> F32 {
    let is_near_one = (v - 1.25).abs().less_than(0.75);
    is_near_one.select(ln_of_ratio(v - 1.0, v + 1.0), v.unary::<f32>(Opcode::Log2Approx) * LN_2)
}

/// ln((b + a) / (b − a)), by the series of 2 · atanh(a / b). That ratio is at most a third.
fn ln_of_ratio<'k>(a: F32<'k>, b: F32<'k>) -> F32<'k> {
    let twice = a * (b * 0.5).unary::<f32>(Opcode::RcpApprox);
    let series: [f32; 7] = std::array::from_fn(|n| 0.25f32.powi(n as i32) / (2 * n + 1) as f32);
    twice * polynomial(twice * twice, &series)
}

fn softplus(v: F32) -> F32 {
    let small = exp(-v.abs());
    v.at_least(0.0) + ln_of_ratio(small, small + 2.0)
}

/// By its series, until erfc is small enough to be taken from 1.
fn erf(v: F32) -> F32 {
    let term = |n: usize| (1..=n).fold(FRAC_2_SQRT_PI, |term, factor| -term / factor as f32) / (2 * n + 1) as f32;
    let series = v * polynomial(v * v, &std::array::from_fn::<_, 11, _>(term));
    let large = half_erfc(v, 1.0).mul_add(-2.0, 1.0);
    v.abs().less_than(1.0).select(series, v.less_than(0.0).select(-large, large))
}

/// Any bit of the fraction carries into the exponent. A subnormal value is lifted first.
fn ceil_pow2(v: F32) -> F32 {
    const LIFT: f32 = (1 << 24) as f32;
    let is_subnormal = v.less_than(f32::MIN_POSITIVE);
    let carried: Word = is_subnormal.select(v * LIFT, v).bits().binary(Opcode::AddU32, 0x007f_ffff);
    let power = carried.binary::<u32>(Opcode::AndB32, 0x7f80_0000).as_f32();
    v.k.constant(0.0).at_most(v).select(is_subnormal.select(power * LIFT.recip(), power), f32::NAN)
}
