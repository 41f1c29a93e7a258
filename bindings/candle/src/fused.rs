//! The operation that all layers are.

use arrayvec::ArrayVec;
use candle_core::{Error, Result, Tensor, bail};
use mvn_runtime::{Activation, DType};

use crate::dtype::{from_candle, is_float};
use crate::evaluate::Operation;
use crate::options::{Operands, Options};
use crate::sets::Sets;
use crate::shortcut::Shortcut;

/// A layer's choices and its parameters.
#[derive(Clone, Debug)]
pub(crate) struct Fused {
    pub sets: Sets,
    pub epsilon: f64,
    pub alpha: Option<f64>,
    pub weight: Option<Tensor>,
    pub bias: Option<Tensor>,
    options: Options,
    shortcut: Shortcut,
}

impl Fused {
    pub fn new(sets: Sets, mean: bool, weight: Option<Tensor>, bias: Option<Tensor>, epsilon: f64) -> Self {
        let options = Options { mean, ..Options::default() };
        Self { sets, epsilon, alpha: None, weight, bias, options, shortcut: Shortcut::default() }
    }

    pub fn options(&self) -> Options {
        self.options
    }

    pub fn options_mut(&mut self) -> &mut Options {
        self.shortcut = Shortcut::default();
        &mut self.options
    }

    pub fn shortcut(&self, x: &Tensor) -> Option<Tensor> {
        let weight = self.weight.as_ref().filter(|_| matches!(self.sets, Sets::Rows) && self.alpha.is_none())?;
        self.shortcut.forward(self.options, self.epsilon, x, weight, self.bias.as_ref())
    }

    /// y and, with a residual, the sum.
    pub fn forward(&self, x: &Tensor, residual: Option<&Tensor>) -> Result<(Tensor, Option<Tensor>)> {
        if x.rank() == 0 {
            bail!("x is a scalar, and needs an axis to be normalized")
        }
        let residual = residual.map(|residual| aligned(residual, x)).transpose()?;
        let operands = Operands {
            x: float_type("x", x)?,
            residual: residual.as_ref().map(|residual| float_type("residual", residual)).transpose()?,
            has_scale: self.weight.as_ref().map(|weight| float_type("scale", weight)).transpose()?.is_some(),
            has_bias: self.bias.as_ref().map(|bias| float_type("bias", bias)).transpose()?.is_some(),
        };
        let tensors = [Some(x), residual.as_ref(), self.weight.as_ref(), self.bias.as_ref()];
        let mut inputs: ArrayVec<_, 5> = tensors.into_iter().filter(Option::is_some).collect();
        let scalars = Vec::from_iter(self.alpha()?.map(|alpha| ("alpha".to_owned(), alpha)));
        inputs.extend(scalars.iter().map(|_| None));

        let text = (*self.options.formula(operands)?).clone();
        let operation = Operation { text, sets: self.sets.clone(), epsilon: self.epsilon, scalars };
        let mut outputs = operation.evaluate(&inputs)?;
        let y = outputs.pop().ok_or_else(|| Error::msg("y is missing"))?;
        if y.shape() != x.shape() {
            bail!("the scale or the bias does not broadcast to x's shape {:?}, but to {:?}", x.shape(), y.shape())
        }
        Ok((y, outputs.pop()))
    }

    fn alpha(&self) -> Result<Option<f64>> {
        match (self.alpha, self.options.activation.and_then(Activation::default_alpha)) {
            (Some(_), None) => bail!("the layer has an alpha, but no activation that takes one; leave it out"),
            (Some(alpha), _) if !(alpha as f32).is_finite() => bail!("alpha is {alpha}; use a number that is finite"),
            (given, default) => Ok(given.or(default.map(f64::from))),
        }
    }

    /// The size of the channel axis of an x that has one.
    pub fn channels(&self, x: &Tensor) -> usize {
        let is_second = matches!(self.sets, Sets::Groups { channel_axis: 1, .. });
        x.dims()[if is_second { 1 } else { x.rank() - 1 }]
    }
}

/// A view with x's rank. With groups, a formula would lay a residual with one axis along the channels.
///
/// It is not broadcast, since candle would then sum its gradient in its own type.
fn aligned(residual: &Tensor, x: &Tensor) -> Result<Tensor> {
    residual.layout().broadcast_as(x.shape())?;
    (residual.rank()..x.rank()).try_fold(residual.clone(), |residual, _| residual.unsqueeze(0))
}

fn float_type(name: &str, tensor: &Tensor) -> Result<DType> {
    let dtype = tensor.dtype();
    match from_candle(dtype) {
        Some(dtype) if is_float(dtype) => Ok(dtype),
        _ => bail!("{name} is {}, and must be f16, bf16 or f32; convert it, or use candle-nn's layer", dtype.as_str()),
    }
}
