//! What is computed, apart from sizes and strides.

use crate::{Activation, DType, PerRole, Role};

/// The whole operation, or one step of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Step {
    /// Measures each set and normalizes it.
    #[default]
    Normalize,
    /// Reads x (and a residual), and writes [`Role::Moments`].
    Moments,
    /// Merges the [`Role::Shards`] of this many shards into [`Role::Moments`]. A count of 0 is the identity.
    Merge(usize),
    /// Normalizes with [`Role::GivenMoments`].
    Apply,
    /// Normalizes with [`Role::GivenMean`] and [`Role::GivenVariance`], each unless it is off.
    ApplyStored,
    /// Writes the gradients that the layout names, from [`Role::Dy`], the forward call's inputs, and the statistics
    /// that it saved: [`Role::GivenMean`] and [`Role::GivenRstd`], each unless it is off.
    Backward,
}

/// The choices that do not depend on the tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Flags {
    pub step: Step,
    pub mean: bool,
    pub variance: bool,
    pub epsilon_outside: bool,
    /// The bits of an f32.
    pub scale_offset: u32,
    pub round_before_scale: bool,
    pub activation: Option<Activation>,
    pub nan_to_zero: bool,
    pub batch_invariant: bool,
}

impl Default for Flags {
    fn default() -> Self {
        Self {
            step: Step::Normalize,
            mean: true,
            variance: true,
            epsilon_outside: false,
            scale_offset: 0,
            round_before_scale: false,
            activation: None,
            nan_to_zero: false,
            batch_invariant: false,
        }
    }
}

/// Which elements form a set.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Sets {
    /// These axes are reduced.
    Axes(Vec<isize>),
    /// One group of channels of one sample. With no count, each channel is a group.
    Groups { count: Option<usize>, channel_axis: isize },
}

/// An operation as its caller states it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Operation {
    pub sets: Sets,
    pub flags: Flags,
    /// Threads in a block, where the caller overrules the planner.
    pub block: Option<u32>,
    /// Whether the plan must do without cooperative launches and large clusters.
    pub portable: bool,
}

/// A checked operation with the types of its tensors. Only [`Problem::new`](crate::Problem::new) makes one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Spec {
    /// The choices, less those that the step has no use for.
    pub flags: Flags,
    /// The type of each tensor that the call has. The workspace is the plan's concern, and is not among them.
    pub dtypes: PerRole<Option<DType>>,
    /// The type of the values that are normalized: x's, or the one that x plus the residual is rounded to.
    pub value_dtype: DType,
}

impl Spec {
    /// Whether the call has this tensor.
    pub fn has(&self, role: Role) -> bool {
        self.dtypes[role].is_some()
    }

    /// The tensors of the call.
    pub fn tensors(&self) -> impl Iterator<Item = (Role, DType)> {
        self.dtypes.iter().filter_map(|(role, dtype)| Some((role, (*dtype)?)))
    }

    /// The tensor whose memory order the work follows.
    pub fn anchor(&self) -> Role {
        [Role::Y, Role::Dx].into_iter().find(|&role| self.has(role)).unwrap_or(Role::X)
    }

    /// Whether the call works gradients out.
    pub fn is_backward(&self) -> bool {
        self.flags.step == Step::Backward
    }

    /// The gradients of scale and bias that the call has.
    pub(crate) fn summed(&self) -> impl Iterator<Item = Role> {
        [Role::Dscale, Role::Dbias].into_iter().filter(|&role| self.has(role))
    }

    /// Whether a call takes ε.
    pub fn takes_epsilon(&self) -> bool {
        self.flags.variance && self.has(Role::Y)
    }

    /// The α of a call that names none; `None` if a call takes no α.
    pub fn default_alpha(&self) -> Option<f32> {
        self.flags.activation.and_then(Activation::default_alpha)
    }
}
