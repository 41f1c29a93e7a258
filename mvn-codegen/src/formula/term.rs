//! A formula as a list of terms, each of which refers to earlier ones. Nothing here depends on shapes.

use arrayvec::ArrayVec;

use super::Function;
use crate::{DType, Operand};

/// A term's position in its list.
pub type TermId = usize;

/// One operation of a formula.
#[derive(Clone, Debug, PartialEq)]
pub enum Term {
    /// A number in the text.
    Number(f32),
    /// The call's ε.
    Epsilon,
    /// The call's α.
    Alpha,
    /// A tensor or a scalar.
    Input(Operand),
    /// A value that is stored. It reads as the stored value.
    Output(Operand, TermId),
    /// A function of single values.
    Apply(Function, ArrayVec<TermId, 4>),
    /// `as`
    Cast(DType, TermId),
    /// `norm` or `rms`.
    Norm(Normalization),
    /// The mean that a [`Norm`](Self::Norm) subtracts.
    MeanOf(TermId),
    /// The rstd that a [`Norm`](Self::Norm) multiplies by.
    RstdOf(TermId),
    /// One value for each set.
    PerSet(Aggregate, TermId),
    /// The largest magnitude in each block of this many elements.
    BlockMax(u64, TermId),
    /// `rotate`, with its distance.
    Rotate(u64, TermId),
}

/// z = (value − mean) · rstd
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Normalization {
    /// What is normalized.
    pub value: TermId,
    /// ε.
    pub epsilon: TermId,
    /// If not, the mean counts as 0.
    pub mean: bool,
    /// If not, rstd is 1.
    pub variance: bool,
    /// Whether ε is added to the deviation, and not to the variance.
    pub epsilon_outside: bool,
}

/// What a text can ask of a set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Aggregate {
    Mean,
    Variance,
    MeanSquare,
    Largest,
}

impl Term {
    /// The terms that it reads.
    pub fn arguments(&self) -> ArrayVec<TermId, 4> {
        match *self {
            Self::Number(_) | Self::Epsilon | Self::Alpha | Self::Input(_) => ArrayVec::new(),
            Self::Apply(_, ref arguments) => arguments.clone(),
            Self::Norm(norm) => [norm.value, norm.epsilon].into_iter().collect(),
            Self::Output(_, value)
            | Self::Cast(_, value)
            | Self::MeanOf(value)
            | Self::RstdOf(value)
            | Self::PerSet(_, value)
            | Self::BlockMax(_, value)
            | Self::Rotate(_, value) => [value].into_iter().collect(),
        }
    }

    pub(crate) fn apply(function: Function, arguments: &[TermId]) -> Self {
        Self::Apply(function, arguments.iter().copied().collect())
    }
}
