//! Each function of the language, as a loop over a tile.

use std::array::from_fn;

use mvn_codegen::formula::{Comparison, Function};

use super::activation::Curve;
use super::vector::vectorized;

/// Puts `function` of the `arguments` at each position into `results`.
pub(super) fn apply(function: Function, arguments: &[&[f32]], results: &mut [f32]) {
    let on = Arguments(arguments, results);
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
        Function::MulAdd => on.each(|[a, b, c]| a * b + c),
        Function::Normalize => unreachable!("a norm is the core of an operation"),
    }
}

/// A function's arguments for a tile, and the place for its results.
pub(super) struct Arguments<'a>(pub &'a [&'a [f32]], pub &'a mut [f32]);

impl Arguments<'_> {
    #[inline(always)]
    pub fn each<const N: usize>(self, function: impl Fn([f32; N]) -> f32) {
        self.each_with::<N, 0>(function);
    }

    /// The arguments after the function's own are the weights of its result.
    #[inline(always)]
    pub fn each_weighted<const N: usize>(self, function: impl Fn([f32; N]) -> f32) {
        match self.0.len() - N {
            0 => self.each_with::<N, 0>(function),
            1 => self.each_with::<N, 1>(function),
            _ => self.each_with::<N, 2>(function),
        }
    }

    #[inline(always)]
    fn each_with<const N: usize, const WEIGHTS: usize>(self, function: impl Fn([f32; N]) -> f32) {
        let (own, weights) = (from_fn(|which| self.0[which]), from_fn(|which| self.0[N + which]));
        // The tables of a single set would notice the setup of a vector loop.
        match self.1 {
            [only] => for_each_position::<N, WEIGHTS>(own, weights, std::slice::from_mut(only), function),
            results => vectorized!(for_each_position(own, weights, results, function)),
        }
    }
}

/// The weights are a factor and an addend for the function's result, as far as there are any.
#[inline(always)]
pub(super) fn for_each_position<const N: usize, const WEIGHTS: usize>(
    arguments: [&[f32]; N],
    weights: [&[f32]; WEIGHTS],
    results: &mut [f32],
    function: impl Fn([f32; N]) -> f32,
) {
    let arguments: [&[f32]; N] = from_fn(|which| &arguments[which][..results.len()]);
    let weights: [&[f32]; WEIGHTS] = from_fn(|which| &weights[which][..results.len()]);
    for at in 0..results.len() {
        let value = function(from_fn(|which| arguments[which][at]));
        results[at] = match weights[..] {
            [] => value,
            [factors] => value * factors[at],
            [factors, addends, ..] => value * factors[at] + addends[at],
        };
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
