//! Where the elements of every tensor lie, in a canonical form that has no trace of operator names or axis numbers.

use crate::{Extent, Operand, Operands, PerOperand, Symbols};

/// The most elements that a tensor may span. It keeps all offset arithmetic far from overflow.
pub const MAX_SPAN: u64 = 1 << 40;

/// One or more axes that every tensor walks with a single stride, in elements. A broadcast has stride 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Dim {
    pub size: Extent,
    pub strides: PerOperand<Extent>,
    /// Whether its size is likely to change from one request to the next.
    pub varies: bool,
}

impl Dim {
    /// Whether `tensor` goes from the end of `inner` to this dimension's next position with no gap.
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
                *outer = Dim { size: outer.size.times(inner.size), varies: outer.varies || inner.varies, ..*inner };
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
pub(crate) fn is_contiguous<'a>(
    dims: impl IntoIterator<Item = &'a Dim, IntoIter: DoubleEndedIterator>,
    tensor: Operand,
) -> bool {
    let mut from_innermost = dims.into_iter().rev().filter(|dim| dim.size != Extent::ONE);
    from_innermost.try_fold(Extent::ONE, |run, dim| (dim.strides[tensor] == run).then(|| run.times(dim.size))).is_some()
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
    /// The tensor that the work follows, if the large ones lie differently from each other.
    pub guide: Option<Operand>,
}

impl Geometry {
    /// Each dimension's strides.
    pub(crate) fn strides(&self) -> impl Iterator<Item = &PerOperand<Extent>> {
        self.kept.iter().chain(&self.reduced).map(|dim| &dim.strides).chain([&self.outer])
    }

    /// Those of its sizes, and of the strides of these `tensors`.
    pub(crate) fn symbols(&self, tensors: Operands) -> Symbols {
        let strides = self.strides().flat_map(|strides| tensors.map(|tensor| strides[tensor]));
        strides.fold(volume(&self.kept).symbols | volume(&self.reduced).symbols, |all, stride| all | stride.symbols)
    }
}

/// The sizes that a call chooses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sizes {
    /// The size of the outermost kept dimension.
    pub count: u64,
    /// The size of the open axis, or 1 if there is none.
    pub len: u64,
}
