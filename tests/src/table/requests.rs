//! The plans that serve sizes which change from request to request, at a size for each of their kernels.

use mvn_runtime::ANY;
use mvn_runtime::DType::{BF16, F16, F32};
use mvn_runtime::Role::{Bias, Scale, X};

use crate::{Bend, Case, Sets};

/// Tokens, pixels and outer strides as arguments of the launch, forward and backward.
pub fn request_sizes() -> Vec<Case> {
    let mut cases = Vec::new();
    for tokens in [2, 37] {
        let heads = Case::layer("transposed heads", BF16, &[2, 3, tokens, 64]);
        cases.extend([
            heads.strides(X, &[tokens * 192, 64, 192, 1]).per_channel(Scale),
            Case::layer("last token", F16, &[5, 200]).strides(X, &[tokens * 200, 1]).affine(),
            Case::layer("modulated", BF16, &[3, tokens, 96]).per_sample(Scale).per_sample(Bias),
            Case::layer("long rows", F16, &[2, 2, 9000]).padded(X, 8 * tokens).per_sample(Scale),
        ]);
    }
    for len in [3, 9, 16, 63, 64, 255, 1000, 1001, 2048, 17_001, 17_408] {
        cases.extend([
            Case::planar("frames", F16, &[1, 8, len], 2).affine(),
            Case::interleaved("pixels", BF16, &[1, len.min(3000), 40], 4).affine(),
            Case::interleaved("colours", F32, &[2, len, 3], 3).affine(),
            Case::new("channels", F16, &[2, 12, len.min(1000)], Sets::Axes(vec![1])).tensor(Scale, F16, &[12, 1]),
            Case::new("batch statistics", F32, &[3, 2, len], Sets::Axes(vec![0, 2])).tensor(Scale, F32, &[2, 1]),
        ]);
    }
    let both_ways = |case: Case| [case.clone().backward().named("backward"), case.statistics()];
    let mut cases: Vec<_> = cases.into_iter().flat_map(both_ways).collect();
    let (row, image) = (
        Case::planar("a long recording", F32, &[1, 2, 140_001], 1),
        Case::interleaved("an image", F32, &[1, 35_000, 8], 2),
    );
    cases.extend([row.clone().affine(), image.clone().affine()]);
    let moved: Vec<_> = cases.iter().step_by(3).map(|case| case.clone().shift(X, 1).named("x moved")).collect();
    let invariant = |case: &Case| Case { batch_invariant: true, ..case.clone() }.named("batch-invariant");
    let others = [moved, cases.iter().step_by(7).map(invariant).collect()].concat();
    cases.extend(others);
    cases.push(Case { bend: Bend::Cooperative, ..image.affine().backward() }.named("cooperative"));
    cases.iter_mut().for_each(|case| case.opened = true);
    cases.push(row.affine().declaring(2, ANY).named("open len"));
    cases
}
