//! What can be fused round a norm: each feature alone, and every pair, on every specimen.

use mvn_runtime::{Activation, DType, Role};

use crate::data::{Data, noise};
use crate::number::{FLOATS, QUANTIZED};
use crate::{Case, specimen};

/// A name, and a change to a case. Where a feature comes in several kinds, the number picks one.
type Feature = (&'static str, fn(Case, usize) -> Case);

/// Later features build on earlier ones.
const FEATURES: [Feature; 14] = [
    ("residual", |case, turn| case.full(Role::Residual, FLOATS[turn % 3])),
    ("broadcast residual", |case, _| case.per_sample(Role::Residual)),
    ("sum of its own type", |case, turn| {
        let dtype = other_type(case.dtype(Role::X), turn);
        with_residual(case).full(Role::Sum, dtype)
    }),
    ("sum in place", |case, turn| {
        let dtype = if case.has(Role::Sum) { case.dtype(Role::Sum) } else { FLOATS[turn % 3] };
        case.full(Role::Residual, dtype).overwriting(Role::Residual)
    }),
    ("scale offset", |case, _| case.with(|case| case.scale_offset = 1.0)),
    ("modulation", |case, _| modulated(modulated(case, Role::Scale), Role::Bias)),
    ("activation", |case, turn| {
        case.with(|case| case.activation = Some(Activation::ALL[turn % Activation::ALL.len()]))
    }),
    ("round before scale", |case, _| case.with(|case| case.round_before_scale = true)),
    ("batch invariant", |case, _| case.with(|case| case.batch_invariant = true)),
    ("mean off", |case, _| case.with(|case| case.mean = false)),
    ("y of its own type", |case, turn| {
        let dtype = other_type(case.dtype(Role::X), turn);
        case.full(Role::Y, dtype)
    }),
    ("given output scale", |case, turn| quantized(case, QUANTIZED[turn % 3])),
    ("computed output scale", |case, turn| case.full(Role::Y, QUANTIZED[turn % 3])),
    ("packed heads", |case, _| packed(case)),
];

/// Features that set the same thing.
const RIVALS: [&[&str]; 3] = [
    &["y of its own type", "given output scale", "computed output scale"],
    &["residual", "broadcast residual"],
    &["broadcast residual", "sum in place"],
];

fn other_type(dtype: DType, turn: usize) -> DType {
    FLOATS.into_iter().filter(|&other| other != dtype).nth(turn % 2).unwrap_or(dtype)
}

fn with_residual(case: Case) -> Case {
    let dtype = case.dtype(Role::X);
    if case.has(Role::Residual) { case } else { case.full(Role::Residual, dtype) }
}

fn quantized(case: Case, dtype: DType) -> Case {
    case.full(Role::Y, dtype).tensor(Role::OutScale, DType::F32, &[])
}

/// One of the six slices of adaLN's modulation tensor.
fn modulated(case: Case, role: Role) -> Case {
    let (rank, channels) = (case.shape().len(), case.shape()[case.channel_axis()]);
    let strides: Vec<_> = (0..rank).map(|axis| if axis == 0 { 6 * channels } else { 1 }).collect();
    case.per_sample(role).strides(role, &strides).shift(role, if role == Role::Bias { channels } else { 0 })
}

/// x is K in a buffer of Q, K and V, and is normalized in place unless y has another type.
fn packed(case: Case) -> Case {
    let (shape, dense) = (case.shape(), |axis: usize| case.shape()[axis + 1..].iter().product());
    let mut strides = case.tensors[&Role::X].strides.clone().unwrap_or_else(|| (0..shape.len()).map(dense).collect());
    let (sample, same_type) = (strides[0], case.dtype(Role::Y) == case.dtype(Role::X));
    strides[0] = 3 * sample;
    let case = case.strides(Role::X, &strides).shift(Role::X, sample);
    if same_type { case.overwriting(Role::X) } else { case }
}

/// A scale is computed only for sets that are contiguous in x.
fn is_possible(case: &Case) -> bool {
    let walks = case.walks();
    let (walk, place) = (&walks[&Role::X], walks[&Role::X].set(0));
    !case.computes_scale() || place(walk.len - 1).offset == walk.len - 1
}

fn apply(case: Case, (name, feature): Feature, turn: usize) -> Case {
    feature(case, turn).named(name)
}

/// Every pair of features.
pub fn feature_pairs() -> Vec<Case> {
    let pairs =
        (0..FEATURES.len()).flat_map(|second| (0..second).map(move |first| (FEATURES[first], FEATURES[second])));
    let compatible =
        |(a, b): &(Feature, Feature)| !RIVALS.iter().any(|names| names.contains(&a.0) && names.contains(&b.0));
    let on_specimens = |(pair, (first, second))| {
        let specimens = specimen::in_some_type(pair).into_iter().enumerate();
        specimens.map(move |(place, specimen)| {
            let turn = pair / 3 + place / 3 + place;
            apply(apply(specimen.affine(), first, turn), second, turn)
        })
    };
    pairs.filter(compatible).enumerate().flat_map(on_specimens).filter(is_possible).collect()
}

/// Each flag, activation and output type, with the values that strain it.
pub fn features() -> Vec<Case> {
    let mut cases = Vec::new();
    for (turn, &activation) in Activation::ALL.iter().enumerate() {
        cases.extend(specimen::in_some_type(turn).into_iter().map(|specimen| activated(spoiled(specimen), activation)));
        cases.extend(FLOATS.into_iter().flat_map(|dtype| over_its_domain(activation, dtype)));
    }
    for (turn, dtype) in QUANTIZED.into_iter().enumerate() {
        cases.extend(specimen::in_some_type(turn).into_iter().flat_map(|specimen| quantizing(specimen, dtype)));
    }
    for flags in 0..8 {
        cases.extend(specimen::in_some_type(flags).into_iter().map(|specimen| flagged(specimen, flags)));
    }
    cases.extend(FLOATS.map(rounding_shows));
    cases.retain(is_possible);
    cases
}

/// With a NaN in the second set.
fn spoiled(specimen: Case) -> Case {
    specimen.affine().x(Data::usual(Role::X).except(|at| at.set == 1 && at.member == 2, f64::NAN))
}

fn activated(case: Case, activation: Activation) -> Case {
    case.named(activation).with(|case| case.activation = Some(activation))
}

/// A small scale leaves a small tolerance, and a large one reaches the tails.
fn over_its_domain(activation: Activation, dtype: DType) -> Vec<Case> {
    let base =
        activated(Case::layer("domain", dtype, &[12, 512]), activation).tensor(Role::Scale, DType::F32, &[12, 1]);
    let base = base.holding(Role::Scale, Data::new(|at| 1e-4 * 4f64.powi(at.set as i32)));
    let mut cases = vec![base.clone()];
    cases.extend(activation.default_alpha().map(|_| base.clone().with(|case| case.alpha = Some(0.3))));
    cases
        .extend(QUANTIZED.into_iter().filter(|_| dtype == DType::BF16).map(|y| base.clone().full(Role::Y, y).named(y)));
    cases
}

fn quantizing(specimen: Case, dtype: DType) -> Vec<Case> {
    let base = spoiled(specimen).named(dtype);
    let given = |scale| quantized(base.clone(), dtype).holding(Role::OutScale, Data::constant(scale)).named(scale);
    let computed = base.clone().full(Role::Y, dtype).named("computed scale");
    let affine = |name, size: f64| {
        let data = Data::new(move |at| size * noise([at.offset]));
        computed.clone().named(name).holding(Role::Scale, data.clone()).holding(Role::Bias, data)
    };
    let tiny = affine("tiny rows", if base.dtype(Role::X) == DType::F16 { 1e-6 } else { 1e-33 });
    vec![given(0.03), given(1e-5), affine("zero rows", 0.0), tiny, computed]
}

/// The mean, the variance and nan-to-zero, each on and off. Infinite results must stay.
fn flagged(specimen: Case, flags: usize) -> Case {
    let [mean, variance, nan_to_zero] = [1, 2, 4].map(|bit| flags & bit != 0);
    let name = format!("mean {mean}, variance {variance}, nan-to-zero {nan_to_zero}");
    let case = spoiled(specimen).statistics().named(name);
    let case = case.holding(Role::Bias, Data::usual(Role::Bias).except(|at| at.offset == 1, f64::NEG_INFINITY));
    Case { mean, variance, nan_to_zero, epsilon_outside: nan_to_zero, epsilon: 0.01, ..case }
}

/// The bound allows an unrounded z, so this states the rounded one: with this ε, z is ±0.30151.
fn rounding_shows(dtype: DType) -> Case {
    let z = crate::number::round(dtype, 11f64.sqrt().recip());
    let case = Case::layer("round before scale", dtype, &[2, 64]).full(Role::Y, DType::F32).x(Data::alternating(1.0));
    Case { round_before_scale: true, epsilon: 10.0, ..case }.giving(Data::alternating(z), 1e-7)
}
