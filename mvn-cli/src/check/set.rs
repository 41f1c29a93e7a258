//! The values that a whole set shares: its statistics, and what follows from them.

use mvn_codegen::graph::Id;

use super::moments::Moments;
use super::range::Range;
use super::value::Value;

pub struct Set {
    pub first: usize,
    /// For each node that is shared.
    pub values: Vec<Value>,
    /// For the statistics and the functions of them: their ranges without any errors of their own.
    pub ideals: Vec<Option<Range>>,
    /// The moments that were found last, of which value, and whether about its mean.
    pub latest: Option<(Id, bool, Measured)>,
    /// Whether some Σ|s| or M2 does not fit f32.
    pub overflows: bool,
    /// Whether some var + ε is too small for the bound.
    pub underflows: bool,
    /// Whether the gradients' bound holds.
    pub is_covered: bool,
}

/// The moments of a value, and how far its elements may be off.
#[derive(Clone, Copy, Default)]
pub struct Measured {
    pub moments: Moments,
    pub mean_error: f64,
    pub mean_square_error: f64,
    pub overflows: bool,
}
