//! The operation in steps: moments, their merge, and applying given statistics.

use mvn_runtime::{ANY, Activation, DType, Role, Step};

use super::kinds::nearly_constant;
use crate::data::{Data, noise};
use crate::{Case, specimen};

type Change = (&'static str, fn(Case) -> Case);

fn step(case: &Case, step: Step) -> Case {
    Case { step, ..case.clone() }.named(format_args!("{step:?}"))
}

/// The cases.
pub fn steps() -> Vec<Case> {
    let mut cases = Vec::new();
    let changes: [Change; 4] = [
        ("plain", |case| case),
        ("mean off", |case| Case { mean: false, ..case }),
        ("variance off", |case| Case { variance: false, ..case }.overwriting(Role::X)),
        ("fused", |case| {
            let case = case.full(Role::Residual, DType::F32).full(Role::Sum, DType::BF16).shift(Role::X, 1);
            Case { activation: Some(Activation::Relu), ..case }
        }),
    ];
    for (turn, (name, change)) in changes.into_iter().enumerate() {
        for specimen in specimen::in_some_type(turn) {
            let case = change(specimen.affine().statistics()).named(name);
            cases.push(step(&Case { in_place: Vec::new(), ..case.clone() }, Step::Moments));
            cases.extend([Step::Apply, Step::ApplyStored].map(|which| step(&case, which)));
        }
    }
    for specimen in specimen::all(DType::F32) {
        let far = specimen.clone().named("far mean").x(Data::normal(1e6, 1.0));
        let given = Data::new(|at| [4096.0, 1e6 + noise([at.set]), 5000.0][at.member]);
        cases.extend([step(&far, Step::Moments), step(&far, Step::Apply).holding(Role::GivenMoments, given)]);
        cases.push(step(&specimen.named("nearly constant").x(nearly_constant()), Step::Moments));
    }
    cases.extend(merges());
    let empty = Case::layer("empty shard", DType::F16, &[3, 0]);
    cases.extend([
        step(&empty, Step::Moments),
        step(&empty, Step::Apply),
        step(&empty.declaring(1, ANY), Step::Moments),
    ]);
    cases
}

/// An empty shard is the identity, whatever its other fields hold.
fn merges() -> Vec<Case> {
    let with_empty_shards = |is_empty: fn(usize) -> bool| {
        let usual = Data::usual(Role::Shards);
        Data::new(move |at| match is_empty(at.set + at.member / 3) {
            true => [0.0, f64::NAN, f64::NAN][at.member % 3],
            false => usual.at(at),
        })
    };
    let contents = [
        ("no shard empty", with_empty_shards(|_| false)),
        ("some shards empty", with_empty_shards(|place| place % 3 == 0)),
        ("all shards empty", with_empty_shards(|_| true)),
    ];
    let layouts = [
        Case::layer("rows", DType::F16, &[131, 8]),
        Case::interleaved("groups", DType::F32, &[3, 4, 10], 5).declaring(0, ANY),
        Case::layer("empty rows", DType::F16, &[3, 0]),
    ];
    let mut cases = Vec::new();
    for (layout, shards) in layouts.iter().flat_map(|layout| [1, 2, 9].map(|shards| (layout, shards))) {
        let filled = |(name, data): &(&str, Data)| {
            step(layout, Step::Merge(shards)).named(name).holding(Role::Shards, data.clone())
        };
        cases.extend(contents.iter().map(filled));
    }
    cases
}
