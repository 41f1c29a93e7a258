//! The operation that all layers are, and its gradients.

use candle_core::{DType, Error, Result, Storage, Tensor, bail};
use mvn_runtime::Role;

use crate::call::{Operation, Output, PerInput, PerOutput};
use crate::graph::{Gradients, constant, node};
use crate::shortcut::Shortcut;
use crate::signature::{Form, Sets};

/// An operation with its parameters.
#[derive(Clone, Debug)]
pub(crate) struct Fused {
    operation: Operation,
    shortcut: Shortcut,
    pub weight: Option<Tensor>,
    pub bias: Option<Tensor>,
}

impl Fused {
    pub fn new(sets: Sets, mean: bool, weight: Option<Tensor>, bias: Option<Tensor>, epsilon: f64) -> Self {
        let form = Form { sets, mean, scale_offset: 0, round_before_scale: false, activation: None };
        Self { operation: Operation { form, epsilon, alpha: None }, shortcut: Shortcut::default(), weight, bias }
    }

    pub fn operation(&self) -> &Operation {
        &self.operation
    }

    pub fn operation_mut(&mut self) -> &mut Operation {
        self.shortcut = Shortcut::default();
        &mut self.operation
    }

    pub fn shortcut(&self, x: &Tensor) -> Option<Tensor> {
        self.shortcut.forward(&self.operation, x, self.weight.as_ref()?, self.bias.as_ref())
    }

    /// y and, with a residual, the sum. In the graph, y comes from the sum, and the sum from x and the residual.
    pub fn forward(&self, x: &Tensor, residual: Option<&Tensor>) -> Result<(Tensor, Option<Tensor>)> {
        let residual = residual.map(|residual| expanded(residual, x)).transpose()?;
        let inputs = self.inputs(x, residual.as_ref());
        let is_tracked = inputs.iter().any(|(_, input)| input.track_op());

        let mut outputs = PerOutput::new();
        outputs.push(Output::like(Role::Y, x));
        outputs.extend(residual.as_ref().map(|residual| Output::like(Role::Sum, residual)));
        if is_tracked {
            outputs.extend(self.statistics().map(|(role, _)| Output { role, dtype: DType::F32, len: self.sets(x) }));
        }
        let mut results = self.operation.run(&inputs, &outputs)?.into_iter();
        let mut next = || results.next().ok_or_else(|| Error::msg("a result is missing"));

        let y = next()?;
        let sum = residual.as_ref().map(|residual| sum_node(next()?, x, residual)).transpose()?;
        if !is_tracked {
            return Ok((constant(y, x.shape()), sum));
        }
        drop(inputs);
        let statistics =
            self.statistics().zip(results).map(|((_, role), result)| (role, constant(result, self.sets(x))));
        let values = sum.as_ref().unwrap_or(x);
        let saved = Saved {
            norm: self.clone(),
            x: x.clone(),
            residual,
            values: values.clone(),
            statistics: statistics.collect(),
        };
        Ok((node(y, x.shape(), self.parents(values), move |dy| saved.backward(dy))?, sum))
    }

    fn inputs<'a>(&'a self, x: &'a Tensor, residual: Option<&'a Tensor>) -> PerInput<(Role, &'a Tensor)> {
        let inputs = [Some(x), residual, self.weight.as_ref(), self.bias.as_ref()];
        let roles = [Role::X, Role::Residual, Role::Scale, Role::Bias];
        roles.into_iter().zip(inputs).filter_map(|(role, input)| Some((role, input?))).collect()
    }

    fn parents<'a>(&'a self, values: &'a Tensor) -> [Option<&'a Tensor>; 3] {
        [Some(values), self.weight.as_ref(), self.bias.as_ref()]
    }

    /// What the forward step saves of each set: the role that writes it, and the role that reads it.
    fn statistics(&self) -> impl Iterator<Item = (Role, Role)> {
        let mean = self.operation.form.mean.then_some((Role::Mean, Role::GivenMean));
        mean.into_iter().chain([(Role::Rstd, Role::GivenRstd)])
    }

    fn sets(&self, x: &Tensor) -> usize {
        match (self.operation.form.sets, x.dims()) {
            (Sets::Rows, dims) => dims.iter().rev().skip(1).product(),
            (Sets::Groups { count, .. }, dims) => dims[0] * count.unwrap_or(self.channels(x)),
        }
    }

    /// The size of the channel axis of an x that has one.
    pub fn channels(&self, x: &Tensor) -> usize {
        let is_second = matches!(self.operation.form.sets, Sets::Groups { channel_axis: 1, .. });
        x.dims()[if is_second { 1 } else { x.rank() - 1 }]
    }
}

/// A view with x's shape, so that candle sums the gradient of a residual that is broadcast.
fn expanded(residual: &Tensor, x: &Tensor) -> Result<Tensor> {
    if residual.shape() == x.shape() { Ok(residual.clone()) } else { residual.broadcast_as(x.shape()) }
}

fn sum_node(sum: Storage, x: &Tensor, residual: &Tensor) -> Result<Tensor> {
    let (x_dtype, residual_is_tracked) = (x.track_op().then(|| x.dtype()), residual.track_op());
    node(sum, x.shape(), [Some(x), Some(residual), None], move |dsum| {
        let dx = x_dtype.map(|dtype| dsum.to_dtype(dtype)).transpose()?;
        Ok([dx, residual_is_tracked.then(|| dsum.clone()), None])
    })
}

/// What the backward step needs of a forward call.
struct Saved {
    norm: Fused,
    x: Tensor,
    residual: Option<Tensor>,
    /// What was normalized: x, or the sum.
    values: Tensor,
    statistics: Vec<(Role, Tensor)>,
}

impl Saved {
    fn backward(&self, dy: &Tensor) -> Result<Gradients> {
        let mut inputs = self.norm.inputs(&self.x, self.residual.as_ref());
        inputs.push((Role::Dy, dy));
        inputs.extend(self.statistics.iter().map(|(role, statistic)| (*role, statistic)));

        let parents = self.norm.parents(&self.values);
        let wanted = || parents.into_iter().enumerate().filter_map(|(at, parent)| Some((at, parent?)));
        let wanted = || wanted().filter(|(_, parent)| parent.track_op());
        let outputs: PerOutput<_> =
            wanted().map(|(at, parent)| Output::like([Role::Dx, Role::Dscale, Role::Dbias][at], parent)).collect();

        let mut gradients = Gradients::default();
        for ((at, parent), result) in wanted().zip(self.norm.operation.run(&inputs, &outputs)?) {
            // As a constant, it would make a second derivative silently wrong.
            let refuse = |_: &Tensor| bail!("mvn-candle's norms have no second derivative");
            gradients[at] = Some(node(result, parent.shape(), parents, refuse)?);
        }
        Ok(gradients)
    }
}
