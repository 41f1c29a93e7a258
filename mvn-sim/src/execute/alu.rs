//! What each pure instruction computes.

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
use mvn_codegen::ptx::Opcode;

use crate::warp::Lanes;

/// Computes all 32 lanes. Those that are masked off hold garbage, so no input may panic.
pub(crate) fn compute(opcode: Opcode, sources: [&Lanes; 3]) -> Lanes {
    use Opcode::*;
    let on = Sources(sources);
    match opcode {
        MovB32 | MovB64 | MovF32 | MovF64 | U64FromU32 => *sources[0],
        SelectB32 | SelectB64 | SelectF32 => on.three(|a: u64, b, pick| if pick != 0 { a } else { b }),
        AndPred | AndB32 => on.two(|a: u32, b| a & b),
        NotPred => on.one(|a: bool| !a),

        AddU32 => on.two(u32::wrapping_add),
        AddU64 => on.two(u64::wrapping_add),
        SubU32 => on.two(u32::wrapping_sub),
        SubU64 => on.two(u64::wrapping_sub),
        MulU32 => on.two(u32::wrapping_mul),
        MulU64 => on.two(u64::wrapping_mul),
        MulHighU32 => on.two(|a: u32, b| (u64::from(a) * u64::from(b)) >> 32),
        MulHighU64 => on.two(|a: u64, b| ((u128::from(a) * u128::from(b)) >> 64) as u64),
        MulWideU32 => on.two(|a: u32, b| u64::from(a) * u64::from(b)),
        DivU32 => on.two(|a: u32, b| a.checked_div(b).unwrap_or(u32::MAX)),
        DivU64 => on.two(|a: u64, b| a.checked_div(b).unwrap_or(u64::MAX)),
        MinU32 => on.two(u32::min),
        MaxU32 => on.two(u32::max),
        MinS32 => on.two(i32::min),
        MaxS32 => on.two(i32::max),
        LessU32 | LessU64 => on.two(|a: u64, b| a < b),
        ShiftLeftB32 => on.two(u32::unbounded_shl),
        ShiftRightU32 => on.two(u32::unbounded_shr),
        ShiftRightU64 => on.two(|a: u64, by| a.unbounded_shr(by as u32)),
        FunnelRight => on.three(|low, high, by: u32| (join(low, high) >> (by % 32)) as u32),
        Permute => on.three(permute),

        AddF32 => on.two(|a: f32, b| a + b),
        AddF64 => on.two(|a: f64, b| a + b),
        SubF32 => on.two(|a: f32, b| a - b),
        SubF64 => on.two(|a: f64, b| a - b),
        MulF32 => on.two(|a: f32, b| a * b),
        MulF64 => on.two(|a: f64, b| a * b),
        DivF32 => on.two(|a: f32, b| a / b),
        DivF64 => on.two(|a: f64, b| a / b),
        FmaF32 => on.three(f32::mul_add),
        FmaF64 => on.three(f64::mul_add),
        LessF32 => on.two(|a: f32, b| a < b),
        LessF64 => on.two(|a: f64, b| a < b),
        LessOrEqualF32 => on.two(|a: f32, b| a <= b),
        EqualF32 => on.two(|a: f32, b| a == b),
        IsNanF32 => on.two(|a: f32, b| a.is_nan() || b.is_nan()),
        NegF32 => on.one(|a: f32| -a),
        AbsF32 => on.one(f32::abs),
        MaxF32 => on.two(max),
        MinNanF32 => on.two(|a: f32, b| if a.is_nan() || b.is_nan() { f32::NAN } else { -max(-a, -b) }),
        MaxNanF32 => on.two(|a: f32, b| if a.is_nan() || b.is_nan() { f32::NAN } else { max(a, b) }),
        SqrtF32 => on.one(f32::sqrt),
        RcpF32 => on.one(f32::recip),
        RcpApprox => on.one(|a| flush(flush(a).recip())),
        Exp2Approx => on.one(|a| flush(flush(a).exp2())),
        Exp2Subnormal => on.one(f32::exp2),
        Log2Approx => on.one(f32::log2),
        TanhApprox => on.one(f32::tanh),

        U32FromU64 => on.one(|a: u64| a as u32),
        F32FromU64 => on.one(|a: u64| a as f32),
        F64FromU64 => on.one(|a: u64| a as f64),
        // Rust's cast saturates and maps NaN to 0, as PTX does.
        S32FromF32 => on.one(|a: f32| a.round_ties_even() as i32),
        F64FromF32 => on.one(|a: f32| f64::from(a)),
        F32FromF64 => on.one(|a: f64| a as f32),
        F32FromF16 => on.one(|a: u32| f16::from_bits(a as u16).to_f32()),
        F16FromF32 => on.one(to_f16),
        F16x2FromF32 => on.two(|high, low| to_f16(high) << 16 | to_f16(low)),
        Bf16x2FromF32 => on.two(|high, low| to_bf16(high) << 16 | to_bf16(low)),
        E4m3x2FromF32 => on.two(|high, low| to_e4m3(high) << 8 | to_e4m3(low)),
        E5m2x2FromF32 => on.two(|high, low| to_e5m2(high) << 8 | to_e5m2(low)),
        F16x2FromE4m3x2 => on.one(|pair| widen_pair(pair, |byte| F8E4M3::from_bits(byte).to_f32())),
        F16x2FromE5m2x2 => on.one(|pair| widen_pair(pair, |byte| F8E5M2::from_bits(byte).to_f32())),
    }
}

fn join(low: u32, high: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

/// Each nibble of `selector` picks one of the eight bytes; its top bit asks for that byte's sign instead.
fn permute(low: u32, high: u32, selector: u32) -> u32 {
    let bytes = join(low, high).to_le_bytes();
    u32::from_le_bytes(std::array::from_fn(|place| {
        let nibble = selector >> (4 * place);
        let byte = bytes[nibble as usize & 7];
        if nibble & 8 == 0 { byte } else { (byte as i8 >> 7) as u8 }
    }))
}

/// Unlike `f32::max`, this promises that -0 is less than +0.
fn max(a: f32, b: f32) -> f32 {
    if a.is_nan() || (!b.is_nan() && a.total_cmp(&b).is_lt()) { b } else { a }
}

fn flush(a: f32) -> f32 {
    if a.is_subnormal() { 0f32.copysign(a) } else { a }
}

fn to_f16(a: f32) -> u32 {
    if a.is_nan() { 0x7fff } else { f16::from_f32(a).to_bits().into() }
}

fn widen_pair(pair: u32, widen: impl Fn(u8) -> f32) -> u32 {
    to_f16(widen((pair >> 8) as u8)) << 16 | to_f16(widen(pair as u8))
}

fn to_bf16(a: f32) -> u32 {
    if a.is_nan() { 0x7fff } else { bf16::from_f32(a).to_bits().into() }
}

fn to_e4m3(a: f32) -> u32 {
    if a.is_nan() { 0x7f } else { F8E4M3::from_f32(a).to_bits().into() }
}

fn to_e5m2(a: f32) -> u32 {
    if a.is_nan() { 0x7f } else { F8E5M2::from_f32(a).to_bits().into() }
}

/// Applies a scalar function lane by lane, reading the registers as the type that it takes.
struct Sources<'a>([&'a Lanes; 3]);

impl Sources<'_> {
    fn one<T: Bits, R: Bits>(self, function: impl Fn(T) -> R) -> Lanes {
        self.three(|a, _, _| function(a))
    }

    fn two<T: Bits, R: Bits>(self, function: impl Fn(T, T) -> R) -> Lanes {
        self.three(|a, b, _| function(a, b))
    }

    fn three<T: Bits, R: Bits>(self, function: impl Fn(T, T, T) -> R) -> Lanes {
        let [a, b, c] = self.0;
        std::array::from_fn(|lane| function(T::decode(a[lane]), T::decode(b[lane]), T::decode(c[lane])).encode())
    }
}

/// A value as a register holds it: zero-extended.
trait Bits {
    fn decode(bits: u64) -> Self;
    fn encode(self) -> u64;
}

macro_rules! bits {
    ($($type:ty: |$bits:ident| $decode:expr, |$value:ident| $encode:expr;)+) => {$(
        impl Bits for $type {
            fn decode($bits: u64) -> Self {
                $decode
            }

            fn encode(self) -> u64 {
                let $value = self;
                $encode
            }
        }
    )+};
}

// A computed NaN has fixed bits, so that no result depends on the host.
bits! {
    bool: |bits| bits != 0, |value| value.into();
    u32: |bits| bits as u32, |value| value.into();
    i32: |bits| bits as i32, |value| (value as u32).into();
    u64: |bits| bits, |value| value;
    f32: |bits| f32::from_bits(bits as u32), |value| if value.is_nan() { 0x7fff_ffff } else { value.to_bits().into() };
    f64: |bits| f64::from_bits(bits), |value| if value.is_nan() { 0xfff8 << 48 } else { value.to_bits() };
}
