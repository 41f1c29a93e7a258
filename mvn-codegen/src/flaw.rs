//! What can be wrong with one input or output of a formula.

use crate::DType;
use crate::error::show;

/// What is wrong with an input or an output. Its text follows the name of that.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's text explains its fields")]
pub enum Flaw {
    /// The layout lacks an input of the formula.
    #[error("is an input of the formula, and was not described; give its type and shape")]
    Undeclared,
    /// The operation has nothing of this name, but those that are `known`.
    #[error("is not part of the operation, which has {}; leave it out, or correct its name", known.join(", "))]
    Unknown { known: Vec<String> },
    /// The layout describes an output as an input, or gives it another type than the formula does.
    #[error("is an output, so the formula gives it its type and shape; give it only strides, and round it with `as`")]
    NotAnInput,
    /// Its `dtype` is not among those `allowed`.
    #[error("cannot be {dtype}; use {allowed}")]
    DType { dtype: DType, allowed: &'static str },
    /// Its `shape` does not broadcast against that of the `others`; `fix` says what would.
    #[error("of shape {} does not broadcast against the others, of shape {}; {fix}", show(shape), show(others))]
    Broadcast { shape: Vec<usize>, others: Vec<usize>, fix: &'static str },
    /// The number of its `strides` is not its `rank`.
    #[error("has {rank} axes but {strides} strides; give one stride for each axis")]
    StrideCount { rank: usize, strides: usize },
    /// Its strides put two elements of an output in one place.
    #[error("has strides that make its elements overlap; let each stride step over the axes with smaller ones")]
    SelfOverlap,
    /// It has strides, but is always dense.
    #[error("is always dense; give it no strides")]
    Dense,
    /// Its gradient is asked for, and it has none for this `reason`.
    #[error("has no gradient, since {reason}")]
    NoGradient { reason: &'static str },
    /// The text uses it, and the backward step needs it as a name of its own.
    #[error("is a name in the text, and also one that the gradient needs; rename it in the text")]
    Taken,
    /// It has or spans more than 2⁴⁰ elements.
    #[error("spans more than 2^40 elements; split the call")]
    TooLarge,
    /// The call lacks it.
    #[error("is missing from the call; pass it")]
    Missing,
    /// The call gives a buffer for a scalar, or a number for a tensor; `expected` is the right kind.
    #[error("is {expected} in the layout; pass it as one")]
    WrongKind { expected: &'static str },
    /// Its buffer has the type `given`, where the operation has `expected`.
    #[error("is {given}, but the operation has {expected}; change one of them")]
    WrongType { given: DType, expected: DType },
    /// Its buffer has `given` elements, fewer than are `needed`.
    #[error("has {given} elements, but the call needs {needed}; pass a larger buffer")]
    TooShort { given: u64, needed: u64 },
    /// The batch is open, and its `given` elements are no whole number of samples of `each`.
    #[error("has {given} elements, which is no multiple of the {each} in a sample; trim it, or give the batch")]
    Ragged { given: u64, each: u64 },
    /// Its buffer lies at an `address` that does not suit its `dtype`.
    #[error("is at address {address:#x}; {dtype} needs a multiple of {}", dtype.bytes())]
    Misaligned { address: u64, dtype: DType },
    /// It is an output that overlaps some `other` buffer, and not in place.
    #[error("overlaps {other}; an output may share memory only with an input that it replaces exactly")]
    Overlap { other: String },
    /// It is an output that shares the buffer of an `input` which it cannot replace.
    #[error("cannot replace {input} in place; give the two the same type, shape and strides")]
    NotInPlace { input: String },
    /// It is an output, and was passed as an input.
    #[error("is written by the call, and was passed as an input; pass it as an output")]
    ReadOnly,
}
