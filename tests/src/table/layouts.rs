//! Where tensors lie, and what is left open until the call.

use mvn_runtime::DType::{F16, F32};
use mvn_runtime::{ANY, Role};
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};

use crate::number::FLOATS;
use crate::{Bend, Case, Sets, specimen};

/// The sizes on the axes whose bit is set in `mask`, and 1 on the others.
pub(super) fn masked(shape: &[usize], mask: usize) -> Vec<usize> {
    shape.iter().enumerate().map(|(axis, &size)| if mask >> axis & 1 == 1 { size } else { 1 }).collect()
}

/// Scale, bias and residual, each broadcast along every choice of axes, on every specimen.
pub fn broadcasts() -> Vec<Case> {
    let mut cases = Vec::new();
    for mask in 0..16 {
        for specimen in specimen::in_some_type(mask).into_iter().filter(|specimen| mask < 1 << specimen.shape().len()) {
            let (dtype, shape) = (specimen.dtype(Role::X), specimen.shape().to_vec());
            let [scale, bias, residual] = [mask, !mask, mask + 3].map(|mask| masked(&shape, mask));
            let case = specimen.named(format_args!("scale {scale:?}, bias {bias:?}, residual {residual:?}"));
            let case = case.tensor(Role::Scale, dtype, &scale).tensor(Role::Bias, FLOATS[mask % 3], &bias);
            cases.push(case.tensor(Role::Residual, dtype, &residual));
        }
    }
    for (turn, role) in [Role::Scale, Role::Bias].into_iter().enumerate() {
        cases.extend(specimen::in_some_type(turn).into_iter().map(|specimen| specimen.per_channel(role).named(role)));
    }
    cases
}

/// Misalignment, gaps between rows, and outputs in place, on every specimen.
pub fn placements() -> Vec<Case> {
    let roles = [Role::X, Role::Y, Role::Scale, Role::Bias, Role::Residual, Role::Sum];
    let loaded = |specimen: Case| {
        let dtype = specimen.dtype(Role::X);
        specimen.affine().full(Role::Residual, dtype).full(Role::Sum, dtype)
    };
    let in_place = |case: Case| case.overwriting(Role::X).overwriting(Role::Residual).named("in place");
    let mut cases = Vec::new();
    for (turn, specimen) in specimen::in_some_type(0).into_iter().map(loaded).enumerate() {
        cases.extend(roles.map(|role| specimen.clone().shift(role, 1).named(format_args!("{role} moved"))));
        let all_moved =
            (turn..).zip(roles).fold(specimen.clone(), |case, (by, role)| case.shift(role, by)).named("moved");
        cases.extend([all_moved.clone(), in_place(all_moved), in_place(specimen)]);
    }
    for (turn, [x_gap, y_gap]) in [[16, 8], [3, 0], [0, 5]].into_iter().enumerate() {
        for specimen in specimen::in_some_type(turn).into_iter().map(loaded) {
            let case = specimen.padded(Role::X, x_gap).padded(Role::Y, y_gap).padded(Role::Residual, x_gap + y_gap);
            let case = case.named(format_args!("gaps of {x_gap} and {y_gap}"));
            cases.extend([case.clone(), in_place(case)]);
        }
    }
    cases
}

/// Strides that walk the axes in a random order, with gaps here and there.
fn scrambled(shape: &[usize], rng: &mut SmallRng) -> Vec<usize> {
    let mut order: Vec<_> = (0..shape.len()).collect();
    order.shuffle(rng);
    let (mut strides, mut next) = (vec![0; shape.len()], 1);
    for axis in order {
        strides[axis] = next + if rng.random_ratio(1, 4) { rng.random_range(1..4) } else { 0 };
        next = strides[axis] * shape[axis];
    }
    strides
}

/// Every choice of axes at rank 4, and random ones with random strides at ranks up to 8.
pub fn any_axes() -> Vec<Case> {
    let reducing = |shape: &[usize], mask: usize| {
        let rank = shape.len() as isize;
        let axes: Vec<_> =
            (0..rank).rev().filter(|axis| mask >> axis & 1 == 1).map(|axis| axis - axis % 2 * rank).collect();
        Case::new(format!("axes {axes:?}"), FLOATS[mask % 3], shape, Sets::Axes(axes)).affine().statistics()
    };
    let mut cases: Vec<_> =
        (1..16).flat_map(|mask| [[3, 8, 5, 16], [4, 3, 7, 7]].map(|shape| reducing(&shape, mask))).collect();
    let mut rng = SmallRng::seed_from_u64(0);
    for rank in (1..=8).cycle().take(96) {
        let shape: Vec<_> = (0..rank).map(|_| rng.random_range(1..=2 + 24 / rank / rank + 8 / rank)).collect();
        let case = reducing(&shape, rng.random_range(1..1 << rank));
        let (mut x, y) = (scrambled(&shape, &mut rng), scrambled(&shape, &mut rng));
        if rng.random_ratio(1, 5) {
            x[rng.random_range(0..rank)] = 0;
        }
        cases.push(case.strides(Role::X, &x).strides(Role::Y, &y).named(format_args!("strides {x:?} to {y:?}")));
    }
    let channels_last = [8 * 35, 1, 8 * 7, 8];
    let groups = Case::planar("NCHW strided as NHWC", F16, &[2, 8, 5, 7], 4).affine().statistics();
    let groups = groups.strides(Role::X, &channels_last);
    cases.extend([groups.clone().strides(Role::Y, &channels_last), groups]);
    cases.push(Case::interleaved("NDHWC", F16, &[2, 3, 4, 5, 12], 3).affine().statistics());
    cases.push(
        Case::new("channels in the middle", F32, &[2, 5, 6, 8], Sets::Groups { count: 3, channel_axis: 2 }).affine(),
    );
    cases
}

/// Every size of block that a caller may ask for.
pub fn blocks() -> Vec<Case> {
    let sized = |warps: usize| {
        let dtype = FLOATS[warps % 3];
        let mut cases = vec![
            Case::layer("short", dtype, &[37, 24]),
            Case::layer("odd", dtype, &[3, 1001]),
            Case::layer("wide", dtype, &[2, 5120]),
            Case::interleaved("interleaved", dtype, &[2, 70, 40], [4, 40, 1][warps / 3 % 3]),
        ];
        if warps.is_power_of_two() || warps == 3 {
            cases.push(Case::layer("long", dtype, &[1, 40_008]));
            cases.push(Case::interleaved("long and interleaved", dtype, &[1, 1500, 24], 3));
        }
        let block = 32 * warps as u32;
        let ask = move |case: Case| case.named(format_args!("block {block}")).with(|case| case.block = Some(block));
        cases.into_iter().map(move |case| ask(case.affine().statistics()))
    };
    (1..=32).flat_map(sized).collect()
}

/// A batch or a `len` that only the call knows.
pub fn open_sizes() -> Vec<Case> {
    let mut cases = Vec::new();
    for (turn, declared) in [1, 7, ANY].into_iter().enumerate() {
        let other_batch = |specimen: Case| specimen.affine().statistics().declaring(0, declared).named("another batch");
        cases.extend(specimen::in_some_type(turn).into_iter().map(other_batch));
    }
    for len in [0, 1, 2, 7, 8, 100, 256, 257, 1000, 1024, 2051, 4096, 4104] {
        let open = [
            (Case::layer("rows", F16, &[3, len]), 1),
            (Case::layer("rows", F32, &[3, len]).with(|case| case.batch_invariant = true), 1),
            (Case::layer("tokens", F16, &[2, len.min(50), 40]), 1),
            (Case::planar("planes", F32, &[2, 4, len], 2), 2),
            (Case::interleaved("pixels", F16, &[2, len, 6], 2), 1),
            (Case::interleaved("pixels", F32, &[1, len, 8], 8), 1),
            (Case::new("channels", F16, &[2, 5, len], Sets::Axes(vec![1])), 2),
            (Case::new("batch statistics", F32, &[len, 3, 4], Sets::Axes(vec![0, 2])), 0),
        ];
        for (case, axis) in open {
            let case = case.affine().statistics().declaring(axis, ANY).named("open len");
            let case = if axis == 0 { case } else { case.declaring(0, ANY) };
            cases.extend([case.clone().shift(Role::X, 1).named("x moved"), case]);
        }
    }
    let bent = specimen::in_some_type(0).into_iter().filter(|specimen| !matches!(specimen.bend, Bend::None));
    cases.extend(bent.map(|specimen| {
        let axis = (1..3).max_by_key(|&axis| specimen.shape()[axis]).unwrap_or(1);
        specimen.affine().declaring(axis, ANY).named("open len")
    }));
    cases
}
