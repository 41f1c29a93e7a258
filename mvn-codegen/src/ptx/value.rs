//! Typed values, and the arithmetic on them.
//!
//! A constant source stands for an absent feature, so identities such as `x * 1` and `x * 0` emit nothing. That would
//! be wrong for a formula's own zero, which therefore goes into a register first.

use std::marker::PhantomData;
use std::ops::{Add, BitAnd, Div, Mul, Neg, Not, Sub};

use super::{Builder, Kind, Op, Opcode, Reg, Source};

/// A Rust type that stands for the contents of a register.
pub(crate) trait Scalar: Copy + PartialEq {
    const KIND: Kind;
    fn to_bits(self) -> u64;
    fn from_bits(bits: u64) -> Self;
}

macro_rules! scalars {
    ($($type:ty: $kind:ident, $to:expr, $from:expr;)+) => {$(
        impl Scalar for $type {
            const KIND: Kind = Kind::$kind;
            fn to_bits(self) -> u64 { $to(self) }
            fn from_bits(bits: u64) -> Self { $from(bits) }
        }

        impl<'k> Lift<'k, $type> for $type {
            fn lift(self, k: &'k Builder) -> Val<'k, $type> { k.constant(self) }
        }
    )+};
}

scalars! {
    bool: Pred, u64::from, |bits| bits != 0;
    u16: B16, u64::from, |bits| bits as u16;
    u32: B32, u64::from, |bits| bits as u32;
    f32: F32, |value| u64::from(f32::to_bits(value)), |bits| f32::from_bits(bits as u32);
    f64: F64, f64::to_bits, f64::from_bits;
}

/// A register or a constant of type `T`.
#[derive(Clone, Copy)]
pub(crate) struct Val<'k, T> {
    pub k: &'k Builder,
    source: Source,
    scalar: PhantomData<T>,
}

pub(crate) type Pred<'k> = Val<'k, bool>;
pub(crate) type Half<'k> = Val<'k, u16>;
pub(crate) type Word<'k> = Val<'k, u32>;
pub(crate) type F32<'k> = Val<'k, f32>;
pub(crate) type F64<'k> = Val<'k, f64>;

/// A value, or a Rust number to use as a constant.
pub(crate) trait Lift<'k, T> {
    fn lift(self, k: &'k Builder) -> Val<'k, T>;
}

impl<'k, T> Lift<'k, T> for Val<'k, T> {
    fn lift(self, _: &'k Builder) -> Self {
        self
    }
}

impl Builder {
    pub fn constant<T: Scalar>(&self, value: T) -> Val<'_, T> {
        Val { k: self, source: Source::Imm(value.to_bits()), scalar: PhantomData }
    }

    pub(super) fn value<T>(&self, reg: Reg) -> Val<'_, T> {
        Val { k: self, source: Source::Reg(reg), scalar: PhantomData }
    }

    /// Emits any pure instruction. The verifier checks the types.
    pub fn apply<T>(&self, opcode: Opcode, sources: &[Source]) -> Val<'_, T> {
        self.value(self.compute(opcode, sources))
    }

    /// A formula's own number.
    pub fn number(&self, value: f32) -> F32<'_> {
        self.constant(value).unfolded()
    }

    pub fn float_param(&self, param: usize) -> F32<'_> {
        self.value(self.param(param))
    }
}

impl<'k, T: Scalar> Val<'k, T> {
    pub fn source(self) -> Source {
        self.source
    }

    pub fn constant(self) -> Option<T> {
        if let Source::Imm(bits) = self.source { Some(T::from_bits(bits)) } else { None }
    }

    pub(super) fn reg(self) -> Reg {
        self.k.in_register(T::KIND, self.source)
    }

    pub fn unary<R>(self, opcode: Opcode) -> Val<'k, R> {
        self.k.apply(opcode, &[self.source])
    }

    pub fn binary<R>(self, opcode: Opcode, other: impl Lift<'k, T>) -> Val<'k, R> {
        self.k.apply(opcode, &[self.source, other.lift(self.k).source])
    }

    /// A copy that may be assigned to.
    pub fn variable(self) -> Self {
        self.k.value(self.k.variable(T::KIND, self.source))
    }

    /// Overwrites a [`variable`](Self::variable). A constant in its place stands for one that is not needed.
    pub fn assign(self, value: Self) {
        if let Source::Reg(reg) = self.source {
            self.k.assign(reg, value.source);
        }
    }

    fn reinterpret<R>(self) -> Val<'k, R> {
        Val { k: self.k, source: self.source, scalar: PhantomData }
    }
}

impl<'k> Pred<'k> {
    pub fn select<T: Scalar>(self, yes: Val<'k, T>, no: impl Lift<'k, T>) -> Val<'k, T> {
        let no = no.lift(self.k);
        let opcode = match T::KIND {
            Kind::F32 => Opcode::SelectF32,
            Kind::B64 | Kind::F64 => Opcode::SelectB64,
            _ => Opcode::SelectB32,
        };
        match self.constant() {
            Some(false) => no,
            None if yes.source != no.source => self.k.apply(opcode, &[yes.source, no.source, self.source]),
            _ => yes,
        }
    }

    /// Whether this holds in any lane of the warp.
    pub fn in_any_lane(self) -> Self {
        self.k.value(self.k.define(Kind::Pred, |dst| Op::WarpAny { dst, src: self.reg() }))
    }

    /// A barrier, and whether this holds in any thread of the block.
    pub fn in_any_thread(self) -> Self {
        self.k.value(self.k.define(Kind::Pred, |dst| Op::BarrierAny { dst, src: self.reg() }))
    }
}

impl BitAnd for Pred<'_> {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        match (self.constant(), other.constant()) {
            (Some(true), _) | (_, Some(false)) => other,
            (_, Some(true)) | (Some(false), _) => self,
            (None, None) => self.binary(Opcode::AndPred, other),
        }
    }
}

impl Not for Pred<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self.constant().map_or_else(|| self.unary(Opcode::NotPred), |value| self.k.constant(!value))
    }
}

impl<'k> Word<'k> {
    pub fn as_f32(self) -> F32<'k> {
        self.reinterpret()
    }

    pub fn is_not_below(self, limit: u32) -> Pred<'k> {
        self.k.constant(limit - 1).binary(Opcode::LessU32, self)
    }

    pub fn join(low: Half<'k>, high: Half<'k>) -> Self {
        low.k.value(low.k.define(Kind::B32, |dst| Op::Join { dst, low: low.reg(), high: high.reg() }))
    }

    /// The low half, then the high half.
    pub fn split(self) -> [Half<'k>; 2] {
        let [low, high] = [(); 2].map(|()| self.k.register(Kind::B16));
        self.k.emit(Op::Split { low, high, src: self.reg() });
        [self.k.value(low), self.k.value(high)]
    }

    /// Four of the eight bytes of `self` and `high`, named by the hexadecimal digits of `selector`.
    pub fn permute(self, high: Self, selector: u32) -> Self {
        self.k.apply(Opcode::Permute, &[self.source, high.source, Source::Imm(selector.into())])
    }

    /// The word that starts `bits` (modulo 32) into `self` and runs on into `high`.
    pub fn funnel(self, high: Self, bits: Self) -> Self {
        self.k.apply(Opcode::FunnelRight, &[self.source, high.source, bits.source])
    }
}

impl<'k> F32<'k> {
    pub fn bits(self) -> Word<'k> {
        self.reinterpret()
    }

    /// The value in the lane whose number differs in the bits of `lane_mask`.
    pub fn of_other_lane(self, lane_mask: u32) -> Self {
        let src = self.reg();
        self.k.value(self.k.define(Kind::F32, |dst| Op::Shuffle { dst, src, lane_mask }))
    }

    /// The same value, with no identity of 0 applied to it. `x * 0` may be NaN, and `x + 0` is not always x.
    pub fn unfolded(self) -> Self {
        if self.constant() == Some(0.0) { self.k.value(self.reg()) } else { self }
    }

    /// The value that a variable has now, so that what is computed from it can be reused.
    pub fn frozen(self) -> Self {
        if self.constant().is_some() { self } else { self.unary(Opcode::MovF32) }
    }

    /// False if either is NaN.
    pub fn at_most(self, other: Self) -> Pred<'k> {
        self.binary(Opcode::LessOrEqualF32, other)
    }

    pub fn is_nan(self) -> Pred<'k> {
        self.binary(Opcode::IsNanF32, self)
    }

    pub fn abs(self) -> Self {
        self.unary(Opcode::AbsF32)
    }

    /// Drops a NaN.
    pub fn at_least(self, least: f32) -> Self {
        self.constant().map_or_else(|| self.binary(Opcode::MaxF32, least), |value| self.k.constant(value.max(least)))
    }

    pub fn sqrt(self) -> Self {
        self.unary(Opcode::SqrtF32)
    }

    pub fn recip(self) -> Self {
        self.constant().map_or_else(|| self.unary(Opcode::RcpF32), |value| self.k.constant(value.recip()))
    }

    pub fn widen(self) -> F64<'k> {
        self.constant().map_or_else(|| self.unary(Opcode::F64FromF32), |value| self.k.constant(value.into()))
    }
}

impl<'k> F64<'k> {
    pub fn narrow(self) -> F32<'k> {
        self.unary(Opcode::F32FromF64)
    }
}

impl Neg for F32<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.constant().map_or_else(|| self.unary(Opcode::NegF32), |value| self.k.constant(-value))
    }
}

macro_rules! float_operator {
    ($float:ty, $trait:ident::$method:ident, $opcode:ident, |$a:ident, $b:ident| { $($case:pat => $folded:expr,)+ }) => {
        impl<'k, R: Lift<'k, $float>> $trait<R> for Val<'k, $float> {
            type Output = Self;

            fn $method(self, other: R) -> Self {
                let ($a, $b) = (self, other.lift(self.k));
                match ($a.constant(), $b.constant()) {
                    (Some(a), Some(b)) => self.k.constant(a.$method(b)),
                    $($case => $folded,)+
                    _ => $a.binary(Opcode::$opcode, $b),
                }
            }
        }
    };
}

macro_rules! float_arithmetic {
    ($float:ty, $add:ident, $sub:ident, $mul:ident, $div:ident, $fma:ident, $less:ident) => {
        float_operator!($float, Add::add, $add, |a, b| { (_, Some(0.0)) => a, (Some(0.0), _) => b, });
        float_operator!($float, Sub::sub, $sub, |a, b| { (_, Some(0.0)) => a, });
        float_operator!($float, Div::div, $div, |a, b| { (_, Some(1.0)) | (Some(0.0), _) => a, });
        float_operator!($float, Mul::mul, $mul, |a, b| {
            (_, Some(1.0)) | (Some(0.0), _) => a,
            (Some(1.0), _) | (_, Some(0.0)) => b,
        });

        impl<'k> Val<'k, $float> {
            /// `self * factor + addend`, rounded once.
            pub fn mul_add(self, factor: impl Lift<'k, $float>, addend: impl Lift<'k, $float>) -> Self {
                let (factor, addend) = (factor.lift(self.k), addend.lift(self.k));
                match (self.constant(), factor.constant(), addend.constant()) {
                    (Some(0.0 | 1.0), ..) | (_, Some(0.0 | 1.0), _) | (.., Some(0.0)) => self * factor + addend,
                    _ => self.k.apply(Opcode::$fma, &[self.source, factor.source, addend.source]),
                }
            }

            /// False if either is NaN.
            pub fn less_than(self, other: impl Lift<'k, $float>) -> Pred<'k> {
                self.binary(Opcode::$less, other)
            }
        }
    };
}

float_arithmetic!(f32, AddF32, SubF32, MulF32, DivF32, FmaF32, LessF32);
float_arithmetic!(f64, AddF64, SubF64, MulF64, DivF64, FmaF64, LessF64);
