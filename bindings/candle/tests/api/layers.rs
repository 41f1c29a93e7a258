//! Each layer against candle's composed ops, forward and backward.

use candle_core::{D, DType, Module, Result, Tensor};
use candle_nn::ops::{layer_norm_slow, leaky_relu, rms_norm_slow};
use mvn_candle::{Activation, GroupNorm, InstanceNorm, LayerNorm, RmsNorm};

use crate::common::{EPS, FLOATS, agree, agree_in, on_each_device, values};

fn layer([x, weight, bias]: [&Tensor; 3]) -> Result<Tensor> {
    LayerNorm::new(weight.clone(), bias.clone(), EPS).forward(x)
}

fn composed_layer([x, weight, bias]: [&Tensor; 3]) -> Result<Tensor> {
    layer_norm_slow(x, weight, bias, EPS as f32)
}

fn group(groups: usize, weight: &Tensor, bias: &Tensor) -> Result<GroupNorm> {
    GroupNorm::new(weight.clone(), bias.clone(), weight.elem_count(), groups, EPS)
}

fn composed_group(groups: usize, [x, weight, bias]: [&Tensor; 3]) -> Result<Tensor> {
    candle_nn::GroupNorm::new(weight.clone(), bias.clone(), weight.elem_count(), groups, EPS)?.forward(x)
}

#[test]
fn layer_norm_in_each_type() -> Result<()> {
    FLOATS.into_iter().try_for_each(|dtype| agree_in([dtype; 3], [&[3, 5, 96], &[96], &[96]], layer, composed_layer))
}

#[test]
fn layer_norm_of_any_rank_and_batch() -> Result<()> {
    let shapes: [&[usize]; 5] = [&[33], &[1, 33], &[700, 33], &[1, 1, 33], &[2, 3, 4, 33]];
    shapes.into_iter().try_for_each(|x| agree([x, &[33], &[33]], layer, composed_layer))
}

#[test]
fn layer_norm_without_bias() -> Result<()> {
    agree(
        [&[4, 40], &[40]],
        |[x, weight]| LayerNorm::new_no_bias(weight.clone(), 0.5).forward(x),
        |[x, weight]| candle_nn::LayerNorm::new_no_bias(weight.clone(), 0.5).forward(x),
    )
}

#[test]
fn rms_norm_in_each_type_with_f32_weights() -> Result<()> {
    FLOATS.into_iter().try_for_each(|dtype| {
        agree_in(
            [dtype, DType::F32],
            [&[2, 7, 128], &[128]],
            |[x, weight]| RmsNorm::new(weight.clone(), EPS).forward(x),
            |[x, weight]| rms_norm_slow(x, weight, EPS as f32),
        )
    })
}

#[test]
fn group_norm_in_each_type() -> Result<()> {
    FLOATS.into_iter().try_for_each(|dtype| {
        agree_in(
            [dtype; 3],
            [&[2, 12, 5, 6], &[12], &[12]],
            |[x, weight, bias]| group(3, weight, bias)?.forward(x),
            |inputs| composed_group(3, inputs),
        )
    })
}

#[test]
fn group_norm_takes_parameters_of_any_shape() -> Result<()> {
    let fused = |[x, weight, bias]: [&Tensor; 3]| group(2, weight, bias)?.forward(x);
    agree([&[1, 6, 6], &[1, 6], &[6, 1, 1]], fused, |inputs| composed_group(2, inputs))
}

#[test]
fn group_norm_with_channels_last() -> Result<()> {
    let shapes: [&[usize]; 3] = [&[2, 48, 48, 32], &[32], &[32]];
    let composed =
        |[x, weight, bias]: [&Tensor; 3]| composed_group(4, [&x.permute((0, 3, 1, 2))?, weight, bias])?.silu();
    let norm = |weight: &Tensor, bias: &Tensor| group(4, weight, bias).map(|n| n.with_activation(Activation::Silu));
    agree(shapes, |[x, weight, bias]| norm(weight, bias)?.forward(&x.permute((0, 3, 1, 2))?), composed)?;
    agree(
        shapes,
        |[x, weight, bias]| norm(weight, bias)?.with_channels_last().forward(x)?.permute((0, 3, 1, 2)),
        composed,
    )
}

#[test]
fn instance_norm_with_and_without_parameters() -> Result<()> {
    agree(
        [&[3, 4, 50], &[4], &[4]],
        |[x, weight, bias]| InstanceNorm::new(weight.clone(), bias.clone(), 4, EPS)?.forward(x),
        |inputs| composed_group(4, inputs),
    )?;
    agree(
        [&[3, 50, 4]],
        |[x]| InstanceNorm::new_no_affine(4, EPS).with_channels_last().forward(x),
        |[x]| {
            let ones = Tensor::ones(4, x.dtype(), x.device())?;
            composed_group(4, [&x.t()?, &ones, &ones.zeros_like()?])?.t()
        },
    )
}

#[test]
fn strided_views() -> Result<()> {
    let views: [fn(&Tensor) -> Result<Tensor>; 6] = [
        |x| x.narrow(2, 3, 16),
        |x| x.narrow(2, 1, 16)?.narrow(1, 15, 1),
        |x| x.narrow(2, 0, 16)?.narrow(1, 2, 5),
        |x| x.narrow(2, 0, 16)?.transpose(0, 1),
        |x| x.transpose(1, 2),
        |x| x.narrow(2, 0, 16)?.narrow(0, 1, 1)?.broadcast_as((4, 16, 16)),
    ];
    for view in views {
        let through = |norm: fn([&Tensor; 3]) -> Result<Tensor>| {
            move |[x, weight, bias]: [&Tensor; 3]| {
                norm([&view(x)?, &weight.narrow(1, 1, 1)?.squeeze(1)?, &bias.narrow(0, 3, 16)?])
            }
        };
        agree([&[3, 16, 20], &[16, 2], &[19]], through(layer), through(composed_layer))?;
    }
    Ok(())
}

#[test]
fn activations() -> Result<()> {
    type Composed = fn(&Tensor) -> Result<Tensor>;
    let table: [(Activation, Option<f64>, Composed); 8] = [
        (Activation::Relu, None, Tensor::relu),
        (Activation::LeakyRelu, Some(0.2), |v| leaky_relu(v, 0.2)),
        (Activation::Elu, None, |v| v.elu(1.0)),
        (Activation::Silu, None, Tensor::silu),
        (Activation::Gelu, None, Tensor::gelu_erf),
        (Activation::GeluTanh, None, Tensor::gelu),
        (Activation::Sigmoid, None, candle_nn::ops::sigmoid),
        (Activation::Tanh, None, Tensor::tanh),
    ];
    assert_eq!(table.map(|(activation, ..)| activation), Activation::ALL);
    for (activation, alpha, composed) in table {
        let fused = |[x, weight, bias]: [&Tensor; 3]| {
            let norm = LayerNorm::new(weight.clone(), bias.clone(), EPS).with_activation(activation);
            alpha.into_iter().fold(norm, LayerNorm::with_alpha).forward(x)
        };
        agree([&[6, 24], &[24], &[24]], fused, |inputs| composed(&composed_layer(inputs)?))?;
    }
    Ok(())
}

#[test]
fn residual_through_both_results() -> Result<()> {
    let both = |y: Tensor, sum: Tensor| Tensor::cat(&[y.to_dtype(sum.dtype())?, sum], D::Minus1);
    let fused = |[x, residual, weight, bias]: [&Tensor; 4]| {
        let (y, sum) = LayerNorm::new(weight.clone(), bias.clone(), EPS).forward_residual(x, residual)?;
        assert_eq!((y.dtype(), sum.dtype()), (x.dtype(), residual.dtype()));
        both(y, sum)
    };
    let composed = |[x, residual, weight, bias]: [&Tensor; 4]| {
        let sum = x.broadcast_add(residual)?;
        both(composed_layer([&sum, weight, bias])?, sum)
    };
    let x: &[usize] = &[2, 5, 32];
    agree([x, x, &[32], &[32]], fused, composed)?;
    agree([x, &[5, 32], &[32], &[32]], fused, composed)?;
    agree_in([DType::BF16, DType::F32, DType::BF16, DType::BF16], [x, x, &[32], &[32]], fused, composed)
}

#[test]
fn residual_through_one_result() -> Result<()> {
    agree(
        [&[2, 8, 9], &[2, 8, 1], &[8], &[8]],
        |[x, residual, weight, bias]| Ok(group(2, weight, bias)?.forward_residual(x, residual)?.0),
        |[x, residual, weight, bias]| composed_group(2, [&x.broadcast_add(residual)?, weight, bias]),
    )
}

#[test]
fn adaptive_layer_norm() -> Result<()> {
    [1, 3].into_iter().try_for_each(|batch| {
        agree(
            [&[batch, 6, 32], &[batch, 1, 64]],
            |[x, both]| {
                let (scale, shift) = (both.narrow(2, 0, 32)?, both.narrow(2, 32, 32)?);
                LayerNorm::new(scale, shift, EPS).with_scale_offset(1.0).forward(x)
            },
            |[x, both]| composed_layer([x, &(both.narrow(2, 0, 32)? + 1.0)?, &both.narrow(2, 32, 32)?]),
        )
    })
}

#[test]
fn a_negative_scale_offset() -> Result<()> {
    agree(
        [&[2, 3, 16], &[1, 1, 16]],
        |[x, weight]| RmsNorm::new(weight.clone(), EPS).with_scale_offset(-0.25).forward(x),
        |[x, weight]| rms_norm_slow(x, &(weight - 0.25)?, EPS as f32),
    )
}

#[test]
fn rounding_before_the_scale_gives_candles_bits() -> Result<()> {
    on_each_device(|device| {
        let (x, weight) = (values(&[4, 64], 1, device)?, values(&[64], 2, device)?);
        let (x, weight) = (x.to_dtype(DType::BF16)?, weight.to_dtype(DType::BF16)?);
        let floats = |y: Tensor| y.to_dtype(DType::F32)?.to_vec2::<f32>();
        let (composed, norm) = (floats(rms_norm_slow(&x, &weight, EPS as f32)?)?, RmsNorm::new(weight, EPS));
        assert_ne!(floats(norm.forward(&x)?)?, composed);
        assert_eq!(floats(norm.with_round_before_scale().forward(&x)?)?, composed);
        Ok(())
    })
}
