//! The backward step.

use mvn_runtime::DType::{BF16, F16, F32};
use mvn_runtime::{ANY, Activation, Role};

use super::layouts::masked;
use super::{any_axes, blocks, open_sizes};
use crate::data::Data;
use crate::gradient::GRADIENTS;
use crate::number::FLOATS;
use crate::{Bend, Case, Sets, specimen};

type Change = fn(Case) -> Case;

fn specimens(turn: usize) -> impl Iterator<Item = Case> {
    specimen::cycling_types(turn, specimen::backward).into_iter()
}

fn stating(case: Case, role: Role, value: f64) -> Case {
    case.with(|case| case.stated.push((role, Data::constant(value), [0.0; 2])))
}

/// Inputs that break other libraries, and sets at the edges of the formulas.
pub fn backward_kinds() -> Vec<Case> {
    let counting =
        |case: Case, count| stating(case.backward().holding(Role::Dy, Data::constant(1.0)), Role::Dbias, count);
    let two_axes = Case::new("backward sizing", F32, &[70001, 4, 8], Sets::Axes(vec![1, 2]));
    let mut cases = vec![
        counting(two_axes.tensor(Role::Scale, F32, &[4, 8]).tensor(Role::Bias, F32, &[4, 8]), 70001.0),
        counting(Case::planar("backward sizing", F32, &[2, 4, 3, 5], 2).affine(), 30.0),
        counting(Case::interleaved("backward sizing", F32, &[2, 3, 5, 4], 2).affine(), 30.0),
    ];
    let others = [
        Case::layer("empty", F32, &[2, 0, 512]),
        Case::layer("empty batch", F16, &[0, 512]),
        Case::layer("empty open batch", BF16, &[0, 512]).declaring(0, ANY),
        Case::layer("empty sets", F16, &[2, 0]),
        Case::interleaved("empty sets", F16, &[2, 0, 8], 2),
        Case::layer("after empty", F32, &[2, 3, 512]),
        Case::layer("grid limits", F16, &[65537, 2]),
        Case::planar("grid limits", F32, &[1, 65537, 2], 65537),
        Case::layer("views", F32, &[5, 4, 128]).strides(Role::X, &[1536, 128, 1]).strides(Role::Y, &[1536, 128, 1]),
    ];
    let padded =
        [1, 3, 17, 33, 769, 1537].map(|len| Case::layer("padding lanes", F32, &[5, len]).x(Data::normal(9.0, 1.0)));
    let awkward = [(3, 3), (6, 2), (30, 10), (130, 2)]
        .map(|(channels, groups)| Case::interleaved("awkward groups", F16, &[2, 7, 11, channels], groups));
    cases.extend(others.into_iter().chain(padded).chain(awkward).map(|case| case.affine().backward()));
    cases.extend(edges());
    cases
}

fn edges() -> Vec<Case> {
    let mut cases = Vec::new();
    for specimen in specimens(0) {
        let second_set = |value| Data::usual(Role::X).except(|at| at.set == 1, value);
        let constant = Case { epsilon_outside: true, ..specimen.clone() }.x(second_set(1000.0)).named("a constant set");
        // The z of a masked element is then far past what f16 holds.
        let rounded = Case { round_before_scale: true, epsilon: 1e-9, ..constant.clone() };
        let rounded = Case { activation: Some(Activation::GeluTanh), ..rounded.named("rounded").x(second_set(6e4)) };
        let spoiled = |role| {
            let data = Data::usual(role).except(|at| (at.set, at.member) == (1, 2), f64::NAN);
            specimen.clone().holding(role, data).named(format_args!("NaN in {role}"))
        };
        cases.extend([constant.full(Role::Dx, F32), rounded.full(Role::Dx, F32), spoiled(Role::X), spoiled(Role::Dy)]);
    }
    for (activation, left) in [(Activation::Relu, 0.0), (Activation::LeakyRelu, 0.25), (Activation::Elu, 0.25)] {
        let case = Case::layer(format!("{activation} at 0"), F32, &[1, 8]).per_channel(Role::Bias).backward();
        let zeros = [Role::X, Role::Bias].into_iter().fold(case, |case, role| case.holding(role, Data::constant(0.0)));
        let case = Case { activation: Some(activation), alpha: (left > 0.0).then_some(left as f32), ..zeros };
        cases.push(stating(case.holding(Role::Dy, Data::constant(1.0)), Role::Dbias, left));
    }
    cases
}

/// Every type, f32 gradients beside 16-bit x, and every choice of gradients, on every specimen.
pub fn backward_outputs() -> Vec<Case> {
    let mut cases: Vec<_> = FLOATS.into_iter().flat_map(specimen::backward).collect();
    let wide = |case: Case| GRADIENTS.into_iter().fold(case, |case, role| case.edit(role, |it| it.dtype = F32));
    cases.extend(specimens(1).filter(|case| case.dtype(Role::X) != F32).map(wide).map(|case| case.named("f32")));
    for mask in 1..7 {
        let unwanted = || (0..).zip(GRADIENTS).filter(move |(bit, _)| mask >> bit & 1 == 1).map(|(_, role)| role);
        let without = |case: Case, role| case.without(role).named(format_args!("no {role}"));
        cases.extend(specimens(mask).map(|specimen| unwanted().fold(specimen, without)));
    }
    cases
}

/// Each flag and activation, on a third of the specimens each.
pub fn backward_features() -> Vec<Case> {
    fn residual(case: Case) -> Case {
        let dtype = case.dtype(Role::X);
        case.full(Role::Residual, dtype).full(Role::Dsum, dtype)
    }
    let flags: [(&str, Change); 11] = [
        ("mean off", |case| Case { mean: false, ..case }),
        ("variance off", |case| Case { variance: false, ..case }),
        ("both off", |case| Case { mean: false, variance: false, ..case }),
        ("a large ε", |case| Case { epsilon: 0.5, ..case }),
        ("a large ε outside", |case| Case { epsilon: 0.5, epsilon_outside: true, ..case }),
        ("mean off, ε outside", |case| Case { mean: false, epsilon: 0.5, epsilon_outside: true, ..case }),
        ("scale offset", |case| Case { scale_offset: 1.0, activation: Some(Activation::Silu), ..case }),
        ("round before scale", |case| {
            Case { round_before_scale: true, ..case }.edit(Role::Dscale, |it| it.dtype = F32)
        }),
        ("residual", residual),
        ("f32 sum", |case| residual(case).full(Role::Sum, F32).full(Role::Dsum, F32).full(Role::Dx, F32)),
        ("no affine", |case| {
            [Role::Scale, Role::Bias, Role::Dscale, Role::Dbias].into_iter().fold(case, Case::without)
        }),
    ];
    let third = |turn: usize| specimens(turn / 3).skip(turn % 3).step_by(3).chain(specimens(turn).skip(turn).take(2));
    let mut cases = Vec::new();
    for (turn, (name, change)) in flags.into_iter().enumerate() {
        cases.extend(third(turn).map(|specimen| change(specimen).named(name)));
    }
    for (turn, &activation) in Activation::ALL.iter().enumerate() {
        let alpha = matches!(activation, Activation::LeakyRelu | Activation::Elu).then_some(0.3);
        cases.extend(third(turn).map(|case| Case { activation: Some(activation), alpha, ..case }.named(activation)));
    }
    cases
}

/// Scale and bias broadcast along every choice of axes, alike and not, and dy and dsum likewise.
pub fn backward_broadcasts() -> Vec<Case> {
    let mut cases = Vec::new();
    for mask in 0..8 {
        for (position, specimen) in specimens(mask).enumerate() {
            let (dtype, shape, unlike) =
                (specimen.dtype(Role::X), specimen.shape().to_vec(), (position + mask) % 3 == 0);
            let [scale, bias, dy] = [mask, if unlike { !mask } else { mask }, position].map(|it| masked(&shape, it));
            let case = specimen.named(format_args!("scale {scale:?}, bias {bias:?}"));
            let case = case.tensor(Role::Scale, dtype, &scale).tensor(Role::Bias, FLOATS[mask % 3], &bias).backward();
            cases.push(match (position + mask) % 4 {
                0 => case.tensor(Role::Dy, dtype, &dy).named(format_args!("dy {dy:?}")),
                1 => case.tensor(Role::Dsum, dtype, &dy).named(format_args!("dsum {dy:?}")),
                _ => case,
            });
        }
    }
    cases
}

/// Misalignment, gaps, and any axes and strides.
pub fn backward_placements() -> Vec<Case> {
    let roles = [Role::X, Role::Dy, Role::Dx, Role::Scale, Role::Dsum, Role::Dscale, Role::Dbias];
    let mut cases = Vec::new();
    for (turn, specimen) in specimens(2).enumerate() {
        let (dtype, role) = (specimen.dtype(Role::X), roles[turn % roles.len()]);
        let specimen = specimen.full(Role::Dsum, dtype);
        let shape = specimen.shape().to_vec();
        let reversed: Vec<_> = (0..shape.len()).map(|axis| shape[..axis].iter().product()).collect();
        cases.extend([
            specimen.clone().shift(role, 1).named(format_args!("{role} moved")),
            (turn..).zip(roles).fold(specimen.clone(), |case, (by, role)| case.shift(role, by)).named("moved"),
            specimen.clone().padded(Role::Dy, [16, 3][turn % 2]).padded(Role::Dx, 8).named("gaps"),
            specimen.strides(Role::Dy, &reversed).named("dy transposed"),
        ]);
    }
    cases.extend(any_axes().into_iter().step_by(2).map(Case::backward));
    cases
}

/// A `block` that the caller asks for, a batch or a `len` that only the call knows, and the plans of a small GPU.
pub fn backward_sizes() -> Vec<Case> {
    let forward = blocks().into_iter().step_by(3).chain(open_sizes().into_iter().step_by(5));
    let mut cases: Vec<_> = forward.map(Case::backward).collect();
    for (turn, specimen) in specimens(1).enumerate() {
        cases.push(specimen.declaring(0, [4, ANY][turn % 2]).named("another batch"));
    }
    let crowds = [
        Case::layer("short rows", F16, &[1500, 24]).affine(),
        Case::layer("rows", BF16, &[70, 1024]).affine(),
        Case::layer("long rows", F32, &[5, 9000]).affine(),
        Case::layer("adaLN", BF16, &[2, 90, 264]).per_sample(Role::Scale).per_sample(Role::Bias),
        Case::layer("open tokens", F16, &[2, 90, 264]).per_sample(Role::Scale).declaring(1, ANY),
        Case::planar("planar", F16, &[9, 16, 16, 16], 4).affine(),
        Case::planar("7 by 7", BF16, &[33, 32, 7, 7], 4).affine(),
        Case::interleaved("interleaved", F16, &[9, 64, 80], 8).affine(),
        Case::interleaved("large and interleaved", F16, &[3, 900, 32], 4).affine(),
        specimen::channel_axis("channel axis", F16, &[9, 24, 256]),
    ];
    cases.extend(crowds.map(|case| Case { bend: Bend::SmallGpu, ..case.backward() }));
    cases
}
