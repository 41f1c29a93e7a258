//! The CPU and the generated kernels write the same elements, with the same values up to rounding.

use mvn_runtime::{Activation, DType, Layout, Norm, Role, Step};

use crate::call::{Call, fused, geometries};

fn agree(norm: &Norm, layout: &Layout) {
    let call = Call::new(norm, layout);
    let (cpu, simulator) = (call.clone().on_cpu(), call.on_simulator());
    for ((role, ours), (_, theirs)) in cpu.outputs().zip(simulator.outputs()) {
        // One step of the type, or for the wide ones the two devices' error bounds.
        let (relative, absolute) = match ours.dtype {
            _ if role == Role::Sum => (0.0, 0.0),
            DType::I8 => (0.0, 1.0),
            DType::F8E5M2 => (0.25, 0.1),
            DType::F8E4M3 => (0.125, 0.002),
            DType::BF16 => (1.0 / 128.0, 1e-3),
            DType::F16 => (1.0 / 1024.0, 1e-3),
            _ => (4e-6, 4e-6),
        };
        for (position, pair) in ours.values().zip(theirs.values()).enumerate() {
            let close = match pair {
                (Some(a), Some(b)) => (a - b).abs() <= relative * b.abs() + absolute,
                (a, b) => a == b,
            };
            assert!(close, "{role}[{position}] is {pair:?} in {norm:?} on {layout:?}");
        }
    }
}

#[test]
fn in_every_geometry() {
    for ((norm, shape), dtype) in geometries().into_iter().zip([DType::F32, DType::F16, DType::BF16].iter().cycle()) {
        agree(&norm, &fused(*dtype, &shape));
    }
}

#[test]
fn at_the_ends_of_lanes_tiles_and_strips() {
    for len in [1, 7, 8, 9, 15, 16, 17, 31, 32, 33, 2048, 2049, 16384, 16385] {
        agree(&Norm::layer(), &fused(DType::F32, &[3, len]));
        agree(&Norm::axes(&[0]), &fused(DType::F32, &[len, 3]));
    }
    for width in [63, 64, 65, 511, 513] {
        agree(&Norm::axes(&[0]), &fused(DType::F32, &[33, width]));
        agree(&Norm::group(3).channel_axis(-1), &fused(DType::F32, &[1, 33, 3 * width]));
    }
}

#[test]
fn in_every_step_with_mean_and_variance_on_and_off() {
    for step in [Step::Normalize, Step::Moments, Step::Merge(3), Step::Apply, Step::ApplyStored] {
        for (mean, variance) in [(true, true), (true, false), (false, true), (false, false)] {
            for norm in [Norm::layer(), Norm::axes(&[1]).epsilon_outside(true)] {
                agree(&norm.step(step).mean(mean).variance(variance), &fused(DType::F32, &[3, 20, 37]));
            }
        }
    }
}

#[test]
fn in_every_activation() {
    for &activation in Activation::ALL {
        agree(&Norm::layer().activation(activation).scale_offset(2.0), &fused(DType::F32, &[8, 300]));
    }
}

#[test]
fn in_every_output_type() {
    for dtype in [DType::F16, DType::BF16, DType::F8E4M3, DType::F8E5M2, DType::I8] {
        for shape in [[40, 33], [2, 5000]] {
            agree(&Norm::rms(), &fused(DType::BF16, &shape).sum(DType::F32).y(dtype));
        }
        if dtype.saturation().is_some() {
            agree(&Norm::axes(&[0]), &fused(DType::F16, &[40, 33]).y(dtype).out_scale());
        }
    }
}

#[test]
fn with_strides_that_leave_gaps_or_disagree() {
    let orders: [&[usize]; 4] = [&[1300, 40, 1], &[35, 1100, 1], &[1, 31, 1000], &[2400, 2, 70]];
    for (position, y) in orders.iter().enumerate() {
        let (x, sum) = (orders[(position + 1) % 4], orders[(position + position % 2 * 2) % 4]);
        let layout = fused(DType::F32, &[30, 32, 33]).strides(Role::X, x).strides(Role::Y, y).strides(Role::Sum, sum);
        for axes in [&[2][..], &[1], &[0, 2]] {
            agree(&Norm::axes(axes), &layout);
        }
    }
    agree(&Norm::layer(), &fused(DType::F16, &[5, 40]).strides(Role::X, &[0, 1]).strides(Role::Residual, &[1, 0]));
}

#[test]
fn on_empty_tensors() {
    for step in [Step::Normalize, Step::Moments, Step::Merge(2), Step::Apply] {
        for shape in [[2, 0, 5], [2, 5, 0], [0, 2, 5]] {
            agree(&Norm::layer().step(step), &fused(DType::F32, &shape));
        }
    }
}
