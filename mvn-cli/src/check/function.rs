//! How a function carries the ranges of its arguments to its result.

use mvn_codegen::formula::{Comparison, Function};
use mvn_codegen::graph::Id;

use super::accuracy::stated_error;
use super::range::{Range, to_f32};

/// Where `abs` and the activations turn from falling to rising: 0, and the minima of silu, gelu and gelu-tanh.
const TURNS: [f64; 4] = [0.0, -1.278_464_543, -0.751_791_525, -0.752_461_422];

/// Whether all results that are allowed for `a` and `b` compare alike.
pub fn is_decided(comparison: Comparison, a: Range, b: Range) -> bool {
    match comparison {
        _ if a.is_open() || b.is_open() => false,
        Comparison::Equal => !(a.low <= b.high && b.low <= a.high && (a.has_width() || b.has_width())),
        _ => comparison.holds(a.low, b.high) == comparison.holds(a.high, b.low),
    }
}

/// The results of `function` in exact arithmetic. They lie between those at the arguments' ends and turns.
pub fn exact(function: Function, arguments: &[Range]) -> Range {
    if let (Function::Select(comparison), &[a, b, yes, no]) = (function, arguments) {
        let chosen = if comparison.holds(a.value, b.value) { yes } else { no };
        return if is_decided(comparison, a, b) { chosen } else { chosen.or(yes).or(no) };
    }
    let (mut at, mut wide, mut is_open) = ([0.0; 4], 0usize, false);
    for (position, argument) in arguments.iter().enumerate() {
        at[position] = argument.value;
        wide |= usize::from(argument.has_width()) << position;
        is_open |= argument.is_open();
    }
    let mut result = Range::point(function.exact(&at));
    if wide == 0 {
        return result;
    }
    let holds = |range: Range, value: f64| range.has_width() && range.low <= value && value <= range.high;
    let is_quotient = matches!(function, Function::Div | Function::Recip);
    if is_open || (is_quotient && holds(arguments[arguments.len() - 1], 0.0)) {
        return Range::open(result.value);
    }
    let turns = match function {
        Function::Abs | Function::Activation(_) | Function::Coarse(_) => &TURNS[..],
        _ => &[],
    };
    for corner in (0..=wide).filter(|corner| corner & !wide == 0) {
        for (position, argument) in arguments.iter().enumerate() {
            at[position] = if corner >> position & 1 == 1 { argument.high } else { argument.low };
        }
        result = result.or(Range::point(function.exact(&at)));
        for &turn in turns.iter().filter(|&&turn| holds(arguments[0], turn)) {
            result = result.or(Range::point(function.exact(&[turn, at[1]])));
        }
    }
    result
}

/// The results that a device may get for `function`.
pub fn computed(function: Function, arguments: &[Range]) -> Range {
    if let (Function::MulAdd, &[a, b, addend]) = (function, arguments) {
        let product = exact(Function::Mul, &[a, b]);
        return computed(Function::Add, &[product.or(product.map(to_f32)), addend]);
    }
    match stated_error(function, arguments) {
        (0.0, 0.0) => exact(function, arguments).rounded(),
        (relative, absolute) => exact(function, arguments).widened(relative, absolute).rounded(),
    }
}

/// The larger magnitude of `largest`, which is one already, and `other`.
pub fn larger_magnitude(largest: Range, other: Range) -> Range {
    let other = exact(Function::Abs, &[other]);
    exact(Function::Max, &[largest, other])
}

/// The ranges of a function's arguments. Wherever a value lies, it equals itself and its square is not negative.
pub fn ranges(function: Function, arguments: &[Id], range_of: impl Fn(Id) -> Range) -> [Range; 4] {
    let mut ranges = [Range::default(); 4];
    ranges.iter_mut().zip(arguments).for_each(|(range, &argument)| *range = range_of(argument));
    if matches!(arguments, [a, b, ..] if a == b) && !ranges[0].is_open() {
        let both = match function {
            Function::Sub | Function::Select(_) => Range::point(ranges[0].value),
            Function::Mul | Function::MulAdd => exact(Function::Abs, &ranges[..1]),
            _ => ranges[0],
        };
        ranges[..2].fill(both);
    }
    ranges
}
