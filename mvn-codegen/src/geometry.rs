//! Where the elements of every tensor lie, in a canonical form that has no trace of operator names or axis numbers.

use crate::{Operand, Operands, PerOperand};

/// The most elements that a tensor may span. It keeps all offset arithmetic far from overflow.
pub const MAX_SPAN: u64 = 1 << 40;

/// A size or a stride: a constant, or a constant times the call's `len`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Extent {
    pub factor: u64,
    pub times_len: bool,
}

impl Extent {
    pub(crate) const ZERO: Self = Self::fixed(0);
    pub(crate) const ONE: Self = Self::fixed(1);
    pub(crate) const LEN: Self = Self { factor: 1, times_len: true };

    pub(crate) const fn fixed(factor: u64) -> Self {
        Self { factor, times_len: false }
    }

    /// The value in a call, saturating.
    #[inline]
    pub fn at(self, len: u64) -> u64 {
        if self.times_len { self.factor.saturating_mul(len) } else { self.factor }
    }

    pub(crate) fn constant(self) -> Option<u64> {
        (!self.times_len).then_some(self.factor)
    }

    /// At most one axis has the size `len`, so no product needs its square.
    pub(crate) fn times(self, other: Self) -> Self {
        let factor = self.factor.saturating_mul(other.factor);
        Self { factor, times_len: factor > 0 && (self.times_len || other.times_len) }
    }
}

/// One or more axes that every tensor walks with a single stride, in elements. A broadcast has stride 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Dim {
    pub size: Extent,
    pub strides: PerOperand<Extent>,
}

impl Dim {
    /// Whether `tensor` goes from the end of `inner` to this dimension's next step with no gap.
    pub(crate) fn continues(&self, inner: &Self, tensor: Operand) -> bool {
        self.strides[tensor] == inner.strides[tensor].times(inner.size)
    }
}

/// The number of positions in `dims`.
pub fn volume(dims: &[Dim]) -> Extent {
    dims.iter().fold(Extent::ONE, |volume, dim| volume.times(dim.size))
}

/// Joins the neighbours, listed outermost first, that all of `operands` walk as one.
pub(crate) fn merged(dims: &[Dim], operands: impl Into<Operands>) -> Vec<Dim> {
    let (mut result, operands) = (Vec::<Dim>::new(), operands.into());
    for inner in dims.iter().filter(|dim| dim.size != Extent::ONE) {
        match result.last_mut() {
            Some(outer) if { operands }.all(|tensor| outer.continues(inner, tensor)) => {
                *outer = Dim { size: outer.size.times(inner.size), strides: inner.strides };
            }
            _ => result.push(*inner),
        }
    }
    result
}

/// Whether `tensor` is anything but broadcast over `dims`.
pub(crate) fn varies(dims: &[Dim], tensor: Operand) -> bool {
    dims.iter().any(|dim| dim.size != Extent::ONE && dim.strides[tensor] != Extent::ZERO)
}

/// Whether `tensor` walks `dims` as one run of adjacent elements.
pub(crate) fn is_contiguous(dims: &[Dim], tensor: Operand) -> bool {
    match merged(dims, tensor)[..] {
        [] => true,
        [only] => only.strides[tensor] == Extent::ONE,
        _ => false,
    }
}

/// Dimensions in memory order, outermost first, with no size of 1.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Geometry {
    /// The strides of the outermost kept dimension. Its size, the call's *count*, is never part of a kernel.
    pub outer: PerOperand<Extent>,
    /// The other dimensions that tell sets apart.
    pub kept: Vec<Dim>,
    /// The dimensions of one set.
    pub reduced: Vec<Dim>,
}

/// The sizes that a call chooses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sizes {
    /// The size of the outermost kept dimension.
    pub count: u64,
    /// The size of the open axis, or 1 if there is none.
    pub len: u64,
}
