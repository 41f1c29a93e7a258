//! An exact value with the results that are allowed in its place.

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
    pub fn rounded(self) -> Self {
        let (ends, value) = (self.map(to_f32), self.overflowed().value);
        if self.has_width() { Self::point(value).or(ends) } else { ends }
    }
}

pub fn to_f32(value: f64) -> f64 {
    (value as f32).into()
}
