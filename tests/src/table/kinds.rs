//! Inputs that break other libraries, at the sizes at which they were reported and with their known answers.
//!
//! Other groups try the same kinds on every specimen, and [`huge`](crate::huge) has those that are too large for here.

use mvn_runtime::DType::{BF16, F16, F32};
use mvn_runtime::Role;

use crate::Case;
use crate::data::Data;
use crate::number::{FLOATS, round, ulp};

/// The known answers have five decimals.
const DECIMALS: f64 = 1e-5;

/// The cases.
pub fn kinds() -> Vec<Case> {
    [statistics(), shapes(), tensors()].concat()
}

/// All 1500000.1 but for one element of each set, which is an ulp higher.
pub(super) fn nearly_constant() -> Data {
    let level = round(F32, 1_500_000.1);
    Data::constant(level).except(|at| at.member == at.set * 641 % at.len, level + ulp(F32, level))
}

/// The answer for a constant set.
pub(super) fn giving_the_bias(case: Case) -> Case {
    case.affine().holding(Role::Bias, Data::constant(0.75)).giving(Data::constant(0.75), 0.0)
}

fn statistics() -> Vec<Case> {
    let alternating =
        |case: Case, x, y, tolerance| case.x(Data::alternating(x)).giving(Data::alternating(y), tolerance);
    let place_of_epsilon = Case::layer("place of epsilon", F32, &[1, 64]);
    vec![
        Case::layer("cancellation", F32, &[1, 5000])
            .x(Data::constant(3000.0).except(|at| at.member == 0, 2999.0))
            .giving(Data::constant(0.013803).except(|at| at.member == 0, -68.99933), 3.0 * DECIMALS),
        Case::layer("nearly constant", F32, &[8, 5119]).x(nearly_constant()),
        Case::layer("large offset", F32, &[2, 64])
            .x(Data::new(|at| (30000 + at.member % 4) as f64))
            .giving(Data::new(|at| [-1.34164, -0.44721, 0.44721, 1.34164][at.member % 4]), DECIMALS),
        alternating(Case::layer("16-bit statistics", F16, &[4, 768]), 512.0, 1.0, 0.0),
        giving_the_bias(Case::layer("constant set", F32, &[3, 777]).x(Data::constant(1000.1))),
        giving_the_bias(Case::layer("constant set", F32, &[3, 1]).x(Data::constant(1000.1))),
        giving_the_bias(Case::layer("zeros", F16, &[3, 777]).x(Data::constant(0.0)).with(|case| case.epsilon = 1e-12)),
        alternating(place_of_epsilon.clone(), 0.001, 0.30151, DECIMALS),
        alternating(place_of_epsilon.with(|case| case.epsilon_outside = true), 0.001, 0.99010, DECIMALS),
        alternating(Case::planar("16-bit statistics", F16, &[1, 16, 300, 300], 16), 2.0, 1.0, 0.0),
        alternating(Case::interleaved("16-bit statistics", F16, &[1, 300, 300, 16], 16), 2.0, 1.0, 0.0),
    ]
}

fn shapes() -> Vec<Case> {
    let padded = |len| FLOATS.map(|dtype| Case::layer("padding lanes", dtype, &[5, len]).x(Data::normal(10.0, 1.0)));
    let awkward = |(channels, groups)| Case::interleaved("awkward groups", F16, &[2, 7, 11, channels], groups).affine();
    let mut cases = vec![
        Case::layer("grid limits", F16, &[65536, 8]),
        Case::planar("grid limits", F32, &[65537, 2, 2, 2], 2),
        Case::planar("grid limits", F32, &[1, 65537, 2, 2], 65537),
        Case::interleaved("grid limits", F16, &[1, 2, 2, 65537], 65537),
        Case::layer("empty", F32, &[2, 0, 512]).affine().statistics(),
        Case::layer("empty batch", F16, &[0, 512]).affine(),
        Case::layer("empty sets", F16, &[2, 0]).affine(),
        Case::layer("empty quantized sets", F16, &[3, 0]).full(Role::Y, mvn_runtime::DType::I8),
        Case::interleaved("empty sets", F16, &[2, 0, 8], 2).affine(),
        Case::layer("after empty", F32, &[2, 3, 512]).affine().statistics(),
    ];
    cases.extend([1, 3, 17, 33, 769, 1537].into_iter().flat_map(padded));
    cases.extend([(3, 3), (6, 2), (30, 10), (130, 2)].map(awkward));
    cases
}

fn tensors() -> Vec<Case> {
    let usual = |name, dtype| Case::layer(name, dtype, &[4, 1024]);
    let view = Case::layer("views", F32, &[5, 4, 128]).strides(Role::X, &[1536, 128, 1]);
    let mut cases = vec![
        view.clone().strides(Role::Y, &[1536, 128, 1]),
        view.overwriting(Role::X),
        usual("scale alone", F16).per_channel(Role::Scale),
        usual("bias alone", F16).per_channel(Role::Bias),
        usual("one type", BF16).per_channel(Role::Scale),
        usual("mixed types", BF16).tensor(Role::Scale, F32, &[1024]),
    ];
    let moved = |role| usual("misalignment", F16).affine().shift(role, 1).named(role);
    cases.extend([Role::X, Role::Y, Role::Scale, Role::Bias].map(moved));
    cases
}
