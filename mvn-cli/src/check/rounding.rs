//! The values of each type, and the gaps between them.

use mvn_runtime::DType;

use crate::tensor::{decode, encode};

/// What a tensor of `dtype` would store.
pub fn round(dtype: DType, value: f64) -> f64 {
    let bytes = &mut [0; 8][..dtype.bytes()];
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
