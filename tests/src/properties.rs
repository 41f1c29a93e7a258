//! What takes more than one call to show, on any device.

use mvn_runtime::DType::{BF16, F16, F32};
use mvn_runtime::{ANY, Role, Step};

use crate::data::{At, Data};
use crate::{Bend, Buffers, Case, Device, Sets, Verdict, each, judge};

/// In batch-invariant mode, a set has the same bits alone and among others, at any position and any address.
///
/// The largest batch has up to `most` elements, and up to 100,001 samples.
pub fn batch_invariance(device: &dyn Device, most: usize) {
    let samples = [
        Case::layer("narrow", F16, &[1, 6]),
        Case::layer("aligned", BF16, &[1, 768]),
        Case::layer("wide", F32, &[1, 4096]),
        Case::layer("odd", F16, &[1, 769]),
        Case::layer("long", F32, &[1, 20_000]),
        Case::layer("long and odd", F16, &[1, 40_001]),
        Case::layer("open", F16, &[1, 1000]).declaring(1, ANY),
        Case::layer("open and odd", F32, &[1, 333]).declaring(1, ANY),
        Case::new("segmented", F16, &[1, 5, 3, 40], Sets::Axes(vec![1, 3])),
        Case::new("middle axis", F32, &[1, 50, 24], Sets::Axes(vec![1])),
        Case::planar("planar", F16, &[1, 12, 49], 2),
        Case::interleaved("interleaved", F16, &[1, 35, 120], 12),
        Case::interleaved("interleaved and long", F32, &[1, 2500, 16], 4),
        Case::interleaved("folded", BF16, &[1, 1000, 3], 3),
    ];
    let far = |case: &Case| case.clone().named("far mean").x(Data::normal(100.0, 1.0));
    // Every group has the same scale, since the probes lie in different ones.
    let backward = |case: &Case| {
        let case = case.clone().named("backward").per_channel(Role::Scale).holding(Role::Scale, Data::constant(1.3));
        if case.name.starts_with("long") { case.backward().without(Role::Dscale) } else { case.backward() }
    };
    let cases: Vec<_> = samples.iter().flat_map(|case| [case.clone(), far(case), backward(case)]).collect();
    each(&cases, |sample| {
        // An f32 y or dx shows the least change in the sums.
        let output = if sample.step == Step::Backward { Role::Dx } else { Role::Y };
        let alone = Case { batch_invariant: true, ..sample.clone() }.full(output, F32).statistics();
        let crowd = alone.clone().with_batch((most / alone.elements()).clamp(2, 100_001));
        let few = alone.clone().with_batch(3);
        let others = [
            crowd.named("in a crowd"),
            few.clone().shift(Role::X, 1).named("x moved"),
            few.clone().shift(output, 3).shift(Role::Dy, 1).named("others moved"),
            Case { bend: Bend::AsForBatch(1 << 20), ..few }.named("as in a larger crowd"),
        ];
        let wanted = probe_bits(device, alone)?.remove(0);
        others.into_iter().try_for_each(|case| {
            let name = case.name.clone();
            let differs = probe_bits(device, case)?.iter().position(|bits| *bits != wanted);
            differs.map_or(Ok(()), |probe| Err(format!("{name}: probe {probe} has other bits than the set alone")))
        })
    });
}

/// The same as the number of channels changes, and with it whether sets are rows or alternate in memory.
pub fn invariance_to_channels(device: &dyn Device) {
    let frames = |dtype, len, channels| {
        let case = Case::new("frames", dtype, &[2, len, channels], Sets::Axes(vec![1]));
        Case { batch_invariant: true, ..case.tensor(Role::Scale, dtype, &[len, 1]) }
    };
    let ways: [fn(Case) -> Case; 3] = [
        |case| case.full(Role::Y, F32).statistics(),
        |case| Case { opened: true, ..case }.x(Data::normal(100.0, 1.0)).full(Role::Y, F32).named("opened, far mean"),
        |case| case.backward().full(Role::Dx, F32).named("backward"),
    ];
    for (turn, (len, way)) in [5, 100, 700, 2500].into_iter().flat_map(|len| ways.map(|way| (len, way))).enumerate() {
        let case = |channels| way(frames([F16, F32, BF16][(turn + turn / 3) % 3], len, channels));
        let case = |channels| case(channels).holding(Role::Scale, Data::constant(1.3));
        let wanted = probe_bits(device, case(1)).unwrap().remove(0);
        let transposed = case(6).strides(Role::X, &[6 * len, 1, len]).named("transposed");
        each(&[case(3), case(12), case(24), case(24).shift(Role::X, 1).named("x moved"), transposed], |case| {
            let differs = probe_bits(device, case.clone())?.iter().position(|bits| *bits != wanted);
            differs.map_or(Ok(()), |probe| Err(format!("probe {probe} has other bits than with one channel")))
        });
    }
}

/// Gives every fifth set and the last one the first set's values, and gives the bits of all their outputs.
fn probe_bits(device: &dyn Device, case: Case) -> Result<Vec<Vec<u64>>, String> {
    let walks = case.walks();
    let sets = walks[&Role::X].sets;
    let is_probe = move |set: usize| set.is_multiple_of(5) || set == sets - 1;
    let probed = |case: Case, role| {
        let (values, others) = (case.contents(role), Data::usual(role));
        let data = Data::new(move |at| if is_probe(at.set) { values.at(At { set: 0, ..at }) } else { others.at(at) });
        case.holding(role, data)
    };
    let outputs = device.outputs(&[Role::X, Role::Dy].into_iter().fold(case, probed))?;
    let bits = |set, role| {
        let (buffer, walk): (&crate::Buffer, &crate::Walk) = (&outputs.0[&role], &walks[&role]);
        (0..walk.len).map(walk.set(set)).map(|at| buffer.value(at.offset).to_bits())
    };
    let roles = || [Role::Y, Role::Mean, Role::Rstd, Role::Dx].into_iter().filter(|role| walks.contains_key(role));
    let of_set = |set| roles().flat_map(|role| bits(set, role)).collect();
    Ok((0..sets).filter(|&set| is_probe(set)).map(of_set).collect())
}

/// The moments of shards, merged and applied, normalize the whole within the bound. One of the shards is empty.
pub fn shards_make_the_whole(device: &dyn Device) {
    let wholes = [
        Case::layer("rows", F32, &[5, 1000]),
        Case::layer("long rows", F16, &[2, 50_000]),
        Case::interleaved("groups", F32, &[2, 900, 20], 2),
        Case::interleaved("instances", BF16, &[2, 77, 8], 8),
    ];
    let variations = |case: &Case| {
        let far = Data::normal(if case.dtype(Role::X) == F32 { 1e6 } else { 100.0 }, 1.0);
        [case.clone(), case.clone().named("far mean").x(far), Case { mean: false, ..case.clone() }.named("mean off")]
    };
    let cases: Vec<_> = wholes.iter().flat_map(variations).map(|case| case.affine().statistics()).collect();
    each(&cases, |whole| through_shards(device, whole));
}

/// Cuts along axis 1.
fn through_shards(device: &dyn Device, whole: &Case) -> Verdict {
    let size = whole.shape()[1];
    let members_per_step = whole.walks()[&Role::X].len / size;
    let moments_of = |case: Case| device.outputs(&case).map(|outputs| outputs.0[&Role::Moments].values().collect());
    let mut shards = Vec::new();
    for (start, end) in [(0, 1), (1, 1), (1, size / 3), (size / 3, size)] {
        let (x, shape) = (whole.contents(Role::X), [&[whole.shape()[0], end - start], &whole.shape()[2..]].concat());
        let shard = Case::new("shard", whole.dtype(Role::X), &shape, whole.sets.clone());
        let shard = shard.x(Data::new(move |at| x.at(At { member: at.member + start * members_per_step, ..at })));
        shards.append(&mut moments_of(Case { step: Step::Moments, mean: whole.mean, ..shard })?);
    }
    let merged =
        moments_of(Case { step: Step::Merge(4), ..whole.clone() }.holding(Role::Shards, Data::listed(shards)))?;
    let apply = Case { step: Step::Apply, ..whole.clone() }.holding(Role::GivenMoments, Data::listed(merged));
    let mut outputs = device.outputs(&apply)?;
    outputs.0.remove(&Role::GivenMoments);
    judge(whole, &Buffers::new(whole), &outputs)
}
