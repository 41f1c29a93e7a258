//! An operation with its layout and a name.

use mvn_codegen::{Plan, Problem};
use mvn_runtime::{DType, Gpu, Layout, Norm, SpecError, Step};

/// What a plan is made for.
#[derive(Clone, Debug)]
pub struct Case {
    /// Its name in a table.
    pub name: String,
    pub(crate) norm: Norm,
    pub(crate) layout: Layout,
    pub(crate) dtype: DType,
    pub(crate) shape: Vec<usize>,
    /// The shape that a scale or a bias gets.
    pub(crate) weights: Vec<usize>,
}

impl Case {
    pub(crate) fn new(name: &str, norm: Norm, dtype: DType, shape: &[usize], weights: &[usize]) -> Self {
        let layout = Layout::new(dtype, shape);
        Self { name: name.to_owned(), norm, layout, dtype, shape: shape.to_vec(), weights: weights.to_vec() }
    }

    /// LayerNorm over the last axis.
    pub(crate) fn rows(name: &str, dtype: DType, shape: &[usize]) -> Self {
        Self::new(name, Norm::layer(), dtype, shape, &shape[shape.len() - 1..])
    }

    pub(crate) fn nchw(name: &str, groups: usize, dtype: DType, shape: &[usize]) -> Self {
        Self::new(name, Norm::group(groups), dtype, shape, &shape[1..2])
    }

    pub(crate) fn nhwc(name: &str, groups: usize, dtype: DType, shape: &[usize]) -> Self {
        Self { norm: Norm::group(groups).channel_axis(-1), ..Self::rows(name, dtype, shape) }
    }

    /// With no inputs yet.
    pub(crate) fn formula(name: &str, sets: Norm, text: &str) -> Self {
        let formula = text.parse().unwrap_or_else(|error| panic!("{name}: {error}"));
        Self::new(name, sets.formula(&formula), DType::F32, &[], &[]).layout(|_| Layout::default())
    }

    /// `names` has spaces between them.
    pub(crate) fn inputs(self, names: &str, dtype: DType, shape: &[usize]) -> Self {
        self.layout(|layout| names.split(' ').fold(layout, |layout, name| layout.input(name, dtype, shape)))
    }

    pub(crate) fn norm(self, change: impl FnOnce(Norm) -> Norm) -> Self {
        Self { norm: change(self.norm), ..self }
    }

    pub(crate) fn layout(self, change: impl FnOnce(Layout) -> Layout) -> Self {
        Self { layout: change(self.layout), ..self }
    }

    pub(crate) fn rms(self) -> Self {
        self.norm(|norm| norm.mean(false))
    }

    pub(crate) fn scale(self) -> Self {
        Self { layout: self.layout.scale(self.dtype, &self.weights), ..self }
    }

    pub(crate) fn bias(self) -> Self {
        Self { layout: self.layout.bias(self.dtype, &self.weights), ..self }
    }

    pub(crate) fn affine(self) -> Self {
        self.scale().bias()
    }

    pub(crate) fn residual(self) -> Self {
        Self { layout: self.layout.residual(self.dtype, &self.shape), ..self }
    }

    /// The backward step, with dx.
    pub(crate) fn backward(self) -> Self {
        Self { layout: self.layout.dx(self.dtype), norm: self.norm.step(Step::Backward), ..self }
    }

    pub(crate) fn dscale(self) -> Self {
        Self { layout: self.layout.dscale(self.dtype), ..self }.scale()
    }

    pub(crate) fn dbias(self) -> Self {
        Self { layout: self.layout.dbias(self.dtype), ..self }.bias()
    }

    /// The backward step with a scale, a bias and every gradient.
    pub(crate) fn training(self) -> Self {
        self.backward().dscale().dbias()
    }

    pub(crate) fn named(self, more: &str) -> Self {
        Self { name: format!("{}, {more}", self.name), ..self }
    }

    /// Whether the operation makes sense for the layout.
    pub fn is_valid(&self) -> bool {
        self.norm.problem(&self.layout).is_ok()
    }

    /// The checked form.
    pub fn problem(&self) -> Problem {
        self.norm.problem(&self.layout).unwrap_or_else(|error| panic!("{}: {error}", self.name))
    }

    /// The planner's choice for a typical GPU of this architecture; `None` if that is too old for the output type.
    pub fn plan(&self, sm: u32) -> Option<Plan> {
        match Plan::new(&self.problem(), &gpu(sm)) {
            Err(SpecError::OldGpu { .. }) => None,
            plan => Some(plan.unwrap_or_else(|error| panic!("{}: {error}", self.name))),
        }
    }
}

pub(crate) fn gpu(sm: u32) -> Gpu {
    Gpu::typical(sm).expect("the architecture is supported")
}
