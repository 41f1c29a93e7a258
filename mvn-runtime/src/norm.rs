//! The operation, and the devices that can prepare it.

use mvn_codegen::{
    Activation, DType, Flags, Formula, Gpu, Layout, Operands, Operation, Plan, Problem, Sets, Spec, Step,
};

use crate::Error;
use crate::sealed::Sealed;

/// What to compute. For each set of elements:
///
/// ```text
/// s = x + residual;  z = (s − mean(s)) / sqrt(var(s) + ε);  y = activation(z · (scale + scale_offset) + bias)
/// ```
///
/// A [`formula`](Self::formula) takes the place of all that but the sets. Which tensors there are is the [`Layout`]'s to say. Mistakes are reported by [`prepare`](Self::prepare).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Norm {
    pub(crate) operation: Operation,
    stray_channel_axis: bool,
}

/// Where an operation can run: `Arc<CudaContext>`, [`Cpu`](crate::Cpu) or [`Simulator`](crate::Simulator).
pub trait Device: Sealed {
    /// An operation that is ready to run there.
    type Prepared;

    #[doc(hidden)]
    fn prepare(&self, norm: &Norm, layout: &Layout) -> Result<Self::Prepared, Error>;
}

impl Norm {
    fn over(sets: Sets) -> Self {
        let operation = Operation { sets, flags: Flags::default(), formula: None, block: None, portable: None };
        Self { operation, stray_channel_axis: false }
    }

    fn with(mut self, change: impl FnOnce(&mut Flags)) -> Self {
        change(&mut self.operation.flags);
        self
    }

    /// Reduces these axes, which may be negative and in any order.
    pub fn axes(axes: &[isize]) -> Self {
        Self::over(Sets::Axes(axes.to_vec()))
    }

    /// LayerNorm over the last axis.
    pub fn layer() -> Self {
        Self::axes(&[-1])
    }

    /// RMSNorm over the last axis: LayerNorm with the mean off.
    pub fn rms() -> Self {
        Self::layer().mean(false)
    }

    /// GroupNorm: a set is one of `groups` groups of channels, in one sample along axis 0.
    pub fn group(groups: usize) -> Self {
        Self::over(Sets::Groups { count: Some(groups), channel_axis: 1 })
    }

    /// InstanceNorm: GroupNorm with one channel in each group.
    pub fn instance() -> Self {
        Self::over(Sets::Groups { count: None, channel_axis: 1 })
    }

    /// The channel axis of [`group`](Self::group) and [`instance`](Self::instance): 1 by default, -1 for NHWC.
    pub fn channel_axis(mut self, axis: isize) -> Self {
        match &mut self.operation.sets {
            Sets::Groups { channel_axis, .. } => *channel_axis = axis,
            Sets::Axes(_) => self.stray_channel_axis = true,
        }
        self
    }

    /// Computes a formula over the sets. Start from [`layer`](Self::layer), [`axes`](Self::axes),
    /// [`group`](Self::group) or [`instance`](Self::instance), and leave out the options that the text replaces.
    pub fn formula(mut self, formula: &Formula) -> Self {
        self.operation.formula = Some(formula.clone());
        self
    }

    /// Whether the mean is subtracted. If not, it counts as 0.
    pub fn mean(self, on: bool) -> Self {
        self.with(|flags| flags.mean = on)
    }

    /// Whether the result is divided by the deviation. If not, rstd is 1.
    pub fn variance(self, on: bool) -> Self {
        self.with(|flags| flags.variance = on)
    }

    /// Divides by sqrt(var) + ε instead of sqrt(var + ε).
    pub fn epsilon_outside(self, on: bool) -> Self {
        self.with(|flags| flags.epsilon_outside = on)
    }

    /// Adds a constant to the scale: 1 for Gemma and adaLN.
    pub fn scale_offset(self, offset: f32) -> Self {
        self.with(|flags| flags.scale_offset = offset.to_bits())
    }

    /// Rounds z to x's type before it is scaled, as ONNX and Hugging Face's Llama do.
    pub fn round_before_scale(self, on: bool) -> Self {
        self.with(|flags| flags.round_before_scale = on)
    }

    /// Applies an activation after the bias.
    pub fn activation(self, activation: impl Into<Option<Activation>>) -> Self {
        self.with(|flags| flags.activation = activation.into())
    }

    /// Stores a NaN result as 0. Infinities stay.
    pub fn nan_to_zero(self, on: bool) -> Self {
        self.with(|flags| flags.nan_to_zero = on)
    }

    /// Makes a set's bits independent of the number of sets in the call, and of its position and address.
    pub fn batch_invariant(self, on: bool) -> Self {
        self.with(|flags| flags.batch_invariant = on)
    }

    /// Does one step of the operation. All steps take the same layout, and each ignores the tensors it has no use for.
    pub fn step(self, step: Step) -> Self {
        self.with(|flags| flags.step = step)
    }

    /// Overrules the planner's number of threads in a block: a multiple of 32 up to 1024.
    pub fn block(mut self, threads: impl Into<Option<u32>>) -> Self {
        self.operation.block = threads.into();
        self
    }

    /// Plans no cooperative launch and no cluster of more than 8 blocks, which need most of the GPU to themselves.
    ///
    /// Use it where other streams' kernels may wait for this one, as NCCL's do, or for launches in a green context.
    /// With an open len there is no cooperative launch by default either, and `false` allows one.
    pub fn portable(mut self, on: bool) -> Self {
        self.operation.portable = Some(on);
        self
    }

    /// Checks the operation against `layout` and, on a GPU, compiles the few kernels that its launches choose among.
    pub fn prepare<D: Device>(&self, device: &D, layout: &Layout) -> Result<D::Prepared, Error> {
        device.prepare(self, layout)
    }

    /// The name, type and shape of each output that a call with `layout` writes. An open size is [`ANY`](crate::ANY).
    pub fn outputs(&self, layout: &Layout) -> Result<Vec<(String, DType, Vec<usize>)>, Error> {
        self.tensors(layout, Spec::outputs)
    }

    /// The same for each tensor that a call reads. A formula's backward step reads only what it needs.
    pub fn inputs(&self, layout: &Layout) -> Result<Vec<(String, DType, Vec<usize>)>, Error> {
        self.tensors(layout, |spec| spec.tensors() - spec.outputs())
    }

    fn tensors(
        &self,
        layout: &Layout,
        which: fn(&Spec) -> Operands,
    ) -> Result<Vec<(String, DType, Vec<usize>)>, Error> {
        let problem = self.problem(layout)?;
        let describe = |it| (problem.name(it).to_owned(), problem.spec.dtype(it), problem.output_shape(it));
        Ok(which(&problem.spec).map(describe).collect())
    }

    /// One PTX module with every kernel that `gpu` would get, and the launches as comments. It needs no GPU.
    pub fn ptx(&self, gpu: &Gpu, layout: &Layout) -> Result<String, Error> {
        let problem = self.problem(layout)?;
        Ok(Plan::new(&problem, gpu)?.ptx(&problem))
    }

    #[doc(hidden)]
    pub fn problem(&self, layout: &Layout) -> Result<Problem, Error> {
        if self.stray_channel_axis {
            return Err(mvn_codegen::SpecError::Needs { feature: "a channel axis", needs: "groups" }.into());
        }
        Ok(Problem::new(&self.operation, layout)?)
    }
}
