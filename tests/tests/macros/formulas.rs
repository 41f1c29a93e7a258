//! Formulas, with each way to describe their inputs and outputs.

use mvn_runtime::float8::F8E4M3;
use mvn_runtime::half::{bf16, f16};
use mvn_runtime::{ANY, Args, Cpu, DType, Error, Flaw, Layout, Norm, mvn_kernel};

use crate::harness::{Device, EPSILON, Number, assert_close, blank, centred, data, moments, rms};

on_every_device!(
    a_block_updates_its_stream_in_place,
    masks_and_scalars_with_an_open_len,
    rotated_heads_stay_in_their_packed_buffer,
    blocks_have_column_major_scales,
    groups_take_inputs_by_channel,
    other_axes_give_statistics,
);

mvn_kernel! {
    struct Block {
        formula: {
            sum = h + gate * x; // Comments are Rust's.
            y = norm(sum) * (1 + scale) + shift;
        },
        dtype: f16, shape: [_, 3, 40], in_place: { h: sum },
        inputs: { h: f32, gate: [_, 1, 40], scale: f32[_, 1, 40], shift: [40] },
    }

    struct Dropout {
        formula: { y = rms(if keep != 0 { x / (1 - p) } else { 0 }, 1e-5) },
        dtype: f32, inputs: { keep: bool, p: scalar }, arch: sm_80,
    }

    struct Rope {
        formula: {
            let n = rms(q);
            y = n * cos + rotate(n, 8) * sin;
        },
        dtype: f32, shape: [_, 2, 16], inputs: { cos: [_, 1, 16], sin: [_, 1, 16] },
        q_strides: [48, 16, 1], in_place: q, batch_invariant: true, block: 64, portable: true, arch: sm_75,
    }

    struct Blocks {
        formula: {
            let n = rms(x);
            scales = amax(n, 16) / 448;
            q = (n / scales) as f8e4m3;
        },
        inputs: { x: bf16[3, 32] }, scales_strides: [1, 4],
    }

    struct Unet {
        formula: { y = relu(norm(x + time) * scale) },
        groups: 2, channel_axis: -1, dtype: f32, shape: [_, 5, 8], inputs: { time: [_, 1, 8], scale: [8] }, arch: sm_75,
    }

    struct Columns { formula: { mean = mean(x); var = var(x) }, axes: 0, dtype: f32, shape: [7, 4], arch: sm_75 }
}

fn a_block_updates_its_stream_in_place(device: Device) {
    let (mut h, x, mut y) = (data::<f32>(240), data::<f16>(241)[1..].to_vec(), blank::<f32>(240));
    let (gate, scale, shift) = (data::<f16>(80), data::<f32>(81)[1..].to_vec(), data::<f16>(40));
    let of_sample = |at: usize| at / 120 * 40 + at % 40;
    let sum: Vec<_> = (0..240).map(|at| h[at].get() + gate[of_sample(at)].get() * x[at].get()).collect();
    call!(device, Block, BlockArgs { x, gate, scale, shift; h, y; epsilon: EPSILON });
    assert_close(&h, |at| sum[at]);
    let z = centred(&sum, |at| at / 40);
    assert_close(&y, |at| z[at] * (1.0 + scale[of_sample(at)].get()) + shift[at % 40].get());
}

fn masks_and_scalars_with_an_open_len(device: Device) {
    let (x, flags) = (data::<f32>(74), (0..74).map(|at| at % 3 > 0).collect::<Vec<_>>());
    let kept: Vec<_> = x.iter().zip(&flags).map(|(x, &keep)| if keep { x / 0.75 } else { 0.0 }).collect();
    let z = rms(&kept, |at| at / 37);

    let (keep, mut y) = (flags.iter().map(|&flag| 7 * u8::from(flag)).collect::<Vec<_>>(), blank::<f32>(74));
    call!(device, Dropout, DropoutArgs { x, keep; y; p: 0.25, len: 37 });
    assert_close(&y, |at| z[at]);

    let (keep, mut y) = (flags, blank::<f32>(74));
    call!(device, Dropout, DropoutArgs { x, keep; y; p: 0.25, len: 37 });
    assert_close(&y, |at| z[at]);
}

fn rotated_heads_stay_in_their_packed_buffer(device: Device) {
    let (before, cos, sin) = (data::<f32>(3 * 48), data::<f32>(48), data::<f32>(49)[1..].to_vec());
    let (mut q, n) = (before.clone(), rms(&before, |at| at / 16));
    call!(device, Rope, RopeArgs { cos, sin; q; epsilon: EPSILON });
    assert_close(&q, |at| {
        let (angle, turned) = (at / 48 * 16 + at % 16, if at % 16 < 8 { -n[at + 8] } else { n[at - 8] });
        if at % 48 < 32 { n[at] * cos[angle].get() + turned * sin[angle].get() } else { before[at].get() }
    });
}

fn blocks_have_column_major_scales(device: Device) {
    let (x, mut scales, mut q) = (data::<bf16>(96), vec![-1f32; 8], blank::<F8E4M3>(96));
    call!(device, Blocks, BlocksArgs { x; scales, q; epsilon: EPSILON });
    let n = rms(&x, |at| at / 32);
    let scale = |block: usize| n[16 * block..][..16].iter().fold(0.0, |most, n| n.abs().max(most)) / 448.0;
    assert_close(&scales, |at| if at % 4 < 3 { scale(at % 4 * 2 + at / 4) } else { -1.0 });
    assert_close(&q, |at| n[at] / scale(at / 16));
}

fn groups_take_inputs_by_channel(device: Device) {
    let (x, time, scale, mut y) = (data::<f32>(80), data::<f32>(16), data::<f32>(8), blank::<f32>(80));
    call!(device, Unet, UnetArgs { x, time, scale; y; epsilon: EPSILON });
    let sum: Vec<_> = (0..80).map(|at| x[at] + time[at / 40 * 8 + at % 8]).collect();
    let z = centred(&sum, |at| at / 40 * 2 + at % 8 / 4);
    assert_close(&y, |at| (z[at] * scale[at % 8].get()).max(0.0));
}

fn other_axes_give_statistics(device: Device) {
    let (x, mut mean, mut var) = (data::<f32>(28), blank::<f32>(4), blank::<f32>(4));
    call!(device, Columns, ColumnsArgs { x; mean, var; });
    let expected = moments(&x, |at| at % 4);
    assert_close(&mean, |at| expected[at].0);
    assert_close(&var, |at| expected[at].1);
}

#[test]
fn the_keys_say_what_the_run_time_api_does() {
    let formula = "let n = rms(q); y = n * cos + rotate(n, 8) * sin;".parse().unwrap();
    assert_eq!(Rope::norm(), Norm::layer().formula(&formula).batch_invariant(true).block(64).portable(true));
    let inputs = [("q", 2), ("cos", 1), ("sin", 1)].into_iter();
    let layout = inputs.fold(Layout::default(), |all, (name, heads)| all.input(name, DType::F32, &[ANY, heads, 16]));
    assert_eq!(Rope::layout(), layout.strides_of("q", &[48, 16, 1]).strides_of("y", &[48, 16, 1]));
}

#[test]
fn the_run_time_api_takes_the_formula_and_a_mask_of_bool() {
    let (prepared, mut y) = (Dropout::norm().prepare(&Cpu, &Dropout::layout()).unwrap(), [f32::NAN; 4]);
    let args = Args::of(Dropout::formula()).input("x", &[8f32; 4]).scalar("p", 0.5).output("y", &mut y).len(4);
    prepared.run(args.mask("keep", &[false, true, false, false])).unwrap();
    assert_close(&y, |at| if at == 1 { 2.0 } else { 0.0 });
}

#[test]
fn a_short_buffer_is_refused_by_its_name() {
    let outcome = Columns::run_on_cpu(ColumnsArgs { x: &[0.0; 28], mean: &mut [0.0; 4], var: &mut [0.0; 3] });
    assert_eq!(outcome, Err(Error::Argument { name: "var".to_owned(), flaw: Flaw::TooShort { given: 3, needed: 4 } }));
}

#[test]
fn the_type_of_a_buffer_can_be_left_to_inference() {
    assert_eq!(Unet::run_on_cpu(UnetArgs { x: &[], time: &[], scale: &[1.0; 8], y: &mut [], epsilon: 0.0 }), Ok(()));
}
