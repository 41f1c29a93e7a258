//! Sizes and strides, which may have factors that only a launch knows.

use std::ops::BitOr;

/// The most symbols that a geometry has.
pub(crate) const MAX_SYMBOLS: usize = u16::BITS as usize;

/// A set of *symbols*, which are numbers that a kernel takes as arguments. It also stands for their product.
///
/// Symbol 0 is the `len`. Only a problem that was [opened](crate::Problem::opened) has others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Symbols(u16);

impl Symbols {
    pub(crate) const NONE: Self = Self(0);
    pub(crate) const LEN: Self = Self::only(0);

    pub(crate) const fn only(symbol: usize) -> Self {
        Self(1 << symbol)
    }

    pub(crate) fn is_empty(self) -> bool {
        self == Self::NONE
    }

    pub(crate) fn meets(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    pub(crate) fn includes(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    pub(crate) fn iter(self) -> impl Iterator<Item = usize> {
        (0..MAX_SYMBOLS).filter(move |&symbol| self.meets(Self::only(symbol)))
    }
}

impl BitOr for Symbols {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// A size or a stride: a constant times some symbols.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Extent {
    pub factor: u64,
    pub symbols: Symbols,
}

impl Extent {
    pub(crate) const ZERO: Self = Self::fixed(0);
    pub(crate) const ONE: Self = Self::fixed(1);
    pub(crate) const LEN: Self = Self::open(Symbols::LEN);

    pub(crate) const fn fixed(factor: u64) -> Self {
        Self { factor, symbols: Symbols::NONE }
    }

    pub(crate) const fn open(symbols: Symbols) -> Self {
        Self { factor: 1, symbols }
    }

    /// The value in a call, saturating. Symbols other than the `len` count as 1.
    #[inline]
    pub fn at(self, len: u64) -> u64 {
        if self.symbols.meets(Symbols::LEN) { self.factor.saturating_mul(len) } else { self.factor }
    }

    /// The value where the product of its symbols, whichever they are, is `product`.
    #[inline]
    pub(crate) fn with_product(self, product: u64) -> u64 {
        if self.symbols.is_empty() { self.factor } else { self.factor.saturating_mul(product) }
    }

    /// The constant that it is if the symbols have these `values`.
    pub(crate) fn given(self, values: &[u64]) -> Self {
        Self::fixed(self.symbols.iter().fold(self.factor, |product, symbol| product.saturating_mul(values[symbol])))
    }

    pub(crate) fn constant(self) -> Option<u64> {
        self.symbols.is_empty().then_some(self.factor)
    }

    /// Each symbol belongs to one dimension, so no product needs its square.
    pub(crate) fn times(self, other: Self) -> Self {
        match self.factor.saturating_mul(other.factor) {
            0 => Self::ZERO,
            factor => Self { factor, symbols: self.symbols | other.symbols },
        }
    }
}
