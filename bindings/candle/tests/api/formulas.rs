//! Formulas against candle's composed ops, forward and backward.

use candle_core::{D, DType, Device, Module, Result, Tensor};
use candle_nn::ops::{layer_norm_slow, rms_norm_slow};
use candle_nn::rotary_emb::rope_slow;
use mvn_candle::Formula;

use crate::common::{EPS, FLOATS, agree, agree_in, on_each_device, values};

/// Gives the formula each tensor under its name.
fn call<const N: usize, const M: usize>(text: &Formula, names: [&str; N], inputs: [&Tensor; N]) -> Result<[Tensor; M]> {
    text.evaluate(&names.into_iter().zip(inputs).collect::<Vec<_>>())
}

/// Several results as one, so that each gets a gradient.
fn joined<const N: usize>(results: [Tensor; N]) -> Result<Tensor> {
    let dtype = results[0].dtype();
    Tensor::cat(&results.iter().map(|result| result.to_dtype(dtype)?.flatten_all()).collect::<Result<Vec<_>>>()?, 0)
}

fn rms(x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    rms_norm_slow(x, weight, EPS as f32)
}

fn add_norm(inputs: [&Tensor; 3]) -> Result<[Tensor; 2]> {
    call(&Formula::new("sum = h + x; y = rms(sum) * weight")?, ["h", "x", "weight"], inputs)
}

fn composed_add_norm([h, x, weight]: [&Tensor; 3]) -> Result<[Tensor; 2]> {
    let sum = h.broadcast_add(x)?;
    Ok([sum.clone(), rms(&sum, weight)?])
}

fn add_norm_agrees(dtypes: [DType; 3], shapes: [&[usize]; 3]) -> Result<()> {
    agree_in(dtypes, shapes, |inputs| joined(add_norm(inputs)?), |inputs| joined(composed_add_norm(inputs)?))
}

#[test]
fn add_and_rms_norm_in_each_type() -> Result<()> {
    FLOATS
        .into_iter()
        .try_for_each(|dtype| add_norm_agrees([dtype, dtype, DType::F32], [&[2, 5, 96], &[2, 5, 96], &[96]]))
}

#[test]
fn any_broadcast_of_the_inputs() -> Result<()> {
    let shapes: [&[usize]; 9] =
        [&[8], &[1, 8], &[3, 8], &[1, 1, 8], &[1, 3, 8], &[2, 1, 8], &[2, 3, 1], &[2, 3, 8], &[2, 2, 3, 8]];
    for h in shapes {
        shapes
            .into_iter()
            .filter(|x| x.last() == Some(&8))
            .try_for_each(|x| add_norm_agrees([DType::F32; 3], [h, x, &[8]]))?;
    }
    Ok(())
}

#[test]
fn through_one_of_several_results() -> Result<()> {
    agree(
        [&[4, 16], &[4, 16], &[16]],
        |inputs| Ok(add_norm(inputs)?[1].clone()),
        |inputs| Ok(composed_add_norm(inputs)?[1].clone()),
    )
}

#[test]
fn a_chain_whose_results_feed_each_other() -> Result<()> {
    let chain = |block: fn([&Tensor; 3]) -> Result<[Tensor; 2]>| {
        move |[x, weight]: [&Tensor; 2]| {
            let [sum, y] = block([x, x, weight])?;
            let [sum, y] = block([&sum, &y.tanh()?, weight])?;
            joined(block([&sum, &(&y * &sum)?, weight])?)
        }
    };
    agree([&[3, 16], &[16]], chain(add_norm), chain(composed_add_norm))
}

#[test]
fn more_inputs_than_a_custom_op_has() -> Result<()> {
    let formula = Formula::new("sum = h + gate * x; y = (norm(sum) * weight + bias) * (1 + scale) + shift")?;
    let (tokens, samples): (&[usize], &[usize]) = (&[3, 5, 32], &[3, 1, 32]);
    agree(
        [tokens, tokens, samples, samples, samples, &[32], &[32]],
        |inputs| joined::<2>(call(&formula, ["x", "h", "gate", "scale", "shift", "weight", "bias"], inputs)?),
        |[x, h, gate, scale, shift, weight, bias]| {
            let sum = (h + gate.broadcast_mul(x)?)?;
            let y = layer_norm_slow(&sum, weight, bias, EPS as f32)?.broadcast_mul(&(scale + 1.0)?)?;
            joined([sum, y.broadcast_add(shift)?])
        },
    )
}

#[test]
fn qk_norm_and_rope_on_views_of_one_projection() -> Result<()> {
    let text = "let a = rms(q) * w; let b = rms(k) * w; \
                q2 = a * cos + rotate(a, 16) * sin; k2 = b * cos + rotate(b, 16) * sin";
    let formula = Formula::new(text)?;
    let heads = |qkv: &Tensor, at: usize| qkv.narrow(2, 4 * at, 4)?.transpose(1, 2);
    let twice = |half: &Tensor| Tensor::cat(&[half, half], 1);
    [(2, 5), (1, 7), (2, 1)].into_iter().try_for_each(|(batch, tokens)| {
        agree(
            [&[batch, tokens, 12, 32], &[32], &[tokens, 16], &[tokens, 16]],
            |[qkv, w, cos, sin]| {
                let inputs = [&heads(qkv, 0)?, &heads(qkv, 1)?, w, &twice(cos)?, &twice(sin)?];
                joined::<2>(call(&formula, ["q", "k", "w", "cos", "sin"], inputs)?)
            },
            |[qkv, w, cos, sin]| {
                let rotated = |at| rope_slow(&rms(&heads(qkv, at)?, w)?, cos, sin);
                joined([rotated(0)?, rotated(1)?])
            },
        )
    })
}

#[test]
fn rows_with_gaps_between_them() -> Result<()> {
    let views: [fn(&Tensor) -> Result<Tensor>; 3] =
        [|x| x.narrow(2, 3, 8), |x| x.narrow(2, 3, 8)?.narrow(1, 4, 1), |x| x.narrow(2, 0, 8)?.narrow(1, 1, 3)];
    views.into_iter().try_for_each(|view| {
        let through = |block: fn([&Tensor; 3]) -> Result<[Tensor; 2]>| {
            move |[h, x, weight]: [&Tensor; 3]| joined(block([&view(h)?, &view(x)?, weight])?)
        };
        agree([&[3, 5, 12], &[3, 5, 16], &[8]], through(add_norm), through(composed_add_norm))
    })
}

#[test]
fn group_norm_with_a_time_embedding_and_silu() -> Result<()> {
    let formula = Formula::new("y = silu(norm(x + time) * weight + bias)")?;
    let names = ["x", "time", "weight", "bias"];
    let shapes: [&[usize]; 4] = [&[2, 12, 5, 6], &[2, 12, 1, 1], &[12], &[12]];
    let composed = |[x, time, weight, bias]: [&Tensor; 4]| {
        candle_nn::GroupNorm::new(weight.clone(), bias.clone(), 12, 3, EPS)?.forward(&x.broadcast_add(time)?)?.silu()
    };
    agree(shapes, |inputs| call(&formula.clone().with_groups(3, 1), names, inputs).map(|[y]| y), composed)?;
    let channels_last = |[x, time, weight, bias]: [&Tensor; 4]| {
        let (x, time) = (x.permute((0, 2, 3, 1))?.contiguous()?, time.permute((0, 2, 3, 1))?);
        let [y] = call(&formula.clone().with_groups(3, -1), names, [&x, &time, weight, bias])?;
        y.permute((0, 3, 1, 2))
    };
    agree(shapes, channels_last, composed)
}

#[test]
fn statistics_over_any_axes() -> Result<()> {
    let table: [(&[isize], &[usize]); 4] =
        [(&[0, -1, 2], &[0, 2, 3]), (&[1], &[1]), (&[-2, -1], &[2, 3]), (&[2], &[2])];
    table.into_iter().try_for_each(|(axes, from_front)| {
        let formula = Formula::new("y = norm(x); m = mean(x); v = var(x)")?.with_axes(axes).with_eps(0.5);
        agree(
            [&[2, 3, 4, 5]],
            |inputs| {
                let [y, mean, variance] = call(&formula, ["x"], inputs)?;
                joined([y.broadcast_add(&mean)?, variance])
            },
            |[x]| {
                let mean = x.mean_keepdim(from_front)?;
                let centered = x.broadcast_sub(&mean)?;
                let variance = centered.sqr()?.mean_keepdim(from_front)?;
                joined([centered.broadcast_div(&(&variance + 0.5)?.sqrt()?)?.broadcast_add(&mean)?, variance])
            },
        )
    })
}

#[test]
fn a_mask_a_scalar_and_a_tensor_with_no_axes() -> Result<()> {
    let formula = Formula::new("y = rms(h + x * keep / share) * gain")?.with_scalar("share", 0.1);
    let formula = formula.with_scalar("share", 0.75);
    agree(
        [&[4, 24], &[4, 24], &[]],
        |[h, x, gain]| call(&formula, ["h", "x", "keep", "gain"], [h, x, &h.gt(0.0)?, gain]).map(|[y]| y),
        |[h, x, gain]| rms(&(h + ((x * h.gt(0.0)?.to_dtype(x.dtype())?)? / 0.75)?)?, gain),
    )
}

#[test]
fn fp8_with_a_scale_for_each_block() -> Result<()> {
    let formula = Formula::new("let n = rms(x) * weight; s = amax(n, 16) / 448; q = (n / s) as f8e4m3")?;
    on_each_device(|device| {
        let (x, weight) = (values(&[2, 3, 64], 0, device)?, values(&[64], 1, device)?);
        let [scales, q] = call(&formula, ["x", "weight"], [&x, &weight])?;
        assert_eq!((scales.dims(), q.dims(), q.dtype()), (&[2, 3, 4][..], x.dims(), DType::F8E4M3));

        let blocks = rms(&x, &weight)?.reshape((2, 3, 4, 16))?;
        let largest = |values: Tensor| values.abs()?.max_all()?.to_scalar::<f32>();
        assert!(largest((((&scales * 448.0)? / blocks.abs()?.max(D::Minus1)?)? - 1.0)?)? < 1e-5);
        let exact = blocks.broadcast_div(&scales.unsqueeze(3)?)?.reshape(x.shape())?;
        // Half an ulp of three bits, or of a subnormal.
        let allowed = (exact.abs()? / 16.0)?.maximum(2f64.powi(-10))?;
        let q = q.to_device(&Device::Cpu)?.to_dtype(DType::F32)?.to_device(device)?;
        assert!(largest(((q - exact)? / allowed)?)? <= 1.0);
        Ok(())
    })
}
