//! The case table against the oracle, and bit for bit against the simulator.

use mvn_runtime::DType::{BF16, F16, F32};
use mvn_runtime::{Activation, Gpu, Role};
use mvn_tests::data::{Data, noise};
use mvn_tests::{Buffers, Case, Device, Sets, Simulated, Verdict, check, each, judge, properties, specimen, table};

use crate::card::{Call, Card, context, shared};

mvn_tests::table_tests!(#[ignore = "needs a GPU"] gpu: Card::new().gpu, check: |cases| check_all(Card::new(), cases));

fn check_all(card: Card, cases: &[Case]) {
    let _turn = shared();
    each(cases, |case| check(&card, case)?.map_or(Ok(()), |outputs| matches_simulator(card.gpu, case, &outputs)));
}

fn matches_simulator(gpu: Gpu, case: &Case, outputs: &Buffers) -> Verdict {
    if !matches!(case.activation, None | Some(Activation::Relu | Activation::LeakyRelu)) {
        return Ok(());
    }
    let mut simulated = Buffers::new(case);
    Simulated(gpu).run(case, &mut simulated).map_err(|error| error.to_string())?;
    outputs.same_bits(&simulated).map_err(|difference| format!("{difference} on the simulator"))
}

#[test]
#[ignore = "needs a GPU"]
fn whole_plans() {
    check_all(Card { whole_plans: true, ..Card::new() }, &table::kinds());
}

/// The driver compiles PTX for older targets too. Each gets every specimen, and about a sixth of each group.
macro_rules! older_targets {
    ($($name:ident: $sm:literal),+) => {$(
        mod $name {
            use super::*;

            mvn_tests::table_tests!(
                #[ignore = "needs a GPU"] gpu: Card::as_old_as($sm).gpu,
                check: |cases| check_all(Card::as_old_as($sm), &sample(cases, $sm))
            );

            #[test]
            #[ignore = "needs a GPU"]
            fn specimens() {
                let forward = specimen::in_every_type().into_iter().map(Case::affine).collect();
                check_all(Card::as_old_as($sm), &[forward, specimen::cycling_types(0, specimen::backward)].concat());
            }
        }
    )+};
}

older_targets!(sm_75: 75, sm_80: 80);

/// A fixed stride would fall in step with the specimens.
fn sample(cases: &[Case], seed: usize) -> Vec<Case> {
    (0..cases.len()).filter(|&at| at == 0 || noise([seed, at]) > 1.0).map(|at| cases[at].clone()).collect()
}

#[test]
#[ignore = "needs a GPU"]
fn batch_invariance() {
    let _turn = shared();
    properties::batch_invariance(&Card::new(), 1 << 22);
    properties::invariance_to_channels(&Card::new());
}

#[test]
#[ignore = "needs a GPU"]
fn shards_make_the_whole() {
    let _turn = shared();
    properties::shards_make_the_whole(&Card::new());
}

/// Sums of millions of terms of one sign, at sizes that the simulator is too slow for.
#[test]
#[ignore = "needs a GPU"]
fn large_sums() {
    let _turn = shared();
    let cases = [
        Case::planar("odd planes", F32, &[1, 4, 2047, 2047], 2),
        Case::planar("one odd plane", F32, &[1, 1, 8191, 8191], 1),
        Case::planar("odd maps", F16, &[1, 32, 1025, 1025], 8),
        Case::planar("odd frames", F32, &[4, 3, 1079, 1919], 3),
        Case::interleaved("odd frames", F32, &[4, 1079, 1919, 3], 3),
        Case::layer("rows in laps", F32, &[300_001, 512]),
    ];
    let x = Data::normal(0.0, 1.0);
    let dy = Data::new(move |at| if x.at(at) > 0.0 { 0.2 } else { 0.0 });
    let cases = cases.map(|case| case.affine().backward().x(Data::normal(0.0, 1.0)).holding(Role::Dy, dy.clone()));
    mvn_tests::check_all(&Card::new(), &cases);
}

/// Enough blocks to fill the GPU several times over, with the schedules that the planner keeps for that.
#[test]
#[ignore = "needs a GPU"]
fn model_sizes() {
    let silu = |case: Case| Case { activation: Some(Activation::Silu), ..case };
    let cases = [
        Case::layer("tokens", BF16, &[4096, 4096]).full(Role::Residual, F32).overwriting(Role::Residual),
        Case::layer("odd tokens", F16, &[4099, 1537]),
        Case::layer("short odd rows", F16, &[70_001, 65]),
        Case::layer("long odd rows", F16, &[150, 50_257]),
        Case::layer("rows that share weights", F16, &[11, (1 << 20) + 3]),
        Case::layer("long rows", BF16, &[140, 1 << 16]),
        Case::layer("longer rows", F16, &[20, 1 << 19]),
        Case::layer("rows that take whole multiprocessors", F32, &[9, 1 << 20]),
        Case::layer("few long rows", F32, &[3, 3_000_001]).x(Data::normal(1e6, 1.0)),
        silu(Case::planar("planar groups", F16, &[8, 320, 64, 64], 32)),
        silu(Case::interleaved("interleaved groups", F16, &[8, 64, 64, 320], 32)),
        Case::interleaved("small interleaved groups", F16, &[32, 16, 16, 1280], 32),
        Case::interleaved("image", F32, &[1, 1024, 1024, 3], 3).x(Data::normal(1e6, 1.0)),
        Case::new("channel axis", F16, &[16, 96, 56, 56], Sets::Axes(vec![1])),
        Case::new("batch statistics", F32, &[32, 64, 56, 56], Sets::Axes(vec![0, 2, 3])),
    ];
    let _turn = shared();
    let card = Card { whole_plans: true, ..Card::new() };
    mvn_tests::check_all(&card, &cases.map(|case| case.affine().statistics()));
}

#[test]
#[ignore = "needs a GPU"]
fn backward_model_sizes() {
    let silu = |case: Case| Case { activation: Some(Activation::Silu), ..case };
    let cases = [
        Case::layer("tokens", BF16, &[1024, 4096]).affine().full(Role::Residual, BF16).full(Role::Dsum, BF16),
        Case::layer("odd tokens", F16, &[2051, 1537]).affine(),
        Case::layer("short rows", F32, &[40_000, 96]).affine(),
        Case::layer("long rows", BF16, &[70, 1 << 16]).affine(),
        Case::layer("few long odd rows", BF16, &[3, 300_001]).affine(),
        Case::layer("adaLN", BF16, &[2, 1500, 1152]).per_sample(Role::Scale).per_sample(Role::Bias),
        silu(Case::planar("planar groups", F16, &[3, 320, 64, 64], 32).affine()),
        Case::planar("7 by 7", BF16, &[32, 2048, 7, 7], 32).affine(),
        silu(Case::interleaved("interleaved groups", F16, &[3, 64, 64, 320], 32).affine()),
        Case::interleaved("plain interleaved groups", BF16, &[3, 64, 64, 320], 32).affine(),
        Case::interleaved("image", F32, &[1, 1024, 1024, 3], 3).affine(),
        specimen::channel_axis("channel axis", F16, &[12, 96, 3136]),
    ];
    let _turn = shared();
    mvn_tests::check_all(&Card { whole_plans: true, ..Card::new() }, &cases.map(Case::backward));
}

/// One after the other, so that the second finds the first's kernels in the cache.
#[test]
#[ignore = "needs a GPU"]
fn the_cache_keeps_types_apart() {
    let (_turn, context) = (shared(), context());
    let stream = context.new_stream().unwrap();
    for dtype in [BF16, F32, F16, BF16] {
        let case = Case::layer("mixed types", BF16, &[4, 1000]).tensor(Role::Scale, dtype, &[1000]);
        let (prepared, before) = (case.norm().prepare(&context, &case.layout()).unwrap(), Buffers::new(&case));
        let mut call = Call::upload(&stream, &prepared, &case, &before).unwrap();
        call.launch().unwrap();
        judge(&case, &before, &call.download().unwrap()).unwrap();
    }
}
