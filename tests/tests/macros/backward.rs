//! The backward step.

use mvn_runtime::half::{bf16, f16};
use mvn_runtime::mvn_kernel;

use crate::harness::{Device, EPSILON, Number, assert_close, blank, centred, data, moments, rms, rstd, wide};

on_every_device!(
    every_input_has_a_gradient,
    gradients_are_chosen_and_typed,
    a_residual_adds_dsum,
    dy_broadcasts_and_dx_is_strided,
    groups_through_an_activation,
    an_empty_batch_zeroes_the_sums,
);

mvn_kernel! {
    // A forward step ignores the keys of gradients.
    struct Forward { norm: layer, dtype: f32, scale: true, bias: true, stats: true, dscale: f32 }
    struct Backward { norm: layer, dtype: f32, scale: true, bias: true, stats: true, dscale: f32, step: backward }
    struct Frozen { norm: rms, dtype: bf16, len: 64, scale: true, bias: true, dx: false, dscale: f32, dbias: false, step: backward }
    struct Stream { norm: rms, dtype: f16, len: 24, residual: f32, dsum: true, dx: f32, step: backward }
    struct Padded {
        norm: layer, variance: false, dtype: f32, len: 2, out_dtype: f16,
        dy: [2], dy_strides: [2], dx_strides: [3, 1], step: backward,
    }
    struct Unet {
        norm: group, groups: 2, channel_axis: -1, dtype: f32, shape: [_, 5, 6], scale: true, bias: f16,
        activation: leaky_relu, step: backward,
    }
}

/// dx over rstd, from g = du · scale: what is left of g without its parts along z and, if `centred`, along a constant.
pub fn projected(g: &[f64], z: &[f64], centred: bool, set: impl Fn(usize) -> usize) -> Vec<f64> {
    let products: Vec<_> = g.iter().zip(z).map(|(g, z)| g * z).collect();
    let (of_g, of_products) = (moments(g, &set), moments(&products, &set));
    (0..g.len()).map(|at| g[at] - f64::from(centred) * of_g[set(at)].0 - z[at] * of_products[set(at)].0).collect()
}

/// The sum of one column of `len` terms in rows of `width`.
pub fn column_sum(len: usize, width: usize, column: usize, term: impl Fn(usize) -> f64) -> f64 {
    (column..len).step_by(width).map(term).sum()
}

fn saved_rms_rstd<T: Number>(s: &[T], len: usize) -> Vec<f32> {
    moments(s, |at| at / len).iter().map(|(mean, variance)| rstd(mean * mean + variance) as f32).collect()
}

fn every_input_has_a_gradient(device: Device) {
    let (len, all, row) = (33, 7 * 33, |at| at / 33);
    let (x, scale, bias) = (data::<f32>(all), data::<f32>(len), vec![0.5f32; len]);
    let (mut y, mut mean, mut rstd) = (blank::<f32>(all), blank::<f32>(7), blank::<f32>(7));
    call!(device, Forward, ForwardArgs { x, scale, bias; y, mean, rstd; len: len, epsilon: EPSILON });

    let (given_mean, given_rstd, dy) = (mean, rstd, data::<f32>(all + 1)[1..].to_vec());
    let (mut dx, mut dscale, mut dbias) = (blank::<f32>(all), blank::<f32>(len), blank::<f32>(len));
    call!(device, Backward, BackwardArgs { x, scale, bias, given_mean, given_rstd, dy; dx, dscale, dbias; len: len });

    let (z, dy) = (centred(&x, row), wide(&dy));
    let g: Vec<_> = (0..all).map(|at| dy[at] * scale[at % len].get()).collect();
    let projected = projected(&g, &z, true, row);
    assert_close(&dx, |at| projected[at] * given_rstd[row(at)].get());
    assert_close(&dscale, |column| column_sum(all, len, column, |at| dy[at] * z[at]));
    assert_close(&dbias, |column| column_sum(all, len, column, |at| dy[at]));
}

fn gradients_are_chosen_and_typed(device: Device) {
    let (x, dy, scale, bias) = (data::<bf16>(320), data::<bf16>(321)[1..].to_vec(), data(64), data(64));
    let (given_rstd, mut dscale) = (saved_rms_rstd(&x, 64), blank::<f32>(64));
    call!(device, Frozen, FrozenArgs { x, scale, bias, given_rstd, dy; dscale; });
    let z = rms(&x, |at| at / 64);
    assert_close(&dscale, |column| column_sum(320, 64, column, |at| dy[at].get() * z[at]));
}

fn a_residual_adds_dsum(device: Device) {
    let (x, dy) = (data::<f16>(72), data::<f16>(73)[1..].to_vec());
    let (residual, dsum) = (data::<f32>(74)[2..].to_vec(), data::<f32>(75)[3..].to_vec());
    let s: Vec<_> = x.iter().zip(&residual).map(|(x, residual)| x.to_f32() + residual).collect();
    let (given_rstd, mut dx) = (saved_rms_rstd(&s, 24), blank::<f32>(72));
    call!(device, Stream, StreamArgs { x, residual, given_rstd, dy, dsum; dx; });
    let projected = projected(&wide(&dy), &rms(&s, |at| at / 24), false, |at| at / 24);
    assert_close(&dx, |at| projected[at] * given_rstd[at / 24].get() + dsum[at].get());
}

fn dy_broadcasts_and_dx_is_strided(device: Device) {
    let (x, given_mean, mut dx) = (vec![1f32, 3.0, 8.0, 4.0], vec![2f32, 6.0], vec![9f32; 5]);
    let dy = [5.0, f64::NAN, 1.0].map(f16::of).to_vec();
    call!(device, Padded, PaddedArgs { x, given_mean, dy; dx; });
    assert_eq!(dx, [2.0, -2.0, 9.0, 2.0, -2.0]);
}

fn groups_through_an_activation(device: Device) {
    let (all, group) = (3 * 30, |at| at / 30 * 2 + at % 6 / 3);
    let (x, dy, scale, bias) = (data::<f32>(all), data::<f32>(all + 1)[1..].to_vec(), data::<f32>(6), data::<f16>(6));
    let (given_mean, given_rstd): (Vec<_>, Vec<_>) =
        moments(&x, group).iter().map(|&(mean, variance)| (mean as f32, rstd(variance) as f32)).unzip();
    let (mut dx, mut dscale, mut dbias) = (blank::<f32>(all), blank::<f32>(6), blank::<f16>(6));
    call!(device, Unet, UnetArgs { x, scale, bias, given_mean, given_rstd, dy; dx, dscale, dbias; alpha: 0.25 });

    let (z, scale) = (centred(&x, group), wide(&scale));
    let du = |at: usize| dy[at].get() * if z[at] * scale[at % 6] + bias[at % 6].get() > 0.0 { 1.0 } else { 0.25 };
    let projected = projected(&(0..all).map(|at| du(at) * scale[at % 6]).collect::<Vec<_>>(), &z, true, group);
    assert_close(&dx, |at| projected[at] * given_rstd[group(at)].get());
    assert_close(&dscale, |channel| column_sum(all, 6, channel, |at| du(at) * z[at]));
    assert_close(&dbias, |channel| column_sum(all, 6, channel, du));
}

fn an_empty_batch_zeroes_the_sums(device: Device) {
    let (x, dy, scale, bias) = (data::<bf16>(0), data::<bf16>(0), data(64), data(64));
    let (given_rstd, mut dscale) = (data::<f32>(0), blank::<f32>(64));
    call!(device, Frozen, FrozenArgs { x, scale, bias, given_rstd, dy; dscale; });
    assert_eq!(dscale, [0.0; 64]);
}
