//! The layers, with candle-nn's constructors and the names of its variables.

use candle_core::{Error, Module, Result, Tensor, bail};
use candle_nn::{Init, LayerNormConfig, VarBuilder};
use mvn_runtime::Activation;

use crate::fused::Fused;
use crate::sets::Sets;

/// Normalizes the last axis. The weight and the bias are broadcast against x, so [N, 1, D] gives adaLN.
#[derive(Clone, Debug)]
pub struct LayerNorm {
    fused: Fused,
    weight: Tensor,
}

impl LayerNorm {
    fn over_rows(weight: Tensor, bias: Option<Tensor>, remove_mean: bool, eps: f64) -> Self {
        Self { fused: Fused::new(Sets::Rows, remove_mean, Some(weight.clone()), bias, eps), weight }
    }

    /// With a weight and a bias.
    pub fn new(weight: Tensor, bias: Tensor, eps: f64) -> Self {
        Self::over_rows(weight, Some(bias), true, eps)
    }

    /// With a weight alone.
    pub fn new_no_bias(weight: Tensor, eps: f64) -> Self {
        Self::over_rows(weight, None, true, eps)
    }

    /// With a weight alone, and the mean left in.
    pub fn rms_norm(weight: Tensor, eps: f64) -> Self {
        Self::over_rows(weight, None, false, eps)
    }

    /// The scale.
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    /// The bias, if there is one.
    pub fn bias(&self) -> Option<&Tensor> {
        self.fused.bias.as_ref()
    }

    /// What is added to the variance.
    pub fn eps(&self) -> f64 {
        self.fused.epsilon
    }

    /// Whether the mean is subtracted.
    pub fn remove_mean(&self) -> bool {
        self.fused.options().mean
    }

    fn apply(&self, x: &Tensor, residual: Option<&Tensor>) -> Result<(Tensor, Option<Tensor>)> {
        self.fused.forward(x, residual)
    }
}

impl From<candle_nn::LayerNorm> for LayerNorm {
    fn from(norm: candle_nn::LayerNorm) -> Self {
        Self::over_rows(norm.weight().clone(), norm.bias().cloned(), norm.remove_mean(), norm.eps())
    }
}

/// Loads a [`LayerNorm`] as [`candle_nn::layer_norm()`] does.
pub fn layer_norm<C: Into<LayerNormConfig>>(size: usize, config: C, vb: VarBuilder) -> Result<LayerNorm> {
    candle_nn::layer_norm(size, config, vb).map(LayerNorm::from)
}

/// Loads a [`LayerNorm`] that has no bias.
pub fn layer_norm_no_bias(size: usize, eps: f64, vb: VarBuilder) -> Result<LayerNorm> {
    candle_nn::layer_norm_no_bias(size, eps, vb).map(LayerNorm::from)
}

/// Divides the last axis by its root mean square.
#[derive(Clone, Debug)]
pub struct RmsNorm(LayerNorm);

impl RmsNorm {
    /// With a weight, which is broadcast against x.
    pub fn new(weight: Tensor, eps: f64) -> Self {
        Self(LayerNorm::rms_norm(weight, eps))
    }

    /// The same operation as a [`LayerNorm`].
    pub fn into_inner(self) -> LayerNorm {
        self.0
    }

    /// The scale.
    pub fn weight(&self) -> &Tensor {
        self.0.weight()
    }

    /// What is added to the mean square.
    pub fn eps(&self) -> f64 {
        self.0.eps()
    }

    /// The same as `forward`, which has gradients here.
    pub fn forward_diff(&self, xs: &Tensor) -> Result<Tensor> {
        self.forward(xs)
    }

    fn apply(&self, x: &Tensor, residual: Option<&Tensor>) -> Result<(Tensor, Option<Tensor>)> {
        self.0.apply(x, residual)
    }
}

impl From<candle_nn::RmsNorm> for RmsNorm {
    fn from(norm: candle_nn::RmsNorm) -> Self {
        Self(norm.into_inner().into())
    }
}

/// Loads an [`RmsNorm`] as [`candle_nn::rms_norm`] does.
pub fn rms_norm(size: usize, eps: f64, vb: VarBuilder) -> Result<RmsNorm> {
    candle_nn::rms_norm(size, eps, vb).map(RmsNorm::from)
}

/// Normalizes groups of channels in each sample of an x that is [N, C, …].
#[derive(Clone, Debug)]
pub struct GroupNorm {
    fused: Fused,
    num_channels: usize,
}

impl GroupNorm {
    fn over_channels(count: Option<usize>, affine: Option<(Tensor, Tensor)>, num_channels: usize, eps: f64) -> Self {
        let (weight, bias) = affine.unzip();
        Self { fused: Fused::new(Sets::Groups { count, channel_axis: 1 }, true, weight, bias, eps), num_channels }
    }

    /// With a weight and a bias that have a value for each channel, or are broadcast against x.
    pub fn new(weight: Tensor, bias: Tensor, num_channels: usize, num_groups: usize, eps: f64) -> Result<Self> {
        if num_groups == 0 || !num_channels.is_multiple_of(num_groups) {
            bail!("GroupNorm: num_groups ({num_groups}) must divide num_channels ({num_channels})")
        }
        Ok(Self::over_channels(Some(num_groups), Some(per_channel(weight, bias, num_channels)?), num_channels, eps))
    }

    /// Takes an x that is [N, …, C].
    #[must_use]
    pub fn with_channels_last(mut self) -> Self {
        if let Sets::Groups { channel_axis, .. } = &mut self.fused.sets {
            *channel_axis = -1;
        }
        self
    }

    fn apply(&self, x: &Tensor, residual: Option<&Tensor>) -> Result<(Tensor, Option<Tensor>)> {
        if x.rank() < 3 || self.fused.channels(x) != self.num_channels {
            bail!("x has shape {:?}, and needs at least 3 axes and {} channels", x.shape(), self.num_channels)
        }
        self.fused.forward(x, residual)
    }
}

/// As in candle-nn, one value for each channel may come in any shape.
fn per_channel(weight: Tensor, bias: Tensor, channels: usize) -> Result<(Tensor, Tensor)> {
    let flat = |values: Tensor| if values.elem_count() == channels { values.flatten_all() } else { Ok(values) };
    Ok((flat(weight)?, flat(bias)?))
}

fn load_affine(channels: usize, vb: &VarBuilder) -> Result<(Tensor, Tensor)> {
    Ok((vb.get_with_hints(channels, "weight", Init::Const(1.))?, vb.get_with_hints(channels, "bias", Init::Const(0.))?))
}

/// Loads a [`GroupNorm`] as [`candle_nn::group_norm()`] does.
pub fn group_norm(num_groups: usize, num_channels: usize, eps: f64, vb: VarBuilder) -> Result<GroupNorm> {
    let (weight, bias) = load_affine(num_channels, &vb)?;
    GroupNorm::new(weight, bias, num_channels, num_groups, eps)
}

/// A [`GroupNorm`] with one channel in each group. It keeps no running statistics.
#[derive(Clone, Debug)]
pub struct InstanceNorm(GroupNorm);

impl InstanceNorm {
    /// With a weight and a bias that have a value for each channel, or are broadcast against x.
    pub fn new(weight: Tensor, bias: Tensor, num_channels: usize, eps: f64) -> Result<Self> {
        Ok(Self(GroupNorm::over_channels(None, Some(per_channel(weight, bias, num_channels)?), num_channels, eps)))
    }

    /// With neither.
    pub fn new_no_affine(num_channels: usize, eps: f64) -> Self {
        Self(GroupNorm::over_channels(None, None, num_channels, eps))
    }

    /// Takes an x that is [N, …, C].
    #[must_use]
    pub fn with_channels_last(self) -> Self {
        Self(self.0.with_channels_last())
    }

    fn apply(&self, x: &Tensor, residual: Option<&Tensor>) -> Result<(Tensor, Option<Tensor>)> {
        self.0.apply(x, residual)
    }
}

/// Loads an [`InstanceNorm`] from `weight` and `bias`.
pub fn instance_norm(num_channels: usize, eps: f64, vb: VarBuilder) -> Result<InstanceNorm> {
    let (weight, bias) = load_affine(num_channels, &vb)?;
    InstanceNorm::new(weight, bias, num_channels, eps)
}

/// Gives each layer `Module` and the fused forms, from its `apply` and the path to its `Fused`.
macro_rules! fused_forms {
    ($($layer:ty: $($field:tt).+;)+) => {$(
        impl Module for $layer {
            fn forward(&self, x: &Tensor) -> Result<Tensor> {
                self.$($field).+.shortcut(x).map_or_else(|| Ok(self.apply(x, None)?.0), Ok)
            }
        }

        impl $layer {
            /// Normalizes x plus a residual that is broadcast against it, and gives the result and that sum.
            ///
            /// The result has x's type, and the sum the residual's.
            pub fn forward_residual(&self, x: &Tensor, residual: &Tensor) -> Result<(Tensor, Tensor)> {
                let (y, sum) = self.apply(x, Some(residual))?;
                Ok((y, sum.ok_or_else(|| Error::msg("the sum is missing"))?))
            }

            /// Applies an activation after the bias.
            #[must_use]
            pub fn with_activation(mut self, activation: Activation) -> Self {
                self.$($field).+.options_mut().activation = Some(activation);
                self
            }

            /// Sets the activation's α, which is by default its [`Activation::default_alpha`].
            #[must_use]
            pub fn with_alpha(mut self, alpha: f64) -> Self {
                self.$($field).+.alpha = Some(alpha);
                self
            }

            /// Adds a constant to the weight: 1 for Gemma and adaLN.
            #[must_use]
            pub fn with_scale_offset(mut self, offset: f64) -> Self {
                self.$($field).+.options_mut().scale_offset = (offset as f32).to_bits();
                self
            }

            /// Rounds to x's type before the weight is applied, as candle-nn's composed layers do.
            #[must_use]
            pub fn with_round_before_scale(mut self) -> Self {
                self.$($field).+.options_mut().round_before_scale = true;
                self
            }
        }
    )+};
}

fused_forms! {
    LayerNorm: fused;
    RmsNorm: 0 . fused;
    GroupNorm: fused;
    InstanceNorm: 0 . fused;
}
