//! One call, described apart from any device.

use std::collections::BTreeMap;

use mvn_codegen::Problem;
use mvn_runtime::{ANY, Activation, Args, DType, Layout, Norm, Role, Step};

use crate::Bend;
use crate::data::Data;
use crate::number::QUANTIZED;

/// Which elements form a set.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Sets {
    Axes(Vec<isize>),
    Groups { count: usize, channel_axis: usize },
}

/// A tensor of a call.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Tensor {
    pub dtype: DType,
    /// Empty unless the tensor is elementwise.
    pub shape: Vec<usize>,
    pub strides: Option<Vec<usize>>,
    /// The elements by which it lies past an aligned address.
    pub shift: usize,
}

impl Tensor {
    /// Dense and aligned.
    pub fn dense(dtype: DType, shape: &[usize]) -> Self {
        Self { dtype, shape: shape.to_vec(), strides: None, shift: 0 }
    }

    /// Leaves `gap` elements after each run along the last axis.
    pub(crate) fn pad(&mut self, gap: usize) {
        let (shape, last) = (&self.shape, self.shape.len() - 1);
        let row = |axis: usize| shape[axis + 1..last].iter().product::<usize>() * (shape[last] + gap);
        self.strides = Some((0..last).map(row).chain([1]).collect());
    }

    /// Stores it with its axes rotated by `turn`, and with its elements `spacing` apart.
    pub(crate) fn rearrange(&mut self, turn: usize, spacing: usize) {
        let rank = self.shape.len();
        let (strides, mut stride) = (self.strides.insert(vec![0; rank]), spacing);
        for axis in (0..rank).rev().map(|place| (place + turn) % rank) {
            strides[axis] = stride;
            stride *= self.shape[axis];
        }
    }
}

/// An operation, its tensors and their contents. Tensors go by role, so a new role needs no new field.
#[derive(Clone, Debug)]
#[must_use]
#[allow(missing_docs)]
pub struct Case {
    pub name: String,
    pub sets: Sets,
    pub step: Step,
    pub mean: bool,
    pub variance: bool,
    pub epsilon: f32,
    pub epsilon_outside: bool,
    pub scale_offset: f32,
    pub round_before_scale: bool,
    pub activation: Option<Activation>,
    pub alpha: Option<f32>,
    pub nan_to_zero: bool,
    pub batch_invariant: bool,
    pub block: Option<u32>,
    /// The tensors of the layout. [`call_tensors`](Self::call_tensors) gives those of the call.
    pub tensors: BTreeMap<Role, Tensor>,
    /// The inputs that do not hold [`Data::usual`].
    pub data: BTreeMap<Role, Data>,
    /// The inputs that their outputs overwrite.
    pub in_place: Vec<Role>,
    /// The axes on which the layout states another size than the call has, and that size.
    pub declared: Vec<(usize, usize)>,
    /// Answers that do not come from the oracle: an output, its values, and the absolute and relative tolerance.
    pub stated: Vec<(Role, Data, [f64; 2])>,
    pub bend: Bend,
    /// Whether its plan takes the sizes that requests choose as arguments, as the bindings' plans do.
    pub opened: bool,
}

impl AsRef<Case> for Case {
    fn as_ref(&self) -> &Case {
        self
    }
}

impl Case {
    /// x and y, dense.
    pub fn new(name: impl Into<String>, dtype: DType, shape: &[usize], sets: Sets) -> Self {
        let case = Self {
            name: name.into(),
            sets,
            step: Step::Normalize,
            mean: true,
            variance: true,
            epsilon: 1e-5,
            epsilon_outside: false,
            scale_offset: 0.0,
            round_before_scale: false,
            activation: None,
            alpha: None,
            nan_to_zero: false,
            batch_invariant: false,
            block: None,
            tensors: BTreeMap::new(),
            data: BTreeMap::new(),
            in_place: Vec::new(),
            declared: Vec::new(),
            stated: Vec::new(),
            bend: Bend::None,
            opened: false,
        };
        case.tensor(Role::X, dtype, shape).tensor(Role::Y, dtype, shape)
    }

    /// LayerNorm over the last axis.
    pub fn layer(name: impl Into<String>, dtype: DType, shape: &[usize]) -> Self {
        Self::new(name, dtype, shape, Sets::Axes(vec![-1]))
    }

    /// GroupNorm with the channels on axis 1.
    pub fn planar(name: impl Into<String>, dtype: DType, shape: &[usize], count: usize) -> Self {
        Self::new(name, dtype, shape, Sets::Groups { count, channel_axis: 1 })
    }

    /// GroupNorm with the channels on the last axis.
    pub fn interleaved(name: impl Into<String>, dtype: DType, shape: &[usize], count: usize) -> Self {
        Self::new(name, dtype, shape, Sets::Groups { count, channel_axis: shape.len() - 1 })
    }

    /// Changes any fields.
    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    /// Extends the name.
    pub fn named(self, more: impl std::fmt::Display) -> Self {
        self.with(|case| case.name = format!("{}, {more}", case.name))
    }

    /// Adds or replaces a dense tensor.
    pub fn tensor(mut self, role: Role, dtype: DType, shape: &[usize]) -> Self {
        self.tensors.insert(role, Tensor::dense(dtype, shape));
        self
    }

    /// Adds or replaces a tensor that is shaped like x.
    pub fn full(self, role: Role, dtype: DType) -> Self {
        let shape = self.shape().to_vec();
        self.tensor(role, dtype, &shape)
    }

    /// Adds a tensor of x's type with a value for each channel, or else each column.
    pub fn per_channel(self, role: Role) -> Self {
        let (dtype, channels) = (self.dtype(Role::X), self.shape()[self.channel_axis()]);
        self.tensor(role, dtype, &[channels])
    }

    /// Adds a tensor of x's type with a value for each sample and channel.
    pub fn per_sample(self, role: Role) -> Self {
        let size = |(axis, &size)| if axis == 0 || axis == self.channel_axis() { size } else { 1 };
        let (dtype, shape) = (self.dtype(Role::X), self.shape().iter().enumerate().map(size).collect::<Vec<_>>());
        self.tensor(role, dtype, &shape)
    }

    /// Adds the usual scale and bias.
    pub fn affine(self) -> Self {
        self.per_channel(Role::Scale).per_channel(Role::Bias)
    }

    /// Adds the mean and rstd as outputs.
    pub fn statistics(self) -> Self {
        self.tensor(Role::Mean, DType::F32, &[]).tensor(Role::Rstd, DType::F32, &[])
    }

    /// The backward step, with every gradient. dy and dx lie as y does, and dscale and dbias follow their tensors.
    pub fn backward(mut self) -> Self {
        let y = self.tensors[&Role::Y].clone();
        let dx = Tensor { dtype: self.dtype(Role::X), ..y.clone() };
        self.tensors.extend([(Role::Dy, y), (Role::Dx, dx)]);
        for (input, gradient) in [(Role::Scale, Role::Dscale), (Role::Bias, Role::Dbias)] {
            if let Some(Tensor { dtype, shape, .. }) = self.tensors.get(&input).cloned() {
                self = self.tensor(gradient, dtype, &shape);
            }
        }
        Self { step: Step::Backward, in_place: Vec::new(), ..self }
    }

    /// Takes a tensor away.
    pub fn without(self, role: Role) -> Self {
        self.with(|case| drop(case.tensors.remove(&role)))
    }

    /// Changes a tensor, if the case has it.
    pub fn edit(self, role: Role, change: impl FnOnce(&mut Tensor)) -> Self {
        self.with(|case| case.tensors.get_mut(&role).map_or((), change))
    }

    /// Gives a tensor strides.
    pub fn strides(self, role: Role, strides: &[usize]) -> Self {
        self.edit(role, |tensor| tensor.strides = Some(strides.to_vec()))
    }

    /// Leaves `gap` elements after each run along a tensor's last axis.
    pub fn padded(self, role: Role, gap: usize) -> Self {
        self.edit(role, |tensor| tensor.pad(gap))
    }

    /// Changes the size of axis 0 in the tensors that run along it.
    pub fn with_batch(mut self, batch: usize) -> Self {
        let shape = self.shape().to_vec();
        let follows = |own: &[usize]| own == shape || (own.len() == shape.len() && own[0] > 1);
        self.tensors.values_mut().filter(|tensor| follows(&tensor.shape)).for_each(|tensor| tensor.shape[0] = batch);
        self
    }

    /// Moves a tensor off its alignment by this many elements.
    pub fn shift(self, role: Role, elements: usize) -> Self {
        self.edit(role, |tensor| tensor.shift = elements)
    }

    /// Sets an input's contents.
    pub fn holding(self, role: Role, data: Data) -> Self {
        self.with(|case| drop(case.data.insert(role, data)))
    }

    /// Sets x's contents.
    pub fn x(self, data: Data) -> Self {
        self.holding(Role::X, data)
    }

    /// Writes the output of `input` over it.
    pub fn overwriting(mut self, input: Role) -> Self {
        self.in_place.push(input);
        self.tensors.insert(self.holder(input), self.tensors[&input].clone());
        self
    }

    /// Prepares for another size on `axis` than the call has.
    pub fn declaring(self, axis: usize, size: usize) -> Self {
        self.with(|case| case.declared.push((axis, size)))
    }

    /// y must also be this close to `y`.
    pub fn giving(self, y: Data, tolerance: f64) -> Self {
        self.with(|case| case.stated.push((Role::Y, y, [tolerance, 0.0])))
    }

    /// x's shape.
    pub fn shape(&self) -> &[usize] {
        &self.tensors[&Role::X].shape
    }

    /// The number of elements in x.
    pub fn elements(&self) -> usize {
        self.shape().iter().product()
    }

    /// The type of a tensor of the layout.
    pub fn dtype(&self, role: Role) -> DType {
        self.tensors[&role].dtype
    }

    /// Whether the layout has this tensor.
    pub fn has(&self, role: Role) -> bool {
        self.tensors.contains_key(&role)
    }

    /// The axis that a 1-D tensor runs along.
    pub fn channel_axis(&self) -> usize {
        match self.sets {
            Sets::Axes(_) => self.shape().len() - 1,
            Sets::Groups { channel_axis, .. } => channel_axis,
        }
    }

    /// Whether a set runs along `axis`.
    pub fn reduces(&self, axis: usize) -> bool {
        match &self.sets {
            Sets::Axes(axes) => axes.iter().any(|named| named.rem_euclid(self.shape().len() as isize) == axis as isize),
            Sets::Groups { .. } => axis > 0,
        }
    }

    /// The role whose buffer `role` lies in.
    pub fn holder(&self, role: Role) -> Role {
        role.in_place_output().filter(|_| self.in_place.contains(&role)).unwrap_or(role)
    }

    /// What an input holds.
    pub fn contents(&self, role: Role) -> Data {
        self.data.get(&role).cloned().unwrap_or_else(|| Data::usual(role))
    }

    /// Whether the call computes a scale for each row of a quantized y.
    pub fn computes_scale(&self) -> bool {
        QUANTIZED.contains(&self.dtype(Role::Y)) && !self.has(Role::OutScale)
    }

    /// The tensors that the step takes.
    pub fn call_tensors(&self) -> BTreeMap<Role, Tensor> {
        let mut tensors = self.tensors.clone();
        tensors.retain(|role, _| match self.step {
            Step::Moments => matches!(role, Role::X | Role::Residual),
            Step::Merge(_) => false,
            Step::Backward => !matches!(role, Role::Y | Role::Sum | Role::Mean | Role::Rstd),
            _ => true,
        });
        let (merges, stored) = (matches!(self.step, Step::Merge(_)), self.step == Step::ApplyStored);
        let backward = self.step == Step::Backward;
        let implied = [
            (Role::RowScale, DType::F32, self.step == Step::Normalize && self.computes_scale()),
            (Role::Moments, DType::F64, self.step == Step::Moments || merges),
            (Role::Shards, DType::F64, merges),
            (Role::GivenMoments, DType::F64, self.step == Step::Apply),
            (Role::GivenMean, DType::F32, (stored || backward) && self.mean),
            (Role::GivenRstd, DType::F32, backward && self.variance),
            (Role::GivenVariance, DType::F32, stored && self.variance),
        ];
        for (role, dtype, _) in implied.into_iter().filter(|&(.., present)| present) {
            tensors.insert(role, Tensor { dtype, shape: Vec::new(), strides: None, shift: 0 });
        }
        tensors
    }

    /// The operation, as a user would state it.
    pub fn norm(&self) -> Norm {
        let norm = match self.sets {
            Sets::Axes(ref axes) => Norm::axes(axes),
            Sets::Groups { count, channel_axis } => Norm::group(count).channel_axis(channel_axis as isize),
        };
        norm.step(self.step)
            .mean(self.mean)
            .variance(self.variance)
            .epsilon_outside(self.epsilon_outside)
            .scale_offset(self.scale_offset)
            .round_before_scale(self.round_before_scale)
            .activation(self.activation)
            .nan_to_zero(self.nan_to_zero)
            .batch_invariant(self.batch_invariant)
            .block(self.block)
    }

    /// The layout, as a user would state it.
    pub fn layout(&self) -> Layout {
        let start = Layout::new(self.dtype(Role::X), &self.declared_shape(Role::X));
        self.tensors.iter().fold(start, |layout, (&role, &Tensor { dtype, ref strides, .. })| {
            let layout = match role {
                Role::Scale => layout.scale(dtype, &self.declared_shape(role)),
                Role::Bias => layout.bias(dtype, &self.declared_shape(role)),
                Role::Residual => layout.residual(dtype, &self.declared_shape(role)),
                Role::Dy => layout.dy(dtype, &self.declared_shape(role)),
                Role::Dsum => layout.dsum(dtype, &self.declared_shape(role)),
                Role::Dx => layout.dx(dtype),
                Role::Dscale => layout.dscale(dtype),
                Role::Dbias => layout.dbias(dtype),
                Role::Y => layout.y(dtype),
                Role::Sum => layout.sum(dtype),
                Role::OutScale => layout.out_scale(),
                Role::Mean => layout.mean(),
                Role::Rstd => layout.rstd(),
                _ => layout,
            };
            strides.iter().fold(layout, |layout, strides| layout.strides(role, strides))
        })
    }

    /// The operation and the layout, as the planner sees them.
    pub fn problem(&self) -> Result<Problem, mvn_runtime::Error> {
        self.norm().problem(&self.layout())
    }

    /// The axis of x that the first axis of `role` lies along.
    pub fn first_axis(&self, role: Role) -> usize {
        match self.tensors[&role].shape.len() {
            1 => self.channel_axis(),
            rank => self.shape().len() - rank,
        }
    }

    fn declared_shape(&self, role: Role) -> Vec<usize> {
        self.as_declared(&self.tensors[&role].shape, self.first_axis(role))
    }

    /// What the layout states for a tensor of this `shape`, whose first axis lies along the `first` of x.
    pub(crate) fn as_declared(&self, shape: &[usize], first: usize) -> Vec<usize> {
        let declare = |(&size, axis): (&usize, usize)| match self.declared.iter().find(|declared| declared.0 == axis) {
            Some(&(_, declared)) if size == self.shape()[axis] => declared,
            _ => size,
        };
        shape.iter().zip(first..).map(declare).collect()
    }

    /// The call's `batch` and `len`, where the layout does not settle them.
    pub fn open_sizes(&self) -> (Option<usize>, Option<usize>) {
        let is_batch = |axis| axis == 0 && !self.reduces(0);
        let batch = self.declared.iter().find(|&&(axis, _)| is_batch(axis));
        let len = self.declared.iter().find(|&&(axis, size)| size == ANY && !is_batch(axis));
        [batch, len].map(|open| open.map(|&(axis, _)| self.shape()[axis])).into()
    }

    /// The call's numbers, with no buffers yet.
    pub fn args<B: mvn_runtime::Buffer>(&self) -> Args<B> {
        let (batch, len) = self.open_sizes();
        let args = self.alpha.into_iter().fold(Args::new().epsilon(self.epsilon), Args::alpha);
        len.into_iter().fold(batch.into_iter().fold(args, Args::batch), Args::len)
    }
}
