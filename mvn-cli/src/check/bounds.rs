//! The numbers in the manual's promises.

/// The bound's t for f32 results, and for narrower ones.
pub const T_WIDE: f64 = 1.0 / (1 << 18) as f64;
pub const T_NARROW: f64 = 1.0 / (1 << 12) as f64;
/// The t of the values that a gradient's terms are made of, and the share of its terms' magnitudes that a sum may lose.
pub const T_BACKWARD: f64 = 1.0 / (1 << 20) as f64;
/// The least var + ε for which the bound holds.
pub const LEAST_VARIANCE: f64 = 1.0 / (1u128 << 100) as f64;
/// The gradients' bound holds for sets whose mean is within this many deviations of zero.
pub const FARTHEST_MEAN: f64 = 10.0;
