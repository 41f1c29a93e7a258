//! The functions of single values: their names, and what they are in exact terms. Each device has a body for each.

use crate::Activation;

/// A function of a few values, element by element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "`exact` defines them")]
pub enum Function {
    Neg,
    Add,
    Sub,
    Mul,
    Div,
    /// Of (a, b, yes, no).
    Select(Comparison),
    Abs,
    Min,
    Max,
    Sqrt,
    Rsqrt,
    Exp,
    Ln,
    Erf,
    Softplus,
    CeilPow2,
    /// Of v, and of α if the activation has one.
    Activation(Activation),

    // No text names the rest.
    NanToZero,
    Recip,
    /// a · b + c, which may be rounded once.
    MulAdd,
    /// Of (v, rstd, pivot, shift), of which the last two may be left out.
    Normalize,
    /// An activation that may be off by 2⁻¹² of v, since its result is only stored, in 16 bits.
    Coarse(Activation),
    /// An activation's derivative by v. At a kink, that is the left one.
    Slope(Activation),
}

/// The other comparisons swap the sides or the branches of these. Each is false if a side is NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Comparison {
    Less,
    LessOrEqual,
    Equal,
}

impl Comparison {
    /// Whether `a` compares so with `b`.
    #[inline]
    pub fn holds<T: PartialOrd>(self, a: T, b: T) -> bool {
        match self {
            Self::Less => a < b,
            Self::LessOrEqual => a <= b,
            Self::Equal => a == b,
        }
    }
}

/// Each function's name in a text, and the number of its arguments. The activations have their own table.
const NAMED: [(&str, Function, usize); 10] = [
    ("abs", Function::Abs, 1),
    ("min", Function::Min, 2),
    ("max", Function::Max, 2),
    ("sqrt", Function::Sqrt, 1),
    ("rsqrt", Function::Rsqrt, 1),
    ("exp", Function::Exp, 1),
    ("ln", Function::Ln, 1),
    ("erf", Function::Erf, 1),
    ("softplus", Function::Softplus, 1),
    ("ceil_pow2", Function::CeilPow2, 1),
];

impl Function {
    /// Those that a text can call, each with its name and the number of its arguments.
    pub fn named() -> impl Iterator<Item = (String, Self, usize)> {
        let activation = |&activation: &Activation| {
            let arguments = 1 + usize::from(activation.default_alpha().is_some());
            (activation.name().replace('-', "_"), Self::Activation(activation), arguments)
        };
        let functions = NAMED.into_iter().map(|(name, function, arguments)| (name.to_owned(), function, arguments));
        functions.chain(Activation::ALL.iter().map(activation))
    }

    /// Its value in f64.
    pub fn exact(self, arguments: &[f64]) -> f64 {
        let [a, b, c, d] = std::array::from_fn(|position| arguments.get(position).copied().unwrap_or(0.0));
        match self {
            Self::Neg => -a,
            Self::Add => a + b,
            Self::Sub => a - b,
            Self::Mul => a * b,
            Self::Div => a / b,
            Self::Select(comparison) if comparison.holds(a, b) => c,
            Self::Select(_) => d,
            Self::Abs => a.abs(),
            Self::Min | Self::Max if a.is_nan() || b.is_nan() => f64::NAN,
            Self::Min => a.min(b),
            Self::Max => a.max(b),
            Self::Sqrt => a.sqrt(),
            Self::Rsqrt => a.sqrt().recip(),
            Self::Exp => a.exp(),
            Self::Ln => a.ln(),
            Self::Erf => libm::erf(a),
            Self::Softplus => a.max(0.0) + (-a.abs()).exp().ln_1p(),
            Self::CeilPow2 => ceil_pow2(a),
            Self::Activation(activation) | Self::Coarse(activation) => (activation.definition().value)(a, b),
            Self::Slope(activation) => (activation.definition().slope)(a, b),
            Self::NanToZero if a.is_nan() => 0.0,
            Self::NanToZero => a,
            Self::Recip => a.recip(),
            Self::MulAdd => a * b + c,
            Self::Normalize => (a - c) * b + d,
        }
    }

    /// Whether it is one instruction or two, and needs no registers besides its arguments.
    pub(crate) fn is_cheap(self) -> bool {
        use Function::*;
        matches!(self, Neg | Add | Sub | Mul | Select(_) | Abs | Min | Max | NanToZero | MulAdd | Normalize)
    }
}

/// Zero, infinity and NaN stay as they are, and a negative value has no result.
fn ceil_pow2(value: f64) -> f64 {
    match libm::frexp(value) {
        _ if value < 0.0 => f64::NAN,
        (fraction, exponent) if fraction > 0.5 && fraction < 1.0 => libm::ldexp(1.0, exponent),
        _ => value,
    }
}
