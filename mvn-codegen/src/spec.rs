//! What is computed, apart from sizes and strides.

use crate::graph::{Graph, Node, Phases, Scope, Tensor, Usage};
use crate::{Activation, DType, Formula, Operand, Operands, Role};

/// The whole operation, or one step of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Step {
    /// Measures each set and normalizes it.
    #[default]
    Normalize,
    /// Reads x (and a residual), and writes [`Role::Moments`].
    Moments,
    /// Merges the [`Role::Shards`] of this many shards into [`Role::Moments`]. A shard with a count of 0 is skipped.
    Merge(usize),
    /// Normalizes with [`Role::GivenMoments`].
    Apply,
    /// Normalizes with [`Role::GivenMean`] and [`Role::GivenVariance`], each unless it is off.
    ApplyStored,
    /// Writes the gradients that the layout names, from [`Role::Dy`], the forward call's inputs, and the statistics
    /// that it saved: [`Role::GivenMean`] and [`Role::GivenRstd`], each unless it is off. With a formula, it reads and
    /// writes each [`gradient`](crate::Layout::gradient) of the layout.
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
    /// What is computed, unless the flags and the layout spell it.
    pub formula: Option<Formula>,
    /// Threads in a block, where the caller overrules the planner.
    pub block: Option<u32>,
    /// Whether the plan must do without cooperative launches and large clusters, if the caller says.
    pub portable: Option<bool>,
}

/// A checked operation with the types of its tensors. Only [`Problem::new`](crate::Problem::new) makes one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Spec {
    /// What is computed.
    pub graph: Graph,
    /// In which order.
    pub phases: Phases,
    /// The step that the graph carries out. A merge has no nodes.
    pub step: Step,
    /// Whether a set's bits must not depend on the other sets, or on its address.
    pub batch_invariant: bool,
    /// Whether options spelled it, so that its operands are roles.
    has_roles: bool,
    default_alpha: Option<u32>,
    tensors: Operands,
    outputs: Operands,
}

impl Spec {
    pub(crate) fn new(graph: Graph, flags: &Flags, has_roles: bool) -> Self {
        let default_alpha = flags.activation.and_then(Activation::default_alpha).map(f32::to_bits);
        let (Flags { step, batch_invariant, .. }, (tensors, outputs)) = (*flags, Self::operands_of(&graph));
        Self { phases: Phases::of(&graph), graph, step, batch_invariant, has_roles, default_alpha, tensors, outputs }
    }

    fn operands_of(graph: &Graph) -> (Operands, Operands) {
        let tensors: Operands = graph.tensors.iter().filter_map(|(operand, tensor)| tensor.map(|_| operand)).collect();
        (tensors, tensors.such_that(|operand| graph.tensor(operand).is_output()))
    }

    /// The same for the outputs that are stored, and for each of the `groups` of those that are summed.
    pub(crate) fn apart(&self, groups: &[Operands]) -> (Self, Vec<Self>) {
        let (stored, summing) = self.graph.apart(groups);
        (self.with_graph(stored), summing.into_iter().map(|graph| self.with_graph(graph)).collect())
    }

    /// For the launch that adds up the subtotals of some `outputs`.
    pub(crate) fn totals(&self, outputs: Operands) -> Self {
        let plane = |output| self.phases.summed.iter().position(|&id| self.graph.values_of(output).eq([id]));
        self.with_graph(self.graph.of_planes(outputs.filter_map(|output| Some((output, plane(output)?)))))
    }

    /// The f32 that it leaves or finds in the workspace for each set, if it is part of a problem that was taken apart.
    pub fn workspace_fields(&self) -> u16 {
        self.graph.tensors[Operand::WORKSPACE].map_or(0, |tensor| tensor.fields)
    }

    fn with_graph(&self, graph: Graph) -> Self {
        let (tensors, outputs) = Self::operands_of(&graph);
        Self { phases: Phases::of(&graph), graph, tensors, outputs, ..*self }
    }

    /// The tensors of the call. The workspace is among them only if this is one of several parts of a problem.
    #[inline]
    pub fn tensors(&self) -> Operands {
        self.tensors
    }

    /// Those that it writes.
    #[inline]
    pub fn outputs(&self) -> Operands {
        self.outputs
    }

    /// The inputs that it gives by value.
    #[inline]
    pub fn scalars(&self) -> Operands {
        self.graph.scalars
    }

    /// Whether the call has this tensor.
    #[inline]
    pub fn has(&self, operand: impl Into<Operand>) -> bool {
        self.tensors.has(operand)
    }

    /// One of the call's [`tensors`](Self::tensors).
    #[inline]
    pub fn tensor(&self, operand: impl Into<Operand>) -> Tensor {
        self.graph.tensor(operand.into())
    }

    /// The type of one of them.
    #[inline]
    pub fn dtype(&self, operand: impl Into<Operand>) -> DType {
        self.tensor(operand).dtype
    }

    /// The role of an operand, if options spelled the operation. The workspace always has its own.
    pub fn role(&self, operand: Operand) -> Option<Role> {
        operand.role().filter(|_| self.has_roles || operand == Operand::WORKSPACE)
    }

    /// The tensors that have roles, with their types.
    pub fn roles(&self) -> impl Iterator<Item = (Role, DType)> {
        self.tensors.filter_map(|operand| Some((self.role(operand)?, self.dtype(operand))))
    }

    /// The tensors that are used so.
    pub fn used_as(&self, usage: Usage) -> Operands {
        self.tensors.such_that(|operand| self.tensor(operand).usage == usage)
    }

    /// The gradients that are sums over a broadcast.
    pub fn summed(&self) -> Operands {
        self.used_as(Usage::Summed)
    }

    /// The outputs that the last pass stores: those with a value for each element or block.
    pub fn stored_by_element(&self) -> Operands {
        self.used_as(Usage::Stored).such_that(|operand| self.tensor(operand).scope > Scope::Set)
    }

    /// The outputs with a value for each set, but for moments.
    pub fn stored_by_set(&self) -> Operands {
        (self.used_as(Usage::Stored) - self.stored_by_element()).such_that(|operand| self.dtype(operand) != DType::F64)
    }

    /// Whether anything is left to do for each element once all reductions are done.
    pub(crate) fn has_last_pass(&self) -> bool {
        !self.stored_by_element().is_empty()
            || (!self.summed().is_empty() && self.phases.summing == self.phases.depth())
    }

    /// The input that vectors are laid over, and whose type sizes them: x, where there is one.
    pub fn lead(&self) -> Operand {
        let inputs = self.tensors - self.outputs;
        let by_element = || inputs.such_that(|operand| self.tensor(operand).scope == Scope::Element).first();
        let lead = self.graph.first_float_stream().or_else(by_element).or(inputs.first()).or(self.tensors.first());
        lead.expect("every call has a tensor")
    }

    /// The size of the elements that a vector's width is measured in.
    pub fn element_bytes(&self) -> u64 {
        // With a single set, any of a formula's weights may pass for the lead, and batch-invariant bits must not tell.
        let may_lead = |&input: &Operand| self.tensor(input).scope == Scope::Element && self.dtype(input) != DType::U8;
        let rivals =
            if self.batch_invariant && !self.has_roles { self.tensors - self.outputs } else { Operands::default() };
        let bytes = rivals.filter(may_lead).chain([self.lead()]).map(|input| self.dtype(input).bytes());
        bytes.fold(4, usize::min).max(2) as u64
    }

    /// The first output with a value for each element. Unless there is a guide, the work follows its memory order.
    pub fn anchor(&self) -> Operand {
        let mut stored = self.stored_by_element();
        stored.find(|&operand| self.tensor(operand).scope == Scope::Element).unwrap_or_else(|| self.lead())
    }

    /// Whether `output` may share the buffer of `input`, if their elements also lie alike.
    pub fn may_replace(&self, output: Operand, input: Operand) -> bool {
        // A later launch of the backward step may read the input again.
        if self.is_backward() || !(self.outputs.has(output) && (self.tensors - self.outputs).has(input)) {
            return false;
        }
        let (written, read) = (self.tensor(output), self.tensor(input));
        let is_allowed = match (self.role(input), read.scope) {
            (Some(role), _) => role.in_place_output() == self.role(output),
            // Other blocks may yet need a set's input when the first stores the set's output.
            (None, Scope::Set) => !self.reaches_elements(input),
            (None, _) => true,
        };
        is_allowed && (written.dtype, written.scope) == (read.dtype, read.scope)
    }

    /// Whether any pass over the elements depends on an input.
    pub(crate) fn reaches_elements(&self, input: Operand) -> bool {
        let Phases { load, passes, .. } = &self.phases;
        let read = passes.iter().chain([load]).flat_map(|pass| pass.shared.iter().chain(&pass.nodes));
        self.graph.reach(read.copied(), |_| false).iter().any(|&id| self.graph[id].input() == Some(input))
    }

    /// Whether the statistics go into elements that are stored, and into none in f32.
    pub(crate) fn has_coarse_results(&self) -> bool {
        let is_reduced = |id| matches!(self.graph[id], Node::Reduce(..));
        let results = self.graph.results.iter().filter(|&&(output, id)| {
            self.tensor(output).scope == Scope::Element
                && self.graph.reach([id], is_reduced).into_iter().any(is_reduced)
        });
        results.map(|&(output, _)| self.dtype(output).bytes()).max().is_some_and(|bytes| bytes < 4)
    }

    /// Whether the call works gradients out.
    pub fn is_backward(&self) -> bool {
        self.step == Step::Backward
    }

    /// Whether a call has a use for ε.
    pub fn takes_epsilon(&self) -> bool {
        self.graph.nodes().any(|(_, node)| *node == Node::Epsilon)
    }

    /// The α of a call that names none; `None` if a call takes no α.
    #[inline]
    pub fn default_alpha(&self) -> Option<f32> {
        self.default_alpha.map(f32::from_bits)
    }

    /// What is left to do if the sets have no elements: the outputs with a value for each set, if there are any.
    pub(crate) fn without_elements(&self) -> Option<Self> {
        // Moments and gradients are then zeros, and the options' statistics are left as they were.
        let is_left = |output| {
            let Tensor { dtype, scope, .. } = self.tensor(output);
            scope == Scope::Set && dtype != DType::F64 && !matches!(self.role(output), Some(Role::Mean | Role::Rstd))
        };
        let left = self.outputs.such_that(|output| is_left(output) && !self.is_backward());
        (!left.is_empty()).then(|| self.with_graph(self.graph.of_empty_sets().without(self.outputs - left)))
    }
}
