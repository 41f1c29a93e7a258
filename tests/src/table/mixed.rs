//! Tensors that lie differently from each other, so that some are transposed on their way.

use mvn_runtime::DType::{BF16, F16, F32, I8};
use mvn_runtime::Role::{Dx, Dy, Residual, X, Y};

use crate::{Bend, Case};

/// Each tensor of a call in turn lies across the others, by each way of sharing a set.
pub fn mixed_layouts() -> Vec<Case> {
    let mut cases = Vec::new();
    let bends = [Bend::None, Bend::Looping { cluster: 2, stash: 1 }, Bend::Split, Bend::None];
    for (turn, (channels, len)) in [(64, 200), (40, 67), (24, 130), (6, 36)].into_iter().enumerate() {
        let dtype = [BF16, F32, F16][turn % 3];
        let frames = [
            (Case::layer("tokens", dtype, &[2, len, channels]), [len * channels, 1, len]),
            (Case::planar("planes", dtype, &[2, channels, len], 2), [len * channels, 1, channels]),
        ];
        for (frame, across) in frames {
            let forward = frame.affine();
            let backward = forward.clone().backward();
            let ways = [
                forward.clone().strides(X, &across).named("x across"),
                forward.clone().strides(Y, &across).named("y across"),
                forward.clone().full(Y, I8).strides(X, &across).named("x across, to i8"),
                forward.full(Residual, F32).strides(Residual, &across).named("residual across"),
                backward.clone().strides(Dy, &across).named("dy across"),
                backward.strides(X, &across).strides(Dx, &across).named("x and dx across"),
            ];
            for (number, case) in ways.into_iter().enumerate() {
                let bend = bends[(number + turn) % bends.len()];
                let case = Case { bend, opened: number % 2 == turn % 2, ..case }.named(format_args!("{bend:?}"));
                cases.extend(
                    (number == turn).then(|| case.clone().shift(X, 1).named("x moved")).into_iter().chain([case]),
                );
            }
        }
    }
    cases
}
