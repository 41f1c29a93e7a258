//! The arguments of a call, by number. A [`Role`] or a formula's name stands for one of these.

use std::ops::{BitAnd, BitOr, Index, IndexMut, Sub};

use crate::Role;

/// The most operands that a call has, the workspace among them.
pub const MAX_OPERANDS: usize = 40;

/// A tensor or a scalar input of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Operand(u8);

impl Operand {
    /// The workspace, which every operation has in the same place.
    pub const WORKSPACE: Self = Self::at(MAX_OPERANDS - 1);

    /// What a formula's forward step leaves for its backward step.
    pub const SAVED: Self = Self::at(MAX_OPERANDS - 2);

    /// The operand with this number, which is below [`MAX_OPERANDS`].
    #[inline]
    pub const fn at(number: usize) -> Self {
        assert!(number < MAX_OPERANDS);
        Self(number as u8)
    }

    /// Its number.
    #[inline]
    pub const fn number(self) -> usize {
        self.0 as usize
    }

    /// The role that it has in an operation that options spell.
    pub fn role(self) -> Option<Role> {
        Role::ALL.iter().copied().find(|&role| Self::from(role) == self)
    }
}

impl From<Role> for Operand {
    #[inline]
    fn from(role: Role) -> Self {
        if role == Role::Workspace { Self::WORKSPACE } else { Self(role as u8) }
    }
}

/// A set of operands. It iterates over them in their order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Operands(u64);

const _: () = assert!(MAX_OPERANDS <= u64::BITS as usize && Role::ALL.len() <= MAX_OPERANDS);

impl Operands {
    /// Whether `operand` is among them.
    #[inline]
    pub fn has(self, operand: impl Into<Operand>) -> bool {
        self.0 >> operand.into().0 & 1 == 1
    }

    /// Whether there are none.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// The one with the lowest number.
    #[inline]
    pub fn first(self) -> Option<Operand> {
        (!self.is_empty()).then(|| Operand(self.0.trailing_zeros() as u8))
    }

    /// Those that pass a test.
    pub fn such_that(self, mut test: impl FnMut(Operand) -> bool) -> Self {
        self.filter(|&operand| test(operand)).collect()
    }
}

impl Iterator for Operands {
    type Item = Operand;

    #[inline]
    fn next(&mut self) -> Option<Operand> {
        let first = self.first()?;
        self.0 &= self.0 - 1;
        Some(first)
    }
}

impl<T: Into<Operand>> From<T> for Operands {
    #[inline]
    fn from(operand: T) -> Self {
        Self(1 << operand.into().0)
    }
}

impl<T: Into<Operand>> FromIterator<T> for Operands {
    fn from_iter<I: IntoIterator<Item = T>>(operands: I) -> Self {
        operands.into_iter().fold(Self::default(), |all, operand| all | operand)
    }
}

macro_rules! set_operators {
    ($($trait:ident::$method:ident = |$a:ident, $b:ident| $bits:expr;)+) => {$(
        impl<T: Into<Operands>> $trait<T> for Operands {
            type Output = Self;

            #[inline]
            fn $method(self, other: T) -> Self {
                let ($a, $b) = (self.0, other.into().0);
                Self($bits)
            }
        }
    )+};
}

set_operators! {
    BitOr::bitor = |a, b| a | b;
    BitAnd::bitand = |a, b| a & b;
    Sub::sub = |a, b| a & !b;
}

/// A value for each operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PerOperand<T>([T; MAX_OPERANDS]);

impl<T> PerOperand<T> {
    /// Asks `value` for each operand in turn.
    #[inline]
    pub fn from_fn(mut value: impl FnMut(Operand) -> T) -> Self {
        Self(std::array::from_fn(|number| value(Operand(number as u8))))
    }

    /// Each operand with its value.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = (Operand, &T)> {
        (0..).map(Operand).zip(&self.0)
    }

    /// Each operand with its value.
    #[inline]
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (Operand, &mut T)> {
        (0..).map(Operand).zip(&mut self.0)
    }
}

impl<T: Default> Default for PerOperand<T> {
    #[inline]
    fn default() -> Self {
        Self::from_fn(|_| T::default())
    }
}

/// The operands that are left out have the default.
impl<O: Into<Operand>, T: Default> FromIterator<(O, T)> for PerOperand<T> {
    #[inline]
    fn from_iter<I: IntoIterator<Item = (O, T)>>(entries: I) -> Self {
        let mut table = Self::default();
        entries.into_iter().for_each(|(operand, value)| table[operand] = value);
        table
    }
}

impl<O: Into<Operand>, T> Index<O> for PerOperand<T> {
    type Output = T;

    #[inline]
    fn index(&self, operand: O) -> &T {
        &self.0[operand.into().number()]
    }
}

impl<O: Into<Operand>, T> IndexMut<O> for PerOperand<T> {
    #[inline]
    fn index_mut(&mut self, operand: O) -> &mut T {
        &mut self.0[operand.into().number()]
    }
}
