//! Every instruction that computes one register from its sources and nothing else.

use super::{Isa, Kind};

macro_rules! opcodes {
    ($($name:ident $mnemonic:literal $result:ident ($($source:ident),+) $($isa:ident)?;)+) => {
        /// A pure instruction. Float arithmetic always says `.rn`, since ptxas fuses a bare `mul` and `add`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Opcode {
            $(#[doc = concat!("`", $mnemonic, "`")] $name,)+
        }

        impl Opcode {
            /// Every opcode.
            pub const ALL: &[Self] = &[$(Self::$name),+];

            /// The instruction's name with its modifiers.
            pub fn mnemonic(self) -> &'static str {
                match self { $(Self::$name => $mnemonic,)+ }
            }

            /// The kinds of the result and of the sources.
            pub fn signature(self) -> (Kind, &'static [Kind]) {
                match self { $(Self::$name => (Kind::$result, &[$(Kind::$source),+]),)+ }
            }

            pub(super) fn isa(self) -> Isa {
                match self { $(Self::$name => Isa::BASE$(.with(Isa::$isa))?,)+ }
            }
        }
    };
}

opcodes! {
    MovB32 "mov.b32" B32(B32);
    MovB64 "mov.b64" B64(B64);
    MovF32 "mov.f32" F32(F32);
    MovF64 "mov.f64" F64(F64);
    SelectB32 "selp.b32" B32(B32, B32, Pred);
    SelectB64 "selp.b64" B64(B64, B64, Pred);
    SelectF32 "selp.f32" F32(F32, F32, Pred);
    AndPred "and.pred" Pred(Pred, Pred);
    NotPred "not.pred" Pred(Pred);

    AddU32 "add.u32" B32(B32, B32);
    AddU64 "add.u64" B64(B64, B64);
    SubU32 "sub.u32" B32(B32, B32);
    SubU64 "sub.u64" B64(B64, B64);
    MulU32 "mul.lo.u32" B32(B32, B32);
    MulU64 "mul.lo.u64" B64(B64, B64);
    MulHighU32 "mul.hi.u32" B32(B32, B32);
    MulHighU64 "mul.hi.u64" B64(B64, B64);
    MulWideU32 "mul.wide.u32" B64(B32, B32);
    DivU32 "div.u32" B32(B32, B32);
    DivU64 "div.u64" B64(B64, B64);
    MinU32 "min.u32" B32(B32, B32);
    MaxU32 "max.u32" B32(B32, B32);
    MinS32 "min.s32" B32(B32, B32);
    MaxS32 "max.s32" B32(B32, B32);
    LessU32 "setp.lt.u32" Pred(B32, B32);
    LessU64 "setp.lt.u64" Pred(B64, B64);
    AndB32 "and.b32" B32(B32, B32);
    ShiftLeftB32 "shl.b32" B32(B32, B32);
    ShiftRightU32 "shr.u32" B32(B32, B32);
    ShiftRightU64 "shr.u64" B64(B64, B32);
    FunnelRight "shf.r.wrap.b32" B32(B32, B32, B32);
    Permute "prmt.b32" B32(B32, B32, B32);

    AddF32 "add.rn.f32" F32(F32, F32);
    AddF64 "add.rn.f64" F64(F64, F64);
    SubF32 "sub.rn.f32" F32(F32, F32);
    SubF64 "sub.rn.f64" F64(F64, F64);
    MulF32 "mul.rn.f32" F32(F32, F32);
    MulF64 "mul.rn.f64" F64(F64, F64);
    DivF32 "div.rn.f32" F32(F32, F32);
    DivF64 "div.rn.f64" F64(F64, F64);
    FmaF32 "fma.rn.f32" F32(F32, F32, F32);
    FmaF64 "fma.rn.f64" F64(F64, F64, F64);
    LessF32 "setp.lt.f32" Pred(F32, F32);
    LessF64 "setp.lt.f64" Pred(F64, F64);
    LessOrEqualF32 "setp.le.f32" Pred(F32, F32);
    EqualF32 "setp.eq.f32" Pred(F32, F32);
    IsNanF32 "setp.nan.f32" Pred(F32, F32);
    NegF32 "neg.f32" F32(F32);
    AbsF32 "abs.f32" F32(F32);
    MaxF32 "max.f32" F32(F32, F32);
    MinNanF32 "min.NaN.f32" F32(F32, F32) PASSES_NAN;
    MaxNanF32 "max.NaN.f32" F32(F32, F32) PASSES_NAN;
    SqrtF32 "sqrt.rn.f32" F32(F32);
    RcpF32 "rcp.rn.f32" F32(F32);
    RcpApprox "rcp.approx.ftz.f32" F32(F32);
    Exp2Approx "ex2.approx.ftz.f32" F32(F32);
    Exp2Subnormal "ex2.approx.f32" F32(F32);
    Log2Approx "lg2.approx.f32" F32(F32);
    TanhApprox "tanh.approx.f32" F32(F32) TANH;

    U64FromU32 "cvt.u64.u32" B64(B32);
    U32FromU64 "cvt.u32.u64" B32(B64);
    F32FromU64 "cvt.rn.f32.u64" F32(B64);
    F64FromU64 "cvt.rn.f64.u64" F64(B64);
    S32FromF32 "cvt.rni.s32.f32" B32(F32);
    F64FromF32 "cvt.f64.f32" F64(F32);
    F32FromF64 "cvt.rn.f32.f64" F32(F64);
    F32FromF16 "cvt.f32.f16" F32(B16);
    F16FromF32 "cvt.rn.f16.f32" B16(F32);
    F16x2FromF32 "cvt.rn.f16x2.f32" B32(F32, F32) PAIRED_CONVERT;
    Bf16x2FromF32 "cvt.rn.bf16x2.f32" B32(F32, F32) PAIRED_CONVERT;
    E4m3x2FromF32 "cvt.rn.satfinite.e4m3x2.f32" B16(F32, F32) FP8;
    E5m2x2FromF32 "cvt.rn.satfinite.e5m2x2.f32" B16(F32, F32) FP8;
    F16x2FromE4m3x2 "cvt.rn.f16x2.e4m3x2" B32(B16) FP8;
    F16x2FromE5m2x2 "cvt.rn.f16x2.e5m2x2" B32(B16) FP8;
}
