//! Hard values on every specimen. The cases of one specimen and type differ in data alone, so they share their kernels.

use mvn_runtime::{DType, Role};

use super::kinds::{giving_the_bias, nearly_constant};
use crate::data::{At, Data, noise};
use crate::number::{largest, ulp};
use crate::{Bend, Case, Sets, specimen};

/// The cases.
pub fn numerics() -> Vec<Case> {
    let mut cases = Vec::new();
    for specimen in specimen::in_every_type() {
        let base = specimen.affine().statistics();
        let dtype = base.dtype(Role::X);
        let filled = |base: &Case, (name, data)| base.clone().named(name).x(data);
        cases.extend([hard(dtype), range(dtype)].concat().into_iter().map(|data| filled(&base, data)));
        cases.extend(known(&base));
        if dtype == DType::F32 {
            let rms = base.clone().named("mean off").with(|case| case.mean = false);
            let centring = base.clone().named("variance off").with(|case| case.variance = false);
            for base in [rms, centring] {
                cases.extend([hard(dtype), range(dtype)].concat().into_iter().map(|data| filled(&base, data)));
            }
        }
    }
    cases.extend(outlier_everywhere());
    cases.push(a_set_for_each_thread());
    cases
}

/// A mean so large that the type barely resolves the deviation, and that deviation.
fn far(dtype: DType) -> (f64, f64) {
    if dtype == DType::F16 { (3e4, 40.0) } else { (1e6, ulp(dtype, 1e6).max(1.0)) }
}

fn hard(dtype: DType) -> Vec<(&'static str, Data)> {
    let (mean, deviation) = far(dtype);
    let outlier = |place: fn(At) -> usize| Data::normal(1.0, 0.01).except(move |at| at.member == place(at), mean);
    let mut data = vec![
        ("usual", Data::usual(Role::X)),
        ("far mean", Data::normal(mean, deviation)),
        ("outlier first", outlier(|_| 0)),
        ("outlier last", outlier(|at| at.len - 1)),
        ("far mean with a hole", Data::normal(-mean, deviation).except(|at| at.member == at.set * 37 % at.len, 0.0)),
        ("means about the deviation", Data::new(|at| 1.15 + at.set as f64 * 2.65 + noise([at.set, at.member]))),
        ("ramp", Data::new(|at| 100.0 + at.member as f64)),
    ];
    if dtype == DType::F32 {
        data.extend([
            ("nearly constant", nearly_constant()),
            ("cancellation", Data::constant(3000.0).except(|at| at.member == 0, 2999.0)),
            ("large offset", Data::new(|at| (30000 + at.member % 4) as f64)),
        ]);
    }
    data
}

/// Every other set is at an edge of the range, and must not spoil its neighbours.
fn range(dtype: DType) -> Vec<(&'static str, Data)> {
    let usual = || Data::usual(Role::X);
    let in_odd_sets = |data: Data| {
        let usual = usual();
        Data::new(move |at| if at.set % 2 == 1 { data.at(at) } else { usual.at(at) })
    };
    let once = |value| usual().except(|at| at.set % 2 == 1 && at.member == at.len - 1 - at.set % at.len, value);
    let (most, least) = (largest(dtype), ulp(dtype, 0.0));
    let mut data = vec![
        ("NaN", once(f64::NAN)),
        // The blocks of a cooperative launch take these bits for a sum that has not come yet.
        ("NaN of all ones", in_odd_sets(Data::constant(f64::from_bits(u64::MAX)))),
        ("infinity", once(f64::INFINITY)),
        ("largest values", in_odd_sets(Data::alternating(most))),
        ("largest constant", in_odd_sets(Data::constant(most))),
        ("subnormals", in_odd_sets(Data::normal(30.0 * least, 20.0 * least))),
    ];
    if dtype != DType::F16 {
        let just_fitting = |at: At| Data::alternating((0.9 * f64::from(f32::MAX) / at.len as f64).sqrt()).at(at);
        data.extend([
            ("constant 1e30", in_odd_sets(Data::constant(1e30))),
            ("squares that overflow", in_odd_sets(Data::normal(0.0, 1e20))),
            ("squares that just fit", in_odd_sets(Data::new(just_fitting))),
            ("squares that fit about the mean", in_odd_sets(Data::normal(1e19, 1e17))),
            ("a sum that just fits", in_odd_sets(Data::new(|at| 0.9 * f64::from(f32::MAX) / at.len as f64))),
        ]);
    }
    data
}

fn known(base: &Case) -> Vec<Case> {
    let named = |name: &str, data| base.clone().named(name).x(data);
    let epsilon = |case: Case, epsilon| case.with(|case| case.epsilon = epsilon);
    let plain = |case: Case| case.holding(Role::Scale, Data::constant(1.0)).holding(Role::Bias, Data::constant(0.0));
    let mut cases = vec![
        giving_the_bias(named("constant set", Data::constant(1000.1))),
        giving_the_bias(epsilon(named("zeros", Data::constant(0.0)), 1e-12)),
        epsilon(named("0/0", Data::constant(7.3)), 0.0).giving(Data::constant(f64::NAN), 0.0),
        epsilon(named("least variance", Data::normal(0.0, 1e-14f64.max(40.0 * ulp(base.dtype(Role::X), 0.0)))), 0.0),
    ];
    if base.walks()[&Role::X].len.is_multiple_of(2) {
        cases.push(plain(named("16-bit statistics", Data::alternating(512.0))).giving(Data::alternating(1.0), 1e-6));
        if base.dtype(Role::X) == DType::F32 {
            let small = plain(named("place of epsilon", Data::alternating(0.001)));
            cases.push(small.clone().giving(Data::alternating(0.30151), 1e-5));
            cases.push(small.with(|case| case.epsilon_outside = true).giving(Data::alternating(0.99010), 1e-5));
        }
    }
    cases
}

/// One set for each position of an outlier; in long sets, for positions at a stride that meets every lane and warp.
fn outlier_everywhere() -> Vec<Case> {
    let case = |specimen: Case| {
        let (batch, walks) = (specimen.shape()[0], specimen.walks());
        let (sets, len) = (walks[&Role::X].sets, walks[&Role::X].len);
        let stride = len.div_ceil(100_000 / len) | 1;
        let data = Data::normal(1000.0, 0.01).except(move |at| at.member == at.set * stride % at.len, -1e6);
        specimen.named("outlier anywhere").with_batch(len.div_ceil(stride).div_ceil(sets / batch)).x(data)
    };
    specimen::all(DType::F32).into_iter().map(case).collect()
}

/// Only some threads of a warp must move their pivots, and so read the other blocks' many partials again.
fn a_set_for_each_thread() -> Case {
    let data = Data::new(|at| noise([at.set, at.member]) + if at.set % 2 == 1 { 100.0 } else { 0.0 });
    let case = Case::new("a set for each thread", DType::BF16, &[64, 43, 3], Sets::Axes(vec![0]));
    Case { bend: Bend::Cooperative, opened: true, ..case.tensor(Role::Bias, DType::BF16, &[1, 43, 1]).x(data) }
}
