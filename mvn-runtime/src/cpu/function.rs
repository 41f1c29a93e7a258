//! Each function of the language, as a loop over a strip.

use mvn_codegen::formula::{Comparison, Function};

use super::activation::Curve;
use super::vector::{Arguments, vectorized};

pub(super) fn apply(function: Function, on: Arguments) {
    let pick = |holds: bool, yes, no| if holds { yes } else { no };
    match function {
        Function::Neg => on.each(|[v]| -v),
        Function::Add => on.each(|[a, b]| a + b),
        Function::Sub => on.each(|[a, b]| a - b),
        Function::Mul => on.each(|[a, b]| a * b),
        Function::Div => on.each(|[a, b]| a / b),
        Function::Select(Comparison::Less) => on.each(|[a, b, yes, no]| pick(a < b, yes, no)),
        Function::Select(Comparison::LessOrEqual) => on.each(|[a, b, yes, no]| pick(a <= b, yes, no)),
        Function::Select(Comparison::Equal) => on.each(|[a, b, yes, no]| pick(a == b, yes, no)),
        Function::Abs => on.each(|[v]| v.abs()),
        Function::Min => on.each(|[a, b]| pick(a < b || a.is_nan(), a, b)),
        Function::Max => on.each(|[a, b]| pick(a > b || a.is_nan(), a, b)),
        Function::Sqrt => on.each(|[v]| v.sqrt()),
        Function::Rsqrt => on.each(|[v]| v.sqrt().recip()),
        Function::Exp => on.each(|[v]| libm::expf(v)),
        Function::Ln => on.each(|[v]| libm::logf(v)),
        Function::Erf => on.each(|[v]| libm::erff(v)),
        Function::Softplus => on.each(|[v]| v.max(0.0) + libm::log1pf(libm::expf(-v.abs()))),
        Function::CeilPow2 => on.each(|[v]| function.exact(&[v.into()]) as f32),
        Function::Activation(activation) | Function::Coarse(activation) => (Curve::of(activation).value)(on),
        Function::Slope(activation) => (Curve::of(activation).slope)(on),
        Function::NanToZero => on.each(|[v]| pick(v.is_nan(), 0.0, v)),
        Function::Recip => on.each(|[v]| v.recip()),
        Function::MulAdd => on.each(|[a, b, c]| a.mul_add(b, c)),
        Function::Normalize => unreachable!("a norm is the core of an operation"),
    }
}

pub(super) fn rotate(distance: usize, values: &[f32], results: &mut [f32]) {
    vectorized!(for (run, turned) in values.chunks_exact(2 * distance).zip(results.chunks_exact_mut(2 * distance)) {
        let ((a, b), (first, second)) = (run.split_at(distance), turned.split_at_mut(distance));
        for (((a, b), first), second) in a.iter().zip(b).zip(first).zip(second) {
            (*first, *second) = (-b, *a);
        }
    });
}

/// Magnitudes order like their bits, with NaN on top.
#[inline(always)]
pub(super) fn largest_bits(values: &[f32]) -> u32 {
    values.iter().map(|value| value.abs().to_bits()).fold(0, u32::max)
}

pub(super) fn block_max(len: usize, values: &[f32], results: &mut [f32]) {
    vectorized!(for (block, results) in values.chunks_exact(len).zip(results.chunks_exact_mut(len)) {
        results.fill(f32::from_bits(largest_bits(block)));
    });
}
