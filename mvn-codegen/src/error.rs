//! Operations that cannot be carried out.

use crate::{ANY, DType, Flaw, FormulaError, Role};

/// What is wrong with an operation, its layout or its sizes.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's text explains its fields")]
pub enum SpecError {
    /// `name` is none of the `known` names of `what` was parsed.
    #[error("there is no {what} `{name}`; choose one of {}", known.join(", "))]
    UnknownName { what: &'static str, name: String, known: &'static [&'static str] },
    /// x's `rank` is not 1 to 8.
    #[error("the tensor has {rank} axes; give it 1 to 8")]
    Rank { rank: usize },
    /// The list of axes to reduce is empty.
    #[error("no axis is reduced; name at least one")]
    NoAxes,
    /// An `axis` lies outside x's `rank`.
    #[error("axis {axis} is out of range for the tensor, which has {rank} axes; use -{rank} to {}", rank - 1)]
    AxisOutOfRange { axis: isize, rank: usize },
    /// An `axis` is named twice, perhaps once from each end.
    #[error("axis {axis} is named twice; name each axis once")]
    AxisRepeated { axis: usize },
    /// The channel axis of groups is axis 0.
    #[error("the channel axis is axis 0, which is the batch; with groups, give x a batch axis and a channel axis")]
    ChannelAxisIsBatch,
    /// The number of `groups` does not divide that of the `channels`.
    #[error("{groups} groups do not divide {channels} channels; choose a divisor of {channels}")]
    Groups { groups: usize, channels: usize },
    /// The `dtype` of `role` is not among those `allowed`.
    #[error("{role} cannot be {dtype}; use {allowed}")]
    DType { role: Role, dtype: DType, allowed: &'static str },
    /// The `shape` of `role` does not broadcast against that of `x`; `fix` says what would.
    #[error("{role} of shape {} does not broadcast against x of shape {}; {fix}", show(shape), show(x))]
    Broadcast { role: Role, shape: Vec<usize>, x: Vec<usize>, fix: &'static str },
    /// The number of `strides` for `role` is not its `rank`.
    #[error("{role} {}", Flaw::StrideCount { rank: *rank, strides: *strides })]
    StrideCount { role: Role, rank: usize, strides: usize },
    /// `role` has strides, but is always dense or is not in the layout.
    #[error("{role} takes no strides; only an x, y, scale, bias, residual, sum, dy, dsum or dx of the layout does")]
    StridesNotTaken { role: Role },
    /// The strides of the output `role` put two elements in one place.
    #[error("the strides of {role} make its elements overlap; let each stride step over the axes with smaller ones")]
    SelfOverlap { role: Role },
    /// `shape` has [`ANY`] where this `rule` forbids it.
    #[error("shape {} leaves too much open: {rule}", show(shape))]
    OpenSize { shape: Vec<usize>, rule: &'static str },
    /// `role` has or spans more than 2⁴⁰ elements.
    #[error("{role} {}", Flaw::TooLarge)]
    TooLarge { role: Role },
    /// The size of a `block` is no multiple of 32 up to 1024.
    #[error("a block of {block} threads is not possible; use a multiple of 32 up to 1024")]
    Block { block: u32 },
    /// The scale offset's `value` is not finite.
    #[error("scale_offset is {value}; use a finite number")]
    ScaleOffset { value: f32 },
    /// A `feature` is asked for without what it `needs`.
    #[error("{feature} needs {needs}")]
    Needs { feature: &'static str, needs: &'static str },
    /// A `feature` `needs` a later architecture than the GPU's `sm`.
    #[error("{feature} needs sm_{needs} or later, and the GPU is sm_{sm}")]
    OldGpu { feature: &'static str, needs: u32, sm: u32 },
    /// The call needs more `blocks` than a launch can have.
    #[error("the call needs {blocks} blocks, and a launch has at most 2^31 - 1; split the batch")]
    TooManyBlocks { blocks: u64 },
    /// A formula's text is wrong, or does not suit the shapes.
    #[error(transparent)]
    Formula(FormulaError),
    /// The input or output of this `name` has a `flaw` in the layout.
    #[error("{name} {flaw}")]
    Tensor { name: String, flaw: Flaw },
}

impl SpecError {
    /// The tensors of an operation that options spell have variants of their own, which name their `role`.
    pub(crate) fn about(name: &str, role: Option<Role>, flaw: Flaw) -> Self {
        match (role, flaw) {
            (Some(role), Flaw::DType { dtype, allowed }) => Self::DType { role, dtype, allowed },
            (Some(role), Flaw::Broadcast { shape, others, fix }) => Self::Broadcast { role, shape, x: others, fix },
            (Some(role), Flaw::StrideCount { rank, strides }) => Self::StrideCount { role, rank, strides },
            (Some(role), Flaw::SelfOverlap) => Self::SelfOverlap { role },
            (Some(role), Flaw::TooLarge) => Self::TooLarge { role },
            (_, flaw) => Self::Tensor { name: name.to_owned(), flaw },
        }
    }
}

pub(crate) fn show(shape: &[usize]) -> String {
    let sizes: Vec<_> = shape.iter().map(|&size| if size == ANY { "_".to_owned() } else { size.to_string() }).collect();
    format!("[{}]", sizes.join(", "))
}
