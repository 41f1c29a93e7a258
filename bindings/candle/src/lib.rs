//! Normalization for candle that is one fused operation each way, on the CPU and on CUDA.
//!
//! A [`Formula`] is any normalization with the work around it. The layers stand in for candle-nn's, and have their
//! constructors. Both take f16, bf16 and f32 with any strides, and give gradients. Metal tensors are errors, and
//! there are no second derivatives.
//!
//! ```
//! use candle_core::{Device, Module, Tensor};
//! use mvn_candle::{Activation, RmsNorm};
//!
//! let norm = RmsNorm::new(Tensor::new(&[1f32, 10.], &Device::Cpu)?, 0.0);
//! let x = Tensor::new(&[[-3f32, 3.]], &Device::Cpu)?;
//! assert_eq!(norm.forward(&x)?.to_vec2::<f32>()?, [[-1., 10.]]);
//!
//! let (y, sum) = norm.with_activation(Activation::Relu).forward_residual(&x, &x)?;
//! assert_eq!((y.to_vec2::<f32>()?, sum.to_vec2::<f32>()?), (vec![vec![0., 10.]], vec![vec![-6., 6.]]));
//! # Ok::<(), candle_core::Error>(())
//! ```

mod cache;
mod call;
mod cpu;
#[cfg(feature = "cuda")]
#[allow(unsafe_code)]
mod cuda;
mod dtype;
mod evaluate;
mod form;
mod formula;
mod fused;
mod graph;
mod layers;
mod locks;
mod options;
mod portable;
mod relay;
mod sets;
mod shortcut;
mod signature;

pub use candle_nn::LayerNormConfig;
pub use formula::Formula;
pub use layers::{GroupNorm, InstanceNorm, LayerNorm, RmsNorm};
pub use layers::{group_norm, instance_norm, layer_norm, layer_norm_no_bias, rms_norm};
pub use mvn_runtime::Activation;
pub use portable::set_portable;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/candle.md")]
struct Manual;
