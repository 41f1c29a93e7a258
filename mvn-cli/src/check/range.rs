//! An exact value with the results that are allowed in its place, and how a function carries those along.

use mvn_codegen::formula::{Comparison, Function};

use super::accuracy::stated_error;

/// Where `abs` and the activations turn from falling to rising: 0, and the minima of silu, gelu and gelu-tanh.
const TURNS: [f64; 4] = [0.0, -1.278_464_543, -0.751_791_525, -0.752_461_422];

/// The least positive f32.
pub const TINIEST: f64 = f32::from_bits(1) as f64;

#[derive(Clone, Copy, Default)]
pub struct Range {
    pub value: f64,
    pub low: f64,
    pub high: f64,
}

impl Range {
    pub fn point(value: f64) -> Self {
        Self { value, low: value, high: value }
    }

    /// Allows any result, NaN too.
    pub fn open(value: f64) -> Self {
        Self { value, low: f64::NEG_INFINITY, high: f64::INFINITY }
    }

    pub fn is_open(self) -> bool {
        self.low == f64::NEG_INFINITY && self.high == f64::INFINITY
    }

    pub fn has_width(self) -> bool {
        self.low < self.high
    }

    /// The distance to its farther end.
    pub fn error(self) -> f64 {
        match self.has_width() {
            true if self.value.is_finite() => (self.value - self.low).max(self.high - self.value),
            true => f64::INFINITY,
            false => 0.0,
        }
    }

    /// Through a function that never falls.
    pub fn map(self, function: impl Fn(f64) -> f64) -> Self {
        let value = function(self.value);
        match self.has_width() {
            true if self.is_open() => Self::open(value),
            true => Self { value, low: function(self.low), high: function(self.high) },
            false => Self::point(value),
        }
    }

    pub fn negated(self) -> Self {
        Self { value: -self.value, low: -self.high, high: -self.low }
    }

    /// What is not finite has no error.
    pub fn widened(self, relative: f64, absolute: f64) -> Self {
        let error = |end: f64| Some(relative * end.abs() + absolute).filter(|error| error.is_finite()).unwrap_or(0.0);
        Self { low: self.low - error(self.low), high: self.high + error(self.high), ..self }
    }

    /// Allows the results of `other` too.
    pub fn or(self, other: Self) -> Self {
        match self.low.is_nan() == other.low.is_nan() {
            true => Self { low: self.low.min(other.low), high: self.high.max(other.high), ..self },
            false => Self::open(self.value),
        }
    }

    /// Infinite where f32 has run out.
    pub fn overflowed(self) -> Self {
        self.map(|value| if to_f32(value).is_infinite() { to_f32(value) } else { value })
    }

    /// Rounded to f32. Only a result that is certain takes its exact value along.
    fn rounded(self) -> Self {
        let (ends, value) = (self.map(to_f32), self.overflowed().value);
        if self.has_width() { Self::point(value).or(ends) } else { ends }
    }
}

fn to_f32(value: f64) -> f64 {
    (value as f32).into()
}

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
