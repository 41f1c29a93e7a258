//! What is kept of the values that have been summed.

use super::lanes::{Plain, Terms};

/// A way from the sums of some terms to what is kept of a set.
pub(super) trait Method: Terms {
    type Total: Copy + Send;
    const BLANK: Self::Total;

    /// For a piece whose total [is not sound](Self::is_sound).
    type Careful: Method<Total = Self::Total>;

    fn total(count: usize, pivot: f32, sum: f64, squares: f64) -> Self::Total;

    fn is_sound(_total: &Self::Total) -> bool {
        true
    }

    /// The total of both sides' values. Neither side is empty.
    fn merge(first: Self::Total, second: Self::Total) -> Self::Total;
}

impl Method for Plain {
    type Total = f64;
    const BLANK: f64 = 0.0;
    type Careful = Self;

    fn total(_count: usize, _pivot: f32, sum: f64, _squares: f64) -> f64 {
        sum
    }

    fn merge(first: f64, second: f64) -> f64 {
        first + second
    }
}
