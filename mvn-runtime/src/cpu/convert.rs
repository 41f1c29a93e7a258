//! Between the stored types and f32.

use bytemuck::Pod;
use float8::{F8E4M3, F8E5M2};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use multiversion::multiversion;
use multiversion::target::match_target;
use mvn_codegen::DType;

use super::vector::vectorized;

/// Added to a smaller number, it leaves that number's nearest integer in the low bits of the sum.
pub(super) const ROUNDER: f32 = (3 << 22) as f32;

/// A type that results are rounded to: nearest even, and saturating if it is quantized.
pub(super) trait Narrow: Pod {
    fn narrow(value: f32) -> Self;

    fn narrow_all(from: &[f32], to: &mut [Self]) {
        vectorized!(to.iter_mut().zip(from).for_each(|(to, &from)| *to = Self::narrow(from)));
    }
}

/// A type that is read.
pub(super) trait Widen: Pod {
    fn widen(self) -> f32;

    fn widen_all(from: &[Self], to: &mut [f32]) {
        vectorized!(to.iter_mut().zip(from).for_each(|(to, from)| *to = from.widen()));
    }
}

impl Narrow for f32 {
    #[inline]
    fn narrow(value: f32) -> Self {
        value
    }

    fn narrow_all(from: &[f32], to: &mut [Self]) {
        to.copy_from_slice(from);
    }
}

impl Widen for f32 {
    #[inline]
    fn widen(self) -> f32 {
        self
    }
}

impl Narrow for f16 {
    #[inline]
    fn narrow(value: f32) -> Self {
        Self::from_f32(value)
    }

    fn narrow_all(from: &[f32], to: &mut [Self]) {
        narrow_f16(from, to);
    }
}

impl Widen for f16 {
    #[inline]
    fn widen(self) -> f32 {
        self.to_f32()
    }

    fn widen_all(from: &[Self], to: &mut [f32]) {
        widen_f16(from, to);
    }
}

// half has these instructions too, but makes a call for each.
#[multiversion(targets("x86_64+avx+f16c"))]
fn narrow_f16(from: &[f32], to: &mut [f16]) {
    let done = match_target! {
        "x86_64+f16c" => {
            use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm256_cvtps_ph};
            by_eights(from, to, |eight| _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(eight))
        },
        _ => 0,
    };
    to[done..].convert_from_f32_slice(&from[done..]);
}

#[multiversion(targets("x86_64+avx+f16c"))]
fn widen_f16(from: &[f16], to: &mut [f32]) {
    let done = match_target! {
        "x86_64+f16c" => by_eights(from, to, |eight| std::arch::x86_64::_mm256_cvtph_ps(eight)),
        _ => 0,
    };
    from[done..].convert_to_f32_slice(&mut to[done..]);
}

/// Converts as many whole vectors as there are, and counts their elements.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn by_eights<A: Pod, B: Pod, From: Pod, To: Pod>(from: &[A], to: &mut [B], convert: impl Fn(From) -> To) -> usize {
    let (from, to) = (from.as_chunks::<8>().0, to.as_chunks_mut::<8>().0);
    to.iter_mut().zip(from).for_each(|(to, &from)| *to = bytemuck::cast(convert(bytemuck::cast(from))));
    8 * from.len()
}

// half's conversions of bf16 keep the payloads of NaNs, which slows a vector loop.
impl Narrow for bf16 {
    #[inline]
    fn narrow(value: f32) -> Self {
        let bits = if value.is_nan() { f32::NAN } else { value }.to_bits();
        Self::from_bits(((bits + 0x7fff + (bits >> 16 & 1)) >> 16) as u16)
    }
}

impl Widen for bf16 {
    #[inline]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }
}

impl Narrow for F8E4M3 {
    #[inline]
    fn narrow(value: f32) -> Self {
        Self::from_f32(value)
    }
}

impl Narrow for F8E5M2 {
    #[inline]
    fn narrow(value: f32) -> Self {
        Self::from_f32(value)
    }
}

impl Narrow for i8 {
    #[inline]
    fn narrow(value: f32) -> Self {
        if value.is_nan() { 0 } else { (value.clamp(-127.0, 127.0) + ROUNDER).to_bits() as i8 }
    }
}

macro_rules! widen {
    ($($type:ty: $convert:expr;)+) => {$(
        impl Widen for $type {
            #[inline]
            fn widen(self) -> f32 {
                $convert(self)
            }
        }
    )+};
}

widen! {
    F8E4M3: |value: Self| value.to_f32();
    F8E5M2: |value: Self| value.to_f32();
    i8: f32::from;
    u8: f32::from;
}

/// The values that `dtype` would store.
pub(super) fn round_to(dtype: DType, values: &[f32], rounded: &mut [f32]) {
    fn round<T: Narrow + Widen>(values: &[f32], rounded: &mut [f32]) {
        let mut stored = [T::zeroed(); 256];
        for (values, rounded) in values.chunks(stored.len()).zip(rounded.chunks_mut(stored.len())) {
            let stored = &mut stored[..values.len()];
            T::narrow_all(values, stored);
            T::widen_all(stored, rounded);
        }
    }
    match dtype {
        DType::F16 => round::<f16>(values, rounded),
        DType::BF16 => {
            vectorized!(rounded.iter_mut().zip(values).for_each(|(to, &from)| *to = bf16::narrow(from).widen()))
        }
        DType::F8E4M3 => round::<F8E4M3>(values, rounded),
        DType::F8E5M2 => round::<F8E5M2>(values, rounded),
        DType::I8 => round::<i8>(values, rounded),
        DType::F32 => rounded.copy_from_slice(values),
        _ => unreachable!("nothing is rounded to {dtype}"),
    }
}
