//! The bits that pure instructions give.

use mvn_codegen::ptx::{Kind, Op, Opcode, Opcode::*, Space::Global, Unit};

use crate::asm::{Asm, Imm, R};

const NAN: u64 = 0x7fff_ffff;
const MINUS_ONE: u64 = 0xffff_ffff;

fn f(value: f32) -> u64 {
    value.to_bits().into()
}

fn d(value: f64) -> u64 {
    value.to_bits()
}

fn evaluate(opcode: Opcode, sources: &[u64]) -> u64 {
    let mut k = Asm::new(32);
    let (result, kinds) = opcode.signature();
    let sources = sources.iter().zip(kinds).map(|(&bits, kind)| match kind {
        Kind::Pred => R(k.op(LessU32, &[Imm(0), Imm(bits)])),
        Kind::B16 => {
            let (src, high) = (k.op(MovB32, &[Imm(bits << 16 | 0xabcd)]), k.register(Kind::B16));
            k.define(Kind::B16, |low| Op::Split { low, high, src });
            R(high)
        }
        _ => Imm(bits),
    });
    let sources: Vec<_> = sources.collect();
    let value = k.op(opcode, &sources);
    let (unit, value) = match result.bits() {
        1 => (Unit::B32, k.op(SelectB32, &[Imm(1), Imm(0), R(value)])),
        16 => {
            let high = k.op(F16FromF32, &[Imm(0)]);
            (Unit::B32, k.define(Kind::B32, |dst| Op::Join { dst, low: value, high }))
        }
        32 => (Unit::B32, value),
        _ => (Unit::B64, value),
    };
    let own = k.at(Global, k.thread, 8, 0);
    k.store(Global, unit, &[value], own);
    let words = k.run([1, 1], 0).unwrap();
    u64::from(words[63]) << 32 | u64::from(words[62])
}

#[track_caller]
fn check(opcode: Opcode, sources: &[u64], expected: u64) {
    let actual = evaluate(opcode, sources);
    assert!(actual == expected, "{opcode:?} of {sources:x?} gave {actual:#x}, not {expected:#x}");
}

#[test]
fn no_source_makes_an_opcode_panic() {
    for &opcode in Opcode::ALL {
        for bits in [0, u64::MAX] {
            let sources: Vec<_> = opcode.signature().1.iter().map(|kind| bits >> (64 - kind.bits())).collect();
            evaluate(opcode, &sources);
        }
    }
}

#[test]
fn integers() {
    check(SelectB64, &[1 << 40, 2, 1], 1 << 40);
    check(SelectF32, &[1, 0xffc0_0001, 0], 0xffc0_0001);
    check(AndPred, &[1, 0], 0);
    check(NotPred, &[0], 1);
    check(AddU32, &[MINUS_ONE, 2], 1);
    check(SubU32, &[0, 1], MINUS_ONE);
    check(SubU64, &[0, 1], u64::MAX);
    check(MulU32, &[0x1_0001, 0x1_0000], 0x1_0000);
    check(MulHighU32, &[MINUS_ONE, MINUS_ONE], 0xffff_fffe);
    check(MulHighU64, &[u64::MAX, 3], 2);
    check(MulWideU32, &[MINUS_ONE, 2], 0x1_ffff_fffe);
    check(DivU32, &[MINUS_ONE, 2], 0x7fff_ffff);
    check(DivU64, &[7 << 40, 2 << 40], 3);
    check(MinU32, &[MINUS_ONE, 1], 1);
    check(MaxU32, &[MINUS_ONE, 1], MINUS_ONE);
    check(MaxS32, &[MINUS_ONE, 1], 1);
    check(MinS32, &[MINUS_ONE, 1], MINUS_ONE);
    check(LessU32, &[1, MINUS_ONE], 1);
    check(LessU64, &[1 << 32, 1], 0);
    check(U32FromU64, &[5 << 32 | 7], 7);
}

#[test]
fn shifts_clamp_but_the_funnel_wraps() {
    check(ShiftLeftB32, &[3, 31], 1 << 31);
    check(ShiftLeftB32, &[3, 32], 0);
    check(ShiftRightU32, &[MINUS_ONE, 33], 0);
    check(ShiftRightU64, &[u64::MAX, 63], 1);
    check(ShiftRightU64, &[u64::MAX, 64], 0);
    check(FunnelRight, &[0x3322_1100, 0x7766_5544, 40], 0x4433_2211);
    check(Permute, &[0x3322_1100, 0x8766_5544, 0x7150], 0x8711_5500);
    check(Permute, &[0x3322_1100, 0x8766_5544, 0x1234_f9f7], 0xff00_ff87);
}

#[test]
fn floats() {
    check(FmaF32, &[f(1.0 + f32::EPSILON), f(1.0 - f32::EPSILON), f(-1.0)], f(-f32::EPSILON * f32::EPSILON));
    check(FmaF64, &[d(1.0 + f64::EPSILON), d(1.0 - f64::EPSILON), d(-1.0)], d(-f64::EPSILON * f64::EPSILON));
    check(SubF32, &[f(f32::INFINITY), f(f32::INFINITY)], NAN);
    check(MulF32, &[3, f(0.5)], 2);
    check(DivF32, &[f(1.0), f(3.0)], 0x3eaa_aaab);
    check(SqrtF32, &[f(2.0)], 0x3fb5_04f3);
    check(NegF32, &[0], f(-0.0));
    check(LessF32, &[NAN, f(1.0)], 0);
    check(IsNanF32, &[f(1.0), NAN], 1);
    for opcode in [LessOrEqualF32, EqualF32] {
        check(opcode, &[f(-0.0), 0], 1);
        check(opcode, &[NAN, NAN], 0);
    }
    for (opcode, of_zeros) in [(MinNanF32, f(-0.0)), (MaxNanF32, 0)] {
        check(opcode, &[f(-0.0), 0], of_zeros);
        check(opcode, &[f(1.0), NAN], NAN);
    }
    check(Exp2Subnormal, &[f(-149.0)], 1);
    check(Log2Approx, &[1], f(-149.0));
    check(F16x2FromE4m3x2, &[0xfe7f], 0xdf00_7fff);
    check(F16x2FromE5m2x2, &[0x7c01], 0x7c00_0100);
    for (less, greater) in [(f(-0.0), 0), (NAN, f(-1.0)), (0xffc0_0000, f(-1.0)), (f(-2.0), f(-1.0))] {
        check(MaxF32, &[less, greater], greater);
        check(MaxF32, &[greater, less], greater);
    }
}

#[test]
fn approximations_flush_subnormals() {
    check(RcpF32, &[0x7f00_0000], 0x0040_0000);
    check(RcpApprox, &[0x7f00_0000], 0);
    check(RcpApprox, &[0x8040_0000], f(f32::NEG_INFINITY));
    check(Exp2Approx, &[f(-126.0)], f(f32::MIN_POSITIVE));
    check(Exp2Approx, &[f(-127.0)], 0);
    check(TanhApprox, &[f(f32::NEG_INFINITY)], f(-1.0));
}

#[test]
fn conversions() {
    for (value, rounded) in [(2.5, 2), (-3.5, -4), (3e9, i32::MAX), (f32::NEG_INFINITY, i32::MIN), (f32::NAN, 0)] {
        check(S32FromF32, &[f(value)], (rounded as u32).into());
    }
    check(F32FromU64, &[(1 << 60) + (1 << 36) + 1], 0x5d80_0001);
    check(F32FromF64, &[d(1.0 + 0.5 * f64::from(f32::EPSILON))], f(1.0));
    check(F32FromF16, &[0x8001], 0xb380_0000);
    check(F16FromF32, &[f(65520.0)], 0x7c00);
    check(F16x2FromF32, &[f(1.0), f(-f32::NAN)], 0x3c00_7fff);
    check(Bf16x2FromF32, &[f(f32::MAX), f(-f32::NAN)], 0x7f80_7fff);
    check(E4m3x2FromF32, &[f(f32::NEG_INFINITY), f(-f32::NAN)], 0xfe7f);
    check(E4m3x2FromF32, &[f(465.0), f(-0.0)], 0x7e80);
    check(E5m2x2FromF32, &[f(f32::NEG_INFINITY), f(-f32::NAN)], 0xfb7f);
    check(E5m2x2FromF32, &[f(61440.0), f(-0.0)], 0x7b80);
}

#[test]
fn narrowing_rounds_to_nearest_even() {
    for (opcode, width, fraction_bits, bias, largest) in [
        (F16x2FromF32, 16, 10, 15, 0x7bff),
        (Bf16x2FromF32, 16, 7, 127, 0x7f7f),
        (E4m3x2FromF32, 8, 3, 7, 0x7e),
        (E5m2x2FromF32, 8, 2, 15, 0x7b),
    ] {
        let value = |code: u64| {
            let (exponent, fraction) = (code >> fraction_bits, code % (1 << fraction_bits));
            let significand = fraction + (exponent.min(1) << fraction_bits);
            significand as f64 * 2f64.powi(exponent.max(1) as i32 - bias - fraction_bits)
        };
        // Every subnormal, and a sample of the rest.
        for code in (0..largest).filter(|code| *code < 1100 || code % 61 == 0) {
            let tie = f(((value(code) + value(code + 1)) / 2.0) as f32);
            let (even, sign) = (code + code % 2, 1 << (width - 1));
            check(opcode, &[tie - 1, tie + 1], code << width | (code + 1));
            check(opcode, &[tie, tie | 1 << 31], even << width | sign | even);
        }
    }
}
