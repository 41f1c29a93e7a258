//! Unsigned integers that know their largest value.
//!
//! The bound picks 32-bit or 64-bit instructions, so an offset cannot wrap, and it settles comparisons, so a mask that
//! is always true costs nothing. A constant addend stays apart until it is needed, and mostly ends in an address.

use std::ops::{Add, Div, Mul, Rem, Sub};

use super::{Builder, F32, F64, Kind, Opcode, Pred, Reg, Source, Special, Word};

/// Each width keeps a spare bit, which makes division by a constant one multiplication.
const NARROW_MAX: u64 = i32::MAX as u64;
const WIDE_MAX: u64 = i64::MAX as u64;

#[derive(Clone, Copy)]
pub(crate) struct Index<'k> {
    pub k: &'k Builder,
    term: Option<Term>,
    addend: u64,
}

#[derive(Clone, Copy)]
struct Term {
    reg: Reg,
    wide: bool,
    max: u64,
}

/// An index, or a Rust number to use as one.
pub(crate) trait ToIndex<'k> {
    fn to_index(self, k: &'k Builder) -> Index<'k>;
}

impl<'k> ToIndex<'k> for Index<'k> {
    fn to_index(self, _: &'k Builder) -> Self {
        self
    }
}

impl<'k> ToIndex<'k> for u64 {
    fn to_index(self, k: &'k Builder) -> Index<'k> {
        k.index(self)
    }
}

impl Builder {
    pub fn index(&self, value: u64) -> Index<'_> {
        Index { k: self, term: None, addend: value }
    }

    pub(super) fn bounded(&self, reg: Reg, wide: bool, max: u64) -> Index<'_> {
        Index { k: self, term: (max > 0).then_some(Term { reg, wide, max: max.min(WIDE_MAX) }), addend: 0 }
    }

    pub fn special_index(&self, special: Special, max: u64) -> Index<'_> {
        self.bounded(self.special(special), false, max)
    }

    /// A 64-bit parameter that the host keeps at or below `max`.
    pub fn index_param(&self, param: usize, max: u64) -> Index<'_> {
        self.bounded(self.param(param), true, max)
    }
}

impl<'k> Index<'k> {
    pub fn max(self) -> u64 {
        self.addend.saturating_add(self.term.map_or(0, |term| term.max)).min(WIDE_MAX)
    }

    pub fn constant(self) -> Option<u64> {
        self.term.is_none().then_some(self.addend)
    }

    /// The part in a register, and the constant addend.
    pub(super) fn parts(self) -> (Self, u64) {
        (Self { addend: 0, ..self }, self.addend)
    }

    pub(super) fn source(self, wide: bool) -> Source {
        let Some(term) = self.term else { return Source::Imm(self.addend) };
        let mut reg = match (term.wide, wide) {
            (false, true) => self.k.compute(Opcode::U64FromU32, &[Source::Reg(term.reg)]),
            (true, false) => self.k.compute(Opcode::U32FromU64, &[Source::Reg(term.reg)]),
            _ => term.reg,
        };
        if self.addend > 0 {
            let add = if wide { Opcode::AddU64 } else { Opcode::AddU32 };
            reg = self.k.compute(add, &[Source::Reg(reg), Source::Imm(self.addend)]);
        }
        Source::Reg(reg)
    }

    /// Emits the 32-bit or the 64-bit opcode, whichever holds both sources and the result.
    fn combine(self, other: Self, opcodes: [Opcode; 2], max: u64) -> Self {
        let wide = max.max(self.max()).max(other.max()) > NARROW_MAX;
        let reg = self.k.compute(opcodes[usize::from(wide)], &[self.source(wide), other.source(wide)]);
        self.k.bounded(reg, wide, max)
    }

    /// The same value, for uses that are guarded by its being at most `max`.
    pub fn known_at_most(self, max: u64) -> Self {
        let term = self.term.map(|term| Term { max: term.max.min(max.saturating_sub(self.addend)), ..term });
        Self { term, ..self }
    }

    pub fn less_than(self, other: impl ToIndex<'k>) -> Pred<'k> {
        let other = other.to_index(self.k);
        if self.max() < other.addend || self.addend >= other.max() {
            return self.k.constant(self.max() < other.addend);
        }
        let common = self.addend.min(other.addend);
        let [left, right] = [self, other].map(|side| Self { addend: side.addend - common, ..side });
        let wide = left.max().max(right.max()) > NARROW_MAX;
        let less = if wide { Opcode::LessU64 } else { Opcode::LessU32 };
        self.k.apply(less, &[left.source(wide), right.source(wide)])
    }

    pub fn is_zero(self) -> Pred<'k> {
        self.less_than(1)
    }

    /// `self` where `condition` holds, else `other`.
    pub fn if_else(self, condition: Pred<'k>, other: impl ToIndex<'k>) -> Self {
        let other = other.to_index(self.k);
        if let Some(holds) = condition.constant() {
            return if holds { self } else { other };
        }
        let max = self.max().max(other.max());
        let wide = max > NARROW_MAX;
        let select = if wide { Opcode::SelectB64 } else { Opcode::SelectB32 };
        let reg = self.k.compute(select, &[self.source(wide), other.source(wide), condition.source()]);
        self.k.bounded(reg, wide, max)
    }

    pub fn div_ceil(self, divisor: impl ToIndex<'k>) -> Self {
        let divisor = divisor.to_index(self.k);
        (self + (divisor - 1)) / divisor
    }

    /// A copy that may be assigned any value up to `max`.
    pub fn counter(self, max: u64) -> Self {
        let wide = max >= NARROW_MAX;
        self.k.bounded(self.k.variable(if wide { Kind::B64 } else { Kind::B32 }, self.source(wide)), wide, max)
    }

    /// Overwrites a [`counter`](Self::counter).
    pub fn assign(self, value: Self) {
        if let Some(term) = self.term {
            self.k.assign(term.reg, value.source(term.wide));
        }
    }

    /// The low 32 bits.
    pub fn word(self) -> Word<'k> {
        self.k.value(self.k.in_register(Kind::B32, self.source(false)))
    }

    pub fn to_f32(self) -> F32<'k> {
        let convert = || self.k.apply(Opcode::F32FromU64, &[self.source(true)]);
        self.constant().map_or_else(convert, |value| self.k.constant(value as f32))
    }

    pub fn to_f64(self) -> F64<'k> {
        let convert = || self.k.apply(Opcode::F64FromU64, &[self.source(true)]);
        self.constant().map_or_else(convert, |value| self.k.constant(value as f64))
    }

    fn shift_right(self, bits: u32) -> Self {
        if bits == 0 {
            return self;
        }
        let wide = self.max() > NARROW_MAX;
        let shift = if wide { Opcode::ShiftRightU64 } else { Opcode::ShiftRightU32 };
        self.k.bounded(self.k.compute(shift, &[self.source(wide), Source::Imm(bits.into())]), wide, self.max() >> bits)
    }

    /// Multiplies by the divisor's reciprocal, rounded up. The spare bit keeps the error under one.
    fn divide_by_constant(self, divisor: u64) -> Self {
        if divisor.is_power_of_two() {
            return self.shift_right(divisor.ilog2());
        }
        let wide = self.max() > NARROW_MAX;
        let (multiply, bits) = if wide { (Opcode::MulHighU64, 64) } else { (Opcode::MulHighU32, 32) };
        let reciprocal = (1u128 << (bits + divisor.ilog2())) / u128::from(divisor) + 1;
        let high = self.k.compute(multiply, &[self.source(wide), Source::Imm(reciprocal as u64)]);
        self.k.bounded(high, wide, self.max()).shift_right(divisor.ilog2()).known_at_most(self.max() / divisor)
    }
}

impl<'k, R: ToIndex<'k>> Add<R> for Index<'k> {
    type Output = Self;

    fn add(self, other: R) -> Self {
        let ((left, a), (right, b)) = (self.parts(), other.to_index(self.k).parts());
        let term = match (left.term, right.term) {
            (Some(_), Some(_)) => left.combine(right, [Opcode::AddU32, Opcode::AddU64], left.max() + right.max()).term,
            (term, None) | (None, term) => term,
        };
        Self { k: self.k, term, addend: a.saturating_add(b) }
    }
}

/// The difference must not be negative wherever it is used.
impl<'k, R: ToIndex<'k>> Sub<R> for Index<'k> {
    type Output = Self;

    fn sub(self, other: R) -> Self {
        let other = other.to_index(self.k);
        match other.constant() {
            Some(constant) if constant <= self.addend => Self { addend: self.addend - constant, ..self },
            _ => self.combine(other, [Opcode::SubU32, Opcode::SubU64], self.max().saturating_sub(other.addend)),
        }
    }
}

impl<'k, R: ToIndex<'k>> Mul<R> for Index<'k> {
    type Output = Self;

    fn mul(self, other: R) -> Self {
        let other = other.to_index(self.k);
        let product = |a: Self, b: Self| match a.max().saturating_mul(b.max()) {
            0 => self.k.index(0),
            max if max > NARROW_MAX && a.max().max(b.max()) <= NARROW_MAX => {
                self.k.bounded(self.k.compute(Opcode::MulWideU32, &[a.source(false), b.source(false)]), true, max)
            }
            max => a.combine(b, [Opcode::MulU32, Opcode::MulU64], max),
        };
        match (self.constant(), other.constant()) {
            (_, Some(1)) => self,
            (_, Some(factor)) => product(self.parts().0, other) + self.addend.saturating_mul(factor),
            (Some(factor), None) => other * factor,
            (None, None) => product(self, other),
        }
    }
}

impl<'k, R: ToIndex<'k>> Div<R> for Index<'k> {
    type Output = Self;

    fn div(self, divisor: R) -> Self {
        let divisor = divisor.to_index(self.k);
        let Some(divisor) = divisor.constant() else {
            return self.combine(divisor, [Opcode::DivU32, Opcode::DivU64], self.max());
        };
        match self.parts() {
            _ if self.max() / divisor == self.addend / divisor => self.k.index(self.addend / divisor),
            (term, addend) if addend.is_multiple_of(divisor) => term.divide_by_constant(divisor) + addend / divisor,
            _ => self.divide_by_constant(divisor),
        }
    }
}

impl<'k, R: ToIndex<'k>> Rem<R> for Index<'k> {
    type Output = Self;

    fn rem(self, divisor: R) -> Self {
        let divisor = divisor.to_index(self.k);
        let dividend = Self { addend: divisor.constant().map_or(self.addend, |d| self.addend % d), ..self };
        match divisor.constant() {
            Some(1) => self.k.index(0),
            Some(divisor) if dividend.max() < divisor => dividend,
            Some(divisor) if divisor.is_power_of_two() && divisor <= NARROW_MAX => {
                let masked = self.k.compute(Opcode::AndB32, &[dividend.source(false), Source::Imm(divisor - 1)]);
                self.k.bounded(masked, false, divisor - 1)
            }
            _ => (dividend - dividend / divisor * divisor).known_at_most(divisor.max() - 1),
        }
    }
}
