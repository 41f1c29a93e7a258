//! Sums of thousands of equal terms in one thread, whose rounding errors do not cancel.

use mvn_runtime::DType::{F16, F32};
use mvn_runtime::{ANY, Role};

use crate::data::Data;
use crate::{Bend, Case, specimen};

/// Each loop that carries a sum going backward, made long by giving it few threads.
pub fn backward_long_sums() -> Vec<Case> {
    let by = |bend, case: Case| Case { bend, ..case.backward() };
    let narrow = |case: Case| Case { block: Some(32), ..case };
    let one_block = Bend::Looping { cluster: 1, stash: 0 };
    let rows = |name, shape: &[usize]| narrow(Case::layer(name, F32, shape).affine());
    // The rounding of a mean far from 0 would swamp a dscale whose terms cancel.
    let planes = |name, shape: &[usize]| Case::planar(name, F32, shape, 1).affine().x(Data::normal(0.0, 1.0));
    let pixels = |name, shape: &[usize]| narrow(Case::interleaved(name, F32, shape, 2).affine());
    let in_turns = [
        by(Bend::SmallGpu, rows("sets of one", &[3 << 19, 1])),
        by(Bend::InTurns, rows("short rows", &[20_011, 12]).declaring(1, ANY)),
        by(Bend::InTurns, Case { block: Some(64), ..rows("teams of warps", &[4001, 96]).declaring(1, ANY) }),
        by(Bend::InTurns, narrow(planes("planes", &[4001, 3, 32])).shift(Role::X, 1)),
        by(Bend::InTurns, pixels("pixels", &[4001, 9, 8]).shift(Role::X, 1)),
        by(Bend::InTurns, narrow(specimen::channel_axis("channel axis", F32, &[4001, 3, 16])).shift(Role::X, 1)),
    ];
    let in_trips = [
        by(Bend::SmallGpu, planes("odd planes", &[1, 2, 301, 301])),
        by(Bend::InTurns, narrow(planes("odd planes in trips and turns", &[37, 1, 10_001]))),
        by(Bend::Split, pixels("pixels in trips", &[1, 150_001, 4])).without(Role::Dx),
        by(Bend::Split, planes("subtotals of many chunks", &[1, 1, 1 << 20])),
        by(Bend::None, narrow(Case::interleaved("partials of many pieces", F32, &[1, 8001, 32], 32))),
        by(one_block, Case::layer("one row", F32, &[1, 500_001])),
        by(one_block, Case::interleaved("one image", F32, &[1, 400_001, 2], 2)),
        by(one_block, Case::layer("f32 gradient of a 16-bit row", F16, &[1, 500_001])).full(Role::Dx, F32),
    ];
    let apart = in_turns.clone().map(|case| case.without(Role::Dx).named("apart"));
    let infinite = Data::constant(0.2).except(|at| (at.set, at.member) == (1, 0), f64::INFINITY);
    let infinite = apart[1].clone().without(Role::Dscale).holding(Role::Dy, infinite).named("infinite");
    let cases = in_turns.into_iter().chain(apart).chain(in_trips);
    cases.map(|case| case.holding(Role::Dy, Data::constant(0.2))).chain([infinite]).collect()
}
