//! Elements as bytes and as f64.

use mvn_runtime::DType;
use mvn_runtime::float8::{F8E4M3, F8E5M2};
use mvn_runtime::half::{bf16, f16};

/// The types that any elementwise tensor can have.
pub const FLOATS: [DType; 3] = [DType::F16, DType::BF16, DType::F32];

/// The types that only y can have.
pub const QUANTIZED: [DType; 3] = [DType::I8, DType::F8E4M3, DType::F8E5M2];

/// The element at `offset`.
pub fn read(dtype: DType, bytes: &[u8], offset: usize) -> f64 {
    let element = &bytes[offset * dtype.bytes()..][..dtype.bytes()];
    match dtype {
        DType::F16 => bytemuck::pod_read_unaligned::<f16>(element).to_f64(),
        DType::BF16 => bytemuck::pod_read_unaligned::<bf16>(element).to_f64(),
        DType::F32 => bytemuck::pod_read_unaligned::<f32>(element).into(),
        DType::F64 => bytemuck::pod_read_unaligned(element),
        DType::F8E4M3 => F8E4M3::from_bits(element[0]).to_f64(),
        DType::F8E5M2 => F8E5M2::from_bits(element[0]).to_f64(),
        DType::U8 => element[0].into(),
        _ => (element[0] as i8).into(),
    }
}

/// Stores `value` at `offset`. Short of f64, it is rounded to f32 first.
pub fn write(dtype: DType, bytes: &mut [u8], offset: usize, value: f64) {
    let element = &mut bytes[offset * dtype.bytes()..][..dtype.bytes()];
    match dtype {
        DType::F16 => element.copy_from_slice(&f16::from_f32(value as f32).to_le_bytes()),
        DType::BF16 => element.copy_from_slice(&bf16::from_f32(value as f32).to_le_bytes()),
        DType::F32 => element.copy_from_slice(&(value as f32).to_le_bytes()),
        DType::U8 => element[0] = value as u8,
        _ => element.copy_from_slice(&value.to_le_bytes()),
    }
}

/// What is left of `value` after it is stored. The quantized types saturate, and i8 has 0 for NaN.
pub fn round(dtype: DType, value: f64) -> f64 {
    if QUANTIZED.contains(&dtype) {
        let within = f64::from(value as f32).clamp(-largest(dtype), largest(dtype));
        let rounded = (within / ulp(dtype, within)).round_ties_even() * ulp(dtype, within);
        return if dtype == DType::I8 && value.is_nan() { 0.0 } else { rounded };
    }
    let mut bytes = [0; 8];
    write(dtype, &mut bytes, 0, value);
    read(dtype, &bytes, 0)
}

/// The bits after the point, the exponent of the smallest normal value, and the largest value.
fn format(dtype: DType) -> (i32, i32, f64) {
    match dtype {
        DType::F16 => (10, -14, 65504.0),
        DType::BF16 => (7, -126, bf16::MAX.to_f64()),
        DType::F32 => (23, -126, f32::MAX.into()),
        DType::F64 => (52, -1022, f64::MAX),
        DType::F8E4M3 => (3, -6, 448.0),
        DType::F8E5M2 => (2, -14, 57344.0),
        _ => (7, 7, 127.0),
    }
}

/// The step between the type's values round `value`.
pub fn ulp(dtype: DType, value: f64) -> f64 {
    let (fraction, least, _) = format(dtype);
    libm::scalbn(1.0, libm::ilogb(value).clamp(least, 1023) - fraction)
}

/// The type's largest finite value.
pub fn largest(dtype: DType) -> f64 {
    format(dtype).2
}
