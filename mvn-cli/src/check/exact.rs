//! The operation's arithmetic in f64, and the steps between the values of each type.

use mvn_runtime::DType;

use crate::tensor::{Tensor, decode, encode};

/// What is known of a set. Its mean is `pivot + offset`, which is finer than one f64.
#[derive(Clone, Copy, Default)]
pub struct Moments {
    pub count: f64,
    pub pivot: f64,
    pub offset: f64,
    pub m2: f64,
}

impl Moments {
    /// `each` gives the moments of every part, twice over. With the mean off, M2 is taken about zero.
    pub fn of_parts(has_mean: bool, each: impl Fn(&mut dyn FnMut(Self))) -> Self {
        let (mut count, mut total) = (0.0, 0.0);
        each(&mut |part| (count, total) = (count + part.count, total + part.count * part.pivot));
        let pivot = if has_mean && count > 0.0 { total / count } else { 0.0 };

        let (mut sum, mut m2) = (0.0, 0.0);
        each(&mut |part| {
            let distance = part.pivot - pivot;
            sum += part.count * distance;
            m2 += part.m2 + part.count * distance * distance;
        });
        if !(has_mean && count > 0.0 && pivot.is_finite()) {
            return Self { count, pivot, offset: 0.0, m2 };
        }
        Self { count, pivot, offset: sum / count, m2: m2 - sum * sum / count }
    }

    pub fn single(value: f64) -> Self {
        Self { count: 1.0, pivot: value, ..Self::default() }
    }

    pub fn stored(tensor: &Tensor, set: usize) -> Self {
        let [count, pivot, m2] = [0, 1, 2].map(|which| tensor.get(3 * set + which));
        Self { count, pivot, offset: 0.0, m2 }
    }

    pub fn mean(self) -> f64 {
        self.pivot + self.offset
    }

    pub fn variance(self) -> f64 {
        self.m2 / self.count
    }

    /// The deviation as the bounds use it: 0 where there is none.
    pub fn spread(self) -> f64 {
        Some(self.variance().sqrt()).filter(|spread| spread.is_finite()).unwrap_or(0.0)
    }
}

/// Rounds to f16, bf16 or f32.
pub fn round(dtype: DType, value: f64) -> f64 {
    let bytes = &mut [0; 4][..dtype.bytes()];
    encode(dtype, value, bytes);
    decode(dtype, bytes)
}

/// The step between the values of `dtype` at `value`.
pub fn ulp(dtype: DType, value: f64) -> f64 {
    let (fraction_bits, least_exponent) = match dtype {
        DType::F16 => (10, -14),
        DType::BF16 => (7, -126),
        DType::F32 => (23, -126),
        DType::F64 => (52, -1022),
        DType::F8E4M3 => (3, -6),
        DType::F8E5M2 => (2, -14),
        _ => return 1.0,
    };
    libm::scalbn(1.0, libm::ilogb(value).clamp(least_exponent, f64::MAX_EXP) - fraction_bits)
}
