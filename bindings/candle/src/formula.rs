//! Formulas, as users call them.

use candle_core::{Error, Result, Tensor, bail};

use crate::evaluate::Operation;
use crate::sets::Sets;

/// A normalization with the work around it, which runs as one operation forward and one backward.
///
/// `docs/formulas.md` in the repository describes the text. Make a formula once, and evaluate it on any shapes, types
/// and devices.
///
/// ```
/// use candle_core::{Device, Tensor};
///
/// let add_norm = mvn_candle::Formula::new("sum = h + x; y = rms(sum) * weight")?.with_eps(0.0);
/// let [h, x, weight] = [[1f32, 1.], [1., -3.], [1., 10.]].map(|values| Tensor::new(&values, &Device::Cpu));
///
/// let [sum, y] = add_norm.evaluate(&[("h", &h?), ("x", &x?), ("weight", &weight?)])?;
/// assert_eq!((sum.to_vec1::<f32>()?, y.to_vec1::<f32>()?), (vec![2., -2.], vec![1., -10.]));
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Formula(Operation);

impl Formula {
    /// Parses a text. By default it normalizes the last axis, with an ε of 1e-5.
    pub fn new(text: &str) -> Result<Self> {
        let text = text.parse().map_err(Error::wrap)?;
        Ok(Self(Operation { text, sets: Sets::Rows, epsilon: 1e-5, scalars: Vec::new() }))
    }

    /// Normalizes over these axes, which may be negative and in any order.
    #[must_use]
    pub fn with_axes(self, axes: &[isize]) -> Self {
        Self(Operation { sets: Sets::Axes(axes.into()), ..self.0 })
    }

    /// Normalizes groups of channels in each sample, as GroupNorm does. An input with one axis lies along the channels.
    ///
    /// `channel_axis` is 1 for [N, C, …], and -1 for [N, …, C].
    #[must_use]
    pub fn with_groups(self, groups: usize, channel_axis: isize) -> Self {
        Self(Operation { sets: Sets::Groups { count: Some(groups), channel_axis }, ..self.0 })
    }

    /// Sets what `norm` and `rms` add before they take the square root.
    #[must_use]
    pub fn with_eps(self, eps: f64) -> Self {
        Self(Operation { epsilon: eps, ..self.0 })
    }

    /// Makes the input `name` a number. Unlike a number in the text, it can change without a new kernel.
    #[must_use]
    pub fn with_scalar(mut self, name: &str, value: f64) -> Self {
        self.0.scalars.retain(|(earlier, _)| earlier != name);
        self.0.scalars.push((name.to_owned(), value));
        self
    }

    /// Takes the inputs by name, and gives the `N` outputs in the order of the text.
    ///
    /// Inputs are f16, bf16, f32, or u8 for a mask. They are on one device, may have any strides, and are broadcast
    /// together. Each float input that candle tracks gets a gradient.
    pub fn evaluate<const N: usize>(&self, inputs: &[(&str, &Tensor)]) -> Result<[Tensor; N]> {
        self.0.evaluate(&self.in_order(inputs)?)?.try_into().map_err(|_| {
            let outputs: Vec<_> = self.0.text.outputs().collect();
            Error::msg(format!("the formula gives [{}], but the call takes {N}; take each output", outputs.join(", ")))
        })
    }

    fn in_order<'a>(&self, tensors: &[(&str, &'a Tensor)]) -> Result<Vec<Option<&'a Tensor>>> {
        let Operation { text, scalars, .. } = &self.0;
        let given = || tensors.iter().map(|&(name, _)| name).chain(scalars.iter().map(|(name, _)| name.as_str()));
        if let Some(name) = given().find(|&name| text.inputs().all(|input| input != name)) {
            let inputs = text.inputs().collect::<Vec<_>>().join(", ");
            bail!("{name} is not an input of the formula, which has {inputs}; leave it out, or correct its name")
        }
        let find = |input| match given().filter(|&name| name == input).count() {
            0 => bail!("{input} is an input of the formula, and is missing; pass a tensor, or use `with_scalar`"),
            1 => Ok(tensors.iter().find_map(|&(name, tensor)| (name == input).then_some(tensor))),
            _ => bail!("{input} is given more than once; pass one tensor, or one scalar"),
        };
        text.inputs().map(find).collect()
    }
}
