//! The tensors of a call, as their owner describes them.

use std::borrow::Cow;
use std::collections::BTreeMap;

use crate::{DType, Role};

/// A size that each call chooses. It may stand on axis 0, and on one other axis of dense tensors.
///
/// On axis 0 it is the call's *batch*, unless that axis is reduced. Elsewhere it is the call's *len*.
pub const ANY: usize = usize::MAX;

/// Types, shapes and strides. Each method adds or changes one more thing.
///
/// For a [`Formula`](crate::Formula), start from `Layout::default()` and name each [`input`](Self::input). Otherwise
/// start from [`new`](Self::new), which has x and y. Tensors are dense and row-major unless they are given strides.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[must_use]
pub struct Layout {
    pub(crate) entries: BTreeMap<Cow<'static, str>, Entry>,
    pub(crate) is_saved: bool,
}

/// What a layout says of one name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Entry {
    pub dtype: Option<DType>,
    pub shape: Option<Vec<usize>>,
    pub strides: Option<Vec<usize>>,
    pub is_scalar: bool,
    /// The type of its gradient, if the backward step has that.
    pub gradient: Option<DType>,
}

impl Layout {
    /// x and y of this type and shape, which has 1 to 8 axes.
    pub fn new(dtype: DType, shape: &[usize]) -> Self {
        Self::default().shaped(Role::X, dtype, shape)
    }

    /// An input of a formula: f16, bf16 or f32, or a mask of u8. The inputs broadcast together by NumPy's rule.
    pub fn input(self, name: &str, dtype: DType, shape: &[usize]) -> Self {
        self.with(name.to_owned(), |entry| entry.describe(dtype, shape))
    }

    /// An input of a formula that each call gives by value.
    pub fn scalar(self, name: &str) -> Self {
        self.with(name.to_owned(), |entry| {
            *entry = Entry { is_scalar: true, gradient: entry.gradient, ..Entry::default() }
        })
    }

    /// A formula's backward step has the gradient of the input or output `name`, in f16, bf16 or f32. It is called
    /// `dNAME` and has that one's shape. An output's is read, and an input's is written.
    pub fn gradient(self, name: &str, dtype: DType) -> Self {
        self.with(name.to_owned(), |entry| entry.gradient = Some(dtype))
    }

    /// A formula's forward step also writes `saved`, a few f32 for each set, and its backward step reads that.
    /// Otherwise the backward step measures the sets again.
    pub fn saved(self) -> Self {
        Self { is_saved: true, ..self }
    }

    /// Strides in elements, one for each axis of a formula's input or output, or of a gradient that is no sum.
    pub fn strides_of(self, name: &str, strides: &[usize]) -> Self {
        self.with(name.to_owned(), |entry| entry.strides = Some(strides.to_vec()))
    }

    /// A scale, broadcast against x by NumPy's rule. With groups, one of rank 1 runs along the channel axis.
    pub fn scale(self, dtype: DType, shape: &[usize]) -> Self {
        self.shaped(Role::Scale, dtype, shape)
    }

    /// A bias, broadcast like a scale.
    pub fn bias(self, dtype: DType, shape: &[usize]) -> Self {
        self.shaped(Role::Bias, dtype, shape)
    }

    /// A residual, broadcast like a scale. x plus the residual is rounded to the type of `sum`, or else to this one.
    pub fn residual(self, dtype: DType, shape: &[usize]) -> Self {
        self.shaped(Role::Residual, dtype, shape)
    }

    /// Also writes x plus the residual, in this type.
    pub fn sum(self, dtype: DType) -> Self {
        self.typed(Role::Sum, dtype)
    }

    /// The type of y. A quantized y also writes [`Role::RowScale`], unless it has an [`out_scale`](Self::out_scale).
    pub fn y(self, dtype: DType) -> Self {
        self.typed(Role::Y, dtype)
    }

    /// The call gives the scale of a quantized y.
    pub fn out_scale(self) -> Self {
        self.typed(Role::OutScale, DType::F32)
    }

    /// Also writes each set's mean.
    pub fn mean(self) -> Self {
        self.typed(Role::Mean, DType::F32)
    }

    /// Also writes each set's rstd.
    pub fn rstd(self) -> Self {
        self.typed(Role::Rstd, DType::F32)
    }

    /// Gives dy a type or a shape of its own; it is broadcast like a scale. By default it is like y.
    pub fn dy(self, dtype: DType, shape: &[usize]) -> Self {
        self.shaped(Role::Dy, dtype, shape)
    }

    /// The backward step also reads the gradient of the sum, which is broadcast like a scale.
    pub fn dsum(self, dtype: DType, shape: &[usize]) -> Self {
        self.shaped(Role::Dsum, dtype, shape)
    }

    /// The backward step writes the gradient of x, in this type.
    pub fn dx(self, dtype: DType) -> Self {
        self.typed(Role::Dx, dtype)
    }

    /// The backward step writes the gradient of the scale, in this type.
    pub fn dscale(self, dtype: DType) -> Self {
        self.typed(Role::Dscale, dtype)
    }

    /// The backward step writes the gradient of the bias, in this type.
    pub fn dbias(self, dtype: DType) -> Self {
        self.typed(Role::Dbias, dtype)
    }

    /// Strides in elements, one for each axis of x, y, scale, bias, residual, sum, dy, dsum or dx.
    pub fn strides(self, role: Role, strides: &[usize]) -> Self {
        self.strides_of(role.name(), strides)
    }

    /// Adds a tensor whose shape follows from its role.
    #[doc(hidden)]
    pub fn typed(self, role: Role, dtype: DType) -> Self {
        // y has x's type by default, and a layout that says so is equal to one that does not.
        let stated = Some(dtype).filter(|_| role != Role::Y || self.dtype(Role::X) != Some(dtype));
        let mut layout = self.with(role.name(), |entry| entry.dtype = stated);
        layout.entries.retain(|_, entry| *entry != Entry::default());
        layout
    }

    fn shaped(self, role: Role, dtype: DType, shape: &[usize]) -> Self {
        self.with(role.name(), |entry| entry.describe(dtype, shape))
    }

    fn with(mut self, name: impl Into<Cow<'static, str>>, change: impl FnOnce(&mut Entry)) -> Self {
        change(self.entries.entry(name.into()).or_default());
        self
    }

    /// The type of a role's tensor, if the layout has it. By default y is like x, and dy like y.
    pub(crate) fn dtype(&self, role: Role) -> Option<DType> {
        self.entries.get(role.name()).and_then(|entry| entry.dtype).or_else(|| match role {
            Role::Y => self.dtype(Role::X),
            Role::Dy => self.dtype(Role::Y),
            _ => None,
        })
    }

    /// The shape of a role's tensor that has, or is broadcast to, a value for each element of x.
    pub(crate) fn shape(&self, role: Role) -> &[usize] {
        let own = |role: Role| self.entries.get(role.name())?.shape.as_deref();
        own(role.summed_for().unwrap_or(role)).or(own(Role::X)).unwrap_or_default()
    }

    pub(crate) fn strides_for(&self, name: &str) -> Option<&[usize]> {
        self.entries.get(name)?.strides.as_deref()
    }
}

impl Entry {
    fn describe(&mut self, dtype: DType, shape: &[usize]) {
        (self.dtype, self.shape, self.is_scalar) = (Some(dtype), Some(shape.to_vec()), false);
    }
}
