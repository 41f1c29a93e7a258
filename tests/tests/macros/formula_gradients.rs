//! A formula's backward step.

use mvn_runtime::half::{bf16, f16};
use mvn_runtime::{ANY, DType, Layout, Step, mvn_kernel};

use crate::backward::{column_sum, projected};
use crate::harness::{Device, EPSILON, Number, assert_close, blank, centred, data, moments, rms, rstd, wide};

on_every_device!(
    a_block_goes_back_from_its_sum_and_what_it_saved,
    gradients_are_chosen_and_typed_and_sets_measured_again,
    statistics_have_gradients_and_strides_broadcast_one,
);

/// Both steps from the same keys.
macro_rules! both_steps {
    ($forward:ident, $backward:ident, { $($keys:tt)* }) => {
        mvn_kernel! {
            struct $forward { $($keys)* }
            struct $backward { $($keys)* step: backward }
        }
    };
}

both_steps!(Block, BlockBack, {
    formula: { sum = h + x; y = norm(sum) * (1 + scale) + shift },
    dtype: f32, shape: [_, 3, 40], inputs: { scale: [_, 1, 40], shift: f16[40] },
    in_place: { h: sum }, saved: true, dx: false, dshift: f32, arch: [sm_75, sm_90],
});

mvn_kernel! {
    struct Gated {
        formula: { yn = rms(o * keep) * w * gain },
        dtype: bf16, inputs: { keep: bool, w: f16[1], gain: scalar },
        step: backward, do: f32, dyn: f32, dw: false, arch: sm_75,
    }

    struct Columns {
        formula: { y = norm(x); mean = mean(x); var = var(x) },
        axes: 0, dtype: f32, shape: [2, 2],
        step: backward, dy: false, dmean_strides: [0, 0], dx_strides: [3, 1], arch: sm_75,
    }
}

fn a_block_goes_back_from_its_sum_and_what_it_saved(device: Device) {
    let (mut h, x, scale, shift) = (data::<f32>(240), data::<f32>(241)[1..].to_vec(), data::<f32>(80), data(40));
    let (mut y, mut saved) = (blank::<f32>(240), blank::<f32>(6 * Block::SAVED_PER_SET));
    call!(device, Block, BlockArgs { x, scale, shift; h, y, saved; epsilon: EPSILON });

    let (sum, dy, dsum) = (h, data::<f32>(242)[2..].to_vec(), data::<f32>(243)[3..].to_vec());
    let (mut dh, mut dscale, mut dshift) = (blank::<f32>(240), blank::<f32>(80), blank::<f32>(40));
    call!(device, BlockBack, BlockBackArgs { sum, scale, saved, dy, dsum; dh, dscale, dshift; });

    let (row, dy) = (|at| at / 40, wide(&dy));
    let (z, moments) = (centred(&sum, row), moments(&sum, row));
    let g: Vec<_> = (0..240).map(|at| dy[at] * (1.0 + scale[at / 120 * 40 + at % 40].get())).collect();
    let projected = projected(&g, &z, true, row);
    assert_close(&dh, |at| projected[at] * rstd(moments[row(at)].1) + dsum[at].get());
    assert_close(&dscale, |at| column_sum(120, 40, at % 40, |own| dy[at / 40 * 120 + own] * z[at / 40 * 120 + own]));
    assert_close(&dshift, |column| column_sum(240, 40, column, |at| dy[at]));
}

/// The names of its gradients are keywords.
fn gradients_are_chosen_and_typed_and_sets_measured_again(device: Device) {
    let (o, keep) = (data::<bf16>(74), (0..74).map(|at| u8::from(at % 3 > 0)).collect::<Vec<_>>());
    let (w, r#dyn, mut r#do) = (vec![f16::of(3.0)], data::<f32>(74), blank::<f32>(74));
    call!(device, Gated, GatedArgs { o, keep, w, r#dyn; r#do; gain: 0.5, len: 37, epsilon: EPSILON });

    let (row, kept) = (|at| at / 37, (0..74).map(|at| o[at].get() * f64::from(keep[at])).collect::<Vec<_>>());
    let (projected, moments) = (projected(&wide(&r#dyn), &rms(&kept, row), false, row), moments(&kept, row));
    let rstd = |(mean, variance): (f64, f64)| rstd(mean * mean + variance);
    assert_close(&r#do, |at| 1.5 * projected[at] * rstd(moments[row(at)]) * f64::from(keep[at]));
}

fn statistics_have_gradients_and_strides_broadcast_one(device: Device) {
    let (x, dmean, dvar, mut dx) = (vec![1f32, 3.0, 9.0, 1.0], vec![2f32], vec![1f32, 10.0], vec![9f32; 5]);
    call!(device, Columns, ColumnsArgs { x, dmean, dvar; dx; });
    assert_eq!(dx, [-3.0, 11.0, 9.0, 5.0, -9.0]);
}

#[test]
fn both_steps_have_one_layout() {
    let (whole, layout) = ([ANY, 3, 40], Layout::default().saved());
    let layout = layout.input("h", DType::F32, &whole).input("x", DType::F32, &whole);
    let layout = layout.input("scale", DType::F32, &[ANY, 1, 40]).input("shift", DType::F16, &[40]);
    let layout = ["h", "scale", "shift", "sum", "y"].into_iter().fold(layout, |all, it| all.gradient(it, DType::F32));
    assert_eq!([Block::layout(), BlockBack::layout()], [layout.clone(), layout]);
    assert_eq!(BlockBack::norm(), Block::norm().step(Step::Backward));
    assert_eq!(BlockBack::SAVED_PER_SET, Block::SAVED_PER_SET);
}
